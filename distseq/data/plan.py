"""Which rows make each step, and who computes them: pure functions of the seed and the row sizes."""

from __future__ import annotations

import heapq
from itertools import pairwise

import numpy as np

WINDOW_BYTES = 1 << 26
# The slowest rank's cost over the mean, below which a split is left as it is.
_EVEN_ENOUGH = 1.02


def shuffled(count: int, *key: int) -> np.ndarray:
    """A permutation decided by `key`. NumPy keeps the raw bit stream fixed across releases, but not `permutation`."""
    return np.random.PCG64(key).random_raw(count).argsort(kind="stable")


def plan_windows(shard_bytes: list[int], *, seed: int, epoch: int) -> list[list[int]]:
    """Groups of shards that fit in memory together.

    Every window takes one shard from each stretch of the data, so it is a fair sample even of sorted files.
    """
    count = min(-(-sum(shard_bytes) // WINDOW_BYTES), len(shard_bytes))
    windows: list[list[int]] = [[] for _ in range(count)]
    for start in range(0, len(shard_bytes), count):
        for shard, window in zip(range(start, len(shard_bytes)), shuffled(count, seed, epoch, 0, start), strict=False):
            windows[window].append(shard)
    return windows


def plan_batches(sizes: np.ndarray, budget: int, *, seed: int, epoch: int, window: int = 0) -> list[np.ndarray]:
    """Every row once, in a random order, in global batches of at most `budget` tokens."""
    return pack(shuffled(len(sizes), seed, epoch, 1, window), sizes, budget)


def pack(order: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Cuts `order` into runs within the budget. A row over the budget stands alone; an empty one counts as 1."""
    used = np.concatenate([[0], np.maximum(sizes[order], 1).cumsum()])
    cuts = [0]
    while cuts[-1] < len(order):
        cuts.append(max(int(used.searchsorted(used[cuts[-1]] + budget, side="right")) - 1, cuts[-1] + 1))
    if len(cuts) > 2:  # share the remainder with the batch before, lest a row or two decide a whole update
        middle = int(used.searchsorted((used[cuts[-3]] + used[-1]) / 2))
        cuts[-2] = min(cuts[-2], middle)
    return [order[start:stop] for start, stop in pairwise(cuts)]


def split_by_cost(costs: np.ndarray, ranks: int) -> list[np.ndarray]:
    """The places in a batch that each rank takes: costliest row first, each to the rank with the least so far."""
    if ranks == 1:
        return [np.arange(len(costs))]
    order = np.argsort(-costs, kind="stable")
    costs, loads, dealt = np.maximum(costs[order], 1), [(0, rank) for rank in range(ranks)], []
    for cost in costs.tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        dealt.append(rank)
    owners = np.array(dealt, np.int64)
    _even_out(costs, owners, ranks)
    return np.split(order[owners.argsort(kind="stable")], np.bincount(owners, minlength=ranks).cumsum()[:-1])


def _even_out(costs: np.ndarray, owners: np.ndarray, ranks: int) -> None:
    """Swaps rows of the slowest rank for cheaper ones, which matters when each rank has only a few."""
    for _ in range(ranks):
        loads = np.bincount(owners, costs, ranks)
        if loads.max() <= _EVEN_ENOUGH * loads.mean():
            return
        slowest = loads.argmax()
        own = np.flatnonzero(owners == slowest)
        relief = costs[own, None] - costs
        after = np.maximum(loads[slowest] - relief, loads[owners] + relief)
        if after.min() >= loads[slowest]:
            return
        given, taken = divmod(after.argmin(), len(costs))
        owners[own[given]], owners[taken] = owners[taken], slowest
