"""The processes of one run, and the few things they say to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class PeerLost(RuntimeError):
    """A collective broke because another process is gone. Unlike a bug, this is worth a restart."""


@dataclass(frozen=True)
class Group:
    """The default is a process on its own, for which every collective is the identity."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> Group:
        return Group(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Group()

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self.call(dist.all_reduce, tensor)
        return tensor

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        self.call(dist.all_gather_object, values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        holder = [value]
        self.call(dist.broadcast_object_list, holder, source)
        return holder[0]

    def call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return collective(*args, **kwargs) if self.size > 1 else None
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
