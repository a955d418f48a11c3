"""What every public layer and criterion promises."""

import copy
import inspect
import json
import pickle

import pytest
import torch
from torch.nn import CrossEntropyLoss, Embedding, GRUCell, Linear, LSTMCell, Module, MSELoss, RNNCell, Sequential, Tanh
from torch.testing import assert_close

from distseq import Ragged, nn
from distseq.nn.tables import leaves, map_leaves

WIDTH = 4
LENGTHS = [3, 0, 1, 5]


def steps(lengths):
    return Ragged(torch.randn(sum(lengths), WIDTH, dtype=torch.float64), lengths)


def labels(lengths):
    return Ragged(torch.randint(WIDTH, (sum(lengths),)), lengths)


def nested(lengths, inner=steps):
    return Ragged(inner([(2 + n) % 3 for n in range(sum(lengths))]), lengths)


def pair(lengths):
    return [steps(lengths), steps(lengths)]


def vectors(lengths):
    return torch.randn(len(lengths), WIDTH, dtype=torch.float64)


def dense(lengths):
    return torch.randn(len(lengths), 3, WIDTH, dtype=torch.float64)


def dropping():
    return Sequential(Linear(WIDTH, WIDTH), nn.Dropout(0.5), Tanh())


def diamond():
    first, left, right, join = dropping(), nn.GRU(WIDTH, 2), nn.Dropout(0.5), nn.JoinTable(-1)
    dag = nn.DAG().connect(first, left, join).connect(first, right, join).set_label(left, "context")
    return dag.set_input(first).set_output({"joined": join, "inner": [left]})


class DroppingCell(Module):
    def __init__(self):
        super().__init__()
        self.drop, self.cell = nn.Dropout(0.5), LSTMCell(WIDTH, 2)

    def forward(self, x, state):
        return self.cell(self.drop(x), state)


class MaskedMixer(Module):
    def __init__(self, pooled):
        super().__init__()
        self.pooled, self.drop, self.linear = pooled, torch.nn.Dropout(0.5), Linear(WIDTH, 2)

    def forward(self, x, mask):
        y = self.linear(self.drop(x))
        total = (y * mask[..., None]).sum(1)
        return total if self.pooled else y + total[:, None]


def transformer(**options):
    return nn.TransformerEncoder(WIDTH, 2, dim_feedforward=3, activation="gelu", **options)


LAYERS = {
    "Attention": (lambda: nn.Attention(WIDTH, 3), steps),
    "Attention nested": (lambda: nn.Attention(WIDTH, 3), nested),
    "BiSequencer": (lambda: nn.BiSequencer(DroppingCell()), steps),
    "CAddTable": (nn.CAddTable, pair),
    "CDivTable": (nn.CDivTable, pair),
    "CMaxTable": (nn.CMaxTable, pair),
    "CMulTable": (nn.CMulTable, pair),
    "CSubTable": (nn.CSubTable, pair),
    "ConcatTable": (lambda: nn.ConcatTable(dropping(), nn.Reduce("max")), steps),
    "Conv1d": (lambda: nn.Conv1d(WIDTH, 2, 3), steps),
    "Conv1d causal": (lambda: nn.Conv1d(WIDTH, 2, 2, dilation=2, causal=True, bias=False), dense),
    "Conv1d strided": (lambda: nn.Conv1d(WIDTH, 2, 3, stride=2), nested),
    "DAG": (diamond, steps),
    "Dropout": (lambda: nn.Dropout(0.3), nested),
    "Dropout dense": (lambda: nn.Dropout(0.3), dense),
    "FinalStates": (nn.FinalStates, steps),
    "FlattenTable": (nn.FlattenTable, lambda lengths: [pair(lengths), {"a": vectors(lengths)}]),
    "GRU": (lambda: nn.GRU(WIDTH, 2, 2, dropout=0.5), steps),
    "GatedAttention": (lambda: nn.GatedAttention(WIDTH, 3), steps),
    "JoinTable": (lambda: nn.JoinTable(-1), pair),
    "JoinTable steps": (lambda: nn.JoinTable(1), lambda lengths: [steps(lengths), steps(lengths[::-1])]),
    "LSTM": (lambda: nn.LSTM(WIDTH, 2, bidirectional=True), steps),
    "LSTM nested": (lambda: nn.LSTM(WIDTH, 2), nested),
    "MapReduce": (lambda: nn.MapReduce(dropping(), "mean"), steps),
    "MapReduce dense": (lambda: nn.MapReduce(dropping(), nn.Attention(WIDTH, 2)), dense),
    "MapReduce nested": (lambda: nn.MapReduce(nn.MapReduce(dropping(), "max"), "logsumexp"), nested),
    "MapReduce words": (
        lambda: nn.MapReduce(Sequential(Embedding(WIDTH, 2), nn.LSTM(2, 2, bidirectional=True)), nn.FinalStates()),
        lambda lengths: nested(lengths, labels),
    ),
    "MapTable": (lambda: nn.MapTable(dropping()), pair),
    "MapTable merged": (lambda: nn.MapTable(Linear(WIDTH, 2)), lambda lengths: [vectors(lengths) for _ in range(4)]),
    "MapTable unshared": (lambda: nn.MapTable(dropping(), shared=False).resize(2), pair),
    "NarrowTable": (lambda: nn.NarrowTable(1), pair),
    "Padded": (lambda: nn.Padded(MaskedMixer(False)), steps),
    "Padded pooled": (lambda: nn.Padded(MaskedMixer(True), mask="mask", pooled=True), nested),
    "ParallelTable": (lambda: nn.ParallelTable(dropping(), Tanh()), pair),
    **{
        f"Reduce {how}": (lambda how=how: nn.Reduce(how), steps)
        for how in ("sum", "mean", "max", "logsumexp", "first", "last")
    },
    "Repeater": (lambda: nn.Repeater(DroppingCell(), 3), vectors),
    "SelectTable": (lambda: nn.SelectTable(-1), pair),
    "SeqReverseSequence": (lambda: nn.SeqReverseSequence(1), nested),
    "Sequencer": (lambda: nn.Sequencer(DroppingCell()), steps),
    "Sequencer dense": (lambda: nn.Sequencer(RNNCell(WIDTH, 2)), dense),
    "Sequencer nested": (lambda: nn.Sequencer(GRUCell(WIDTH, 2)), nested),
    "Sequencer stateless": (lambda: nn.Sequencer(dropping()), steps),
    "SplitTable": (lambda: nn.SplitTable(-1), steps),
    "TopKMean": (lambda: nn.TopKMean(2), steps),
    "TransformerEncoder": (lambda: transformer(positions="sinusoidal"), steps),
    "TransformerEncoder causal": (lambda: transformer(causal=True, positions="rotary", norm_first=True), nested),
    "TransformerEncoder window": (lambda: transformer(window=2, attention_dropout=0.3), steps),
    "Upsample": (lambda: nn.Upsample(2), nested),
    "Upsample split": (lambda: nn.Upsample(2, split=True), steps),
}


