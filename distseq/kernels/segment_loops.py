"""The compiled reductions over rows. Values are float32 [steps, width]; `offsets` [rows + 1] divides them."""

import math
from typing import Any

import numpy as np

from distseq.kernels.jit import floats, integers, kernel, my_share, subroutine
from distseq.kernels.simd import LANES, flush, load, spread, store, tanh, total


@subroutine
def _add_steps(job: Any, row: int, weights: int) -> None:
    """output[row] = the sum of the row's values, each times its weight if there are weights."""
    width, values, output = job.width, job.values, job.output + 4 * row * job.width
    for column in range(0, width, LANES):
        store(output, column, width - column, 0)
    for step in range(integers(job.offsets)[row], integers(job.offsets)[row + 1]):
        weight = floats(weights)[step] if weights else np.float32(1)
        for column in range(0, width, LANES):
            n = width - column
            store(output, column, n, load(output, column, n) + load(values, step * width + column, n) * weight)


@subroutine
def _dot(a: int, b: int, width: int) -> float:
    sums = spread(0)
    for column in range(0, width, LANES):
        sums = sums + load(a, column, width - column) * load(b, column, width - column)
    result: float = total(sums)
    return result


@kernel("rows width offsets values output")
def add(job: Any) -> None:
    first_row, last_row = my_share(job, job.rows)
    for row in range(first_row, last_row):
        _add_steps(job, row, 0)


@kernel("rows width offsets values output")
def maximum(job: Any) -> None:
    first_row, last_row = my_share(job, job.rows)
    width = job.width
    for row in range(first_row, last_row):
        start, end = integers(job.offsets)[row], integers(job.offsets)[row + 1]
        output = floats(job.output + 4 * row * width)
        for column in range(width):
            output[column] = -math.inf if end > start else 0
        for step in range(start, end):
            values = floats(job.values + 4 * step * width)
            for column in range(width):
                value, best = values[column], output[column]
                output[column] = value if (value > best) | (value != value) else best


@kernel("rows width offsets values output d_output shares d_values")
def maximum_backward(job: Any) -> None:
    """`shares` [rows, width] is scratch space that starts at zero."""
    first_row, last_row = my_share(job, job.rows)
    width, zero, one = job.width, np.float32(0), np.float32(1)
    for row in range(first_row, last_row):
        start, end, at = integers(job.offsets)[row], integers(job.offsets)[row + 1], 4 * row * width
        output, d_output, shares = floats(job.output + at), floats(job.d_output + at), floats(job.shares + at)
        for step in range(start, end):
            values = floats(job.values + 4 * step * width)
            for column in range(width):
                shares[column] += one if values[column] == output[column] else zero
        for column in range(width):
            shares[column] = d_output[column] / shares[column]
        for step in range(start, end):
            values, d_values = floats(job.values + 4 * step * width), floats(job.d_values + 4 * step * width)
            for column in range(width):
                d_values[column] = shares[column] * (one if values[column] == output[column] else zero)


@kernel("rows width offsets values scores weights output")
def pool(job: Any) -> None:
    """Fills `weights` [steps] with each row's softmax of `scores`, and `output` with the weighted sums."""
    first_row, last_row = my_share(job, job.rows)
    scores, weights = floats(job.scores), floats(job.weights)
    for row in range(first_row, last_row):
        start, end = integers(job.offsets)[row], integers(job.offsets)[row + 1]
        peak, exponentials = np.float32(-math.inf), 0.0
        for step in range(start, end):
            peak = max(peak, scores[step])
        for step in range(start, end):
            # Far below the peak, a weight would be denormal and slow down every product that follows.
            weights[step] = 0 if scores[step] - peak < -50 else math.exp(scores[step] - peak)
            exponentials += weights[step]
        for step in range(start, end):
            weights[step] /= exponentials
        _add_steps(job, row, job.weights)


@kernel("rows width offsets values weights d_output d_values d_scores")
def pool_backward(job: Any) -> None:
    first_row, last_row = my_share(job, job.rows)
    width, weights, d_scores, d_values = job.width, floats(job.weights), floats(job.d_scores), job.d_values
    for row in range(first_row, last_row):
        start, end = integers(job.offsets)[row], integers(job.offsets)[row + 1]
        d_output, mean = job.d_output + 4 * row * width, 0.0
        for step in range(start, end):
            weight = weights[step]
            d_scores[step] = _dot(d_output, job.values + 4 * step * width, width)
            mean += weight * d_scores[step]
            for column in range(0, width, LANES):
                store(d_values, step * width + column, width - column, load(d_output, column, width - column) * weight)
        for step in range(start, end):
            d_scores[step] = weights[step] * (d_scores[step] - mean)


@kernel("steps width hidden bias weight scores")
def tanh_score(job: Any) -> None:
    """Turns `hidden` [steps, width] into tanh(hidden + bias), and fills `scores` with its products with `weight`."""
    first_step, last_step = my_share(job, job.steps)
    width, bias = job.width, job.bias
    for step in range(first_step, last_step):
        hidden = job.hidden + 4 * step * width
        for column in range(0, width, LANES):
            n = width - column
            store(hidden, column, n, tanh(load(hidden, column, n) + load(bias, column, n)))
        floats(job.scores)[step] = _dot(hidden, job.weight, width)


@kernel("blocks block steps width hidden weight d_scores d_hidden d_biases d_weights")
def tanh_score_backward(job: Any) -> None:
    """`d_biases` and `d_weights` [blocks, width] start at zero; fixed blocks give one sum on any number of threads."""
    first_block, last_block = my_share(job, job.blocks)
    width, hidden, weight, d_hidden = job.width, job.hidden, job.weight, job.d_hidden
    for block in range(first_block, last_block):
        d_bias, d_weight = job.d_biases + 4 * block * width, job.d_weights + 4 * block * width
        for step in range(block * job.block, min((block + 1) * job.block, job.steps)):
            d_score = floats(job.d_scores)[step]
            for column in range(0, width, LANES):
                n, at = width - column, step * width + column
                value = load(hidden, at, n)
                d_value = flush((1 - value * value) * load(weight, column, n) * d_score)
                store(d_hidden, at, n, d_value)
                store(d_bias, column, n, load(d_bias, column, n) + d_value)
                store(d_weight, column, n, load(d_weight, column, n) + value * d_score)
