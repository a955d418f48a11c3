"""Where a run's time went, from timings.jsonl."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distseq.reporting.curves import Record, is_number, read_blocks
from distseq.storage import Location

PARTS = ("loading", "compute", "waiting")


@dataclass(frozen=True)
class Timings:
    """Seconds, by the names in PARTS."""

    whole: dict[str, float]  # of the mean rank, over all epochs
    epochs: int
    ranks: list[dict[str, float]]  # over the epochs since the number of workers last changed
    epochs_of_ranks: int

    @property
    def imbalance(self) -> float:
        """How much longer the busiest rank worked than the mean rank, as a share of the latter."""
        busy = np.array([rank["loading"] + rank["compute"] for rank in self.ranks])
        return float(busy.max() / busy.mean() - 1) if busy.any() else 0.0


def read_timings(file: Location) -> Timings | None:
    whole, ranks, epochs, epochs_of_ranks = np.zeros(3), np.zeros((0, 3)), 0, 0
    for record in (record for block in read_blocks(file) for record in block):
        if (spent := _spent(record)) is None:
            continue
        if len(spent) != len(ranks):
            ranks, epochs_of_ranks = np.zeros_like(spent), 0
        whole, ranks, epochs, epochs_of_ranks = whole + spent.mean(0), ranks + spent, epochs + 1, epochs_of_ranks + 1
    named = [dict(zip(PARTS, seconds, strict=True)) for seconds in (whole.tolist(), *ranks.tolist())]
    return Timings(named[0], epochs, named[1:], epochs_of_ranks) if epochs else None


def _spent(record: Record) -> np.ndarray | None:
    """[ranks, parts]. Compute is the time that a rank spent neither loading nor waiting."""
    try:
        spent = [(rank["loading"], record["seconds"], rank["waiting"]) for rank in record["ranks"]]
    except (KeyError, TypeError):
        return None
    if not spent or not all(is_number(one) and one >= 0 for rank in spent for one in rank) or not record["seconds"]:
        return None
    return np.array([(loading, max(total - loading - waiting, 0), waiting) for loading, total, waiting in spent], float)
