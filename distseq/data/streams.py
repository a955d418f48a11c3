"""The loader for truncated backpropagation through time."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distseq.data.encoding import Batch
from distseq.data.loader import Position, Step
from distseq.data.nested import offsets
from distseq.data.shards import Shards, parse_shard
from distseq.errors import InputError
from distseq.group import Group
from distseq.ragged import Ragged
from distseq.ragged.arrow import from_arrow


class StreamLoader:
    """Joins all rows end to end and cuts the result into equal streams. A step takes the next chunk of each.

    A row of a batch is a stream, and its id is the stream's number. A stream stays on one rank.
    """

    def __init__(self, shards: Shards, group: Group, *, batch_tokens: int, streams: int) -> None:
        if batch_tokens < streams:
            raise InputError(f"batch_tokens must be at least the number of streams, {streams}, got {batch_tokens}")
        self.shards, self.chunk = shards, batch_tokens // streams
        self._bounds = np.arange(streams + 1) * shards.tokens // streams
        self._mine = np.array_split(np.arange(streams), group.size)[group.rank]
        self._first_tokens = offsets(np.array([shard.tokens for shard in shards.shards]))
        self._fetch = lru_cache(3 * len(self._mine) + 1)(self._start_reading)
        self._pool = ThreadPoolExecutor(4)
        self.steps_per_epoch = max(-(-int(np.diff(self._bounds).max()) // self.chunk), 1)

    def epoch(self, epoch: int, window: int = 0, batch: int = 0) -> Iterator[Step]:
        for index in range(batch, self.steps_per_epoch):
            starts = np.minimum(self._bounds[:-1] + index * self.chunk, self._bounds[1:])
            sizes = np.minimum(self._bounds[1:] - starts, self.chunk)
            mine = self._mine[sizes[self._mine] > 0]
            parts = [part for stream in mine for part in self._slices(stream, starts[stream], sizes[stream])]
            parts = parts or [[column[:0] for column in self._fetch(0).result()]]
            values: list[Tensor | Ragged] = [
                Ragged(torch.cat(column), torch.from_numpy(sizes[mine])) for column in zip(*parts, strict=True)
            ]
            following = Position(epoch, 0, index + 1) if index + 1 < self.steps_per_epoch else Position(epoch + 1)
            yield Step(Batch(mine, sizes[mine], values), np.flatnonzero(sizes), int(sizes.sum()), following)

    def sweep(self) -> Iterator[Batch]:
        return (step.share for step in self.epoch(0))

    def _slices(self, stream: int, start: int, size: int) -> Iterator[list[Tensor]]:
        stop = start + size
        while start < stop:
            shard = int(self._first_tokens.searchsorted(start, side="right")) - 1
            first, end = self._first_tokens[shard : shard + 2]
            columns = self._fetch(shard)
            if end < self._bounds[stream + 1]:
                self._fetch(shard + 1)  # it arrives while this one trains
            yield [column[start - first : stop - first] for column in columns.result()]
            start = end

    def _start_reading(self, shard: int) -> Future[list[Tensor]]:
        return self._pool.submit(self._read, shard)

    def _read(self, shard: int) -> list[Tensor]:
        return [from_arrow(column).values for column in parse_shard(self.shards.read(shard)).columns[:-1]]  # type: ignore[misc]
