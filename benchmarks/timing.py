"""Side-by-side timing of two ways to do one job, and the rows of the table that reports it."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Row:
    name: str
    against: str
    ratio: float  # above 1 where distseq is ahead
    floor: float | None = None
    detail: str = ""

    @property
    def is_missed(self) -> bool:
        return self.floor is not None and self.ratio < self.floor

    def __str__(self) -> str:
        floor = "" if self.floor is None else f"{self.floor:.3g}x{' MISSED' * self.is_missed}"
        return f"| {self.name} | {self.against} | {self.ratio:.2f}x | {floor} | {self.detail} |"


@dataclass(frozen=True)
class Comparison:
    name: str
    against: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    floor: float | None = None

    def measure(self, seconds: float = 2.0) -> Row:
        """The median over interleaved rounds, so that both sides meet the same noise."""
        self.ours(), self.theirs()  # compile and warm up
        calls = [max(1, int(seconds / 40 / _timed(side, 1))) for side in (self.ours, self.theirs)]
        rounds: list[tuple[float, float]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < 3 or time.perf_counter() < deadline:
            rounds.append((_timed(self.ours, calls[0]), _timed(self.theirs, calls[1])))
        ratio, ours = statistics.median(b / a for a, b in rounds), statistics.median(a for a, _ in rounds)
        return Row(
            self.name, self.against, ratio, self.floor, f"{ours:.2f} s" if ours > 0.5 else f"{1e3 * ours:.3g} ms"
        )


def _timed(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def output_of(script: str, *arguments: object, environment: dict[str, str] | None = None) -> Any:
    """The JSON on the last line that a script of this repository prints."""
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """In it, a plain `ray.init()` stays on this machine and asks no cloud's metadata service."""
    off = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield os.environ | dict.fromkeys(off, "0") | {"HOME": home, "RAY_ADDRESS": "local"}
