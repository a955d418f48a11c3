"""A vector of float32 as a Numba type, so that kernels are vectorised by construction.

Numba's own exp and tanh are scalar library calls, and it cannot hold a tile of a matrix product in registers.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from distseq.kernels.jit import TARGET, floats, subroutine

# A vector is two registers wide, so that the CPU always has two independent chains of arithmetic to interleave.
LANES = 32 if "+avx512f" in TARGET[2] else 16 if "+avx" in TARGET[2] else 8
# A tile of 6 vectors takes 12 registers for sums and 3 for operands; AVX2 has 16. With AVX-512, 8 is the fastest.
TILE_ROWS = 8 if LANES == 32 else 6
BYTES = 4

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class Vector(types.Type):
    pass


_vector, _int = Vector("Vector"), types.int64
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _constant(value: float, kind: ir.VectorType = _FLOATS) -> Any:
    return ir.Constant(kind, [value] * LANES)


def _first_numbers() -> Any:
    return ir.Constant(_INTS, list(range(LANES)))


def _splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    zeros = ir.Constant(ir.VectorType(_INT, lanes), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _INT(0)), empty, zeros)


def _llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _llvm(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from kernels. A number is spread to every lane of a vector argument."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def name(*values: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only inside a compiled kernel")

        _define(name, emit, result, arguments, [types.Any] * len(arguments))
        return name

    return decorate


def _define(name: Any, emit: Callable[..., Any], result: Any, wanted: Sequence[Any], patterns: Sequence[Any]) -> None:
    class Typing(AbstractTemplate):
        key = name

        def generic(self, kinds: Any, keywords: Any) -> Any:
            fits = all(p is types.Any or isinstance(kind, p) for kind, p in zip(kinds, patterns, strict=True))
            return result(*kinds) if fits else None

    infer_global(name, types.Function(Typing))

    @lower_builtin(name, *patterns)
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [
            _splat(builder, context.cast(builder, value, kind, types.float32))
            if goal is _vector and not isinstance(kind, Vector)
            else context.cast(builder, value, kind, goal)
            for value, kind, goal in zip(given, signature.args, wanted, strict=True)
        ]
        return emit(builder, *values) or context.get_dummy_value()


for _symbol, _name in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul"}.items():
    for _patterns in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        _define(_symbol, getattr(ir.IRBuilder, _name), _vector, (_vector, _vector), _patterns)


def _address(builder: Any, array: Any, index: Any, kind: Any = _FLOATS) -> Any:
    element = builder.gep(builder.inttoptr(array, _FLOAT.as_pointer()), [index])
    return builder.bitcast(element, kind.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _first_numbers(), _splat(builder, builder.trunc(count, _INT)))


def _load(builder: Any, array: Any, index: Any, count: Any) -> Any:
    """array[index : index + min(count, LANES)], followed by zeros."""
    address, value = _address(builder, array, index), cgutils.alloca_once(builder, _FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=4), value)
        with part:
            operands = address, _INT(4), _first_lanes(builder, count), _constant(0)
            builder.store(_llvm(builder, f"masked.load.v{LANES}f32.p0", _FLOATS, *operands), value)
    return builder.load(value)


def _store(builder: Any, array: Any, index: Any, count: Any, value: Any) -> None:
    address = _address(builder, array, index)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(value, address, align=4)
        with part:  # slow on AMD, so not for every vector
            operands = value, address, _INT(4), _first_lanes(builder, count)
            _llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)


def _prefetch(builder: Any, array: Any, index: Any) -> None:
    _llvm(builder, "prefetch.p0", ir.VoidType(), _address(builder, array, index, ir.IntType(8)), *map(_INT, (0, 3, 1)))


load = _operation(_vector, _int, _int, _int)(_load)
store = _operation(types.void, _int, _int, _int, _vector)(_store)
prefetch = _operation(types.void, _int, _int)(_prefetch)


@_operation(_vector, _vector)
def spread(builder: Any, value: Any) -> Any:
    return value


@_operation(_vector, _vector, _vector)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_operation(types.float32, _vector)
def total(builder: Any, value: Any) -> Any:
    return _llvm(builder, f"vector.reduce.fadd.v{LANES}f32", _FLOAT, _FLOAT(0), value)


@_operation(_vector, _vector)
def flush(builder: Any, value: Any) -> Any:
    """Zero in place of a number so small that its products would be denormal, which many CPUs handle very slowly."""
    is_tiny = builder.fcmp_ordered("<", _llvm(builder, f"fabs.v{LANES}f32", _FLOATS, value), _constant(1e-30))
    return builder.select(is_tiny, _constant(0), value)


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any]:
    """(scale, rest) with exp(x) = scale * (1 + rest), for x clamped to where that is a normal float. NaN stays."""
    for relation, bound in ("<", _constant(-60)), (">", _constant(60)):
        x = builder.select(builder.fcmp_ordered(relation, x, bound), bound, x)
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits, here with the exponent's bias.
    rounder = _constant(1.5 * 2**23 + 127)
    shifted = _fma(builder, x, _constant(1 / math.log(2)), rounder)
    power = builder.fsub(shifted, rounder)
    for part in 355 / 512, math.log(2) - 355 / 512:  # the first product is exact
        x = _fma(builder, power, _constant(-part), x)
    series = _constant(1 / math.factorial(7))
    for order in range(6, 0, -1):
        series = _fma(builder, series, x, _constant(1 / math.factorial(order)))
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, _INTS), _constant(23, _INTS)), _FLOATS)
    return scale, builder.fmul(series, x)


@_operation(_vector, _vector)
def exp(builder: Any, x: Any) -> Any:
    scale, rest = _exp_parts(builder, x)
    return _fma(builder, scale, rest, scale)


@_operation(_vector, _vector)
def sigmoid(builder: Any, x: Any) -> Any:
    scale, rest = _exp_parts(builder, builder.fneg(x))
    return builder.fdiv(_constant(1), _fma(builder, scale, rest, builder.fadd(scale, _constant(1))))


@_operation(_vector, _vector)
def tanh(builder: Any, x: Any) -> Any:
    scale, rest = _exp_parts(builder, builder.fadd(x, x))
    less_one = _fma(builder, scale, rest, builder.fsub(scale, _constant(1)))  # keeps its precision near zero
    return builder.fdiv(less_one, builder.fadd(less_one, _constant(2)))


@_operation(types.void, _int, _int, _int)
def _transpose_four(builder: Any, target: Any, source: Any, stride: Any) -> None:
    """target[4, LANES] = source[LANES, :4].T, by shuffles that stay within groups of four lanes."""

    def shuffle(a: Any, b: Any, picks: Sequence[int]) -> Any:
        return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(picks)), list(picks)))

    def rows_from(first: int) -> Any:
        starts = [builder.mul(stride, stride.type(row)) for row in range(first, LANES, 4)]
        parts = [builder.load(_address(builder, source, at, ir.VectorType(_FLOAT, 4)), align=4) for at in starts]
        while len(parts) > 1:
            parts = [shuffle(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    vectors = [rows_from(first) for first in range(4)]
    for _ in range(2):  # interleaving twice transposes 4 by 4
        vectors = [
            shuffle(a, b, [lane // 4 * 4 + half + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)])
            for a, b in zip(vectors[:2], vectors[2:], strict=True)
            for half in (0, 2)
        ]
    for row, vector in enumerate(vectors):
        builder.store(vector, _address(builder, target, stride.type(row * LANES)), align=4)


@_operation(types.void, *[_int] * 11)
def _multiply_tile(builder: Any, *values: Any) -> None:
    """`multiply_panel` for 1 to TILE_ROWS rows, whose sums stay in registers. A narrow tile takes half a vector."""
    c, c_row, rows, columns, is_added, a, a_row, a_column, depth, b, b_row = values

    def emit(height: int, lanes: int) -> None:
        kind = ir.VectorType(_FLOAT, lanes)
        sums = [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for _ in range(height)]
        places = [builder.mul(c_row, c_row.type(row)) for row in range(height)]
        for place in places:
            _prefetch(builder, c, builder.add(place, place.type(lanes - 1)))
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(_address(builder, b, builder.mul(loop.index, b_row), kind), align=4)
            for row, running in enumerate(sums):
                at = builder.add(builder.mul(a_row, a_row.type(row)), builder.mul(loop.index, a_column))
                left = _splat(builder, builder.load(_address(builder, a, at, _FLOAT)), lanes)
                builder.store(_fma(builder, left, right, builder.load(running)), running)
        for place, running in zip(places, sums, strict=True):
            widened = builder.shuffle_vector(builder.load(running), ir.Constant(kind, None), _first_numbers())
            value = cgutils.alloca_once_value(builder, widened)
            with builder.if_then(cgutils.is_true(builder, is_added)):
                builder.store(builder.fadd(widened, _load(builder, c, place, columns)), value)
            _store(builder, c, place, columns, builder.load(value))

    is_narrow = builder.icmp_signed("<=", columns, columns.type(LANES // 2))
    is_tall = builder.icmp_signed("==", rows, rows.type(TILE_ROWS))
    with builder.if_else(builder.and_(is_narrow, is_tall)) as (half, whole):
        with half:
            emit(TILE_ROWS, LANES // 2)
        with whole:
            for height in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
                    emit(height, LANES)


@subroutine
def multiply_panel(c: Any, rows: int, columns: int, is_added: bool, a: Any, depth: int, b: Any) -> None:
    """Sets c[:rows, :min(columns, LANES)] to a[:rows, :depth] @ b[:depth, :LANES], or adds that to it.

    `c` and `b` are (address, row stride) and `a` is (address, row stride, column stride), with strides in floats.
    """
    row = 0
    for tiles_left in range((rows + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
        height = (rows - row) // tiles_left  # even heights, since under four rows the sums wait on each other
        c_tile, a_tile = c[0] + BYTES * row * c[1], a[0] + BYTES * row * a[1]
        _multiply_tile(c_tile, c[1], height, columns, is_added, a_tile, a[1], a[2], depth, b[0], b[1])
        row += height


@subroutine
def pack_transposed(panel: int, source: int, stride: int, rows: int, depth: int) -> None:
    """panel[depth, LANES] = source[:min(rows, LANES), :depth].T, with the last row repeated to fill it."""
    whole = depth // 4 * 4 if rows >= LANES else 0
    for k in range(0, whole, 4):
        _transpose_four(panel + BYTES * k * LANES, source + BYTES * k, stride)
    for at in range(whole * LANES, depth * LANES):
        floats(panel)[at] = floats(source)[min(at % LANES, rows - 1) * stride + at // LANES]


@subroutine
def pack(panels: int, source: int, stride: int, depth: int, columns: int) -> None:
    """panels[:, depth, LANES] = source[:depth, :columns], LANES columns a panel, followed by zeros."""
    for block in range(0, depth, 8):
        for column in range(0, columns, LANES):
            for k in range(block, min(block + 8, depth)):
                store(panels, column * depth + k * LANES, LANES, load(source, k * stride + column, columns - column))
