"""Side-by-side timing of two ways to do one job."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    name: str
    against: str
    ours: Callable[[], object]
    theirs: Callable[[], object]


def measure(comparison: Comparison, seconds: float = 1.0, clock: Callable[[], float] = time.perf_counter) -> float:
    """How many times faster ours is: the median over interleaved rounds, so that both sides meet the same noise.

    On a busy machine, use one thread and `clock=time.process_time`.
    """

    def timed(function: Callable[[], object], calls: int) -> float:
        start = clock()
        for _ in range(calls):
            function()
        return max(clock() - start, 1e-9) / calls

    comparison.ours(), comparison.theirs()  # compile and warm up
    calls = [max(1, int(seconds / 40 / timed(side, 1))) for side in (comparison.ours, comparison.theirs)]
    ratios: list[float] = []
    deadline = clock() + seconds
    while len(ratios) < 3 or clock() < deadline:
        ours = timed(comparison.ours, calls[0])
        ratios.append(timed(comparison.theirs, calls[1]) / ours)
    return statistics.median(ratios)
