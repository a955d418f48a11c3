import json
import unicodedata
from collections import Counter
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pytest
from corpora import columns_of, corpus_of
from hypothesis import given
from hypothesis import strategies as st

from distseq import Columns, InputError
from distseq.data import encoding
from distseq.data.columns import with_unseen
from distseq.data.encoding import Batch, Encoder
from distseq.data.nested import BadRow
from distseq.data.sources import limits

words = st.text("abAé\u0301日 \t0", max_size=4)
documents = st.lists(st.lists(st.lists(words, max_size=3), max_size=3), min_size=1, max_size=5).filter(
    lambda rows: any(sentence for row in rows for sentence in row)
)


def encoded(field, **columns):
    return field.encode(pa.table(columns)).to_arrow().to_pylist()


def round_trip(field, **columns):
    values = field.encode(pa.table(columns))
    return field.decode(values.lengths, np.asarray(values.leaves)).to_pylist()


def each(function, rows):
    return [each(function, row) for row in rows] if isinstance(rows, list) else function(rows)


def composed(text):
    return unicodedata.normalize("NFC", text)


@given(documents)
def test_tokens_words_and_characters_decode_to_what_was_encoded(rows):
    columns = columns_of({"text": rows})
    assert round_trip(columns.tokens("text"), text=rows) == each(composed, rows)
    assert round_trip(columns.characters("text"), text=rows) == each(lambda text: list(composed(text)), rows)
    split = columns.tokens("text", split="words", lowercase=True)
    assert round_trip(split, text=rows) == each(lambda text: composed(text).lower().split(), rows)
    assert split.depth == 3


@given(st.lists(st.lists(st.sampled_from("abcdefg")), min_size=1).filter(any), st.integers(1, 3), st.integers(1, 9))
def test_the_vocabulary_ranks_by_count_however_the_data_is_cut(rows, min_count, max_size):
    counts = Counter(word for row in rows for word in row)
    ranked = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "PIECE_BYTES", 60)
        patch.setattr(limits, "TABLE_BYTES", 20)
        field = columns_of({"text": rows}).tokens("text", min_count=min_count, max_size=max_size)
    assert field.vocabulary == ("<unk>", *ranked)[:max_size]
    assert field.tokens == counts.total()
    assert encoded(field, text=[["never seen"]]) == [[0]]


def test_a_shifted_field_is_the_same_tokens_one_step_later():
    text = ["a a b", "", "b"]
    field = columns_of({"text": text}).tokens("text", split="words", end=True)
    assert (field.vocabulary, field.tokens) == (("<unk>", "<eos>", "a", "b"), 7)
    assert encoded(field, text=text) == [[2, 2, 3, 1], [1], [3, 1]]
    assert encoded(field.shifted(), text=text) == [[1, 2, 2, 3], [1], [1, 3]]


@pytest.mark.parametrize("labels", [[10, 9, -1], [0.5, 10.0, 2.0], [True, False], ["007", "7", "NA"]])
def test_labels_are_sorted_and_come_back_in_their_own_type(labels):
    field = columns_of({"label": labels}).labels("label")
    assert encoded(field, label=sorted(labels)) == list(range(len(labels)))
    assert [(type(label), label) for label in round_trip(field, label=labels)] == [(type(x), x) for x in labels]


def test_ignored_and_unseen_labels():
    columns = columns_of({"numbers": [[3, -100, 5]], "names": [["x", "_", "y"]]})
    assert encoded(columns.labels("numbers"), numbers=[[5, -100]]) == [[1, -100]]
    names = columns.labels("names", ignore="_")
    with pytest.raises(BadRow, match="'z' is not in the training data"):
        encoded(names, names=[["z"]])
    extended = with_unseen(names, corpus_of({"names": [["z", "_", "x"]]}))
    assert (len(extended), encoded(extended, names=[["z", "_", "x"]])) == (2, [[2, -100, 0]])


def test_transitions_include_the_edges_of_rows_but_no_ignored_step():
    columns = columns_of({"tags": [["B", "I"], ["I", "_", "B"]]})
    assert columns.transitions(columns.labels("tags", ignore="_")) == [[0, 1], [0, 2], [1, 2], [2, 0], [2, 1]]


@given(st.lists(st.lists(st.integers(-50, 50), max_size=4), min_size=1).filter(any), st.sampled_from([0, 1.7e9]))
def test_floats_are_standardised_even_far_from_zero(rows, offset):
    rows = each(lambda number: number + float(offset), rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "PIECE_BYTES", 60)
        field = columns_of({"x": rows}).floats("x")
    numbers = np.concatenate(rows)
    np.testing.assert_allclose([*field.mean, *field.scale], [numbers.mean(), numbers.std() or 1], 1e-5, 1e-9)
    values = field.encode(pa.table({"x": rows}))
    np.testing.assert_allclose(field.decode(values.lengths, field.matrix(values)).flatten(), numbers, 0, 1e-4)


