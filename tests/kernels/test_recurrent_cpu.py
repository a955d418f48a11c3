import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distseq import nn
from distseq.kernels.packing import Packing
from distseq.kernels.recurrent_cpu import tuned
from distseq.kernels.recurrent_plain import library, reference
from distseq.ragged import Ragged

kinds = pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])


def results(path, kind, lengths, hidden, *, has_state=True, scale=1.0, order=1):
    """Outputs, last states and every gradient of a bidirectional layer, from the same seed on each call."""
    torch.manual_seed(0)
    layer, x = kind(3, hidden, bidirectional=True), (scale * torch.randn(sum(lengths), 3)).requires_grad_()
    parts = has_state * (2 if kind is torch.nn.LSTM else 1)
    state = [torch.randn(2, len(lengths), hidden, requires_grad=True) for _ in range(parts)]
    output, last = path(x, Packing(Ragged(x, lengths).layout), layer.all_weights, state or None)
    found = [output, *last]
    for remaining in reversed(range(order)):
        loss = sum(tensor.sin().sum() for tensor in found)
        found += torch.autograd.grad(loss, [x, *state, *layer.parameters()], create_graph=remaining > 0)
    return found


@kinds
@pytest.mark.parametrize("path", [tuned, library])
@given(
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=15).filter(any),
    hidden=st.integers(1, 70),
    has_state=st.booleans(),
)
def test_equals_the_reference(kind, path, lengths, hidden, has_state):
    both = (results(function, kind, lengths, hidden, has_state=has_state) for function in (path, reference))
    assert_close(*both, atol=1e-4, rtol=1e-4)


@kinds
@pytest.mark.parametrize("options", [{"scale": 300.0}, {"order": 2}], ids=["saturated", "second derivatives"])
def test_equals_the_reference_in_corners(kind, options):
    assert_close(*(results(path, kind, [3, 0, 2], 5, **options) for path in (tuned, reference)), atol=1e-3, rtol=1e-3)


@kinds
def test_many_rows_on_several_threads(kind):
    lengths, threads = [row % 4 for row in range(300)], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        found, again = (results(tuned, kind, lengths, 50) for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert_close(found, again, atol=0, rtol=0)
    assert_close(found, results(reference, kind, lengths, 50), atol=1e-3, rtol=1e-4)


@kinds
def test_nan_stays_in_its_row_and_backward_can_run_twice(kind):
    layer, x = kind(3, 5), torch.randn(5, 3)
    x[1, 0] = torch.nan
    output, _ = tuned(x.requires_grad_(), Packing(Ragged(x, [3, 2]).layout), layer.all_weights, None)
    assert output.isnan().all(1).tolist() == [False, True, True, False, False]
    first, second = (torch.autograd.grad(output[3:].sum(), x, retain_graph=True)[0][3:] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("table", [torch.randn(9, 400), torch.eye(400)[:9]], ids=["repeats", "rows of one sum"])
def test_inference_on_repeated_inputs_equals_training(kind, table):
    layer = getattr(nn, kind)(400, 64, bidirectional=True)
    x = Ragged(table[torch.randint(9, (600,))], [300, 0, 299, 1])
    with torch.no_grad():
        inferred = layer(x).values
    assert_close(inferred, layer(x).values)
