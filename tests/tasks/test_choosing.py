"""What the tagger and the classifier infer from the columns."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distseq
from distseq import InputError, nn
from distseq.nn.tables import leaves
from distseq.tasks.defaults import run_defaults

WORDS, TAGS, NUMBERS = ["a", "b"], ["X", "Y"], [0.5, 1.5]


def task_for(name, rows, **options):
    """The task, once its model has run on the rows."""
    task, loader = distseq.prepare(name, train=[rows] * 2 if isinstance(rows, dict) else rows, **options)
    batch = next(iter(loader.sweep()))
    assert nn.loss_total(task.criterion, task.model(task.inputs_of(batch)), task.targets_of(batch)).isfinite()
    return task


def inputs_of(task):
    return [(*field.columns, getattr(field, "split", "floats")) for field in leaves(task.inputs)]


@pytest.mark.parametrize(
    ("name", "row", "options", "inputs"),
    [
        (
            "tagger",
            {"id": 1, "Tokens": WORDS, "pos": TAGS, "Tags": TAGS},
            {},
            [("Tokens", None), ("Tokens", "characters")],
        ),
        ("tagger", {"a": WORDS, "b": TAGS}, {"input": "a", "characters": False}, [("a", None)]),
        ("tagger", {"text": "a b", "tags": "X Y"}, {}, [("text", "words")]),
        ("tagger", {"text": "ab", "tags": TAGS}, {"split": "characters"}, [("text", "characters")]),
        ("tagger", {"items": [7, 2**40], "label": [0, 1]}, {}, [("items", None)]),
        ("tagger", {"level": [7, -2], "label": [0, 1]}, {}, [("level", "floats")]),
        ("tagger", {"level": [7, 2], "label": [0, 1]}, {"numeric": "level"}, [("level", "floats")]),
        ("tagger", {"time": NUMBERS, "x": NUMBERS, "y": NUMBERS, "label": TAGS}, {}, [("x", "y", "floats")]),
        ("tagger", {"sentences": ["a b c", "d e"], "label": TAGS}, {}, [("sentences", "words")]),
        ("tagger", {"tokens": [WORDS, WORDS], "label": TAGS}, {}, [("tokens", None), ("tokens", "characters")]),
        ("tagger", {"tokens": [WORDS], "label": [TAGS]}, {}, [("tokens", None), ("tokens", "characters")]),
        ("classifier", {"review": "so very good", "label": "pos"}, {}, [("review", "words")]),
        ("classifier", {"name": "Okafor", "label": "ng"}, {}, [("name", "characters")]),
        ("classifier", {"sentences": ["a b", "c d e"], "label": 1}, {}, [("sentences", "words")]),
        ("classifier", {"signal": NUMBERS, "speaker": "ann"}, {}, [("signal", "floats")]),
        (
            "classifier",
            {"molecule": "m1", "conformation": WORDS, "features": [[1, -2], [3, 4]], "label": [1.0, 1.0]},
            {"encoder": "bag"},
            [("features", "floats")],
        ),
        (
            "classifier",
            {"age": 0.5, "city": "Oslo", "title": "a b c", "item": [4, 5], "price": NUMBERS, "label": True},
            {"input": ["age", "city", "title", "item", "price"]},
            [("title", "words"), ("item", None), ("item", "price", "floats"), ("city", None), ("age", "floats")],
        ),
    ],
)
def test_inputs_follow_from_names_and_types(name, row, options, inputs):
    assert inputs_of(task_for(name, row, **options)) == inputs


@pytest.mark.parametrize(
    ("name", "rows", "options", "message"),
    [
        ("tagger", {"a": WORDS, "b": TAGS}, {}, "pass --target .*'a', 'b'"),
        ("tagger", {"a": WORDS, "b": WORDS, "tags": TAGS}, {}, "pass --input .*'a', 'b'"),
        ("tagger", {"tokens": WORDS, "label": 1}, {}, "use the classifier"),
        ("tagger", {"tokens": WORDS, "age": 0.5, "tags": TAGS}, {"input": ["tokens", "age"]}, "'age' has no value"),
        ("tagger", {"tokens": WORDS, "tags": TAGS}, {"input": ["tokens", "TAGS"]}, "is the target"),
        ("tagger", {"tokens": WORDS, "tags": TAGS}, {"numeric": "level"}, "not among the inputs"),
        ("tagger", {"tokens": WORDS, "tags": TAGS}, {"dropout": 1.0}, "below 1"),
        ("tagger", {"tokens": WORDS, "target": NUMBERS}, {"crf": True}, "--crf needs labels"),
        ("classifier", {"user": "ann", "x": NUMBERS, "activity": ["run", "run"]}, {}, "pass --target"),
        ("classifier", {"x": 0.5, "label": 1}, {"input": "x"}, "pass --group-by"),
        ("classifier", {"x": NUMBERS, "label": TAGS}, {}, "one value for the row"),
        ("classifier", [{"x": NUMBERS, "label": 7 * row} for row in range(30)], {}, "pass --regression"),
    ],
)
def test_what_is_unclear_is_refused_with_its_flag(name, rows, options, message):
    with pytest.raises(InputError, match=message):
        task_for(name, rows, **options)


@pytest.mark.parametrize(
    ("values", "options", "kind"),
    [
        ([0.0, 1.0], {}, distseq.Labels),
        ([0.0, 1.5], {}, distseq.Floats),
        ([1, 5], {"regression": True}, distseq.Floats),
        ([*range(30)] * 5, {}, distseq.Labels),
        (range(30), {"regression": False}, distseq.Labels),
    ],
)
def test_whole_numbers_are_classes(values, options, kind):
    assert type(task_for("classifier", [{"x": NUMBERS, "label": v} for v in values], **options).targets) is kind


@pytest.mark.parametrize(
    ("tags", "metrics"),
    [
        (["B-PER", "O"], ["f1", "accuracy"]),
        (["I-PER", "O"], ["f1", "accuracy"]),
        (["B", "I"], ["f1", "accuracy"]),
        (["B-PER", "NOUN"], ["accuracy"]),
        (["S", "E"], ["accuracy"]),
        (NUMBERS, ["mean_error"]),
    ],
)
def test_span_tags_are_scored_by_f1(tags, metrics):
    assert list(task_for("tagger", {"tokens": WORDS, "tags": tags}).metrics) == metrics


@pytest.mark.parametrize("opening", ["B-PER", "I-PER"], ids=["IOB2", "IOB1"])
def test_a_span_may_open_with_i_only_if_it_does_in_the_data(opening):
    task = task_for("tagger", {"tokens": WORDS * 2, "tags": ["O", opening, "I-PER", "B-PER"]})
    assert task.targets.vocabulary == ("B-PER", "I-PER", "O")
    [[tag]] = task.predictions(distseq.Ragged.from_list([torch.tensor([[5.0, 9.0, 0.0]])]))
    assert task.targets.vocabulary[tag] == opening


def test_very_many_tags_get_no_crf():
    row = {"tokens": WORDS * 51, "tags": [f"t{tag}" for tag in range(102)]}
    assert isinstance(task_for("tagger", row).criterion, torch.nn.CrossEntropyLoss)


@given(st.integers(1, 10**7), st.integers(1, 10**4))
def test_more_data_never_gets_more_epochs_and_a_step_holds_several_rows(rows, length):
    small, large = run_defaults(rows * length, rows=rows), run_defaults(10 * rows * length, rows=10 * rows)
    assert 1 <= large["epochs"] <= small["epochs"] <= 60
    assert small["batch_tokens"] >= min(rows // 4, 16) * length


@pytest.mark.parametrize(("name", "label"), [("tagger", TAGS), ("classifier", "X")])
def test_inputs_that_run_in_step_must_do_so_in_every_row(tmp_path, name, label):
    row = {"tokens": WORDS, "level": NUMBERS, "label": label}
    options = {"input": ["tokens", "level"], "hidden": 4, "max_steps": 1, "workers": 0, "quiet": True}
    model = distseq.load(distseq.train(name, train=[row] * 2, run=tmp_path, **options))
    with pytest.raises(InputError, match=r"1.*'tokens'.*has 2 steps, but 'level' has 1"):
        model.predict([row, row | {"level": [0.5]}])
