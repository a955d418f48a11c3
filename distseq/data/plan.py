"""Which rows make each step, and who computes them: pure functions of the seed and the row sizes."""

from __future__ import annotations

import heapq
from itertools import pairwise

import numpy as np

WINDOW_BYTES = 1 << 26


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
    loads = [(0, rank) for rank in range(ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for place, cost in zip(order.tolist(), np.maximum(costs[order], 1).tolist(), strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        shares[rank].append(place)
    return [np.array(share, np.int64) for share in shares]
