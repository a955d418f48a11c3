"""The compiled softmax and cross-entropy of rows of scores, each row done while it is in the cache."""

import math
from typing import Any

from distseq.kernels.jit import floats, integers, kernel, my_share
from distseq.kernels.simd import LANES, exp, fill_from, flush, largest, load, maximum, spread, store, total


@kernel("rows classes scores bias labels losses with_gradient")
def cross_entropy(job: Any) -> None:
    """Fills `losses` [rows] and turns `scores` [rows, classes] into their gradient. Every label is a class."""
    first_row, last_row = my_share(job, job.rows)
    scores, classes = job.scores, job.classes
    for row in range(first_row, last_row):
        at, label = row * classes, integers(job.labels)[row]
        chosen = floats(scores)[at + label] + floats(job.bias)[label]
        peaks = spread(-math.inf)
        for column in range(0, classes, LANES):
            n = classes - column
            peaks = maximum(fill_from(load(scores, at + column, n) + load(job.bias, column, n), n, -math.inf), peaks)
        peak, exponentials = largest(peaks), 0.0
        for block in range(0, classes, 1024):  # short float32 sums, so that a large vocabulary loses no precision
            sums = spread(0)
            for column in range(block, min(block + 1024, classes), LANES):
                n = classes - column
                value = exp(load(scores, at + column, n) + load(job.bias, column, n) - peak)
                store(scores, at + column, n, value)
                sums = sums + fill_from(value, n, 0)
            exponentials += total(sums)
        floats(job.losses)[row] = peak - chosen + math.log(exponentials)
        if job.with_gradient:
            for column in range(0, classes, LANES):
                n = classes - column
                store(scores, at + column, n, flush(load(scores, at + column, n) * (1 / exponentials)))
            floats(scores)[at + label] -= 1
