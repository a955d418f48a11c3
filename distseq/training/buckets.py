"""Flat buffers in which gradients are summed over ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distseq.group import Group

# Enough buckets for most of the traffic to overlap with the backward pass, and few enough to hide their latency.
MOST_BUCKETS, LEAST_BUCKET_BYTES = 8, 1 << 20


@dataclass
class Lane:
    """Sums the start of `mine` over ranks: `send`, any collective, `receive`, any collective, then read `summed`.

    With `shared` [ranks + 1, size], each rank adds up one slice, in rank order; the collectives keep them in step.
    """

    group: Group
    mine: Tensor
    shared: Tensor | None = None
    _size: int = 0
    _transfer: Any = None

    @property
    def summed(self) -> Tensor:
        return (self.mine if self.shared is None else self.shared[-1])[: self._size]

    def send(self, size: int) -> None:
        self._size = size
        if self.shared is None and size:
            self._transfer = self.group.call(dist.all_reduce, self.summed, async_op=True)

    def receive(self) -> Tensor:
        """This rank's slice of the sum."""
        if self.shared is None:
            transfer, self._transfer = self._transfer, None
            if transfer is not None:
                self.group.call(transfer.wait)
            return self.summed.tensor_split(self.group.size)[self.group.rank]
        first, second, *rest, total = self.shared[:, : self._size].tensor_split(self.group.size, 1)[self.group.rank]
        torch.add(first, second, out=total)
        for part in rest:
            total += part
        return total


class Bucket:
    """The whole gradients of some parameters of one dtype, end to end."""

    def __init__(self, parameters: list[nn.Parameter], lane: Lane) -> None:
        self.parameters, self.lane = parameters, lane
        dtype = parameters[0].dtype
        self._flat = lane.mine if lane.mine.dtype == dtype else torch.empty_like(lane.mine, dtype=dtype)
        self._staged, self._published = self._views(lane.mine), self._views(self._flat)

    def send(self) -> None:
        for view, parameter in zip(self._staged, self.parameters, strict=True):
            view.zero_() if parameter.grad is None else view.copy_(parameter.grad.to_dense())
        self.lane.send(len(self._flat))

    def publish(self, factor: float) -> None:
        torch.mul(self.lane.summed.to(self._flat.dtype), factor, out=self._flat)
        for view, parameter in zip(self._published, self.parameters, strict=True):
            parameter.grad = view

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]


def plan_buckets(parameters: list[nn.Parameter], *, is_overlapped: bool) -> list[list[nn.Parameter]]:
    """Last layer first, which is about the order in which the backward pass finishes them."""
    total = sum(parameter.nbytes for parameter in parameters)
    enough = max(total / MOST_BUCKETS, LEAST_BUCKET_BYTES) if is_overlapped else total
    buckets: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, tuple[list[nn.Parameter], float]] = {}
    for parameter in reversed(parameters):
        bucket, used = filling.get(parameter.dtype, ([], 0))
        if not bucket or used >= enough:
            buckets.append(bucket := [])
            used = 0
        bucket.append(parameter)
        filling[parameter.dtype] = bucket, used + parameter.nbytes
    return buckets
