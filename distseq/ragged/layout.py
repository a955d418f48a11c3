"""How flat steps divide into rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from distseq.tracing import is_exporting

T = TypeVar("T")


class Layout:
    """Row lengths and the indices that follow from them, on the host, each computed once for all layers."""

    def __init__(self, lengths: Tensor, steps: int) -> None:
        self.lengths = lengths  # [rows], int64
        self.steps = steps
        self._cache: dict[Hashable, Any] = {}

    @staticmethod
    def of(lengths: Tensor) -> Layout:
        return Layout(lengths, _size(lengths.sum()))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            # An index first needed under inference_mode must still serve a later backward pass.
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):
                    return self.cached(key, make)
            self._cache[key] = make()
        value: T = self._cache[key]
        return value

    def on(self, device: torch.device) -> Layout:
        """A twin whose indices are computed on `device`, from one copy of the lengths."""
        if device == self.lengths.device:
            return self
        return self.cached(device, lambda: Layout(self.lengths.to(device, non_blocking=True), self.steps))

    @property
    def offsets(self) -> Tensor:
        """[rows + 1]: where each row starts, then the total."""
        return self.cached("offsets", lambda: torch.constant_pad_nd(self.lengths, (1, 0)).cumsum(0))

    @property
    def row_ids(self) -> Tensor:
        """[steps]: the row of each step."""
        return self.cached("row_ids", self._row_ids)

    def _row_ids(self) -> Tensor:
        if torch.compiler.is_compiling() or not self.lengths.is_cpu:
            return torch.repeat_interleave(self.lengths, output_size=self.steps)
        return torch.from_numpy(np.arange(self.lengths.numel()).repeat(self.lengths.numpy()))  # several times quicker

    @property
    def positions(self) -> Tensor:
        """[steps]: the place of each step within its row."""
        return self.cached(
            "positions",
            lambda: torch.arange(self.steps, device=self.lengths.device) - self.offsets.index_select(0, self.row_ids),
        )

    @property
    def max_length(self) -> int:
        return self.cached("max_length", lambda: _size(torch.constant_pad_nd(self.lengths, (1, 0)).max()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        # An exported program cannot branch on lengths; its shape checks still compare the totals.
        return self is other or is_exporting() or torch.equal(self.lengths, other.lengths)

    def __hash__(self) -> int:
        return hash((len(self.lengths), self.steps))

    def __reduce__(self) -> tuple[type[Layout], tuple[Tensor, int]]:
        return Layout, (self.lengths, self.steps)


def _size(scalar: Tensor) -> int:
    size: Any = scalar.item()  # under export, a symbol
    if is_exporting():  # its first call imports half a second of modules
        torch._check(size >= 0)
    return size
