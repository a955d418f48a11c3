"""The driver's end of a run: shows its progress, and asks it to stop on a signal or when time is up."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from distseq.training.job import Event
from distseq.training.progress import Display


class Control:
    def __init__(self, display: Display, max_minutes: float | None = None) -> None:
        self.display, self.max_minutes = display, max_minutes
        self.signal: int | None = None
        self._deadline: float | None = None

    def send(self, event: Event) -> None:
        if event["kind"] == "start" and self.max_minutes is not None and self._deadline is None:
            self._deadline = time.monotonic() + 60 * self.max_minutes
        self.display.show(event)

    def stop_requested(self) -> bool:
        return self.signal is not None or (self._deadline is not None and time.monotonic() >= self._deadline)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM lets the step finish and be saved; the second does not wait."""
        with ExitStack() as cleanup:
            cleanup.callback(self.display.close)
            for number in (signal.SIGINT, signal.SIGTERM) * (threading.current_thread() is threading.main_thread()):
                cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def exit_if_signalled(self) -> None:
        if self.signal is not None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.exit_if_signalled()
        self.signal = number
