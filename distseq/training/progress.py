"""Shows a run on stderr: a bar in a terminal or notebook, plain lines in a log."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

from tqdm import tqdm

from distseq.training.job import Event

SECONDS_BETWEEN_LINES = 15


class Display:
    def __init__(self, *, quiet: bool, max_steps: int | None = None) -> None:
        self._quiet, self._max_steps = quiet, max_steps
        self._bar: Any = None
        self._loss: float | None = None
        self._warned: set[str] = set()

    def show(self, event: Event) -> None:
        match event:
            case {"kind": "warning", "text": text}:
                self.warn(text)
            case {"kind": "output", "text": text, "stream": stream}:
                tqdm.write(text, getattr(sys, stream))
            case {"kind": "start"} if not self._quiet:
                self._start(event)
            case {"kind": "step"} if not self._quiet:
                self._step(event)
            case {"kind": "record", "record": {"valid": scores} as record}:
                parts = [f"valid {name} {value:.4g}" for name, value in scores.items()]
                parts += [f"loss {self._loss:.4g}"] if not scores and self._loss is not None else []
                parts += [f"{record['tokens_per_second']:,.0f} tokens/s"] if "epoch" in record else []
                epoch = f"epoch {record['epoch']}, " if "epoch" in record else ""
                self.say(f"{epoch}step {record['after_step']}: {', '.join(parts)}")

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(text, sys.stderr)

    def warn(self, text: str) -> None:
        """Once, however many ranks say it."""
        if text not in self._warned:
            self._warned.add(text)
            tqdm.write(f"warning: {text}", sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _start(self, event: Event) -> None:
        self.close()
        self._steps, self._first = min(event["steps"], self._max_steps or event["steps"]), event["step"]
        self._started = self._since = time.monotonic()
        self._tokens, self._loss = 0, None
        where = f"{event['workers']} {event['device']} worker{'s' * (event['workers'] > 1)}"
        self.say(f"{f'resuming from step {self._first}' if self._first else 'training'} on {where}")
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            layout = "{desc} {bar} step {n}/{total}, {remaining} left{postfix}"
            self._bar = tqdm(total=self._steps, initial=self._first, bar_format=layout, leave=False, dynamic_ncols=True)

    def _step(self, event: Event) -> None:
        now, step, loss = time.monotonic(), event["step"], event["loss"]
        if step == self._first + 1:  # it may have compiled kernels, so the speed counts from its end
            self._started = self._since = now
        else:
            self._tokens += event["tokens"]
        if loss is not None and math.isfinite(loss):
            self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        self._steps = max(self._steps, step)
        status = f"loss {self._loss or 0:.4g}, {self._tokens / max(now - self._started, 1e-3):,.0f} tokens/s"
        if self._bar is not None:
            self._bar.total = self._steps
            self._bar.set_description_str(f"epoch {event['epoch']}", refresh=False)
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._since > SECONDS_BETWEEN_LINES:
            left = (now - self._started) / max(step - self._first - 1, 1) * (self._steps - step)
            self.say(f"epoch {event['epoch']}, step {step}/{self._steps}: {status}, {tqdm.format_interval(left)} left")
            self._since = now
