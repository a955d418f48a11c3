import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from distseq import Ragged

rows = st.lists(st.integers(0, 99), max_size=4)
flat_lists = st.lists(rows, max_size=5)
nested_lists = st.lists(flat_lists, max_size=4)


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor) else [plain(row) for row in value]


def features(lengths=(2, 0, 3)):
    return Ragged(torch.randn(sum(lengths), 4), lengths)


@given(flat_lists | nested_lists)
def test_lists_round_trip(lists):
    ragged = Ragged.from_list(lists)
    assert len(ragged) == len(lists)
    for twin in ragged.to_list(), ragged, copy.deepcopy(ragged), pickle.loads(pickle.dumps(ragged)):
        assert plain(twin) == lists


def test_from_list_keeps_features_and_dtype_beside_empty_rows():
    ragged = Ragged.from_list(
        [[torch.ones(2, 3, dtype=torch.float64), []], [], [torch.ones(0, 3, dtype=torch.float64)]]
    )
    assert (ragged.shape, ragged.dtype, ragged.values.lengths.tolist()) == (
        (3, None, None, 3),
        torch.float64,
        [2, 0, 0],
    )
    assert Ragged.from_list([torch.ones(0, 3)] * 2).shape == (2, None, 3)


@given(flat_lists | nested_lists, st.data())
def test_indexing_is_that_of_a_list(lists, data):
    ragged, part = Ragged.from_list(lists), data.draw(st.slices(len(lists)))
    assert plain(ragged[part]) == lists[part]
    mask = data.draw(st.lists(st.booleans(), min_size=len(lists), max_size=len(lists)))
    assert plain(ragged[torch.tensor(mask, dtype=torch.bool)]) == [
        row for row, keep in zip(lists, mask, strict=True) if keep
    ]
    if lists:
        chosen = data.draw(st.lists(st.integers(-len(lists), len(lists) - 1), max_size=6))
        assert plain(ragged[chosen]) == [plain(ragged[row]) for row in chosen] == [lists[row] for row in chosen]
    with pytest.raises(IndexError):
        ragged[len(lists)]


@given(flat_lists)
def test_padding_round_trips(lists):
    ragged, longest = Ragged.from_list(lists), max(map(len, lists), default=0)
    padded = ragged.to_padded(-1)
    assert padded.tolist() == [row + [-1] * (longest - len(row)) for row in lists]
    assert plain(Ragged.from_padded(padded, ragged.lengths)) == lists


def test_nested_padding():
    assert Ragged.from_list([[[1], [2, 3]], [[4]]]).to_padded().tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]


def test_torch_containers_round_trip():
    ragged = features((2, 1, 3))
    assert plain(Ragged.from_packed(ragged.to_packed())) == plain(ragged)
    assert plain(Ragged.from_nested(ragged.to_nested())) == plain(ragged)
    with pytest.raises(ValueError, match="empty rows"):
        features().to_packed()


def test_cat_on_every_axis():
    a, b = Ragged.from_list([[[1], [2, 3]], [[4]]]), Ragged.from_list([[[5], []], [[6, 7]]])
    assert plain(Ragged.cat([a, b])) == plain(a) + plain(b)
    assert plain(Ragged.cat([a, b], 1)) == [[[1], [2, 3], [5], []], [[4], [6, 7]]]
    assert plain(Ragged.cat([a, b], -1)) == [[[1, 5], [2, 3]], [[4, 6, 7]]]
    assert Ragged.cat([features(), features()], 2).shape == (3, None, 8)
    with pytest.raises(ValueError, match="different lengths"):
        Ragged.cat([features(), features((3, 0, 2))], 2)


@pytest.mark.parametrize(
    "function",
    [
        torch.nn.Linear(4, 2),
        torch.nn.LayerNorm(4),
        torch.nn.RMSNorm(4),
        torch.nn.GELU(),
        torch.nn.PReLU(),
        torch.nn.Threshold(0.5, 0),
        torch.nn.LogSoftmax(-1),
        torch.nn.GLU(),
        lambda x: F.normalize(x, dim=-1),
        lambda x: 1 - x * torch.arange(4) / 2 + x**2,
        lambda x: torch.arange(4) * x,
        lambda x: torch.cat([x, -x], -1),
        lambda x: x.argmax(-1),
    ],
)
def test_stock_per_step_functions_apply(function):
    ragged = features()
    assert_close(function(ragged).to_list(), [function(row) for row in ragged])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.softmax(x, 1), "feature axis"),
        (lambda x: torch.sum(x, 0), "feature axis"),
        (lambda x: torch.cumsum(x, 1), "may mix steps or rows"),
        (lambda x: F.layer_norm(x, (5, 4)), "feature axes only"),
        (lambda x: x + torch.ones(5, 4), "feature axes only"),
        (lambda x: x + features((3, 0, 2)), "different lengths"),
        (lambda x: x[:, 0], "rows alone"),
    ],
)
def test_functions_that_would_mix_rows_are_refused(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(features())


@pytest.mark.parametrize("lengths", [[2, 2], [4, -1], [1.5, 1.5], [[3]]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(ValueError, match="lengths"):
        Ragged(torch.ones(3), lengths)
    with pytest.raises(ValueError, match="lengths"):
        Ragged.from_padded(torch.ones(2, 1), lengths)


def test_lengths_are_not_shared_with_the_caller():
    lengths = torch.tensor([1, 2])
    ragged = Ragged(torch.ones(3), lengths)
    lengths += 5
    assert ragged.lengths.tolist() == [1, 2]


def test_is_a_pytree_whose_lengths_stay_on_the_host():
    moved = pytree.tree_map(lambda tensor: tensor.to("meta"), {"a": features()})["a"]
    assert (moved.device.type, moved.lengths.tolist()) == ("meta", [2, 0, 3])
    assert features().to(torch.float64).lengths.dtype == torch.int64


def test_indices_first_made_in_inference_mode_serve_a_backward_pass():
    ragged, table = features(), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        assert ragged.layout.positions.tolist() == [0, 1, 0, 1, 2]
    table[ragged.layout.positions].sum().backward()
    assert table.grad.tolist() == [2, 2, 1]


def test_repr():
    assert repr(Ragged.from_list([[1, 2], []])) == "Ragged(shape=[2, *], lengths=[2, 0],\n  values=tensor([1, 2]))"


def test_comparisons_are_made_at_each_step():
    x, y = Ragged.from_list([[1, 2], [3]]), Ragged.from_list([[1, 5], [0]])
    assert (x == y).flat.tolist() == [True, False, False]
    assert (x != 2).flat.tolist() == [True, False, True]
    assert (x > y).flat.tolist() == [False, False, True]
    assert x not in (None, "text") and x in {x}
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(x == y)
    with pytest.raises(AttributeError, match=r"r\.flat\.abs"):
        x.abs()
