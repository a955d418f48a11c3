"""A run's logs as curves, read in blocks so that memory does not grow with their length."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from distseq.storage import Location

MOST_POINTS = 400
MOST_METRICS = 50
_BLOCK_BYTES = 1 << 20
_LARGEST = 1e150  # sums and ranges of such numbers stay finite
_OF_TRAINING = ("loss", "learning_rate", "gradient_norm", "tokens_per_second")

Record = dict[str, Any]


class Curve:
    """Values by step. Once there are too many, neighbours merge into a mean and a range, so a spike stays in sight."""

    def __init__(self, points: Iterable[tuple[Any, Any]] = ()) -> None:
        self._width = 1
        self._sums = np.zeros((0, 3))  # of steps, of values, and of ones
        self.lows = self.highs = self._steps = np.zeros(0)
        self.extend(points)

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def steps(self) -> np.ndarray:
        return self._sums[:, 0] / self._sums[:, 2]

    @property
    def values(self) -> np.ndarray:
        return self._sums[:, 1] / self._sums[:, 2]

    @property
    def is_merged(self) -> bool:
        return bool((self._sums[:, 2] > 1).any())

    def extend(self, points: Iterable[tuple[Any, Any]]) -> None:
        """Points whose value is not a number are left out."""
        if not len(new := np.array([point for point in points if is_number(point[1])], np.float64)):
            return
        steps = np.concatenate([self._steps, new[:, 0]])
        order = steps.argsort(kind="stable")
        while len(starts := np.unique(steps[order] // self._width, return_index=True)[1]) > MOST_POINTS:
            self._width *= 2
        self._steps = steps[order][starts]
        sums = np.concatenate([self._sums, np.column_stack([new, np.ones(len(new))])])
        self._sums = np.add.reduceat(sums[order], starts)
        self.lows = np.minimum.reduceat(np.concatenate([self.lows, new[:, 1]])[order], starts)
        self.highs = np.maximum.reduceat(np.concatenate([self.highs, new[:, 1]])[order], starts)


class History:
    """What metrics.jsonl holds. `best` is the validation at `best_step`, or else the last."""

    def __init__(self, file: Location, best_step: int | None) -> None:
        self.training = {name: Curve() for name in _OF_TRAINING}
        self.valid: dict[str, Curve] = defaultdict(Curve)
        self.best: Record = {}
        self.last_step = self.skipped_steps = 0
        for records in read_blocks(file):
            stepped = [(step, one) for one in records if is_number(step := one.get("step", one.get("after_step")))]
            for name, curve in self.training.items():
                curve.extend([(step, record[name]) for step, record in stepped if name in record])
            self.last_step = int(max([self.last_step, *(step for step, _ in stepped)]))
            self.skipped_steps += sum("skipped_rows" in record for record in records)
            scored = [
                (step, scores) for step, one in stepped if isinstance(scores := one.get("valid"), dict) and scores
            ]
            for name in dict.fromkeys(name for _, scores in scored for name in scores):
                if name in self.valid or len(self.valid) < MOST_METRICS:
                    self.valid[name].extend((step, scores.get(name)) for step, scores in scored)
            for step, scores in scored:
                if not self.best or self.best["step"] != best_step:
                    self.best = {"step": step, "valid": scores}


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (float, int) and -_LARGEST < value < _LARGEST


def read_blocks(file: Location) -> Iterator[list[Record]]:
    """The records of a log, less the lines that a kill or a running writer has cut short."""
    if not file.info().is_file:
        return
    with file.filesystem.open_input_stream(file.path, compression=None) as stream:
        rest = b""
        while block := stream.read(_BLOCK_BYTES):
            lines, _, rest = (rest[-_BLOCK_BYTES:] + block).rpartition(b"\n")
            yield _parsed(lines)
        yield _parsed(rest)


def _parsed(lines: bytes) -> list[Record]:
    try:
        values = json.loads(b"[" + lines.replace(b"\n", b",") + b"]")  # twice as fast as line by line
    except (ValueError, RecursionError):
        values = []
        for line in lines.splitlines():
            with suppress(ValueError, RecursionError):
                values.append(json.loads(line))
    return [value for value in values if type(value) is dict]
