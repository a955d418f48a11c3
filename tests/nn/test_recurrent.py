import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from distseq.nn.carry import carried
from distseq.nn.randomness import keyed
from distseq.nn.recurrent import GRU, LSTM
from distseq.ragged import Ragged

kinds = pytest.mark.parametrize("kind", [LSTM, GRU])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def batch(lengths, width=3, **options):
    return Ragged(torch.randn(sum(lengths), width, **options).requires_grad_(), lengths)


@kinds
@dtypes
@given(
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=8).filter(any),
    hidden=st.integers(1, 20),
    layers=st.integers(1, 2),
    bidirectional=st.booleans(),
    bias=st.booleans(),
)
def test_equals_torch_row_by_row(kind, dtype, lengths, hidden, layers, bidirectional, bias):
    theirs = getattr(torch.nn, kind.__name__)(3, hidden, layers, bias, bidirectional=bidirectional).to(dtype)
    ours = kind(3, hidden, layers, bidirectional, bias=bias).to(dtype)
    ours.load_state_dict(theirs.state_dict())
    x = batch(lengths, dtype=dtype)
    output, expected = ours(x).values, torch.cat([theirs(row)[0] for row in x if len(row)])
    assert_close(output, expected)
    upstream = torch.randn_like(output)
    assert_close(
        torch.autograd.grad(output, [x.values, *ours.parameters()], upstream),
        torch.autograd.grad(expected, [x.values, *theirs.parameters()], upstream),
    )


@kinds
@dtypes
def test_last_state_is_forward_at_the_last_step_and_backward_at_the_first(kind, dtype):
    layer, x = kind(3, 4, bidirectional=True).to(dtype), batch([2, 0, 5], dtype=dtype)
    first = [torch.randn(2, 3, 4, dtype=dtype) for _ in range(2 if kind is LSTM else 1)]
    output, last = layer.run(x, first)
    for row in 0, 2:
        assert_close(last[0][:, row].flatten(), torch.cat([output[row][-1, :4], output[row][0, 4:]]))
    assert_close([part[:, 1] for part in last], [part[:, 1] for part in first])


@kinds
@dtypes
@pytest.mark.parametrize("lengths", [[3, 0, 1], [0, 0], []])
def test_empty_rows_have_finite_gradients(kind, dtype, lengths):
    layer = kind(3, 4, 2, bidirectional=True).to(dtype)
    output = layer(batch(lengths, dtype=dtype))
    output.values.sum().backward()
    assert output.values.shape == (sum(lengths), 8)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@kinds
def test_dense_and_nested_inputs(kind):
    layer, x = kind(3, 4, bidirectional=True), batch([5, 5])
    assert_close(layer(x.to_padded()), layer(x).to_padded())
    assert_close(layer(Ragged(x, [0, 2])).flat, layer(x).values)


@kinds
def test_carried_chunks_equal_the_whole(kind):
    model = torch.nn.Sequential(kind(3, 4, 2), shared := kind(4, 4), shared)
    whole, states, chunks = batch([7, 2, 4]), {}, []
    for start in 0, 3, 6:
        with carried(model, states) as states:
            chunks.append(model(Ragged.from_list([row[start : start + 3] for row in whole])))
        assert all(len(state) == 3 and not state.requires_grad for state in states.values())
    assert_close([torch.cat(pieces) for pieces in zip(*chunks, strict=True)], model(whole).to_list())


@kinds
def test_one_step_at_a_time_equals_the_whole(kind):
    layer, x, state, steps = kind(3, 4, 2), torch.randn(2, 3, 3), None, []
    for step in x.split(1, 1):
        output, state = layer.run(step, state)
        steps.append(output)
    assert_close((torch.cat(steps, 1), state), layer.run(x))
    with torch.autocast("cpu"):
        assert_close(layer(x[:, :1].bfloat16()).float(), steps[0], atol=0.03, rtol=0)


