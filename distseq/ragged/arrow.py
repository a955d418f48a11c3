"""Ragged to and from Arrow's list layout, with no loop over rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distseq.ragged.core import Ragged


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def ragged_from_arrow(column: pa.Array | pa.ChunkedArray) -> Ragged:
    if not is_list(column.type):
        raise ValueError(f"a Ragged needs a list column, got {column.type}")
    array = _whole(column)
    lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
    return Ragged(from_arrow(array.flatten()), torch.from_numpy(lengths))


def from_arrow(column: pa.Array | pa.ChunkedArray) -> Tensor | Ragged:
    """Numbers and fixed-size lists of them give a tensor; other lists give a Ragged."""
    array = _whole(column)
    if not is_list(array.type):
        if pa.types.is_null(array.type):  # the element type of a column of empty lists
            return torch.empty(0)
        if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or array.type == pa.bool_()):
            raise ValueError(f"a Ragged holds numbers, got {array.type}")
        return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    if pa.types.is_fixed_size_list(array.type) and isinstance(inner := from_arrow(array.flatten()), Tensor):
        return inner.view(len(array), array.type.list_size, *inner.shape[1:])
    return ragged_from_arrow(array)


def to_arrow(value: Tensor | Ragged) -> pa.Array:
    if isinstance(value, Ragged):
        return pa.LargeListArray.from_arrays(value.layout.offsets.numpy(), to_arrow(value.values))
    if value.dim() > 1:
        return pa.FixedSizeListArray.from_arrays(to_arrow(value.flatten(0, 1)), value.size(1))
    return pa.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if column.null_count:
        raise ValueError(f"a Ragged holds no nulls, but the column has {column.null_count}")
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
