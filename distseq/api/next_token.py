"""A language model as a predictor of the one token that follows each row."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from distseq.data.fields import Tokens
from distseq.errors import InputError
from distseq.nn import Reduce
from distseq.ragged import Ragged
from distseq.training.task import Task

_FIRST_REAL_ID = 2  # after <unk> and <eos>


def language_tokens(task: Task, name: str) -> Tokens:
    """The field that a language model predicts. Any other model is refused."""
    field = task.targets
    if isinstance(field, Tokens) and field.marker == "end" and field.depth == 1 and task.inputs == field.shifted():
        return field
    raise InputError(f"{name} is not a language model, whose input is its target tokens, shifted()")


def class_scores(criterion: Any, output: Tensor) -> Tensor:
    scores: Tensor = criterion.logits(output) if hasattr(criterion, "logits") else output
    return scores


def next_token_task(task: Task) -> Task:
    """The same weights, with one prediction for each row. Only for predicting."""
    field = language_tokens(task, "--next-token: this model")
    if len(field) <= _FIRST_REAL_ID:
        raise InputError("the model knows no token but <unk> and <eos>; train it with a lower --min-count")
    target = replace(field, depth=0, marker=None)
    return replace(task, targets=target, decode=partial(_likeliest, task.criterion), metrics={}, streams=None)


def _likeliest(criterion: Any, output: Ragged) -> Tensor:
    # A user's history ends where the log was cut, so <eos> says nothing of what comes next.
    return class_scores(criterion, Reduce("last")(output))[:, _FIRST_REAL_ID:].argmax(-1) + _FIRST_REAL_ID
