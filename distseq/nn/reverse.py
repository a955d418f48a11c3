"""Reversal along an axis."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from distseq.nn.tables import map_leaves
from distseq.ragged import Ragged


class SeqReverseSequence(Module):
    """Reverses axis `dim` of a tensor, or of each leaf of a table. A ragged axis is reversed within each row."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Any) -> Any:
        return map_leaves(lambda leaf: _reverse(leaf, self.dim), x)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def _reverse(x: Tensor | Ragged, dim: int) -> Tensor | Ragged:
    if isinstance(x, Tensor):
        return x.flip(dim)
    if (dim := x.axis(dim)) == 0:
        return x[::-1]
    if dim > 1:
        return x.with_values(_reverse(x.values, dim - 1))
    layout = x.layout if isinstance(x.values, Ragged) else x.layout.on(x.device)
    mirror = layout.cached("mirror", lambda: layout.offsets.index_select(0, layout.row_ids + 1) - 1 - layout.positions)
    return x.with_values(x.values[mirror] if isinstance(x.values, Ragged) else torch.index_select(x.values, 0, mirror))
