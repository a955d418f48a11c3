"""The compiled time loops of one direction of an LSTM or GRU.

Arrays over steps stay in row order, and arrays over rows are in packing order. Each time step has two phases: a
product, which threads share by columns, and the gates, which they share by rows. So no sum depends on the threads.
"""

from typing import Any

from distseq.kernels.jit import integers, kernel, my_share, private, subroutine, wait_for_all
from distseq.kernels.simd import (
    BYTES,
    LANES,
    TILE_ROWS,
    flush,
    load,
    multiply_panel,
    pack,
    pack_transposed,
    prefetch,
    sigmoid,
    spread,
    store,
    tanh,
)

_ROW_BLOCK = 16 * TILE_ROWS

# `gates` is [steps, gate_count * size] and `output` [steps, output_width]. `previous` and `extra` [steps, size] hold
# the rest of what backward needs: the state before the step, and an LSTM's memory before it or the recurrent share of
# a GRU's candidate. `panels` is room for the packed weight, and `sums` [rows, sums_width] takes its product.
_SHARED = """size gate_count rows times batch_sizes starts lengths is_reverse has_state weight panels sums sums_width
    gates previous extra output output_width memory bias_ih bias_hh"""


@subroutine
def _add_product(job: Any, time: int, a: int, a_width: int, depth: int) -> None:
    """sums += a[:, :depth] @ the packed weight, for the running rows and this thread's columns."""
    rows = integers(job.batch_sizes)[time]
    first_panel, last_panel = my_share(job, job.sums_width // LANES)
    for block in range(0, rows, _ROW_BLOCK):
        height = min(_ROW_BLOCK, rows - block)
        for turn in range(last_panel - first_panel):
            # Back and forth, so that each step starts on the weights that the last one left in the cache.
            panel = last_panel - 1 - turn if time & 1 else first_panel + turn
            sums = job.sums + BYTES * (block * job.sums_width + panel * LANES), job.sums_width
            weights = job.panels + BYTES * panel * depth * LANES, LANES
            multiply_panel(sums, height, LANES, True, (a + BYTES * block * a_width, a_width, 1), depth, weights)


@subroutine
def _step(job: Any, rank: int, time: int) -> Any:
    return integers(job.starts)[rank] + (integers(job.lengths)[rank] - 1 - time if job.is_reverse else time)


@subroutine
def _prefetch_step(job: Any, gates: int, step: int, source: int, unit: int) -> None:
    """Rows lie far apart, where the CPU cannot guess which comes next."""
    for gate in range(4):
        at = (source * job.gate_count + gate) * job.size + unit
        prefetch(gates, at)
        prefetch(job.gates, at)
    prefetch(job.output, step * job.output_width + unit)
    if job.previous:
        prefetch(job.previous, step * job.size + unit)
        prefetch(job.extra, step * job.size + unit)


@subroutine
def _shares(job: Any, rank: int, step: int, column: int, count: int) -> tuple[Any, Any]:
    """The input's and the state's share of a gate. The second is cleared for the next product."""
    recurrent = load(job.sums, rank * job.sums_width + column, count) + load(job.bias_hh, column, count)
    store(job.sums, rank * job.sums_width + column, count, 0)
    return load(job.gates, step * job.gate_count * job.size + column, count) + load(
        job.bias_ih, column, count
    ), recurrent


@subroutine
def _step_forward(job: Any, rank: int, step: int, coming: int) -> None:
    size = job.size
    at = step * job.gate_count * size
    sources = integers(job.sources)
    source, next_source = (sources[step], sources[coming]) if job.sources else (step, coming)
    for unit in range(0, size, LANES):
        n, own, second, third = size - unit, rank * size + unit, size + unit, 2 * size + unit
        _prefetch_step(job, job.gates, coming, next_source, unit)
        before = load(job.state, own, n)
        projected, recurrent = _shares(job, rank, source, unit, n)
        first_gate = sigmoid(projected + recurrent)  # an LSTM's input gate, a GRU's reset gate
        projected, recurrent = _shares(job, rank, source, second, n)
        keep = sigmoid(projected + recurrent)
        projected, recurrent = _shares(job, rank, source, third, n)
        if job.gate_count == 4:
            candidate, extra = tanh(projected + recurrent), load(job.memory, own, n)
            projected, recurrent = _shares(job, rank, source, third + size, n)
            show, memory = sigmoid(projected + recurrent), keep * extra + first_gate * candidate
            if job.previous:
                store(job.gates, at + third + size, n, show)
            store(job.memory, own, n, memory)
            after = show * tanh(memory)
        else:
            candidate, extra = tanh(projected + first_gate * recurrent), recurrent
            after = candidate + keep * (before - candidate)
        store(job.state, own, n, after)
        store(job.output, step * job.output_width + unit, n, after)
        if job.previous:
            store(job.gates, at + unit, n, first_gate)
            store(job.gates, at + second, n, keep)
            store(job.gates, at + third, n, candidate)
            store(job.previous, step * size + unit, n, before)
            store(job.extra, step * size + unit, n, extra)


@kernel(f"{_SHARED} state sources")
def forward(job: Any) -> None:
    """`gates` comes in as the projected inputs. `state` and `memory` [rows, size] advance in place.

    If nothing is saved, `sources` [steps] may say which row of `gates` each step takes.
    """
    job = private(job)
    size, width = job.size, job.gate_count * job.size
    first_panel, last_panel = my_share(job, job.sums_width // LANES)
    for column in range(first_panel * LANES, last_panel * LANES, LANES):  # the transposed weight, as [size, LANES]
        at = BYTES * column * size
        pack_transposed(job.panels + at, job.weight + at, size, width - column, size)
        for rank in range(job.rows):
            store(job.sums, rank * job.sums_width + column, LANES, 0)
    for time in range(job.times):
        if time or job.has_state:
            _add_product(job, time, job.state, size, size)
        wait_for_all(job)
        first_rank, last_rank = my_share(job, integers(job.batch_sizes)[time])
        for rank in range(first_rank, last_rank):
            _step_forward(job, rank, _step(job, rank, time), _step(job, min(rank + 1, last_rank - 1), time))
        wait_for_all(job)


@subroutine
def _give(job: Any, rank: int, step: int, column: int, count: int, projected: Any, recurrent: Any) -> None:
    """The gradients of a gate's two shares."""
    store(job.d_gates, step * job.gate_count * job.size + column, count, projected)
    store(job.d_recurrent, rank * job.d_recurrent_width + column, count, recurrent)


@subroutine
def _step_backward(job: Any, rank: int, step: int, coming: int) -> None:
    size = job.size
    at = step * job.gate_count * size
    for unit in range(0, size, LANES):
        n, own, second, third = size - unit, rank * job.sums_width + unit, size + unit, 2 * size + unit
        _prefetch_step(job, job.d_gates, coming, coming, unit)
        d_after = flush(load(job.sums, own, n) + load(job.output, step * job.output_width + unit, n))
        first_gate, keep = load(job.gates, at + unit, n), load(job.gates, at + second, n)
        candidate, extra = load(job.gates, at + third, n), load(job.extra, step * size + unit, n)
        if job.gate_count == 4:
            show, shown = load(job.gates, at + third + size, n), tanh(keep * extra + first_gate * candidate)
            d_show = d_after * shown * show * (1 - show)
            _give(job, rank, step, third + size, n, d_show, d_show)
            d_memory = flush(load(job.memory, own, n) + d_after * show * (1 - shown * shown))
            store(job.memory, own, n, d_memory * keep)
            store(job.sums, own, n, 0)
            d_first, d_keep = d_memory * candidate, d_memory * extra
            d_candidate = d_memory * first_gate * (1 - candidate * candidate)
            d_recurrent = d_candidate
        else:
            store(job.sums, own, n, d_after * keep)
            d_candidate = d_after * (1 - keep) * (1 - candidate * candidate)
            d_first, d_keep = d_candidate * extra, d_after * (load(job.previous, step * size + unit, n) - candidate)
            d_recurrent = d_candidate * first_gate
            store(job.d_recurrent, rank * job.d_recurrent_width + third + size, n, d_candidate)  # for bias_ih
        d_first, d_keep = d_first * first_gate * (1 - first_gate), d_keep * keep * (1 - keep)
        _give(job, rank, step, unit, n, d_first, d_first)
        _give(job, rank, step, second, n, d_keep, d_keep)
        _give(job, rank, step, third, n, d_candidate, d_recurrent)


@subroutine
def _add_bias_gradients(job: Any, time: int) -> None:
    size = job.size
    first_panel, last_panel = my_share(job, job.sums_width // LANES)
    for gate in range(4):
        for unit in range(first_panel * LANES, last_panel * LANES, LANES):
            n, column, total = size - unit, gate * size + unit, spread(0)
            for rank in range(integers(job.batch_sizes)[time]):
                total = total + load(job.d_recurrent, rank * job.d_recurrent_width + column, n)
            if gate < job.gate_count:
                store(job.bias_hh, column, n, load(job.bias_hh, column, n) + total)
            if gate < 2 or job.gate_count == 4:
                store(job.bias_ih, column, n, load(job.bias_ih, column, n) + total)
            elif gate == 3:
                store(job.bias_ih, column - size, n, load(job.bias_ih, column - size, n) + total)


@kernel(f"{_SHARED} d_gates d_recurrent d_recurrent_width")
def backward(job: Any) -> None:
    """Here `output`, `memory` and the biases hold gradients, and `sums` that of the state.

    `sums` and `memory` [rows, sums_width] go in place from the last state to the first. `d_recurrent` is room for a
    time step, [rows, 4 * size or more].
    """
    job = private(job)
    size, depth = job.size, job.gate_count * job.size
    first_panel, last_panel = my_share(job, job.sums_width // LANES)
    first, last = first_panel * LANES, min(last_panel * LANES, size)
    pack(job.panels + BYTES * first * depth, job.weight + BYTES * first, size, depth, last - first)
    for time in range(job.times - 1, -1, -1):
        first_rank, last_rank = my_share(job, integers(job.batch_sizes)[time])
        for rank in range(first_rank, last_rank):
            _step_backward(job, rank, _step(job, rank, time), _step(job, min(rank + 1, last_rank - 1), time))
        wait_for_all(job)
        _add_bias_gradients(job, time)
        if time or job.has_state:
            _add_product(job, time, job.d_recurrent, job.d_recurrent_width, depth)
        wait_for_all(job)
