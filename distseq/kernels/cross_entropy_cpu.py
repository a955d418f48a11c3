"""The compiled output layer and cross-entropy.

Scores are held transposed, as [classes, tokens]. The weight and its gradient then stream through once a pass with no
packing, the softmax is vectorised across tokens, and all work on a block of classes is done while it is in the cache.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distseq.kernels.jit import TARGET, floats, integers, kernel, my_share, private, subroutine, wait_for_all
from distseq.kernels.simd import BYTES, LANES, exp, flush, load, maximum, multiply_panel, prefetch, spread, store, total

# Elsewhere torch's libraries may have matrix units that these loops lack, as on Apple's CPUs.
IS_FASTER = {"+fma", "+avx2"} <= set(TARGET[2].split(","))
# Classes, features and tokens that are worked on together.
_BLOCK, _FEATURES, _MOST_TOKENS = 96, 48, 256


def in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, needed: Sequence[bool], chunks: int
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss and the needed gradients of x, weight and bias, in `chunks` or more. Every label is a class."""
    (count, features), classes = x.shape, weight.size(0)
    tokens = _whole_vectors(math.ceil(count / max(chunks, math.ceil(count / _MOST_TOKENS))))
    width, blocks = _stride(tokens), math.ceil(classes / _BLOCK)
    threads = max(min(torch.get_num_threads(), blocks, tokens * weight.numel() // 2**20), 1)
    losses, d_x = x.new_empty(count), x.new_empty(count, features) if needed[0] else None
    job: dict[str, Any] = {
        "features": features,
        "classes": classes,
        "width": width,
        "slots": threads,
        "weight": weight.contiguous(),
        "bias": bias.contiguous(),
        "scores": x.new_empty(classes, width),
        "peaks": x.new_empty(blocks + 1, width),
        "sums": x.new_empty(blocks + 1, width),
        "d_weight": x.new_empty(classes, features) if needed[1] else None,
        "d_bias": x.new_zeros(classes) if any(needed) else None,
        "x_width": _stride(features),
    }
    for first in range(0, count, tokens):
        chunk = x[first : first + tokens]
        d_x_t = x.new_zeros(threads, features, width) if needed[0] else None
        _chunk(
            threads,
            **job,
            tokens=len(chunk),
            is_later=first > 0,
            x=torch.constant_pad_nd(chunk, (0, job["x_width"] - features)).contiguous(),
            x_t=torch.constant_pad_nd(chunk.t(), (0, width - len(chunk))).contiguous(),
            labels=labels[first : first + tokens].contiguous(),
            losses=losses[first:],
            d_x_t=d_x_t,
        )
        if d_x is not None and d_x_t is not None:
            d_x[first : first + tokens] = d_x_t[..., : len(chunk)].sum(0).t()
    return losses.sum(), [d_x, job["d_weight"], job["d_bias"] if needed[2] else None]


def _whole_vectors(count: int) -> int:
    return math.ceil(count / LANES) * LANES


def _stride(count: int) -> int:
    """An odd number of vectors, since rows a power of two apart evict each other from the cache."""
    return _whole_vectors(count) | LANES


@subroutine
def _prefetch_row(job: Any, matrix: int, row: int, column: int) -> None:
    """A part of a row of [classes, features], so that fetching overlaps with the work on the block before."""
    prefetch(matrix, row * job.features + column)
    prefetch(matrix, row * job.features + column + LANES // 2)


@subroutine
def _score_block(job: Any, block: int, first: int, rows: int) -> None:
    """Leaves exp(score - the block's peak) in `scores`, and the label's score in `losses` if it is in this block."""
    width, scores = job.width, job.scores + BYTES * first * job.width
    weights = job.weight + BYTES * first * job.features, job.features, 1
    for column in range(0, job.tokens, LANES):
        x_t = job.x_t + BYTES * column, width
        count = job.tokens - column
        multiply_panel((scores + BYTES * column, width), rows, count, False, weights, job.features, x_t)
        for token in range(column, min(column + LANES, job.tokens)):
            label = integers(job.labels)[token]
            if first <= label < first + rows:
                floats(job.losses)[token] = floats(job.scores)[label * width + token] + floats(job.bias)[label]
        peaks, sums = spread(-1e30), spread(0)
        for row in range(rows):
            peaks = maximum(load(scores, row * width + column, count) + floats(job.bias)[first + row], peaks)
        for row in range(rows):
            value = exp(load(scores, row * width + column, count) + floats(job.bias)[first + row] - peaks)
            _prefetch_row(job, job.weight, first + _BLOCK + row, column)
            store(scores, row * width + column, LANES, value)
            sums = sums + value
        store(job.peaks, block * width + column, LANES, peaks)
        store(job.sums, block * width + column, LANES, sums)


@subroutine
def _normalise(job: Any, blocks: int, column: int) -> None:
    """Finishes `losses`, and turns `sums` into the factors that make each block's scores probabilities."""
    peaks, sums, last = spread(-1e30), spread(0), blocks * job.width
    for at in range(column, last, job.width):
        peaks = maximum(load(job.peaks, at, LANES), peaks)
    for at in range(column, last, job.width):
        sums = sums + exp(load(job.peaks, at, LANES) - peaks) * load(job.sums, at, LANES)
    store(job.peaks, last + column, LANES, peaks)
    store(job.sums, last + column, LANES, sums)
    for token in range(column, min(column + LANES, job.tokens)):
        exponentials = floats(job.sums)[last + token]
        floats(job.losses)[token] = floats(job.peaks)[last + token] - floats(job.losses)[token] + math.log(exponentials)
        floats(job.sums)[last + token] = 1 / exponentials
    inverses = load(job.sums, last + column, job.tokens - column)  # zero for the lanes past the last token
    for at in range(column, last, job.width):
        store(job.sums, at, LANES, exp(load(job.peaks, at, LANES) - peaks) * inverses)


@subroutine
def _differentiate_block(job: Any, block: int, first: int, rows: int, slot: int) -> None:
    width, features, scores = job.width, job.features, job.scores + BYTES * first * job.width
    for row in range(rows):
        sums = spread(0)
        for column in range(0, job.tokens, LANES):
            value = flush(load(scores, row * width + column, LANES) * load(job.sums, block * width + column, LANES))
            store(scores, row * width + column, LANES, value)
            sums = sums + value
            _prefetch_row(job, job.weight, first + row, column)
            _prefetch_row(job, job.d_weight or job.weight, first + row, column)
        floats(job.d_bias)[first + row] += total(sums)
    for token in range(job.tokens):
        label = integers(job.labels)[token]
        if first <= label < first + rows:
            floats(job.scores)[label * width + token] -= 1
            floats(job.d_bias)[label] -= 1
    for column in range(0, features if job.d_weight else 0, LANES):
        d_weight, x = (
            (job.d_weight + BYTES * (first * features + column), features),
            (job.x + BYTES * column, job.x_width),
        )
        multiply_panel(d_weight, rows, features - column, job.is_later, (scores, width, 1), job.tokens, x)
    for feature in range(0, features if job.d_x_t else 0, _FEATURES):
        weights_t = job.weight + BYTES * (first * features + feature), 1, features
        for column in range(0, job.tokens, LANES):
            d_x_t = job.d_x_t + BYTES * ((slot * features + feature) * width + column), width
            multiply_panel(
                d_x_t,
                min(_FEATURES, features - feature),
                job.tokens - column,
                True,
                weights_t,
                rows,
                (scores + BYTES * column, width),
            )


@kernel("""tokens features classes width x_width slots is_later x x_t weight bias labels scores peaks sums losses
    d_x_t d_weight d_bias""")
def _chunk(job: Any) -> None:
    """Threads share the blocks of classes. Each adds to its own slot of `d_x_t` [slots, features, width]."""
    job = private(job)
    blocks = (job.classes + _BLOCK - 1) // _BLOCK
    first_block, last_block = my_share(job, blocks)
    for block in range(first_block, last_block):
        _score_block(job, block, block * _BLOCK, min(_BLOCK, job.classes - block * _BLOCK))
    wait_for_all(job)
    first_panel, last_panel = my_share(job, (job.tokens + LANES - 1) // LANES)
    for panel in range(first_panel, last_panel):
        _normalise(job, blocks, panel * LANES)
    wait_for_all(job)
    slot = my_share(job, job.slots)[0]
    for block in range(last_block - 1, first_block - 1, -1):  # the latest scores are the likeliest to be in the cache
        if job.d_bias:
            _differentiate_block(job, block, block * _BLOCK, min(_BLOCK, job.classes - block * _BLOCK), slot)
