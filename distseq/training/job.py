"""What the driver hands to the loop, and how the loop talks back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from distseq.data.shards import Shards
from distseq.data.sources import Piece
from distseq.errors import InputError, suggestion
from distseq.group import Group
from distseq.options import RunOptions
from distseq.storage import Location
from distseq.training.checkpoints import Progress
from distseq.training.task import Task

Event = dict[str, Any]
# Gets each record of metrics.jsonl and the model, on rank 0. Returning True stops the run.
Callback = Callable[[dict[str, Any], torch.nn.Module], bool | None]


class Link(Protocol):
    def send(self, event: Event) -> None:
        """`event["kind"]` is start, step, record, warning or output."""

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Worker:
    group: Group
    device: torch.device
    link: Link

    def warn(self, text: str) -> None:
        self.link.send({"kind": "warning", "text": text})


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task
    train: Shards
    valid: Shards | None
    pieces: list[Piece]  # of the training data, to say where a row came from
    run: Location
    options: RunOptions
    micro_batch_tokens: int | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        names = ["loss", *(self.task.metrics or ())]
        if self.monitor not in names:
            raise InputError(f"cannot monitor {self.monitor!r}; {suggestion(self.monitor, names)}")
        for name in ("patience", "stop_at", "validate_every"):
            if self.valid is None and getattr(self.options, name) is not None:
                raise InputError(f"{name} needs validation data")

    @property
    def monitor(self) -> str:
        return self.options.monitor or next(iter(self.task.metrics or ["loss"]))

    @property
    def higher_is_better(self) -> bool:
        return self.monitor != "loss" and bool((self.task.metrics or {})[self.monitor].higher_is_better)

    def beats(self, score: float, other: float) -> bool:
        return score > other if self.higher_is_better else score < other

    def finished(self, progress: Progress) -> str | None:
        """The option that ends the run here, if any."""
        options, best = self.options, progress.best_score
        reached = {
            "epochs": progress.position.epoch >= options.epochs,
            "max_steps": options.max_steps is not None and progress.step >= options.max_steps,
            "stop_at": options.stop_at is not None and best is not None and not self.beats(options.stop_at, best),
            "patience": options.patience is not None and progress.validations_since_best >= options.patience,
        }
        return next((name for name, is_reached in reached.items() if is_reached), None)

    def places(self, rows: Sequence[int]) -> list[str]:
        """Where the user finds these rows."""
        return [f"stream {row}" if self.task.streams else self.train.locate(row, self.pieces) for row in rows]