def row_labels(lengths):
    return torch.randint(WIDTH, (len(lengths),))


CRITERIA = {
    "CRF": (lambda: nn.CRF(WIDTH), steps, labels),
    "CTC": (nn.CTC, lambda lengths: Ragged.cat([steps([2 * n for n in lengths])] * 2, -1), labels),
    "LinearCrossEntropy": (lambda: nn.LinearCrossEntropy(WIDTH, WIDTH), steps, labels),
    "ParallelCriterion": (
        lambda: nn.ParallelCriterion({"a": nn.CRF(WIDTH), "b": MSELoss()}, {"a": 1.0, "b": 0.5}),
        lambda lengths: {"a": steps(lengths), "b": vectors(lengths)},
        lambda lengths: {"a": labels(lengths), "b": vectors(lengths)},
    ),
    "RepeaterCriterion": (lambda: nn.RepeaterCriterion(CrossEntropyLoss()), steps, row_labels),
    "RepeaterCriterion average": (lambda: nn.RepeaterCriterion(MSELoss(), True), steps, vectors),
    "SequencerCriterion": (lambda: nn.SequencerCriterion(MSELoss()), steps, steps),
    "SequencerCriterion average": (lambda: nn.SequencerCriterion(CrossEntropyLoss(), True), steps, labels),
}


class Case:
    """A module in float64 with a batch; criteria return their totals and counts."""

    def __init__(self, name, lengths=LENGTHS):
        make, *makers = (LAYERS | CRITERIA)[name]
        self.module, self.is_criterion = make().double(), name in CRITERIA
        self.batch, self.rows = [maker(lengths) for maker in makers], torch.arange(len(lengths))
        self.inputs = [tensor.requires_grad_() for tensor in flats(self.batch[0]) if tensor.is_floating_point()]

    def run(self, rows=None, module=None):
        rows, module = self.rows if rows is None else rows, self.module if module is None else module
        batch = select(self.batch, rows)
        with nn.keyed(module, seed=1, step=2, rows=rows):
            if self.is_criterion:
                return [nn.loss_total(module, *batch), nn.loss_count(module, batch[1])]
            return module(*batch)

    def gradients(self, outputs):
        score = sum((t if self.is_criterion else t.sin()).sum() for t in flats(outputs) if t.requires_grad)
        return torch.autograd.grad(score, [*self.inputs, *self.module.parameters()], materialize_grads=True)

    def convert(self, *args):
        self.module.to(*args)
        self.batch = map_leaves(
            lambda x: x.to(*args) if x.dtype.is_floating_point or args == ("cuda",) else x, self.batch
        )


