"""The order in which a recurrence visits a ragged batch: time first, longest row first."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distseq.ragged import Layout


class Packing:
    """At time t the rows still running are the first `batch_sizes[t]` of `order`. All on the host."""

    def __init__(self, layout: Layout) -> None:
        lengths = layout.lengths.numpy()
        self.order = (-lengths).argsort(kind="stable")  # [rows]
        self.lengths = lengths[self.order]
        self.starts = (lengths.cumsum() - lengths)[self.order]
        self.batch_sizes = len(lengths) - np.bincount(lengths).cumsum()[:-1]  # [longest]

    @staticmethod
    def of(layout: Layout) -> "Packing":
        return layout.cached("packing", lambda: Packing(layout))

    @cached_property
    def addresses(self) -> dict[str, int]:
        return {name: getattr(self, name).ctypes.data for name in ("batch_sizes", "starts", "lengths")}

    @cached_property
    def ranks(self) -> np.ndarray:
        """[rows]: the place of each row in `order`."""
        return _inverse(self.order)

    @cached_property
    def _forward(self) -> tuple[np.ndarray, np.ndarray]:
        return self._permutation(self.starts, 1)

    @cached_property
    def _backward(self) -> tuple[np.ndarray, np.ndarray]:
        return self._permutation(self.starts + self.lengths - 1, -1)

    def _permutation(self, firsts: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        times = np.repeat(np.arange(len(self.batch_sizes)), self.batch_sizes)
        ranks = np.arange(len(times)) - (self.batch_sizes.cumsum() - self.batch_sizes)[times]
        steps = firsts[ranks] + stride * times
        return steps, _inverse(steps)

    def pack(self, flat: Tensor, reverse: bool = False) -> Tensor:
        """[steps, ...] from row order to time order. With `reverse`, every row is read from its end."""
        return select(flat, (self._backward if reverse else self._forward)[0])

    def unpack(self, packed: Tensor, reverse: bool = False) -> Tensor:
        return select(packed, (self._backward if reverse else self._forward)[1])


def select(tensor: Tensor, indices: np.ndarray, dim: int = 0) -> Tensor:
    return tensor.index_select(dim, torch.from_numpy(indices).to(tensor.device, non_blocking=True))


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
