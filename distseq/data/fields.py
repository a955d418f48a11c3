"""Fields turn a column into numbers, and predictions back into values. `Columns` fits them to training data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.nested import BadRow, Nested, offsets

IGNORED = -100
UNKNOWN, END = "<unk>", "<eos>"
Split = Literal["words", "characters"] | None


@dataclass(frozen=True, kw_only=True)
class Field(ABC):
    columns: tuple[str, ...]
    depth: int = 0  # ragged axes of the encoded value: 0 gives a tensor, 1 a Ragged, 2 a nested Ragged
    tokens: int = 0  # how many encoded values the training data holds
    per_row: bool = False

    @abstractmethod
    def __len__(self) -> int:
        """The number of classes, or of features."""

    @abstractmethod
    def read(self, table: pa.Table) -> Nested:
        """The checked values, before anything learned from the training data applies."""

    @abstractmethod
    def _to_numbers(self, values: Nested) -> Nested: ...

    @abstractmethod
    def _from_numbers(self, leaves: np.ndarray) -> pa.Array: ...

    @property
    def attributes(self) -> dict[str, Any]:
        """As `dataclasses.asdict`, which would copy a vocabulary word by word."""
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def encode(self, table: pa.Table) -> Nested:
        values = self.read(table)
        if values.depth < self.depth and not len(values.leaves):  # empty lists do not show their depth
            values = replace(values, lengths=values.lengths + (np.zeros(0, np.int64),) * (self.depth - values.depth))
        if values.depth != self.depth:
            raise BadRow(0, values.column, f"has {values.depth} levels of lists, but had {self.depth} in training")
        return self._to_numbers(values)

    def decode(self, lengths: tuple[np.ndarray, ...], leaves: np.ndarray) -> pa.Array:
        array = self._from_numbers(leaves)
        for level in reversed(lengths):
            array = pa.ListArray.from_arrays(offsets(level).astype(np.int32), array)
        return array

    def _column(self, table: pa.Table, name: str) -> Nested:
        values = Nested.of(name, table[name])
        return values.one_per_row() if self.per_row else values


@dataclass(frozen=True, kw_only=True)
class Symbols(Field):
    """Values looked up in a vocabulary. They are matched as text, so 1 in one file is "1" in another."""

    vocabulary: tuple[str, ...] = field(default=(), repr=False)
    value_type: Literal["string", "int64", "double", "bool"] = "string"
    split: Split = None
    lowercase: bool = False

    def __len__(self) -> int:
        return len(self.vocabulary)

    def read(self, table: pa.Table) -> Nested:
        values = self._column(table, self.columns[0])
        if pa.types.is_floating(values.leaves.type):
            values.refuse(np.asarray(pc.is_nan(values.leaves)), "a value is NaN")
        values = values.as_text()
        if self.lowercase:
            values = values.with_leaves(pc.utf8_lower(values.leaves))
        return values if self.split is None else values.words() if self.split == "words" else values.characters()

    @property
    def names(self) -> tuple[str, ...]:
        """The text of each id."""
        return self.vocabulary

    @cached_property
    def _names(self) -> pa.Array:
        return pa.array(self.names, pa.large_string())

    def _from_numbers(self, leaves: np.ndarray) -> pa.Array:
        names = self._names.take(leaves)
        if self.value_type != "string":
            names = pc.if_else(pc.is_in(names, pa.array([UNKNOWN, END], names.type)), None, names)
        return names.cast(self.value_type)


@dataclass(frozen=True, kw_only=True)
class Tokens(Symbols):
    """Id 0 stands for every token outside the vocabulary. With a `marker`, id 1 ends or starts each row."""

    marker: Literal["start", "end"] | None = None

    def shifted(self) -> Tokens:
        """For a field with `end=True`: the same tokens one step later, the input that predicts this field."""
        if self.marker != "end":
            raise ValueError("shifted() needs tokens made with end=True")
        return replace(self, marker="start")

    def _to_numbers(self, values: Nested) -> Nested:
        ids = pc.index_in(values.leaves, self._names).fill_null(0)
        if self.marker is None:
            return values.with_leaves(ids)
        bounds = offsets(values.lengths[-1])
        marked = np.insert(np.asarray(ids), bounds[:-1] if self.marker == "start" else bounds[1:], 1)
        return Nested(values.column, (*values.lengths[:-1], values.lengths[-1] + 1), pa.array(marked))


@dataclass(frozen=True, kw_only=True)
class Labels(Symbols):
    """Classes. Those `unseen` in training get ids past the last class, so no prediction can match them."""

    ignore: str | None = None
    unseen: tuple[str, ...] = field(default=(), repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        return self.vocabulary + self.unseen

    def read(self, table: pa.Table) -> Nested:
        values = super().read(table)
        if self.ignore != "":  # an empty cell of a CSV file would become a class
            values.refuse(np.asarray(pc.binary_length(values.leaves)) == 0, "a label is missing (empty)")
        return values

    def _to_numbers(self, values: Nested) -> Nested:
        ids = pc.index_in(values.leaves, self._names)
        if self.ignore is not None:
            ids = pc.if_else(pc.equal(values.leaves, self.ignore), pa.scalar(IGNORED, ids.type), ids)
        values.refuse(np.asarray(ids.is_null()), "the label {} is not in the training data")
        return values.with_leaves(ids)


@dataclass(frozen=True, kw_only=True)
class Ids(Field):
    """Whole numbers that are already indices, such as a pretrained tokeniser's."""

    size: int = 2**31

    def __len__(self) -> int:
        return self.size

    def read(self, table: pa.Table) -> Nested:
        values = self._column(table, self.columns[0])
        if len(values.leaves) and not pa.types.is_integer(values.leaves.type):
            raise BadRow(0, values.column, f"ids must be whole numbers, not {values.leaves.type}")
        ids = np.asarray(values.leaves, np.int64)
        values.refuse((ids >= self.size) | ((ids < 0) & (ids != IGNORED)), f"id {{}} is outside 0 to {self.size - 1}")
        return values.with_leaves(pa.array(ids.astype(np.int32)))

    def _to_numbers(self, values: Nested) -> Nested:
        return values

    def _from_numbers(self, leaves: np.ndarray) -> pa.Array:
        return pa.array(leaves)


