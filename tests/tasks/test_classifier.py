import random

import pytest
import torch

import distseq

QUICK = {"workers": 0, "quiet": True}
SMALL = {"embedding": 16, "hidden": 16, "epochs": 8, "learning_rate": 0.02, "dropout": 0.1, **QUICK}


def sentence(rng, label):
    words = rng.choices(["the", "film", "was", "so"], k=rng.randint(1, 4))
    words.insert(rng.randint(0, len(words)), ["dull", "Great"][label])
    return " ".join(words)


def document(rng, label):
    return rng.sample([["the", "film"], [], sentence(rng, label).split()], 3)


def series(rng, label):
    """The same values in either class, so only their order tells."""
    return sorted((1e6 + rng.random() for _ in range(rng.randint(4, 7))), reverse=bool(label))


def bag(rng, label):
    return rng.sample([[rng.gauss(0, 1), 8.0 * label], *([rng.gauss(0, 1), rng.gauss(0, 1)] for _ in range(3))], 4)


def rows(make, count, seed):
    rng = random.Random(seed)
    return [{"x": make(rng, row % 2), "label": float(row % 2)} for row in range(count)]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (sentence, QUICK | {"max_steps": 40}),
        (document, SMALL | {"encoder": "gru"}),
        (series, SMALL | {"encoder": "transformer"}),
        (bag, SMALL | {"encoder": "bag"}),
    ],
)
def test_each_shape_of_row_is_learned(tmp_path, make, options):
    run = distseq.train("classifier", train=rows(make, 100, 0), run=tmp_path, **options)
    test = rows(make, 50, 1)
    assert distseq.evaluate(run, test, **QUICK)["accuracy"] > 0.9
    assert {*distseq.load(run).predict([*test, {"x": test[0]["x"][:0]}])} == {0.0, 1.0}


def test_a_bag_has_no_order():
    task, _ = distseq.prepare("classifier", train=rows(bag, 4, 0), encoder="bag")
    steps = torch.randn(5, 2)
    first, second = task.model.eval()(distseq.Ragged.from_list([steps, steps[[3, 0, 4, 2, 1]]]))
    torch.testing.assert_close(first, second)


def test_a_number_is_predicted_from_a_sequence_and_a_single_value(tmp_path):
    rng = random.Random(0)
    train = [row | {"base": rng.uniform(0, 100)} for row in rows(sentence, 150, 0)]
    train = [row | {"label": row["base"] + 100 * row["label"]} for row in train]
    run = distseq.train("classifier", train=train, run=tmp_path, input=["base", "x"], **SMALL)
    found = distseq.load(run).predict([{"x": "so dull", "base": 30.0}, {"x": "so great", "base": 70.0}])
    assert found == pytest.approx([30, 170], abs=20)
