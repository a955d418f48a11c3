import pyarrow as pa
import pytest
import torch

from distseq import Ragged

ROWS = [[1, 2], [3, 4], [5, 6]]
AROUND = [[9, 9], *ROWS, [9, 9]]
KINDS = [
    pa.list_(pa.int64()),
    pa.large_list(pa.int64()),
    pa.list_(pa.int64(), 2),
    pa.list_view(pa.int64()),
    pa.large_list_view(pa.int64()),
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_list_layout_gives_the_same_ragged(kind):
    array = pa.array(AROUND, kind)
    for column in array[1:4], pa.chunked_array([array[:2], array[2:2], array[2:]])[1:4]:
        assert [row.tolist() for row in Ragged.from_arrow(column)] == ROWS
    assert Ragged.from_arrow(array[2:3]).to_padded().tolist() == [[3, 4]]
    assert len(Ragged.from_arrow(pa.chunked_array([], kind))) == 0


def test_nested_rows_and_features_round_trip():
    ragged = Ragged(Ragged(torch.randn(5, 2, 3), [2, 0, 3]), [0, 1, 2])
    again = Ragged.from_arrow(ragged.to_arrow()[1:])
    assert again.layouts == ragged[1:].layouts
    assert torch.equal(again.flat, ragged.flat)


def test_values_do_not_alias_the_column():
    column = pa.array(ROWS)
    Ragged.from_arrow(column).values.zero_()
    assert column.to_pylist() == ROWS


@pytest.mark.parametrize(
    ("column", "message"),
    [([[1], None], "nulls"), ([[1, None]], "nulls"), ([["a"]], "holds numbers"), ([1], "list column")],
)
def test_what_a_ragged_cannot_hold_is_refused(column, message):
    with pytest.raises(ValueError, match=message):
        Ragged.from_arrow(pa.array(column))
