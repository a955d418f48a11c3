"""One mapper over every element of every row, then one reducer over each row."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from distseq.nn.fusion import is_rowwise, rowwise
from distseq.nn.layer import uncarried
from distseq.nn.randomness import as_rows, call_keys
from distseq.nn.reducers import Reduce, Reducer
from distseq.nn.tables import leaves, map_leaves
from distseq.ragged import Ragged

_FEWEST_ELEMENTS = 32  # below this, looking for repeats costs more than it saves
_MOST_DISTINCT = 0.9


@rowwise
class MapReduce(Module):
    """Runs `mapper` on all elements at once, as if they were the rows of a batch, then `reducer` on each row.

    The input is [rows, elements, ...], a Ragged, or a table of those. For a nested Ragged the mapper gets the inner
    Ragged. `reducer` is a module, the name of a `Reduce`, or None to keep one result for each element.
    """

    def __init__(self, mapper: Module, reducer: Module | str | None = None) -> None:
        super().__init__()
        self.mapper = mapper
        self.reducer = Reduce(reducer) if isinstance(reducer, str) else reducer

    def forward(self, x: Any) -> Any:
        first, *others = leaves(x)
        _check(first, others)
        if (repeats := self._repeats(x)) is not None:
            return self._map_distinct(x, *repeats)
        with as_rows(call_keys(self, first, 2)):
            mapped = self._map(map_leaves(lambda v: v.values if isinstance(v, Ragged) else v.flatten(0, 1), x))
        grouped = map_leaves(lambda values: _regroup(values, first), mapped)
        return grouped if self.reducer is None else self.reducer(grouped)

    def _map(self, elements: Any) -> Any:
        with uncarried(self):  # state is carried for rows, and the next pass has other elements
            return self.mapper(elements)

    def _repeats(self, x: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Where the elements are integer sequences and many repeat: the distinct ones, and which each element is."""
        if torch.compiler.is_compiling() or not isinstance(x, Ragged) or x.depth != 2:
            return None
        ids, count = x.flat, len(x.values)
        if count < _FEWEST_ELEMENTS or ids.is_floating_point() or not ids.is_cpu or not is_rowwise(self.mapper):
            return None
        data, seen = ids.numpy().tobytes(), dict[bytes, int]()
        offsets = (x.values.layout.offsets.numpy() * (len(data) // max(len(ids), 1))).tolist()
        firsts = [seen.setdefault(data[start:end], at) for at, (start, end) in enumerate(pairwise(offsets))]
        if len(seen) > _MOST_DISTINCT * count:
            return None
        distinct = np.fromiter(seen.values(), np.int64, len(seen))
        return distinct, distinct.searchsorted(firsts)

    def _map_distinct(self, x: Ragged, distinct: np.ndarray, which: np.ndarray) -> Any:
        mapped, reducer = self._map(x.values[distinct]), self.reducer
        if isinstance(mapped, Ragged) and isinstance(reducer, Reducer) and is_rowwise(reducer):
            mapped, reducer = reducer(mapped), None  # it works within each element, so it too can skip the repeats
        index = torch.from_numpy(which)
        grouped = map_leaves(
            lambda v: x.with_values(v[which] if isinstance(v, Ragged) else v.index_select(0, index)), mapped
        )
        return grouped if reducer is None else reducer(grouped)


def _check(first: Tensor | Ragged, others: list[Tensor | Ragged]) -> None:
    if first.dim() < 2:
        raise ValueError(f"MapReduce needs [rows, elements, ...], got shape {tuple(first.shape)}")
    for other in others:
        if other.shape[:2] != first.shape[:2] or getattr(other, "layout", None) != getattr(first, "layout", None):
            raise ValueError("MapReduce needs the same number of elements in each row of every entry of a table")


def _regroup(values: Tensor | Ragged, x: Tensor | Ragged) -> Tensor | Ragged:
    return x.with_values(values) if isinstance(x, Ragged) else torch.unflatten(values, 0, x.shape[:2])  # type: ignore[arg-type]
