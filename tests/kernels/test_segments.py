import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distseq import Ragged
from distseq.kernels import segments

ROW_BY_ROW = {
    segments.segment_sum: lambda row: row.sum(0),
    segments.segment_mean: lambda row: row.mean(0),
    segments.segment_max: lambda row: row.amax(0),
    segments.segment_logsumexp: lambda row: row.logsumexp(0),
    segments.segment_first: lambda row: row[0],
    segments.segment_last: lambda row: row[-1],
}
some_lengths = st.lists(st.integers(0, 9), min_size=1, max_size=6)


def assert_same_derivatives(actual, expected, inputs, atol=1e-4):
    upstream = torch.randn_like(expected)
    assert_close(actual, expected, atol=atol, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)), atol=atol, rtol=1e-4)


@pytest.mark.parametrize("function", ROW_BY_ROW, ids=lambda function: function.__name__)
@given(lengths=some_lengths, features=st.sampled_from([(), (3,), (2, 11), (1001,)]))
def test_equals_torch_row_by_row_with_ties(function, lengths, features):
    values = torch.randint(-2, 1, (sum(lengths), *features)).float().requires_grad_()
    rows = [ROW_BY_ROW[function](row) if len(row) else row.sum(0) for row in values.split(lengths)]
    assert_same_derivatives(function(values, Ragged(values, lengths).layout), torch.stack(rows), values)


@given(some_lengths, st.sampled_from([1, 8, 19]), st.sampled_from([1, 1000]))
def test_pool_equals_its_reference(lengths, width, spread):
    values = torch.randn(sum(lengths), width, requires_grad=True)
    scores, layout = (spread * torch.randn(sum(lengths))).requires_grad_(), Ragged(values, lengths).layout
    results = (
        function(values, scores, layout) for function in (segments.segment_pool, segments.segment_pool_reference)
    )
    assert_same_derivatives(*results, [values, scores])


@pytest.mark.parametrize(("steps", "hidden"), [(1, 1), (7, 19), (600, 120)])
@pytest.mark.parametrize("threads", [1, 2])
def test_tanh_score_equals_its_reference(steps, hidden, threads, request):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(steps, 5), (hidden, 5), (hidden,), (hidden,)]]
    assert_same_derivatives(segments.tanh_score(*inputs), segments.tanh_score_reference(*inputs), inputs, atol=1e-3)


def test_compiled_paths_have_second_derivatives():
    values, *weights = (torch.randn(shape, requires_grad=True) for shape in [(6, 3), (4, 3), (4,), (4,)])
    layout = Ragged(values, [4, 0, 2]).layout

    def penalty_gradient(dtype):
        x, *rest = (tensor.to(dtype) for tensor in (values, *weights))
        y = segments.segment_pool(x, segments.tanh_score(x, *rest), layout) * segments.segment_max(x, layout)
        (slope,) = torch.autograd.grad(y.sum(), values, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [values, *weights])

    assert_close(penalty_gradient(torch.float32), penalty_gradient(torch.float64), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_values(dtype):
    values = torch.tensor([1000, 1000, -math.inf, -math.inf, math.nan, 1], dtype=dtype)
    layout = Ragged(values, [2, 2, 2]).layout
    assert_close(segments.segment_max(values, layout), values[::2], equal_nan=True)
    assert_close(segments.segment_logsumexp(values, layout), values.view(3, 2).logsumexp(1), equal_nan=True)


def test_narrow_types_do_not_saturate():
    for dtype in torch.bfloat16, torch.uint8, torch.bool:
        ones = torch.ones(1024, 2, dtype=dtype)
        assert segments.segment_sum(ones, Ragged(ones, [1024]).layout).tolist() == [[1024, 1024]]
