"""The compiled forward-backward and Viterbi passes of a linear chain, a row at a time, in float64."""

import math
from typing import Any

from distseq.kernels.jit import doubles, integers, kernel, subroutine

_CHAIN = "rows offsets size emissions transitions start end"
# A scaled sum under this may have lost terms that matter, and is taken again in log space.
_TINY = 1e-200


@subroutine
def _peak(values: Any, first: int, count: int) -> float:
    peak = values[first]
    for index in range(first + 1, first + count):
        peak = max(peak, values[index])
    return float(peak)


@subroutine
def _exact_arrival(job: Any, before: int, to: int) -> float:
    """The log of the sum over all ways into a tag."""
    scores, transitions, size = doubles(job.scores), doubles(job.transitions), job.size
    peak, total = -math.inf, 0.0
    for tag in range(size):
        peak = max(peak, scores[before + tag] + transitions[tag * size + to])
    for tag in range(size):
        total += math.exp(scores[before + tag] + transitions[tag * size + to] - peak)
    return peak + math.log(total)


@subroutine
def _forward(job: Any, first: int, length: int, tags: int) -> float:
    """A row's log-partition. Fills `scores`, `scaled` = exp(scores - peak) and `sums`, each [length, size]."""
    size, emissions, factors = job.size, doubles(job.emissions), doubles(job.factors)
    scores, scaled, sums = doubles(job.scores), doubles(job.scaled), doubles(job.sums)
    peak = total = 0.0
    for time in range(length):
        at, known = time * size, -1
        if tags:
            known = integers(tags)[first + time]
        for to in range(size):
            sums[at + to] = 0
        for tag in range(size if time else 0):
            weight = scaled[at - size + tag]
            if weight != 0:
                for to in range(size):
                    sums[at + to] += weight * factors[tag * size + to]
        for to in range(size):
            if known >= 0 and to != known:
                scores[at + to] = -math.inf
                continue
            if time == 0:
                arrival = doubles(job.start)[to]
            elif sums[at + to] < _TINY:
                arrival = _exact_arrival(job, at - size, to)
            else:
                arrival = peak + doubles(job.shifts)[to] + math.log(sums[at + to])
            leaving = doubles(job.end)[to] if time == length - 1 else 0.0
            scores[at + to] = arrival + emissions[first * size + at + to] + leaving
        peak, total = _peak(scores, at, size), 0.0
        for to in range(size):
            scaled[at + to] = 0.0 if scores[at + to] == -math.inf else math.exp(scores[at + to] - peak)
            total += scaled[at + to]
    for to in range(size):
        scaled[(length - 1) * size + to] /= total
    return peak + math.log(total)


@subroutine
def _backward(job: Any, first: int, length: int, sign: float) -> None:
    """Adds `sign` times the gradient of the last `_forward`, turning `scaled` into marginals from the end."""
    size, transitions, factors = job.size, doubles(job.transitions), doubles(job.factors)
    scores, scaled, sums = doubles(job.scores), doubles(job.scaled), doubles(job.sums)
    d_transitions, shares = doubles(job.d_transitions), doubles(job.shares)
    for at in range((length - 1) * size, 0, -size):
        for to in range(size):
            shares[to] = 0.0 if sums[at + to] < _TINY else scaled[at + to] / sums[at + to]
        for tag in range(size):
            weight = scaled[at - size + tag]
            if weight != 0:
                marginal = 0.0
                for to in range(size):
                    pair = weight * factors[tag * size + to] * shares[to]
                    d_transitions[tag * size + to] += sign * pair
                    marginal += pair
                scaled[at - size + tag] = marginal
        for to in range(size):
            if sums[at + to] < _TINY and scaled[at + to] != 0:
                arrival = _exact_arrival(job, at - size, to)
                for tag in range(size):
                    pair = scaled[at + to] * math.exp(scores[at - size + tag] + transitions[tag * size + to] - arrival)
                    d_transitions[tag * size + to] += sign * pair
                    scaled[at - size + tag] += pair
    for at in range(length * size):
        doubles(job.d_emissions)[first * size + at] += sign * scaled[at]
    for tag in range(size):
        doubles(job.d_start)[tag] += sign * scaled[tag]
        doubles(job.d_end)[tag] += sign * scaled[(length - 1) * size + tag]


@kernel(f"{_CHAIN} tags shifts factors scores scaled sums shares total d_emissions d_transitions d_start d_end")
def forward_backward(job: Any) -> None:
    """Adds to `total` the log-partition of all paths, less that of the paths through `tags` if there are any.

    `factors` is exp(transitions - shifts), with each column's peak as its shift. Gradients are optional.
    """
    for row in range(job.rows):
        first = integers(job.offsets)[row]
        length = integers(job.offsets)[row + 1] - first
        for is_given in range(0 if length == 0 else 2 if job.tags else 1):
            sign = 1.0 - 2 * is_given
            doubles(job.total)[0] += sign * _forward(job, first, length, job.tags * is_given)
            if job.d_emissions:
                _backward(job, first, length, sign)


@kernel(f"{_CHAIN} scores path")
def viterbi(job: Any) -> None:
    """Keeps the best score of each step and tag, and finds the way back again from those: no pointers are stored."""
    size, scores, path = job.size, doubles(job.scores), integers(job.path)
    emissions, transitions = doubles(job.emissions), doubles(job.transitions)
    for row in range(job.rows):
        first = integers(job.offsets)[row]
        length = integers(job.offsets)[row + 1] - first
        for at in range(0, length * size, size):
            for to in range(size):
                scores[at + to] = -math.inf if at else doubles(job.start)[to]
            for tag in range(size if at else 0):
                before = scores[at - size + tag]
                for to in range(size):
                    way, best = before + transitions[tag * size + to], scores[at + to]
                    scores[at + to] = way if way > best else best
            for to in range(size):
                scores[at + to] += emissions[first * size + at + to]
        following = -1
        for time in range(length - 1, -1, -1):
            best, chosen = -math.inf, 0
            for tag in range(size):
                leaving = doubles(job.end)[tag] if following < 0 else transitions[tag * size + following]
                if scores[time * size + tag] + leaving > best:
                    best, chosen = scores[time * size + tag] + leaving, tag
            path[first + time] = following = chosen