def test_floats_join_vectors_and_single_numbers():
    data = {"vector": [[[1.0, 2.0], [3.0, 4.0]], []], "extra": [[5, 6], []]}
    field = columns_of(data).floats(["vector", "extra"], scale=False)
    assert (len(field), field.depth) == (3, 1)
    assert encoded(field, **data) == [[[1, 2, 5], [3, 4, 6]], []]
    assert encoded(field, vector=[[]], extra=[[]]) == [[]]


@pytest.mark.parametrize(
    ("values", "ask", "problem"),
    [
        ([["a"], None], "tokens", "a value is missing"),
        ([[["a"], []], [[], ["b", None]]], "tokens", "a value is missing"),
        ([1.0, float("nan")], "labels", "a value is NaN"),
        (["yes", ""], "labels", "a label is missing"),
        ([[1.0, 2.0], [float("inf")]], "floats", "inf is not a finite number"),
        (["1.5", "n/a"], "floats", "'n/a' is not a number"),
        ([[[1.0, 2.0], [3.0, 4.0]], [[5.0]]], "floats", "a vector has 1 numbers, not 2"),
        ([[1, 2], [-3]], "ids", "id -3 is outside"),
    ],
)
def test_a_bad_value_is_refused_with_its_row_and_column(values, ask, problem):
    with pytest.raises(InputError, match=f"index 1, column 'x': {problem}"):
        getattr(columns_of({"x": values}), ask)("x")


def test_later_data_must_fit_the_field():
    columns = columns_of({"x": [[1, 2]], "label": [["a", "a"]]})
    for field, data, problem in [
        (columns.ids("x"), {"x": [[3]]}, "id 3 is outside 0 to 2"),
        (columns.floats("x"), {"x": [[1e300]]}, "too large for 32-bit floats"),
        (columns.tokens("x"), {"x": [1]}, "has 0 levels of lists, but had 1"),
        (columns.labels("label", per_row=True), {"label": [["a", "b"]]}, "'b' differs from the row's first"),
    ]:
        with pytest.raises(BadRow, match=problem):
            encoded(field, **data)


def test_stored_answers_give_the_same_fields_without_the_data():
    def ask(columns):
        fields = [columns.tokens("a"), columns.labels("a"), columns.ids("a"), columns.floats("b")]
        return columns.names, columns.usual, columns.kind("b"), columns.depth("b"), fields

    columns = columns_of({"a": [[1, 2]], "b": [[[0.1, 0.2], [0.3, 0.7]]]})
    asked = ask(columns)
    stored = Columns(None, json.loads(json.dumps(columns.answers)))
    assert ask(stored) == asked
    assert all(field.attributes == asdict(field) for field in asked[-1])
    with pytest.raises(InputError, match="which it did not when the run was trained"):
        stored.characters("a")


def test_the_encoder_checks_lengths_and_counts_the_first_input(monkeypatch):
    good = {"words": [["ab", "c"], [], ["d"]], "tags": [["x", "y"], [], ["x"]]}
    columns, bad = columns_of(good), pa.table(good | {"tags": [["x", "y"], [], ["x", "y"]]})
    inputs, targets = (columns.characters("words"),), (columns.labels("tags"),)
    assert Encoder(inputs, targets)(pa.table(good))["size"].to_pylist() == [3, 0, 1]
    assert len(Encoder(inputs, targets, aligned=False)(bad)) == 3
    with pytest.raises(BadRow) as refusal:
        Encoder(inputs, targets)(bad)
    assert refusal.value.args == (2, "tags", "has 2 steps, but 'words' has 1")
    with pytest.raises(BadRow, match="has 2 steps, but 'words' has 1"):
        Encoder(inputs + targets, in_step=(targets + inputs,))(bad)
    monkeypatch.setattr(encoding, "MAX_ROW_TOKENS", 2)
    with pytest.raises(BadRow, match="the row has over 2 tokens"):
        Encoder(inputs, targets)(pa.table(good))


@given(documents, st.data())
def test_batches_gathered_together_equal_those_gathered_alone(rows, data):
    table = pa.table({"text": rows, "weight": np.arange(len(rows), dtype=float)})
    columns = columns_of(table)
    encoder = Encoder((columns.characters("text"),), (columns.floats("weight"),))
    batch = Batch.from_table(encoder(table), np.arange(len(rows)))
    chosen = data.draw(st.lists(st.lists(st.integers(0, len(rows) - 1)), min_size=1, max_size=4))
    chosen = [np.array(places, np.int64) for places in chosen]
    for together, places in zip(batch.batches(chosen), chosen, strict=True):
        alone = batch[places]
        assert (together.rows.tolist(), together.sizes.tolist()) == (alone.rows.tolist(), alone.sizes.tolist())
        assert together.values[0].to_arrow() == alone.values[0].to_arrow()
        assert together.values[1].equal(alone.values[1])
