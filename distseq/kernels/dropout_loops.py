"""The compiled form of keyed dropout."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distseq.kernels.jit import floats, integers, kernel, my_share

_intrinsic: Any = intrinsic  # its stub keeps the first argument, which callers do not pass


@_intrinsic
def _hash(typing: Any, key: Any, column: Any, golden: Any, first: Any, second: Any) -> Any:
    """Written in LLVM because Numba would widen every product to 64 bits, which vector units multiply slowly."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(32)
        low, column, golden, first, second = (builder.trunc(value, word) for value in values)
        high = builder.trunc(builder.lshr(values[0], values[0].type(32)), word)
        bits = builder.add(low, builder.mul(column, golden))
        bits = builder.xor(builder.mul(builder.xor(bits, builder.lshr(bits, word(16))), first), high)
        return builder.lshr(builder.mul(builder.xor(bits, builder.lshr(bits, word(15))), second), word(8))

    return types.int32(*[types.int64] * 5), build


@kernel("rows width x keys output threshold scale golden first second")
def drop(job: Any) -> None:
    """output = x [rows, width] * mask."""
    golden, first, second, threshold = job.golden, job.first, job.second, np.int32(job.threshold)
    width, scale, zero = job.width, floats(job.scale)[0], np.float32(0)
    first_row, last_row = my_share(job, job.rows)
    for row in range(first_row, last_row):
        x, output, key = floats(job.x + 4 * row * width), floats(job.output + 4 * row * width), integers(job.keys)[row]
        for column in range(width):
            output[column] = x[column] * (scale if _hash(key, column, golden, first, second) >= threshold else zero)
