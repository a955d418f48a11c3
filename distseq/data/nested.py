"""An Arrow column taken apart into lengths and leaves, so that fields work on flat arrays at any depth."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.errors import InputError
from distseq.ragged.arrow import is_list


class BadRow(InputError):
    """A fault in one row of a table. Whoever knows the table's file restates it with the place."""

    def __init__(self, row: int, column: str, problem: str) -> None:
        super().__init__(row, column, problem)
        self.row, self.column, self.problem = row, column, problem

    def at(self, place: str) -> InputError:
        return InputError(f"{place}, column {self.column!r}: {self.problem}")


@dataclass(frozen=True)
class Nested:
    column: str
    lengths: tuple[np.ndarray, ...]  # one array for each list level, outermost first
    leaves: pa.Array

    @staticmethod
    def of(column: str, array: pa.Array | pa.ChunkedArray) -> Nested:
        """Refuses nulls at any level."""
        nested = Nested(column, (), array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
        while True:
            if nested.leaves.null_count:
                nested.refuse(np.asarray(nested.leaves.is_null()), "a value is missing (null)")
            if not is_list(nested.leaves.type):
                return nested
            nested = nested.deeper(np.asarray(pc.list_value_length(nested.leaves)), nested.leaves.flatten())

    @property
    def depth(self) -> int:
        return len(self.lengths)

    def deeper(self, lengths: np.ndarray, leaves: pa.Array) -> Nested:
        return Nested(self.column, (*self.lengths, lengths.astype(np.int64)), leaves)

    def with_leaves(self, leaves: pa.Array) -> Nested:
        return replace(self, leaves=leaves)

    def refuse(self, bad: np.ndarray, problem: str, *, level: int | None = None) -> None:
        """Raises for the first true entry of `bad`, a mask over the leaves or over the lists of one level.

        `{}` in `problem` stands for that leaf, or for that list's length.
        """
        if not bad.any():
            return
        index = int(bad.argmax())
        value = self.leaves[index].as_py() if level is None else int(self.lengths[level][index])
        for lengths in reversed(self.lengths[:level]):
            index = int(np.searchsorted(lengths.cumsum(), index, side="right"))
        raise BadRow(index, self.column, problem.replace("{}", repr(value)[:60], 1))

    def leaves_per_row(self) -> np.ndarray:
        counts = np.ones(len(self.leaves), np.int64) if not self.lengths else self.lengths[-1]
        for lengths in reversed(self.lengths[:-1]):
            counts = np.diff(offsets(counts)[offsets(lengths)])
        return counts

    def to_arrow(self) -> pa.Array:
        array = self.leaves
        for lengths in reversed(self.lengths):
            array = pa.LargeListArray.from_arrays(offsets(lengths), array)
        return array

    def as_text(self) -> Nested:
        try:
            text = self.leaves.cast(pa.large_string())
        except pa.ArrowException:
            raise BadRow(0, self.column, f"values of type {self.leaves.type} cannot be tokens or labels") from None
        # One spelling for an accented letter, whichever system saved the file.
        is_ascii = np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) < 0x80
        return self.with_leaves(text if is_ascii else pc.utf8_normalize(text, "NFC"))

    def words(self) -> Nested:
        """Each text becomes a list of its whitespace-separated words."""
        parts = pc.utf8_split_whitespace(self.leaves)
        is_word = np.asarray(pc.binary_length(parts.flatten())) > 0
        lengths = np.bincount(np.asarray(pc.list_parent_indices(parts))[is_word], minlength=len(parts))
        return self.deeper(lengths, parts.flatten().filter(is_word))

    def characters(self) -> Nested:
        """Each text becomes a list of its code points."""
        whole = pa.LargeListArray.from_arrays([0, len(self.leaves)], self.leaves)
        text = pc.binary_join(whole, pa.scalar("", pa.large_string()))[0].as_buffer()
        starts = np.flatnonzero(np.frombuffer(text, np.uint8) & 0xC0 != 0x80)  # not UTF-8 continuation bytes
        bounds = pa.py_buffer(np.append(starts, len(text)))
        characters = pa.LargeStringArray.from_buffers(len(starts), bounds, text)
        return self.deeper(np.asarray(pc.utf8_length(self.leaves)), characters)

    def one_per_row(self) -> Nested:
        """A long table repeats a sequence's label on each of its steps; this keeps it once."""
        if not self.lengths:
            return self
        counts = self.leaves_per_row()
        self.refuse(counts == 0, "needs one value for the row, but is empty", level=0)
        firsts = offsets(counts)[:-1]
        differs = pc.not_equal(self.leaves, self.leaves.take(np.repeat(firsts, counts)))
        self.refuse(np.asarray(differs), "needs one value for the row, but {} differs from the row's first")
        return Nested(self.column, (), self.leaves.take(firsts))


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int64)
