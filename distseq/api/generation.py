"""Draws text from a language model."""

from __future__ import annotations

import os
import warnings
from typing import Annotated

import pyarrow as pa
import torch
from torch import Tensor

from distseq.api.model import Model, load
from distseq.api.next_token import class_scores, language_tokens
from distseq.api.task_functions import TaskSpec
from distseq.data.fields import UNKNOWN, Tokens
from distseq.nn import carried
from distseq.options import AtLeast, check_values
from distseq.ragged import Ragged

_UNKNOWN_ID, _END_ID = 0, 1
_PIECE_TOKENS = 512  # a long prompt is read in pieces, since attention is quadratic within one


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    length: Annotated[int, AtLeast(0)] = 50,
    temperature: Annotated[float, AtLeast(0)] = 1.0,
    top_k: Annotated[int | None, AtLeast(1)] = None,
    seed: Annotated[int, AtLeast(0)] = 0,
    task: TaskSpec | None = None,
    checkpoint: str | int = "best",
) -> str:
    """`prompt` and `length` more tokens. The end of a row is a line break, and the unknown token is never drawn."""
    check_values(
        generate, {"prompt": prompt, "length": length, "temperature": temperature, "top_k": top_k, "seed": seed}
    )
    model = load(run, task=task, checkpoint=checkpoint)
    field = language_tokens(model.task, os.fspath(run))
    separator = "" if field.split == "characters" else "\t" if any(" " in name for name in field.names) else " "
    generator, pieces = torch.Generator().manual_seed(seed % 2**64), [prompt]
    with torch.no_grad():
        reader = _Reader(model, _encoded(prompt, field, separator))
        for _ in range(length):
            token = _drawn(reader.scores(), temperature, top_k, generator)
            reader.append(token)
            is_joined = pieces[-1] and not pieces[-1].endswith(("\n", separator))
            pieces.append("\n" if token == _END_ID else separator * bool(is_joined) + field.names[token])
    return "".join(pieces)


def _encoded(prompt: str, field: Tokens, separator: str) -> list[int]:
    """Each line is a row, and so starts with the end of the row before."""
    lines = prompt.replace("\r\n", "\n").split("\n")
    lists = [[token for token in line.split(separator or " ") if token] for line in lines]
    table = pa.table({field.columns[0]: lines if field.split else pa.array(lists, pa.list_(pa.string()))})
    if unknown := set(field.read(table).leaves.to_pylist()) - set(field.names):
        warnings.warn(f"the model reads these as {UNKNOWN}: {', '.join(map(repr, sorted(unknown)[:10]))}", stacklevel=3)
    return list(field.shifted().encode(table).leaves.to_pylist())


def _drawn(scores: Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    scores = scores.double().index_fill(0, torch.tensor(_UNKNOWN_ID), -torch.inf)
    kept, ids = scores.topk(1 if temperature == 0 else min(top_k or len(scores), len(scores) - 1))
    chances = ((kept - kept[0]) / (temperature or 1)).softmax(0)
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


class _Reader:
    """Gives the model the context that it had in training: the row so far, or the stream so far."""

    def __init__(self, model: Model, tokens: list[int]) -> None:
        self.task = model.task
        self.chunk = self.task.streams and model.settings["options"]["batch_tokens"] // self.task.streams
        self.states: dict[str, Tensor] = {}
        self.unread: list[int] = []
        self.is_incremental = self._state_holds_the_past()
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        if token == _END_ID and not self.task.streams:
            self.states, self.unread = {}, []
        self.unread.append(token)

    def scores(self) -> Tensor:
        """[classes], for the next token."""
        if self.is_incremental:
            for start in range(0, len(self.unread), _PIECE_TOKENS):
                output, self.states = self._continued(self.unread[start : start + _PIECE_TOKENS], self.states)
            self.unread = []
        else:
            output = self._last_output(self.unread[-self.chunk :] if self.chunk else self.unread)
        return class_scores(self.task.criterion, output)

    def _state_holds_the_past(self) -> bool:
        """Tried out, since a user's module may look back in ways that `carried` does not see."""
        tokens, states = [(_END_ID + step) % len(self.task.targets) for step in range(8)], dict[str, Tensor]()
        try:
            for token in tokens:
                output, states = self._continued([token], states)
        except ValueError:  # a layer that refuses to be carried
            return False
        return torch.allclose(output, self._last_output(tokens), rtol=1e-4, atol=1e-4)

    def _continued(self, tokens: list[int], states: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        with carried(self.task.model, states) as next_states:
            return self._last_output(tokens), next_states

    def _last_output(self, tokens: list[int]) -> Tensor:
        output: Tensor = self.task.model(Ragged(torch.tensor(tokens), [len(tokens)])).flat[-1]
        return output