@pytest.mark.parametrize("lengths", [[3, 0, 2], [2, 0, 2]])
def test_a_wide_gru_gives_short_rows_the_same_output_beside_a_long_one(lengths):
    layer, x = GRU(3, 512, bidirectional=True), batch([*lengths, 9])
    expected = layer(x)[:3].values
    assert_close(layer(x[:3]).values, expected)
    with torch.autocast("cpu"):
        assert_close(layer(x[:3].to(torch.bfloat16)).values.float(), expected, atol=0.03, rtol=0)


def test_a_bidirectional_layer_carries_nothing():
    with carried(layer := GRU(3, 4, bidirectional=True), {}) as states:
        layer(batch([2]))
    assert states == {}


def test_dropout_between_layers_is_keyed_by_row():
    layer, x = LSTM(3, 8, 2, dropout=0.5), batch([4, 3])
    with keyed(layer, seed=1, step=2, rows=torch.tensor([10, 11])):
        together = layer(x)
    with keyed(layer, seed=1, step=2, rows=torch.tensor([11])):
        assert_close(layer(x[1:]).values, together[1])
    assert not torch.allclose(layer.eval()(x).values, together.values)


@kinds
def test_inference_autocast_and_copies_agree(kind):
    layer, x = kind(3, 4, 2, bidirectional=True), batch([4, 1, 6])
    expected = layer(x).values
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(layer)(x).values, expected)
    with torch.autocast("cpu"):
        output = layer(x.to(torch.bfloat16)).values
        output.sum().backward()
    assert_close(output.float(), expected, atol=0.03, rtol=0)


def test_checkpointing_and_torch_compile_change_nothing():
    layer, x = GRU(3, 4, bidirectional=True), batch([4, 1, 6])

    def run(values):
        return layer(x.with_values(values)).values.sum()

    ways = run, torch.compile(run, backend="eager"), lambda values: checkpoint(run, values, use_reentrant=False)
    plain, *others = (torch.autograd.grad(way(x.values), x.values)[0] for way in ways)
    assert all(torch.equal(plain, other) for other in others)


class ElementCount(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@dtypes
def test_work_grows_linearly_with_length(dtype):
    def work(length):
        layer, x = GRU(3, 4).to(dtype), batch([length, length // 2], dtype=dtype)
        with ElementCount() as count:
            layer(x).values.sum().backward()
        return count.elements

    assert work(1000) < 11 * work(100)


@kinds
def test_exported_program_takes_any_rows_and_lengths(kind):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(3, 4, bidirectional=True)

        def forward(self, values, lengths):
            return self.layer(Ragged(values, lengths)).values

    model, dynamic, file = Model().eval(), {0: torch.export.Dim.DYNAMIC}, io.BytesIO()
    example = torch.randn(9, 3), torch.tensor([2, 4, 3])
    torch.export.save(torch.export.export(model, example, dynamic_shapes=(dynamic, dynamic)), file)
    program = torch.export.load(file).module()
    for lengths in [7, 0, 1, 12], [1], [0, 0]:
        inputs = torch.randn(sum(lengths), 3), torch.tensor(lengths)
        assert_close(program(*inputs), model(*inputs))


def test_wrong_shapes_are_named():
    layer = LSTM(3, 4)
    with pytest.raises(ValueError, match=r"takes \[rows, steps, 3\], got \[1, None, 5\]"):
        layer(batch([2], 5))
    with pytest.raises(ValueError, match="state must have shapes"):
        layer.run(batch([2]), [torch.zeros(1, 2, 4)] * 2)
    layer.bias_hh_l0 = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match=r"bias_hh_l0 must have shape \[16\]"):
        layer(batch([2]))


@kinds
@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [[3, 0, 5], [4, 0, 4]])
def test_cuda_equals_cpu(kind, lengths):
    layer, x = kind(3, 4, 2, bidirectional=True), batch(lengths)
    outputs = [layer(x).values, copy.deepcopy(layer).cuda()(x.to("cuda")).values.cpu()]
    assert_close(*outputs, atol=2e-3, rtol=0)
    assert_close(*(torch.autograd.grad(output.sum(), x.values) for output in outputs), atol=2e-3, rtol=0)
