"""Ragged: rows of any length, with no padding."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils import _pytree as pytree

from distseq.ragged.layout import Layout
from distseq.ragged.stepwise import apply_stepwise
from distseq.tracing import is_exporting

if TYPE_CHECKING:
    import pyarrow as pa


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Ragged]:
    def method(*operands: Any) -> Ragged:
        result: Ragged = apply_stepwise(function, operands[::-1] if reflected else operands, {}, Ragged)
        return result

    return method


def _equality(function: Callable[..., Any]) -> Callable[..., Any]:
    compare = _operator(function)
    return lambda self, other: compare(self, other) if isinstance(other, Ragged | Tensor | Number) else NotImplemented


class Ragged:
    """Rows of different lengths: `values` [steps, ...] holds them end to end, `lengths` [rows] divides them.

    `values` may itself be a Ragged, whose rows are then this one's steps. Axis 0 is rows, axis 1 is steps.
    """

    __slots__ = ("layout", "values")
    values: Any  # Tensor | Ragged; Any spares every caller of a flat Ragged a narrowing
    layout: Layout

    def __init__(self, values: Tensor | Ragged, lengths: Tensor | Sequence[int] | Layout) -> None:
        self.values = values
        steps = values.size(0)
        self.layout = lengths if isinstance(lengths, Layout) else Layout(_checked(lengths, steps), steps)
        if not is_exporting() and self.layout.steps != steps:
            raise ValueError(f"lengths add up to {self.layout.steps}, but values has {steps} steps")

    @property
    def lengths(self) -> Tensor:
        return self.layout.lengths

    @property
    def flat(self) -> Tensor:
        """The innermost values."""
        return self.values.flat if isinstance(self.values, Ragged) else self.values

    @property
    def innermost(self) -> Ragged:
        """The Ragged whose values are `flat`."""
        return self.values.innermost if isinstance(self.values, Ragged) else self

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """One for each ragged axis, outermost first."""
        return (self.layout, *self.values.layouts) if isinstance(self.values, Ragged) else (self.layout,)

    @property
    def depth(self) -> int:
        return len(self.layouts)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for a ragged axis."""
        return (self.lengths.size(0), *[None] * self.depth, *self.flat.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.flat.dtype

    @property
    def device(self) -> torch.device:
        return self.flat.device

    def dim(self) -> int:
        return self.depth + self.flat.dim()

    def size(self, dim: int) -> int:
        if (size := self.shape[dim]) is None:
            raise ValueError(f"axis {dim} of a Ragged has no one size; see its lengths")
        return size

    def axis(self, dim: int) -> int:
        """`dim`, counted from the front."""
        if not -self.dim() <= dim < self.dim():
            raise IndexError(f"dim must be from {-self.dim()} to {self.dim() - 1} for shape {self.shape}, got {dim}")
        return dim % self.dim()

    def feature_axis(self, dim: object, caller: str) -> int:
        """The axis of `flat` that the feature axis `dim` is."""
        if not isinstance(dim, int) or self.axis(dim) <= self.depth:
            raise ValueError(f"{caller} on a Ragged of shape {self.shape} needs dim to be a feature axis, got {dim}")
        return self.axis(dim) - self.depth

    def __len__(self) -> int:
        return len(self.lengths)

    def with_values(self, values: Tensor | Ragged) -> Ragged:
        return Ragged(values, self.layout)

    def with_flat(self, flat: Tensor) -> Ragged:
        return self.with_values(self.values.with_flat(flat) if isinstance(self.values, Ragged) else flat)

    def with_innermost(self, rows: Tensor | Ragged) -> Any:
        """Replaces each row of `innermost`, with other steps or with one value."""
        return self.with_values(self.values.with_innermost(rows)) if isinstance(self.values, Ragged) else rows

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """As Tensor.to. Lengths stay on the host."""
        return self.with_flat(self.flat.to(*args, **kwargs))

    def detach(self) -> Ragged:
        return self.with_flat(self.flat.detach())

    def pin_memory(self) -> Ragged:
        return self.with_flat(self.flat.pin_memory())

    def argmax(self, dim: int) -> Ragged:
        return _operator(torch.argmax)(self, dim)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | Tensor) -> Any:
        """One row for an integer; a Ragged of rows for a slice, indices or a mask."""
        offsets = self.layout.offsets
        if isinstance(index, int | np.integer) or getattr(index, "ndim", None) == 0:
            row = range(len(self))[index]  # type: ignore[index]
            return self.values[int(offsets[row]) : int(offsets[row + 1])]
        if isinstance(index, tuple):
            raise TypeError(
                "a Ragged is indexed by rows alone; for features use r.with_flat(r.flat[:, ...]), "
                'and for the last step nn.Reduce("last")'
            )
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows and rows.step == 1:
                return Ragged(self.values[int(offsets[rows.start]) : int(offsets[rows.stop])], self.lengths[index])
            index = rows
        # NumPy, because the loader calls this for every batch and it costs a fraction of torch on small arrays.
        chosen = np.asarray(index.cpu() if isinstance(index, Tensor) else index, None if len(index) else np.int64)
        lengths = self.lengths.numpy()[chosen]
        steps = np.repeat(offsets.numpy()[1:][chosen] - lengths.cumsum(), lengths)
        steps += np.arange(len(steps))
        layout = Layout(torch.from_numpy(lengths), len(steps))
        if isinstance(self.values, Ragged):
            return Ragged(self.values[steps], layout)
        return Ragged(self.values.index_select(0, torch.from_numpy(steps).to(self.device)), layout)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    @staticmethod
    def cat(parts: Sequence[Ragged], dim: int = 0) -> Ragged:
        """Axis 0 appends rows, a ragged axis joins each row's steps, and a feature axis joins features."""
        first = parts[0]
        if any(not isinstance(part, Ragged) or part.depth != first.depth for part in parts):
            raise ValueError(f"cannot join shapes {[tuple(part.shape) for part in parts]}, where None is a ragged axis")
        if (dim := first.axis(dim)) > 1:
            if any(part.layout != first.layout for part in parts):
                raise ValueError(f"cannot join Raggeds with different lengths on axis {dim}")
            return first.with_values(_cat([part.values for part in parts], dim - 1))
        appended = Ragged(_cat([part.values for part in parts], 0), torch.cat([part.lengths for part in parts]))
        if dim == 0:
            return appended
        if any(len(part) != len(first) for part in parts):
            raise ValueError(f"cannot join the steps of Raggeds with {[len(part) for part in parts]} rows")
        interleaved = appended[torch.arange(len(appended)).view(len(parts), len(first)).T.flatten()]
        return Ragged(interleaved.values, torch.stack([part.lengths for part in parts]).sum(0))

    @staticmethod
    def from_dense(x: Tensor) -> Ragged:
        """From [rows, steps, ...], where every step is real."""
        if x.dim() < 2:
            raise ValueError(f"expected [rows, steps, ...], got shape {tuple(x.shape)}")
        return Ragged(x.flatten(0, 1), Layout(torch.full((x.size(0),), x.size(1)), x.size(0) * x.size(1)))

    @staticmethod
    def from_list(rows: Sequence[Any]) -> Ragged:
        """From tensors [steps, ...] or lists of numbers, or nested lists of those. Rows may be empty."""
        lengths = [len(row) for row in rows]
        filled = [row for row in rows if len(row)]
        arrays = [torch.as_tensor(row) for row in filled or rows if isinstance(row, Tensor | np.ndarray)]
        if arrays and len(arrays) >= len(filled):
            return Ragged(torch.cat(arrays), lengths)
        steps = [step for row in filled for step in row]
        is_nested = any(isinstance(step, list | tuple | Ragged) or getattr(step, "ndim", 0) for step in steps)
        return Ragged(Ragged.from_list(steps) if is_nested else torch.tensor(steps), lengths)

    def to_list(self) -> list[Any]:
        """A tensor for each innermost row, in nested lists."""
        if not isinstance(self.values, Ragged):
            return list(self.values.split(self.lengths.tolist())) if len(self) else []
        steps, offsets = self.values.to_list(), self.layout.offsets.tolist()
        return [steps[offsets[row] : offsets[row + 1]] for row in range(len(self))]

    @staticmethod
    def from_padded(padded: Tensor, lengths: Tensor | Sequence[int]) -> Ragged:
        """From [rows, steps, ...]."""
        lengths = torch.as_tensor(lengths).cpu()
        layout = Layout.of(_checked(lengths, int(lengths.sum())))
        if len(lengths) != len(padded) or layout.max_length > padded.size(1):
            raise ValueError(
                f"{len(lengths)} lengths of up to {layout.max_length} do not fit a padded {tuple(padded.shape)}"
            )
        places = (layout.row_ids * padded.size(1) + layout.positions).to(padded.device)
        return Ragged(padded.flatten(0, 1).index_select(0, places), layout)

    def to_padded(self, padding: float = 0.0) -> Tensor:
        """[rows, longest, ...], with every ragged axis padded."""
        values = self.values.to_padded(padding) if isinstance(self.values, Ragged) else self.values
        rows, longest = self.lengths.size(0), self.layout.max_length
        places = (self.layout.row_ids * longest + self.layout.positions).to(self.device)
        padded: Tensor = values.new_full((rows * longest, *values.shape[1:]), padding).index_copy(0, places, values)
        return padded.view(rows, longest, *values.shape[1:])

    @staticmethod
    def from_packed(packed: PackedSequence) -> Ragged:
        return Ragged.from_padded(*pad_packed_sequence(packed, batch_first=True))

    def to_packed(self) -> PackedSequence:
        if self.depth > 1 or not self.lengths.all():
            raise ValueError("a PackedSequence holds neither nested nor empty rows")
        return pack_padded_sequence(self.to_padded(), self.lengths, batch_first=True, enforce_sorted=False)

    @staticmethod
    def from_nested(nested: Tensor) -> Ragged:
        """From a torch.nested tensor."""
        return Ragged.from_list(nested.unbind())

    def to_nested(self) -> Tensor:
        if self.depth > 1:
            raise ValueError("a torch.nested tensor has only one ragged axis")
        return torch.nested.nested_tensor_from_jagged(self.values, self.layout.offsets.to(self.device))

    @staticmethod
    def from_arrow(column: pa.Array | pa.ChunkedArray) -> Ragged:
        """From a list column of numbers. Inner fixed-size lists become feature axes."""
        from distseq.ragged.arrow import ragged_from_arrow

        return ragged_from_arrow(column)

    def to_arrow(self) -> pa.Array:
        from distseq.ragged.arrow import to_arrow

        return to_arrow(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply_stepwise(function, args, kwargs or {}, Ragged)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __pow__, __neg__ = _operator(operator.pow), _operator(operator.neg)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))

    def __bool__(self) -> bool:
        """A comparison is as ambiguous as a tensor's, so that `if a == b` cannot pass for having rows."""
        return bool(self.flat if self.dtype == torch.bool else len(self))

    if not TYPE_CHECKING:
        __eq__, __ne__, __hash__ = _equality(operator.eq), _equality(operator.ne), object.__hash__

        def __getattr__(self, name: str) -> Any:
            hint = f"; for each step use r.with_flat(r.flat.{name}(...)), and over the steps nn.Reduce"
            raise AttributeError(f"a Ragged has no {name!r}{hint if callable(getattr(Tensor, name, None)) else ''}")

    def __repr__(self) -> str:
        shape = ", ".join("*" if size is None else str(size) for size in self.shape)
        lengths = np.array2string(self.lengths.numpy(), separator=", ", threshold=12)
        values = repr(self.values).replace("\n", "\n" + " " * 9)
        return f"Ragged(shape=[{shape}], lengths={lengths},\n  values={values})"


def _cat(parts: list[Any], dim: int) -> Tensor | Ragged:
    return Ragged.cat(parts, dim) if isinstance(parts[0], Ragged) else torch.cat(parts, dim)


def _checked(lengths: Tensor | Sequence[int], steps: int) -> Tensor:
    given = torch.as_tensor(lengths)
    if is_exporting():
        return given
    array = given.numpy(force=True)  # a fraction of torch's cost on small arrays
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"lengths must be one whole number, 0 or more, for each row; got {given}")
    if array.sum() != steps:
        raise ValueError(f"lengths add up to {array.sum()}, but values has {steps} steps")
    return torch.from_numpy(array.astype(np.int64))  # a copy, as compiled loops trust the indices cached from it


def _unflatten(children: Any, layout: Layout) -> Ragged:
    ragged = object.__new__(Ragged)  # tree_map may put anything in the leaves
    (ragged.values,), ragged.layout = children, layout
    return ragged


pytree.register_pytree_node(
    Ragged,
    lambda ragged: ([ragged.values], ragged.layout),
    _unflatten,
    serialized_type_name="distseq.Ragged",
    flatten_with_keys_fn=lambda ragged: ([(pytree.GetAttrKey("values"), ragged.values)], ragged.layout),
)
