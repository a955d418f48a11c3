"""Carries events from the workers to the driver, and a wish to stop the other way.

ray.train.report would do, but it is a barrier that blocks every rank until the controller's next poll.
"""

from __future__ import annotations

import io
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import ray

POLL_SECONDS = 0.25


class Mailbox:
    """An actor on the driver's node."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._stop = False

    def post(self, events: list[dict[str, Any]]) -> bool:
        self._events += events
        return self._stop

    def collect(self, stop: bool) -> list[dict[str, Any]]:
        events, self._events, self._stop = self._events, [], stop
        return events


class Sender:
    """A worker's link to the mailbox. A thread does the talking, so a step never waits for it."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self._mailbox, self._rank = mailbox, rank
        self._events: deque[dict[str, Any]] = deque()
        self._stop = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def send(self, event: dict[str, Any]) -> None:
        self._events.append(event)

    def stop_requested(self) -> bool:
        return self._stop

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _talk(self) -> None:
        is_last = False
        with suppress(ray.exceptions.RayError):
            while not is_last:
                is_last = self._closed.wait(POLL_SECONDS)
                events = [self._events.popleft() for _ in range(len(self._events))]
                if events or self._rank == 0:
                    self._stop = ray.get(self._mailbox.post.remote(events))
        self._stop = True  # if the mailbox is gone, so is the driver


class Echo(io.TextIOBase):
    """Stands in for a worker's stdout or stderr: what user code prints reaches the driver, without Ray's own logs."""

    def __init__(self, sender: Sender, stream: str, rank: int) -> None:
        self._sender, self._stream, self._rank, self._line = sender, stream, rank, ""

    def write(self, text: str) -> int:
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            self._sender.send({"kind": "output", "stream": self._stream, "text": f"[rank {self._rank}] {line}"})
        return len(text)
