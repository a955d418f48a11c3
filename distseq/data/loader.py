"""Follows the plan through the shards, and gives one rank its share of each step."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distseq.data.encoding import Batch
from distseq.data.nested import offsets
from distseq.data.plan import pack, plan_batches, plan_windows, split_by_cost
from distseq.data.shards import Shards, parse_shard
from distseq.group import Group

# The rows of several small steps are gathered from the window at once, up to this many tokens.
GATHER_TOKENS = 1 << 15


class Position(NamedTuple):
    """The next step of a run, counted from 0. There is no other sampler state."""

    epoch: int = 0
    window: int = 0
    batch: int = 0


@dataclass(frozen=True)
class Step:
    share: Batch  # this rank's rows; there may be none
    rows: np.ndarray  # the ids of all ranks' rows
    tokens: int  # over all ranks
    next: Position

    @property
    def ends_epoch(self) -> bool:
        return self.next[1:] == (0, 0)


class RowLoader:
    """Batches of whole rows. All ranks iterate together: each reads some shards of a window and sends them on."""

    def __init__(self, shards: Shards, group: Group, *, batch_tokens: int, seed: int) -> None:
        self.shards, self.group, self.batch_tokens, self.seed = shards, group, batch_tokens, seed
        self._first_rows = offsets(np.array([shard.rows for shard in shards.shards]))
        self._held: tuple[list[int], Batch] | None = None

    @cached_property
    def steps_per_epoch(self) -> int:
        """Exact for the first epoch of data that fits one window; otherwise close."""
        window = next(self._load(self._windows(0)[:1]))
        steps = len(plan_batches(window.sizes, self.batch_tokens, seed=self.seed, epoch=0))
        return round(steps * (self.shards.tokens + self.shards.rows) / (window.sizes.sum() + len(window)))

    def epoch(self, epoch: int, window: int = 0, batch: int = 0) -> Iterator[Step]:
        """The steps from that position to the end of the epoch."""
        windows = self._windows(epoch)
        for number, rows in enumerate(self._load(windows[window:]), window):
            batches = plan_batches(rows.sizes, self.batch_tokens, seed=self.seed, epoch=epoch, window=number)
            after = Position(epoch, number + 1) if number + 1 < len(windows) else Position(epoch + 1)
            first = batch if number == window else 0
            for index, share in enumerate(self._shares(rows, batches[first:]), first):
                places = batches[index]
                following = Position(epoch, number, index + 1) if index + 1 < len(batches) else after
                yield Step(share, rows.rows[places], int(rows.sizes[places].sum()), following)

    def sweep(self) -> Iterator[Batch]:
        """Every row once over all ranks, like lengths together, for evaluation."""
        for rows in self._load(self._windows(0)):
            by_length = rows.sizes.argsort(kind="stable")
            yield from self._shares(rows, pack(by_length, rows.sizes, self.batch_tokens * self.group.size))

    def _shares(self, rows: Batch, batches: list[np.ndarray]) -> Iterator[Batch]:
        together = max(GATHER_TOKENS // self.batch_tokens, 1)
        for start in range(0, len(batches), together):
            block = batches[start : start + together]
            yield from rows.batches(
                [at[split_by_cost(rows.sizes[at], self.group.size)[self.group.rank]] for at in block]
            )

    def _windows(self, epoch: int) -> list[list[int]]:
        return plan_windows([shard.bytes for shard in self.shards.shards], seed=self.seed, epoch=epoch)

    def _load(self, windows: list[list[int]]) -> Iterator[Batch]:
        """Threads fetch the next window from storage while this one trains; collectives stay on this thread."""
        with ThreadPoolExecutor(4) as pool:

            def fetch(window: list[int]) -> Iterator[bytes]:
                is_held = self._held is not None and self._held[0] == window
                return pool.map(self.shards.read, [] if is_held else window[self.group.rank :: self.group.size])

            fetching = fetch(windows[0])
            for window, following in zip(windows, [*windows[1:], []], strict=True):
                if self._held is None or self._held[0] != window:
                    self._held = None
                    self._held = window, self._assemble(window, fetching)
                fetching = fetch(following)
                yield self._held[1]

    def _assemble(self, window: list[int], mine: Iterator[bytes]) -> Batch:
        tables = []
        for place in range(len(window)):
            reader = place % self.group.size
            tables.append(parse_shard(self.group.broadcast(next(mine) if reader == self.group.rank else b"", reader)))
        rows = np.concatenate([np.arange(*self._first_rows[shard : shard + 2]) for shard in window])
        return Batch.from_table(pa.concat_tables(tables), rows)
