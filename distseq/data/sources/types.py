"""Arrow has many layouts for the same values. Sources give one: plain strings, lists and numbers."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == ["type", "size", "indices", "values"]


def plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.FixedShapeTensorType):
        nested = plain_type(kind.value_type)
        for _ in kind.shape:
            nested = pa.list_(nested)
        return nested
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if is_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if is_spark_vector(kind):
        return pa.list_(pa.float64())
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return _PLAIN.get(kind, kind)


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The narrowest type that holds the values of both, if there is one."""
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """The same values in `target`, which is the array's plain type or a wider one."""
    kind = array.type
    if kind == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if isinstance(kind, pa.FixedShapeTensorType):
        return conform(_tensor_lists(array), target)
    if isinstance(kind, pa.BaseExtensionType):
        return conform(array.storage, target)
    if pa.types.is_dictionary(kind):
        return conform(array.dictionary, target).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        return conform(pc.run_end_decode(array), target)
    if is_spark_vector(kind):
        return _dense_vectors(array)
    if is_list(kind):
        return with_values(array, conform(array.flatten(), target.value_type))
    if pa.types.is_struct(kind):
        children = dict(zip((field.name for field in kind), array.flatten(), strict=True))
        fields = [conform(children.get(field.name, pa.nulls(len(array))), field.type) for field in target]
        return pa.StructArray.from_arrays(fields, fields=list(target), mask=array.is_null())
    return array.cast(target)


def lists_of(values: pa.Array, lengths: np.ndarray, nulls: pa.Array | None = None) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=nulls)


def list_lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def with_values(lists: pa.Array, values: pa.Array) -> pa.Array:
    """`lists`, with `values` in place of its flattened ones."""
    return lists_of(values, list_lengths(lists), lists.is_null() if lists.null_count else None)


def _tensor_lists(tensors: pa.Array) -> pa.Array:
    shape, values = tensors.type.shape, tensors.storage.flatten()
    if permutation := tensors.type.permutation:
        order = np.arange(len(values)).reshape(-1, *shape).transpose(0, *(axis + 1 for axis in permutation))
        shape, values = order.shape[1:], values.take(order.ravel())
    rows = len(tensors) - tensors.null_count
    for axis in reversed(range(1, len(shape))):
        values = lists_of(values, np.full(rows * math.prod(shape[:axis]), shape[axis]))
    return lists_of(values, np.asarray(tensors.is_valid()) * shape[0], tensors.is_null())


def _dense_vectors(vectors: pa.Array) -> pa.Array:
    """Spark ML vectors. Type 1 is dense; type 0 is sparse, with a size and the indices of its values."""
    kinds, sizes, indices, values = vectors.flatten()
    sparse = np.asarray(pc.equal(kinds, 0).fill_null(False))
    stored = list_lengths(values)
    lengths = np.where(sparse, np.asarray(sizes.fill_null(0)), stored)
    rows = np.repeat(np.arange(len(vectors)), stored)
    places = np.arange(len(rows)) - (np.cumsum(stored) - stored)[rows]
    if (list_lengths(indices) != stored)[sparse].any():
        raise pa.ArrowInvalid("a sparse vector has unequal numbers of indices and values")
    places[sparse[rows]] = np.asarray(indices.filter(sparse).flatten())
    if ((places < 0) | (places >= lengths[rows])).any():
        raise pa.ArrowInvalid("a sparse vector has an index outside its size")
    dense = np.zeros(lengths.sum())
    dense[(np.cumsum(lengths) - lengths)[rows] + places] = np.asarray(values.flatten())
    return lists_of(pa.array(dense), lengths, vectors.is_null())
