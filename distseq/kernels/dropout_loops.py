"""The compiled form of keyed dropout."""

from typing import Any

import numpy as np

from distseq.kernels.jit import floats, integers, kernel, my_share


@kernel("rows width x keys output threshold scale golden first second")
def drop(job: Any) -> None:
    """output = x [rows, width] * mask. Numba widens every result to 64 bits; the casts keep 32-bit vectors."""
    word = np.uint32
    golden, first, second, threshold = word(job.golden), word(job.first), word(job.second), np.int32(job.threshold)
    width, scale, zero = job.width, floats(job.scale)[0], np.float32(0)
    first_row, last_row = my_share(job, job.rows)
    for row in range(first_row, last_row):
        x, output, key = floats(job.x + 4 * row * width), floats(job.output + 4 * row * width), integers(job.keys)[row]
        counter, high = word(key), word(key >> 32)
        for column in range(width):
            bits = word(word(counter ^ word(counter >> 16)) * first) ^ high
            bits = word(word(bits ^ word(word(bits) >> 15)) * second)
            output[column] = x[column] * (scale if np.int32(bits >> 8) >= threshold else zero)
            counter = word(counter + golden)
