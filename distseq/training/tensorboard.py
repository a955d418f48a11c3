"""The metrics log, mirrored as TensorBoard events. tensorboardX is imported late, so the first step does not wait."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from distseq.storage import Location
from distseq.training.logs import Log, step_of

TENSORBOARD = "tensorboard"
SECONDS_BETWEEN_WRITES = 5
_OF_TRAINING = ("loss", "learning_rate", "gradient_norm", "tokens", "tokens_per_second")


class MirroredLog(Log):
    """A step only queues its record. `writer`, a single thread that also calls `sync`, turns records into events."""

    def __init__(self, file: Location, writer: Executor, *, resumed_at: int) -> None:
        super().__init__(file, resumed_at=resumed_at)
        self._folder, self._writer, self._first_step = file.parent / TENSORBOARD, writer, resumed_at + 1
        self._queue: deque[tuple[float, dict[str, Any]]] = deque()
        self._events: Location | None = None
        self._writing: Future[None] | None = None
        self._written_at = time.monotonic()
        _wind_back(self._folder, resumed_at)

    def add(self, record: dict[str, Any]) -> None:
        super().add(record)
        self._queue.append((time.time(), dict(record)))  # a copy, since callbacks get the record next
        # An object store takes a new file for each write, so it gets them only at checkpoints.
        if self._folder.is_local and time.monotonic() - self._written_at > SECONDS_BETWEEN_WRITES:
            self.write_soon()

    def write_soon(self) -> None:
        self._written_at = time.monotonic()
        # After a failure nothing more is appended to the torn file, and the next `sync` raises.
        if self._writing is None or (self._writing.done() and not self._writing.exception()):
            self._writing = self._writer.submit(self._write)

    def sync(self) -> None:
        super().sync()
        if (writing := self._writing) and writing.done():
            writing.result()
        self._write()

    def _write(self) -> None:
        if not (queued := [self._queue.popleft() for _ in range(len(self._queue))]):
            return
        from distseq.training.events import scalars_event, start_event, version_event

        events = b"".join(scalars_event(when, step_of(record), _scalars(record)) for when, record in queued)
        when, step = queued[0][0], step_of(queued[0][1])
        if self._events is None:
            step = self._first_step
            events = start_event(when, step) + events
        if self._events is None or not self._folder.is_local:
            # TensorBoard reads the files whose names hold "tfevents", in the order of their names.
            self._events = self._folder / f"events.out.tfevents.{step:010}.{time.time_ns()}"
            events = version_event(when, step) + events
        if not self._folder.is_local:
            return self._events.write(events)
        self._folder.make_folder()
        with Path(self._events.path).open("ab") as file:
            file.write(events)


def _scalars(record: dict[str, Any]) -> dict[str, float]:
    scalars = {f"train/{name}": record.get(name) for name in _OF_TRAINING}
    scalars |= {f"valid/{name}": value for name, value in record.get("valid", {}).items()}
    return {tag: value for tag, value in scalars.items() if value is not None}


def _wind_back(folder: Location, step: int) -> None:
    """Drops the events after `step`. A file is named by its first step, so at most one has to be cut."""
    for file in reversed(folder.children()):
        if not (name := re.fullmatch(r"events\.out\.tfevents\.(\d+)\.\d+", file.name)):
            continue
        if int(name[1]) > step:
            file.delete()
            continue
        from distseq.training.events import bytes_up_to

        content = file.read()
        if (kept := bytes_up_to(step, content)) < len(content):
            if file.is_local and not Path(file.path).is_symlink():
                os.truncate(file.path, kept)  # a draft beside it would be read as a second copy
            else:
                file.write(content[:kept])
        return
