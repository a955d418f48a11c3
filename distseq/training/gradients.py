"""Sums gradients over ranks, in a fixed order, and scales them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from distseq.group import Group
from distseq.training.buckets import Bucket, Lane, plan_buckets
from distseq.training.neighbours import Neighbours
from distseq.training.touched_rows import TouchedRows, find_tables

_CACHE_LINE = 64


class Gradients:
    """A step is `clear`, a `collecting` around each micro-batch, `sum`, then `scale`."""

    def __init__(self, network: nn.Module, group: Group, cleanup: ExitStack, *, compress: bool = False) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.group, self._compress, self._shared_bytes = group, compress, 0
        self._buckets: list[Bucket] = []
        self._tables: list[TouchedRows] = []
        self._sent, self._is_stale, self._used = 0, False, list[float]()
        if group.size > 1:
            self._lay_out(find_tables(network), cleanup)

    def clear(self) -> None:
        self._is_stale = self._sent > 0  # the step starts again after running out of memory
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def collecting(self, *, is_last: bool) -> Iterator[None]:
        """In a step's last micro-batch, each bucket leaves as soon as the backward pass has filled it."""
        with ExitStack() as cleanup:
            for table in self._tables:
                cleanup.enter_context(table.looking_up())
            if is_last and not isinstance(self.group, Neighbours):  # they have no idle core to overlap on
                missing = [set(bucket.parameters) for bucket in self._buckets]
                for place, bucket in enumerate(self._buckets):
                    for parameter in bucket.parameters:
                        hook = parameter.register_post_accumulate_grad_hook(partial(self._filled, missing, place))
                        cleanup.callback(hook.remove)
            yield

    def sum(self, numbers: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Also sums the caller's float64 `numbers` on the host, and its `totals`, to which the norm is appended."""
        for bucket in self._buckets[self._sent :]:
            bucket.send()
        if self._tables:
            touched = self.group.gather([table.touched() for table in self._tables])
            for table, by_rank in zip(self._tables, zip(*touched, strict=True), strict=True):
                table.send(list(by_rank))
        flags = [self._is_stale, *(parameter.grad is not None for parameter in self.parameters)]
        header = self.group.sum(torch.cat([numbers, torch.tensor(flags, dtype=torch.float64)]))
        is_stale, *self._used = header[len(numbers) :].tolist()
        for bucket in self._buckets if is_stale else ():
            bucket.lane.receive()
            bucket.send()
        self._sent, self._is_stale = 0, False

        parts = [carrier.lane.receive() for carrier in self._carriers] if self._carriers else self._own_values()
        # dot accumulates in blocks, so it is faster than vector_norm on a CPU and no less exact.
        flats = [part.reshape(-1).to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
        squares = sum((torch.dot(flat, flat).double() for flat in flats), totals.new_zeros(()))
        totals = self.group.sum(torch.cat([totals, squares[None]]))
        totals[-1].sqrt_()
        return header[: len(numbers)], totals

    def scale(self, factor: float) -> None:
        """Leaves no gradient on a parameter that no rank used, so the optimiser does not touch it."""
        for carrier in self._carriers:
            carrier.publish(factor)
        if not self._carriers and (values := self._own_values()):
            torch._foreach_mul_(values, factor)
        for parameter, users in zip(self.parameters, self._used, strict=True):
            if not users:
                parameter.grad = None

    @property
    def _carriers(self) -> list[Bucket | TouchedRows]:
        return [*self._buckets, *self._tables]

    def _filled(self, missing: list[set[nn.Parameter]], place: int, parameter: nn.Parameter) -> None:
        """Buckets leave in order, so that all ranks make the same calls whichever parameters they used."""
        self._is_stale |= place < self._sent  # reentrant checkpointing can add to a gradient twice
        missing[place].discard(parameter)
        while self._sent < len(missing) and not missing[self._sent]:
            self._buckets[self._sent].send()
            self._sent += 1

    def _own_values(self) -> list[Tensor]:
        values = []
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad._values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        return values

    def _lay_out(self, tables: list[nn.Module], cleanup: ExitStack) -> None:
        weights = [table.get_parameter("weight") for table in tables]
        dense = [parameter for parameter in self.parameters if not any(parameter is weight for weight in weights)]
        if all(parameter.is_cpu for parameter in self.parameters):
            room = sum(parameter.nbytes + _CACHE_LINE for parameter in self.parameters) * (self.group.size + 1)
            self.group = Neighbours.meet(self.group, room, cleanup) or self.group
        buckets = plan_buckets(dense, is_overlapped=not isinstance(self.group, Neighbours))
        self._buckets = [Bucket(parameters, self._lane(parameters)) for parameters in buckets]
        self._tables = [TouchedRows(table, self._lane([weight])) for table, weight in zip(tables, weights, strict=True)]

    def _lane(self, parameters: list[nn.Parameter]) -> Lane:
        group, size = self.group, sum(parameter.numel() for parameter in parameters)
        dtype = torch.bfloat16 if self._compress else parameters[0].dtype
        if not isinstance(group, Neighbours):
            return Lane(group, parameters[0].new_empty(size, dtype=dtype))
        # Rows start on a cache line, as a fresh tensor does, so that kernels round alike on every rank.
        start, row_bytes = self._shared_bytes, (size * dtype.itemsize // _CACHE_LINE + 1) * _CACHE_LINE
        self._shared_bytes += (group.size + 1) * row_bytes
        shared = group.memory[start : self._shared_bytes].view(dtype).view(group.size + 1, -1)[:, :size]
        return Lane(group, shared[group.rank], shared)
