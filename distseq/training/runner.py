"""Runs a task's model over one rank's rows: on its device, in micro-batches, with carried state."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from distseq.data.encoding import Batch
from distseq.data.plan import pack
from distseq.errors import InputError
from distseq.nn import carried
from distseq.training.task import Task

T = TypeVar("T")
StreamStates = dict[int, dict[str, Tensor]]  # by stream and not by rank, so any number of workers can take them over


class Runner:
    def __init__(self, task: Task, device: torch.device, *, precision: str, micro_batch_tokens: int | None) -> None:
        self.task, self.device, self.precision, self.micro_batch_tokens = task, device, precision, micro_batch_tokens
        task.network.to(device, torch.float64 if precision == "float64" else None)

    def over(self, share: Batch, compute: Callable[[list[Batch]], T]) -> T:
        """`compute` of the share's micro-batches. If memory runs out it starts again, with them half the size."""
        while True:
            parts = self._split(share)
            try:
                return compute(parts)
            except RuntimeError as error:
                largest = max((int(part.sizes.sum()) for part in parts if len(part) > 1), default=0)
                is_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
                if not is_memory or largest < 2:
                    raise
            self.micro_batch_tokens = largest // 2
            warnings.warn(f"out of memory: going on with micro-batches of {largest // 2} tokens", stacklevel=1)

    @contextmanager
    def computing(self, batch: Batch, states: StreamStates, next_states: StreamStates) -> Iterator[Any]:
        """Around a forward pass, whose inputs it yields. A stream starts from `states` and ends in `next_states`."""
        inputs = self.task.inputs_of(batch, self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            if self.task.streams is None:
                yield inputs
                return
            streams = batch.rows.tolist()
            names = states.get(streams[0], ())
            before = {name: torch.stack([states[stream][name] for stream in streams]).to(self.device) for name in names}
            with carried(self.task.model, before) as after:
                yield inputs
        for row, stream in enumerate(streams):
            next_states[stream] = {name: state[row] for name, state in after.items()}

    def _split(self, share: Batch) -> list[Batch]:
        if self.micro_batch_tokens is None or share.sizes.sum() <= self.micro_batch_tokens:
            return [share] if len(share) else []
        return [share[places] for places in pack(np.arange(len(share)), share.sizes, self.micro_batch_tokens)]


def local_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU")
    use_gpu = choice != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if use_gpu else torch.device("cpu")
