import pytest
import torch
from torch.nn import BCEWithLogitsLoss, CrossEntropyLoss, Embedding, Flatten, Linear, Sequential

import distseq
from distseq import nn

ROWS = [{"words": ["good", "day"], "happy": 1, "mood": "a"}, {"words": ["bad"], "happy": 0, "mood": "b"}] * 10


def task_with(target=lambda data: data.labels("happy"), *last, **changes):
    def task(data):
        words = data.tokens("words")
        model = Sequential(Embedding(len(words), 4), nn.Reduce("mean"), Linear(4, 1), *last)
        parts = {"model": model, "criterion": BCEWithLogitsLoss(), "inputs": words, "targets": target(data)}
        return distseq.Task(**parts | changes, defaults={"epochs": 30, "learning_rate": 0.2})

    return task


def test_one_logit_predicts_a_label_or_a_probability(tmp_path):
    labels = distseq.train(task_with(lambda data: data.labels("mood"), Flatten(0)), train=ROWS, run=tmp_path / "a")
    assert distseq.load(labels).predict(ROWS[:2]) == ["a", "b"]
    floats = distseq.train(task_with(lambda data: data.floats("happy", scale=False)), train=ROWS, run=tmp_path / "b")
    assert distseq.load(floats).predict(ROWS[:2]) == pytest.approx([1, 0], abs=0.01)


def test_the_budget_counts_the_sequence_wherever_it_stands():
    def task(data):
        inputs = [data.floats("happy"), data.tokens("words")]
        return distseq.Task(
            model=Linear(1, 1), criterion=CrossEntropyLoss(), inputs=inputs, targets=data.labels("mood")
        )

    assert sum(step.tokens for step in distseq.prepare(task, train=ROWS)[1].epoch(0)) == 30


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (task_with(lambda data: data.floats("happy")), "scale=False"),
        (task_with(lambda data: "happy"), "must be fields"),
        (task_with(criterion=CrossEntropyLoss), r"CrossEntropyLoss\(...\)"),
        (task_with(criterion=[CrossEntropyLoss()]), "ParallelCriterion"),
        (task_with(metrics=[distseq.Accuracy()]), "dict by name"),
        (task_with(metrics={"loss": distseq.Accuracy()}), "'loss' is taken"),
        (task_with(metrics={"accuracy": distseq.Accuracy(on="mood")}), "on='mood'"),
        (task_with(model=torch.nn.Bilinear(1, 1, 1)), "takes one argument"),
        (task_with(streams=2), "flat sequences"),
    ],
)
def test_a_mistaken_task_is_refused_before_training(task, message):
    with pytest.raises(distseq.InputError, match=message):
        distseq.prepare(task, train=ROWS)