def flats(value):
    return [leaf.flat if isinstance(leaf, Ragged) else leaf for leaf in leaves(value)]


def select(value, rows):
    return map_leaves(lambda leaf: leaf[rows], value)


def assert_same(actual, expected, **tolerances):
    assert [getattr(leaf, "layouts", None) for leaf in leaves(actual)] == [
        getattr(leaf, "layouts", None) for leaf in leaves(expected)
    ]
    assert_close(flats(actual), flats(expected), **tolerances)


every_module = pytest.mark.parametrize("name", LAYERS | CRITERIA)


def test_every_public_module_is_under_contract():
    public = {name for name in nn.__all__ if inspect.isclass(getattr(nn, name))}
    assert {type(case[0]()).__name__ for case in (LAYERS | CRITERIA).values()} == public


@every_module
@pytest.mark.parametrize("split", [[[0], [1], [2], [3]], [[3, 0], [], [2, 1]]], ids=["alone", "shuffled"])
def test_results_gradients_and_dropout_do_not_depend_on_the_split(name, split):
    case, split = Case(name), [torch.tensor(rows, dtype=torch.int64) for rows in split]
    whole, parts = case.run(), [case.run(rows) for rows in split]
    if case.is_criterion:
        assert_close([sum(values) for values in zip(*parts, strict=True)], whole)
    else:
        assert_same(parts, [select(whole, rows) for rows in split])
    assert_close(case.gradients(parts), case.gradients(whole))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "MapReduce words"])
def test_nan_stays_in_its_row(name):
    case = Case(name)
    expected = case.run(case.rows[:-1])
    for leaf in leaves(case.batch):
        kept = len(flats(leaf[:-1])[0])
        flats(leaf)[0].detach()[kept:] = torch.nan
    assert_same(select(case.run(), case.rows[:-1]), expected)


@every_module
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_that_are_all_empty_give_finite_results(name, dtype):
    case = Case(name, [0, 0])
    case.convert(dtype)
    outputs = case.run()
    assert all(tensor.isfinite().all() for tensor in [*flats(outputs), *case.gradients(outputs)])


@every_module
def test_gradcheck(name):
    case = Case(name)
    # gradcheck perturbs its arguments in place, so the module and the batch see each change.
    arguments = [*case.inputs, *case.module.parameters()]
    assert torch.autograd.gradcheck(lambda *_: tuple(flats(case.run())), arguments, fast_mode=True)


def rebuilt(value):
    """As a saved run rebuilds a model: from JSON and constructors, with new weights."""
    if not isinstance(value, Module):
        if isinstance(value, list | tuple | dict):
            return map_leaves(rebuilt, value)
        return value.detach().clone() if isinstance(value, torch.Tensor) else json.loads(json.dumps(value))
    if isinstance(value, nn.DAG):
        return nn.DAG.from_structure(**rebuilt(value.structure()))
    if type(value).__name__ not in nn.__all__ or not type(value).__module__.startswith("distseq"):
        return copy.deepcopy(value)
    if type(value).__init__ is Module.__init__:
        return type(value)()
    arguments = inspect.signature(type(value)).parameters.values()
    starred = [getattr(value, each.name) for each in arguments if each.kind is each.VAR_POSITIONAL]
    named = {each.name: getattr(value, each.name) for each in arguments if each.kind is not each.VAR_POSITIONAL}
    return type(value)(*rebuilt(starred[0] if starred else []), **rebuilt(named))


@every_module
def test_copies_agree(name):
    case = Case(name)
    expected, built = case.run(), rebuilt(case.module).double()
    built.load_state_dict(case.module.state_dict())
    for twin in built, copy.deepcopy(case.module), pickle.loads(pickle.dumps(case.module)):
        assert not set(twin.parameters()) & set(case.module.parameters())
        assert_same(case.run(module=twin), expected, rtol=0, atol=0)


@every_module
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_lower_precision_agrees_with_float64(name, device, autocast):
    case = Case(name)
    expected = case.run()
    expected_gradients = case.gradients(expected)
    case.convert(torch.float32)
    case.convert(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = case.run()
    gradients = case.gradients(actual)
    loose = {"check_dtype": False, "check_device": False, "rtol": 0.1 if autocast else 1e-4}
    assert_same(actual, expected, atol=0.1 if autocast else 1e-5, **loose)
    assert_close(gradients, expected_gradients, atol=0.3 if autocast else 1e-4, **loose)


@pytest.mark.parametrize("name", LAYERS)
def test_hooks_see_calls_and_change_no_result(name):
    case, called = Case(name), set()
    case.module.eval()
    expected = case.run()
    for module in case.module.modules():
        module.register_forward_hook(lambda module, *_: called.add(module))
    assert_same(case.run(), expected)
    assert called >= {case.module, *(module for module in case.module.modules() if isinstance(module, Linear))}
