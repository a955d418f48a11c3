import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from source_files import column, read

from distseq.data.sources import limits, open_source
from distseq.errors import InputError

WORDS = [["a", "b"], None, ["c", "a"], ["d", "e"]]
LAYOUTS = [
    pa.array(WORDS, pa.large_list(pa.large_string())),
    pa.array(WORDS, pa.list_(pa.string(), 2)),
    pa.array(WORDS, pa.list_view(pa.string())),
    pa.array(WORDS, pa.list_(pa.string_view())),
    pa.array(WORDS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
    pa.chunked_array([pa.array([["z"], *WORDS])[1:3], pa.array(WORDS)[:0], pa.array(WORDS)[2:]]),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout.type))
def test_every_layout_is_the_plain_list(layout):
    source, plain = open_source(pa.table({"x": layout})), open_source({"x": WORDS})
    assert source.schema.types == [pa.list_(pa.string())]
    assert column(source, "x") == WORDS
    assert source.pieces[0].digest() == plain.pieces[0].digest()


def test_tensor_columns_keep_their_axes():
    values = np.arange(24.0).reshape(2, 3, 4)
    for array in (values, values.transpose(0, 2, 1)):
        assert column(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(array)}), "x") == array.tolist()


def test_lists_arrays_and_tensors():
    steps = [torch.ones(2, 3, requires_grad=True), torch.zeros(0, 3), torch.ones(1, 3, dtype=torch.bfloat16)]
    expected = [step.tolist() for step in steps]
    assert column({"x": steps}, "x") == expected
    assert column([{"x": np.array(step)} for step in expected], "x") == expected
    assert column({"x": [[step] for step in steps]}, "x") == [[step] for step in expected]
    assert read({"x": torch.eye(2), "y": [torch.tensor(3), torch.tensor(4)]})[1] == {"x": [0, 1], "y": 4}
    assert read([{"a": ("NA",)}, {"b": 2}]) == [{"a": ["NA"], "b": None}, {"a": None, "b": 2}]


@given(st.lists(st.none() | st.lists(st.none() | st.lists(st.none() | st.text(max_size=2))), min_size=1, max_size=5))
def test_nested_lists_come_back_as_they_are(rows):
    assert column({"x": rows}, "x") == rows


def test_a_pandas_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [np.ones((1, 2)), np.nan], "y": pandas.Categorical(["NA", "b"]), 0: ["p", "q"]})
    assert read(frame[::-1]) == [{"x": None, "y": "b", "0": "q"}, {"x": [[1, 1]], "y": "NA", "0": "p"}]
    assert column(frame.set_index("y"), "y") == ["NA", "b"]


def test_a_hugging_face_dataset_keeps_its_order_and_names_its_classes():
    datasets = pytest.importorskip("datasets")
    names = datasets.ClassLabel(names=["O", "PER"])
    features = datasets.Features({"tags": datasets.Sequence(names), "label": names})
    dataset = datasets.Dataset.from_dict({"tags": [[0], [1, 0], []], "label": [0, 1, -1]}, features)
    assert read(dataset.select([2, 1])) == [{"tags": [], "label": None}, {"tags": ["PER", "O"], "label": "PER"}]
    with pytest.raises(InputError, match=r"pass one, as in data\['train'\]"):
        open_source(datasets.DatasetDict({"train": dataset}))


def test_a_piece_carries_only_its_own_rows(monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 8_000)
    piece = open_source({"x": np.arange(10_000)}).pieces[3]
    sent = pickle.dumps(piece)
    assert len(sent) < 10_000
    assert pickle.loads(sent).digest() == piece.digest()
    assert (next(pickle.loads(sent).tables())["x"][5].as_py(), piece.locate(5)) == (3005, "the dict, index 3005")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no rows"),
        ({"x": []}, "has no rows"),
        ([[1, 2]], "index 0: expected a dict"),
        ({"x": [1], "y": [1, 2]}, "'y' has 2 rows, 'x' has 1"),
        ({"x": "text"}, "expected a value for each row"),
        ({"x": [["a"], ["b"], "c d"]}, "index 2, column 'x'"),
        ({"x": [[1], ["b"]]}, "index 1, column 'x'"),
        ({"x": [object()]}, "index 0, column 'x'"),
        ({"x": np.ones([1] * 20)}, "limit of 16 levels"),
        (3, "cannot read the int"),
    ],
)
def test_faults(data, message):
    with pytest.raises(InputError, match=message):
        open_source(data)
