from collections import namedtuple

import pytest
import torch
from torch.nn import BatchNorm1d, Embedding, Identity, LayerNorm, Linear, ReLU, Sequential, Softmax, Tanh
from torch.profiler import profile
from torch.testing import assert_close

from distseq import Ragged, nn


def test_reference_any_length_and_one_set_of_weights():
    linear = Linear(2, 1)
    mapped = nn.MapTable(linear)
    for length in 3, 4, 2:
        outputs = mapped([torch.ones(2)] * length)
        assert len(outputs) == length
        sum(outputs).backward()
    assert list(mapped.parameters()) == list(linear.parameters())
    assert linear.weight.grad.tolist() == [[9, 9]]


def test_table_types_survive():
    Point = namedtuple("Point", "x y")
    for table in [], [1], (1, [2]), {"b": 1, "a": 2}, Point(1, 2):
        result = nn.MapTable(Identity())(table)
        assert (result, type(result)) == (table, type(table))


@pytest.mark.parametrize("shapes", [[(2, 3), (4, 3), (2, 3), (3, 3)], [(2, 3)] * 4, [(3,)] * 4])
@pytest.mark.parametrize(
    "module",
    [
        Sequential(Linear(3, 3), Tanh()),
        Sequential(Linear(3, 3), Softmax(0)),
        Sequential(torch.nn.Unflatten(-1, (3, 1)), torch.nn.Flatten(0, -2), BatchNorm1d(1)),
        LayerNorm(3),
    ],
)
def test_merging_never_changes_a_result(module, shapes):
    table = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = nn.MapTable(module)(table), [module(entry) for entry in table]
    assert_close(*results)
    leaves = [*table, *module.parameters()]
    assert_close(
        *(torch.autograd.grad(torch.cat(result).sin().sum(), leaves) for result in results), atol=1e-4, rtol=1e-4
    )


def test_small_entries_share_one_call_and_can_be_changed_in_place():
    with profile() as trace:
        outputs = nn.MapTable(Linear(3, 3))([torch.ones(2, 3)] * 8)
    assert sum(event.name == "aten::linear" for event in trace.events()) == 1
    assert ReLU(inplace=True)(outputs[0]).min() >= 0


def test_unshared_copies_load_and_follow_their_keys():
    mapped, table = nn.MapTable(Linear(1, 1), shared=False), {"a": torch.ones(1), "b": torch.ones(1)}
    mapped(table)
    torch.nn.init.zeros_(mapped.copies[0].weight)
    loaded = nn.MapTable(Linear(1, 1), shared=False)
    loaded.load_state_dict(mapped.state_dict())
    assert loaded(dict(reversed(table.items()))) == mapped(table)
    assert mapped(table)["a"] != mapped(table)["b"]
    with nn.keyed(mapped, seed=0, step=0, rows=torch.arange(1)), pytest.raises(ValueError, match=r"resize\(3\)"):
        mapped([torch.ones(1)] * 3)


def test_dense_input_and_a_reducer_that_picks_its_own_axis():
    x, mapper = torch.randn(2, 3, 4), Linear(4, 5)
    assert_close(nn.MapReduce(mapper, "max")(x), mapper(x).amax(1))
    assert_close(nn.MapReduce(mapper, Softmax(1))(x), mapper(x).softmax(1))
    assert_close(nn.MapReduce(nn.CMulTable(), "sum")([x, x]), (x * x).sum(1))


def test_hierarchy_equals_loops():
    documents, mapper = [[torch.randn(2, 3), torch.randn(4, 3)], [torch.randn(1, 3)]], Linear(3, 2)
    expected = [torch.stack([mapper(words).mean(0) for words in document]).amax(0) for document in documents]
    assert_close(nn.MapReduce(nn.MapReduce(mapper, "mean"), "max")(Ragged.from_list(documents)), torch.stack(expected))


def test_entries_of_a_table_must_line_up():
    with pytest.raises(ValueError, match="same number of elements"):
        nn.MapReduce(nn.CAddTable())([Ragged(torch.ones(3), [1, 2]), Ragged(torch.ones(3), [2, 1])])


def sentences():
    words = [[1, 2], [2, 1], [], [1, 2, 0], [1]]
    return Ragged.from_list([[words[word] for word in torch.randint(5, (n,))] for n in (30, 0, 20)])


def characters_embedded(model, batch):
    with profile(record_shapes=True) as trace:
        output = model(batch)
    return output, next(event.input_shapes[1][0] for event in trace.events() if event.name == "aten::embedding")


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("outside", [None, "mean"])
def test_each_distinct_word_is_mapped_once(inside, outside):
    mapper = Sequential(Embedding(3, 2), nn.LSTM(2, 2, bidirectional=True), *[nn.FinalStates()] * inside)
    model, batch = nn.MapReduce(mapper, outside), sentences()
    merged, few = characters_embedded(model, batch)
    mapper.register_forward_hook(lambda *_: None)
    plain, many = characters_embedded(model, batch)
    assert (few, many, merged.shape) == (8, len(batch.flat), plain.shape)
    results = [getattr(output, "flat", output) for output in (merged, plain)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.sin().sum(), [*model.parameters()]) for result in results))


@pytest.mark.parametrize(
    "mapper",
    [
        Sequential(Embedding(3, 2), nn.Dropout(0.5)),
        Sequential(Embedding(3, 2), nn.GRU(2, 2, 2, dropout=0.5)),
        Sequential(Embedding(3, 2), nn.MapReduce(BatchNorm1d(2))),
        Embedding(3, 2, scale_grad_by_freq=True),
        type("Subclass", (Embedding,), {})(3, 2),
    ],
)
def test_repeats_are_kept_where_they_could_matter(mapper):
    batch = sentences()
    assert characters_embedded(nn.MapReduce(mapper, "sum"), batch)[1] == len(batch.flat)


def test_elements_carry_no_state():
    model = Sequential(nn.MapReduce(Sequential(Embedding(3, 2), nn.GRU(2, 2)), "last"), nn.GRU(2, 2))
    with nn.carried(model, {}) as states:
        model(sentences())
    assert [len(state) for state in states.values()] == [3]
