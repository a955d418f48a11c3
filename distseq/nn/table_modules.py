"""Modules that merge, split and route tables, under the names that Torch gave them."""

import operator
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from distseq.nn.fusion import rowwise
from distseq.nn.tables import elements, leaves, like
from distseq.ragged import Ragged


def _merge(function: Callable[[Any, Any], Any], table: Any) -> Any:
    if not (entries := elements(table)):
        raise ValueError("a merge needs 1 or more entries, got an empty table")
    return reduce(function, entries)


@rowwise
class CAddTable(Module):
    """The sum of a table's entries."""

    def forward(self, table: Any) -> Any:
        return _merge(operator.add, table)


@rowwise
class CSubTable(Module):
    """The first entry minus the others."""

    def forward(self, table: Any) -> Any:
        return _merge(operator.sub, table)


@rowwise
class CMulTable(Module):
    """The product of a table's entries."""

    def forward(self, table: Any) -> Any:
        return _merge(operator.mul, table)


@rowwise
class CDivTable(Module):
    """The first entry divided by the others."""

    def forward(self, table: Any) -> Any:
        return _merge(operator.truediv, table)


@rowwise
class CMaxTable(Module):
    """The elementwise maximum of a table's entries."""

    def forward(self, table: Any) -> Any:
        return _merge(torch.maximum, table)


@rowwise
class JoinTable(Module):
    """Concatenates a table's entries. For Raggeds, axis 0 appends rows and axis 1 joins each row's steps."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self._mixes_rows = dim < -1 or dim == 0

    def forward(self, table: Any) -> Any:
        entries = elements(table)
        if any(isinstance(entry, Ragged) for entry in entries):
            return Ragged.cat(entries, self.dim)
        return torch.cat(entries, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class SplitTable(Module):
    """The list of slices along an axis. A Ragged splits into its rows, or along a feature axis."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor | Ragged) -> list[Any]:
        if isinstance(x, Tensor):
            return list(x.unbind(self.dim))
        if x.axis(self.dim) == 0:
            return list(x)
        return [x.with_flat(part) for part in x.flat.unbind(x.feature_axis(self.dim, "SplitTable"))]

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class SelectTable(Module):
    """One entry of a table, by position or key."""

    def __init__(self, index: Hashable) -> None:
        super().__init__()
        self.index = index

    def forward(self, table: Any) -> Any:
        return (table if isinstance(table, dict) else elements(table))[self.index]  # type: ignore[call-overload]

    def extra_repr(self) -> str:
        return repr(self.index)


class NarrowTable(Module):
    """The list of `length` entries from position `offset`."""

    def __init__(self, offset: int, length: int = 1) -> None:
        super().__init__()
        self.offset, self.length = offset, length

    def forward(self, table: Any) -> list[Any]:
        entries = elements(table)
        if self.offset < -len(entries) or len(chosen := entries[self.offset :][: self.length]) != self.length:
            raise ValueError(f"a table of {len(entries)} has no {self.length} entries from offset {self.offset}")
        return chosen


@rowwise
class FlattenTable(Module):
    """The leaves of a nested table, as one list."""

    def forward(self, table: Any) -> list[Any]:
        return leaves(table)


class _Branches(Module):
    def __init__(self, *branches: Module) -> None:
        super().__init__()
        for number, branch in enumerate(branches):
            self.add_module(str(number), branch)

    @property
    def branches(self) -> list[Any]:
        return list(self._modules.values())


@rowwise
class ConcatTable(_Branches):
    """Gives the same input to every branch, and returns the list of their outputs."""

    def forward(self, x: Any) -> list[Any]:
        return [branch(x) for branch in self.branches]


@rowwise
class ParallelTable(_Branches):
    """Gives each entry of a table to its own branch, and returns a table of the same type."""

    def forward(self, table: Any) -> Any:
        entries, branches = elements(table), self.branches
        if len(entries) != len(branches):
            raise ValueError(f"ParallelTable has {len(branches)} branches, but the table has {len(entries)} entries")
        return like(table, [branch(entry) for branch, entry in zip(branches, entries, strict=True)])
