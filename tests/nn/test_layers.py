"""Each sequence layer against torch, row by row."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import GRUCell, LayerNorm, Linear, LSTMCell, Module, RNNCell, Sequential, TransformerEncoderLayer
from torch.testing import assert_close

from distseq import Ragged, nn


def batch(lengths=(3, 1, 6, 3), width=4):
    return Ragged(torch.randn(sum(lengths), width), lengths)


def torchs_encoder(width=4, **options):
    layer = TransformerEncoderLayer(width, 2, 8, dropout=0.0, batch_first=True, **options)
    norm = LayerNorm(width) if options.get("norm_first") else None
    return torch.nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_conv(kernel_size, stride, dilation, causal):
    x, theirs = batch(), torch.nn.Conv1d(4, 2, kernel_size, stride, dilation=dilation)
    ours = nn.Conv1d(4, 2, kernel_size, stride=stride, dilation=dilation, causal=causal)
    ours.load_state_dict(theirs.state_dict())
    reach = dilation * (kernel_size - 1)
    left = reach if causal else reach // 2
    assert_close(ours(x).to_list(), [theirs(F.pad(row.t(), (left, reach - left))).t() for row in x])


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 2), (True, 3)])
@pytest.mark.parametrize("lengths", [(3, 1, 6, 3), (5, 5), (2, 300, 3, 290, 1)])
def test_transformer(options, causal, window, lengths):
    x, theirs = batch(lengths, 8), torchs_encoder(8, **options)
    ours = nn.TransformerEncoder(8, 2, 2, 8, dropout=0.0, causal=causal, window=window, **options)
    ours.load_state_dict(theirs.state_dict())

    def hidden(steps):
        near = torch.ones(steps, steps).triu(1 - (window or steps)).tril(0 if causal else (window or steps) - 1)
        return near == 0

    assert_close(ours(x).to_list(), [theirs(row, hidden(len(row))) for row in x], atol=1e-5, rtol=1e-4)


def test_sinusoidal_positions():
    ours, bare = (nn.TransformerEncoder(4, 2, positions=positions).eval() for positions in ("sinusoidal", None))
    bare.load_state_dict(ours.state_dict())
    signal = torch.tensor([[[math.sin(t), math.cos(t), math.sin(t / 100), math.cos(t / 100)] for t in range(3)]])
    assert_close(ours(torch.zeros(1, 3, 4)), bare(signal))


def test_rotary_positions_see_order_but_not_offset():
    encoder, x = nn.TransformerEncoder(4, 1, causal=True, positions="rotary", window=3).eval(), torch.randn(1, 9, 4)
    assert_close(encoder(x)[0, -1], encoder(x[:, 6:])[0, -1])
    assert not torch.allclose(encoder(x)[0, -1], encoder(x[:, [7, 6, 8]])[0, -1], atol=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequencer(LSTMCell(4, 3)),
        lambda: nn.Sequencer(GRUCell(4, 3)),
        lambda: Sequential(nn.Conv1d(4, 3, 3, causal=True, dilation=2), nn.Conv1d(3, 3, 2, causal=True)),
        lambda: nn.TransformerEncoder(4, 2, 2, causal=True, positions="rotary", window=4).eval(),
    ],
)
def test_carried_pieces_equal_the_whole(make):
    model, states, outputs = make(), {}, []
    pieces = [batch(lengths) for lengths in ([2, 0, 5], [0, 0, 0], [1, 3, 0], [4, 1, 1])]
    for piece in pieces:
        with nn.carried(model, states) as states:
            outputs.append(model(piece))
        assert {(len(state), state.requires_grad) for state in states.values()} == {(3, False)}
    assert_close(Ragged.cat(outputs, 1).values, model(Ragged.cat(pieces, 1)).values)


def copy_weights(cell, layer, suffix=""):
    cell.load_state_dict({name: getattr(layer, f"{name}_l0{suffix}") for name in cell.state_dict()})


@pytest.mark.parametrize(
    ("cell", "layer"), [(RNNCell, torch.nn.RNN), (GRUCell, torch.nn.GRU), (LSTMCell, torch.nn.LSTM)]
)
def test_bi_sequencer(cell, layer):
    x, ours, theirs = batch(), nn.BiSequencer(cell(4, 3)), layer(4, 3, bidirectional=True)
    assert not torch.equal(ours.cell.weight_hh, ours.backward_cell.weight_hh)
    copy_weights(ours.cell, theirs)
    copy_weights(ours.backward_cell, theirs, "_reverse")
    assert_close(ours(x).to_list(), [theirs(row)[0] for row in x])
    steps = torch.randn(5, 2, 4)
    assert_close(ours(list(steps)), list(theirs(steps)[0]))
    assert_close(ours.forwards(list(steps)), list(theirs(steps)[0][..., :3]))


def test_final_states_are_torchs():
    x, ours, theirs = batch(), nn.LSTM(4, 3, bidirectional=True), torch.nn.LSTM(4, 3, bidirectional=True)
    ours.load_state_dict(theirs.state_dict())
    assert_close(nn.FinalStates()(ours(x)), torch.stack([theirs(row)[1][0].flatten() for row in x]))


def test_repeater():
    cell, x = RNNCell(4, 3), torch.randn(2, 4)
    assert_close(nn.Repeater(cell, 2)(x).to_padded(), torch.stack([cell(x), cell(x, cell(x))], 1))


def test_sequencer_backward_grows_linearly():
    def bytes_allocated(steps):
        x = Ragged(torch.randn(steps, 4, requires_grad=True), [steps])
        with torch.profiler.profile(profile_memory=True) as trace:
            nn.Sequencer(RNNCell(4, 4))(x).values.sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())

    assert bytes_allocated(60) < 12 * bytes_allocated(6)


def test_padded_runs_torchs_encoder_in_groups():
    x, module, shapes = batch((2, 300, 0, 3)), torchs_encoder(), []
    expected = [module(row) if len(row) else row for row in x]
    module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert_close(nn.Padded(module, mask="src_key_padding_mask")(x).to_list(), expected)
    assert shapes == [(1, 300, 4), (2, 3, 4)]


def test_padded_picks_from_a_dict():
    class Encoder(Module):
        def forward(self, input_ids, attention_mask):
            return {"last_hidden_state": input_ids * 2, "pooler_output": (input_ids * ~attention_mask).sum(1)}

    x = Ragged.from_list([[1, 2, 3], [], [4]])
    assert nn.Padded(Encoder(), mask="attention_mask")(x).values.tolist() == [2, 4, 6, 8]
    assert nn.Padded(Encoder(), output="pooler_output", padding=7, pooled=True)(x).tolist() == [0, 0, 14]
    with pytest.raises(ValueError, match="pooled=True"):
        nn.Padded(Encoder(), output=1)(x)


def test_upsample():
    x = Ragged(torch.tensor([[1, 2], [3, 4]]), [1, 0, 1])
    assert nn.Upsample(2)(x).to_padded().tolist() == [[[1, 2]] * 2, [[0, 0]] * 2, [[3, 4]] * 2]
    assert nn.Upsample(2, split=True)(x).to_padded().tolist() == [[[1], [2]], [[0], [0]], [[3], [4]]]


def test_reverse():
    x = torch.arange(1, 11).view(2, 5)
    assert nn.SeqReverseSequence(0)(x).tolist() == [[6, 7, 8, 9, 10], [1, 2, 3, 4, 5]]
    nested = Ragged.from_list([[[1, 2], [3]], [], [[4, 5]]])
    assert [nn.SeqReverseSequence(dim)(nested).flat.tolist() for dim in range(3)] == [
        [4, 5, 1, 2, 3],
        [3, 1, 2, 4, 5],
        [2, 1, 3, 5, 4],
    ]


@pytest.mark.parametrize("gated", [False, True])
def test_attention(gated):
    x, reducer = batch((3, 0, 1)), (nn.GatedAttention if gated else nn.Attention)(4, 3)

    def weights(row):
        return reducer.score(reducer.content(row).tanh() * reducer.gate(row).sigmoid() if gated else row).softmax(0)

    assert_close(reducer(x), torch.stack([(weights(row) * row).sum(0) for row in x]))
    assert_close(reducer.weights(x).to_list(), [weights(row)[:, 0] for row in x])


@given(st.lists(st.integers(0, 200), min_size=1, max_size=5), st.integers(1, 4))
def test_top_k_mean(lengths, k):
    x = batch(lengths)
    expected = [row.topk(min(k, len(row)), 0).values.mean(0).nan_to_num() for row in x]
    assert_close(nn.TopKMean(k)(x), torch.stack(expected))


def test_table_modules():
    a, b = torch.tensor([6.0, 1.0]), torch.tensor([2.0, 4.0])
    merges = {
        nn.CAddTable: [8, 5],
        nn.CSubTable: [4, -3],
        nn.CMulTable: [12, 4],
        nn.CDivTable: [3, 0.25],
        nn.CMaxTable: [6, 4],
    }
    assert {kind: kind()({"a": a, "b": b}).tolist() for kind in merges} == merges
    assert nn.FlattenTable()([1, (2, {"c": 3})]) == [1, 2, 3]
    assert nn.NarrowTable(-3, 2)([1, 2, 3, 4]) == [2, 3]
    routed = Sequential(nn.ConcatTable(nn.SelectTable("b"), nn.SelectTable("a")), nn.JoinTable(0))
    assert routed({"a": a, "b": b}).tolist() == [2, 4, 6, 1]
    assert nn.ParallelTable(nn.CAddTable(), nn.CMulTable())({"x": [2, 3], "y": [2, 3]}) == {"x": 5, "y": 6}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MapReduce(Linear(1, 1), "maen"), "did you mean 'mean'"),
        (lambda: nn.TopKMean(0), "k must be 1 or more, got 0"),
        (lambda: nn.Dropout(1.5), "from 0 to 1, got 1.5"),
        (lambda: nn.TransformerEncoder(6, 4), "multiple of 4"),
        (lambda: nn.Conv1d(3, 2, 3)(batch()), r"takes \[rows, steps, 3\]"),
        (lambda: nn.FinalStates()(batch(width=3)), "even"),
        (lambda: nn.NarrowTable(1, 2)([1, 2]), "table of 2"),
        (lambda: nn.JoinTable(-1)([batch(), torch.ones(4, 4)]), "cannot join shapes"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
