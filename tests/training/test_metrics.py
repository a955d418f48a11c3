import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score

from distseq import Accuracy, ErrorRate, Floats, InputError, Labels, Mean, MeanError, Perplexity, Ragged, SpanF1
from distseq.training.metrics import Scored


def ids(rows):
    return Ragged(torch.tensor([step for row in rows for step in row], dtype=torch.int64), [len(row) for row in rows])


def score(metric, *batches, field=None):
    scored = [Scored(found, target, field, torch.zeros(1), lambda found=found: found) for target, found in batches]
    return metric.value([float(sum(numbers)) for numbers in zip(*map(metric.tally, scored), strict=True)])


def span_f1(gold, found, cut=0):
    seen = sorted({tag for row in found for tag in row} | {"O"})
    unseen = sorted({tag for row in gold for tag in row} - {*seen, None})
    field = Labels(columns=("tags",), vocabulary=tuple(seen), unseen=tuple(unseen))
    gold, found = ([[field.names.index(tag) if tag else -100 for tag in row] for row in rows] for rows in (gold, found))
    return score(SpanF1(), (ids(gold[:cut]), ids(found[:cut])), (ids(gold[cut:]), ids(found[cut:])), field=field)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@given(data=st.data())
def test_span_f1_equals_seqeval_on_any_tags_in_any_batches(prefixes, data):
    tags = st.sampled_from(
        ["O", *(f"{prefix}{kind}" for prefix in prefixes for kind in ("-PER", "-creative-work", ""))]
    )
    step = st.one_of(tags.map(lambda tag: (tag, tag)), st.tuples(st.none() | tags, tags))
    rows = data.draw(st.lists(st.lists(step, max_size=8), min_size=1, max_size=4))
    gold, found = ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
    real = ([[pair[side] for pair in row if pair[0]] for row in rows] for side in (0, 1))
    assert span_f1(gold, found, data.draw(st.integers(0, 4))) == pytest.approx(f1_score(*real, zero_division=0))


@pytest.mark.parametrize(
    ("gold", "found", "expected"),
    [
        ([["I-A", "I-A", "B-A", "O"]], [["B-A", "I-A", "B-A", "I-A"]], 0.5),
        ([["I-A"], ["I-A"]], [["B-A"], ["B-A"]], 1.0),
        ([["B-A", None, "I-A"]], [["B-A", "O", "I-A"]], 1.0),
        ([["B-NEW", "B-A"]], [["O", "B-A"]], 2 / 3),
        ([["B-A", "L-A", "U-A"]], [["B-A", "E-A", "S-A"]], 1.0),
        ([["ORG", "ORG", "O", "LOC"]], [["B-ORG", "I-ORG", "O", "B-LOC"]], 1.0),
    ],
)
def test_span_f1_examples(gold, found, expected):
    assert span_f1(gold, found) == pytest.approx(expected)


@functools.cache
def edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


@given(st.lists(st.tuples(*(st.lists(st.sampled_from(some), max_size=7) for some in ([0, 1, 2, -100], [0, 1, 2])))))
def test_error_rates_follow_the_edit_distance(rows):
    gold, found = zip(*rows, ([1], []), strict=True)
    real = [tuple(label for label in row if label != -100) for row in gold]
    edits = [edit_distance(a, tuple(b)) for a, b in zip(real, found, strict=True)]
    assert score(ErrorRate(), (ids(gold), ids(found))) == pytest.approx(sum(edits) / sum(map(len, real)))
    assert score(ErrorRate(of="sequences"), (ids(gold), ids(found))) == sum(map(bool, edits)) / len(edits)


def test_mean_error_is_in_the_units_of_the_column():
    field = Floats(columns=("y",), widths=(2,), mean=(5.0, 5.0), scale=(10.0, 0.5))
    assert score(MeanError(), (torch.zeros(2, 2), torch.tensor([[1.0, -2.0], [0.0, 2.0]])), field=field) == 3.0


def test_mean_error_does_not_broadcast_a_prediction_without_a_feature_axis():
    field, target = Floats(columns=("y",), widths=(None,), mean=(0.0,), scale=(2.0,)), torch.tensor([[1.0], [3.0]])
    assert score(MeanError(), (target, target[:, 0]), field=field) == 0


def test_a_function_gets_flat_steps_without_the_ignored_ones():
    assert score(Mean(lambda output, target: output == target), (ids([[1, -100], [2]]), ids([[1, 1], [0]]))) == 0.5


def test_a_function_does_not_broadcast_an_output_without_a_feature_axis():
    target = torch.tensor([[1.0], [3.0]])
    assert score(Mean(lambda output, target: (output - target).abs()), (target, target[:, 0])) == 0


@pytest.mark.parametrize("metric", [SpanF1(), ErrorRate(), Accuracy()])
def test_a_prediction_of_the_wrong_shape_is_refused(metric):
    with pytest.raises(InputError, match="predict"):
        score(metric, (torch.tensor([1, 0]), torch.tensor(1)))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (Accuracy(), r"one of \['tags', 'price'\] with on="),
        (Accuracy(on="tag"), "on='tag', but"),
        (Accuracy(on="price"), "it is Floats"),
        (MeanError(on="tags"), "it is Labels"),
        (Perplexity(on="tags"), "one target"),
    ],
)
def test_a_metric_refuses_a_target_that_it_cannot_score(metric, message):
    with pytest.raises(InputError, match=message):
        metric.check({"tags": Labels(columns=("tags",)), "price": Floats(columns=("price",), widths=(None,))})