@dataclass(frozen=True, kw_only=True)
class Floats(Field):
    """Standardised numbers, with a last axis of `len(field)` features, from one column or several side by side."""

    widths: tuple[int | None, ...]  # for each column: the size of its vectors, or None if it holds single numbers
    mean: tuple[float, ...] = field(default=(), repr=False)
    scale: tuple[float, ...] = field(default=(), repr=False)

    def __len__(self) -> int:
        return sum(width or 1 for width in self.widths)

    def read(self, table: pa.Table) -> Nested:
        parts = [self._features(table, name, width) for name, width in zip(self.columns, self.widths, strict=True)]
        for values, _ in parts[1:]:
            check_aligned(values, parts[0][0], exactly=True)
        return parts[0][0].with_leaves(self._vectors(np.concatenate([matrix for _, matrix in parts], axis=1)))

    def _features(self, table: pa.Table, name: str, width: int | None) -> tuple[Nested, np.ndarray]:
        values = self._column(table, name)
        try:
            numbers = np.asarray(values.leaves.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            text = values.as_text().leaves
            is_number = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
            values.refuse(~np.asarray(is_number), "{} is not a number")
            raise BadRow(0, name, f"values of type {values.leaves.type} are not numbers") from None
        values.refuse(~np.isfinite(numbers), "{} is not a finite number")
        if width is not None and len(numbers):
            if not values.depth:
                raise BadRow(0, name, f"holds single numbers, but held vectors of {width} in training")
            values.refuse(
                values.lengths[-1] != width, f"a vector has {{}} numbers, not {width}", level=values.depth - 1
            )
        if width is not None and values.depth and (len(numbers) or values.depth > self.depth):
            values = replace(values, lengths=values.lengths[:-1])
        return values, numbers.reshape(-1, width or 1)

    def matrix(self, values: Nested) -> np.ndarray:
        """[steps, features]"""
        return np.asarray(values.leaves.flatten()).reshape(-1, len(self))

    def _vectors(self, matrix: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), len(self))

    def _to_numbers(self, values: Nested) -> Nested:
        scaled = (self.matrix(values) - self.mean) / self.scale
        values.refuse((abs(scaled) > np.finfo(np.float32).max).any(1), "{} is too large for 32-bit floats")
        return values.with_leaves(self._vectors(scaled.astype(np.float32)))

    def _from_numbers(self, leaves: np.ndarray) -> pa.Array:
        matrix: Any = leaves.reshape(-1, len(self)) * self.scale + self.mean
        return pa.array(matrix[:, 0]) if self.widths == (None,) else self._vectors(matrix)


def check_aligned(values: Nested, other: Nested, *, exactly: bool = False) -> None:
    """Refuses a row of `values` whose lists are not as long as those of `other`, which may nest deeper."""
    if other.depth < values.depth or (exactly and other.depth != values.depth):
        raise BadRow(0, values.column, f"has {values.depth} levels of lists, but {other.column!r} has {other.depth}")
    for level, (ours, theirs) in enumerate(zip(values.lengths, other.lengths, strict=False)):
        if (differs := ours != theirs).any():
            values.refuse(differs, f"has {{}} steps, but {other.column!r} has {theirs[differs][0]}", level=level)
