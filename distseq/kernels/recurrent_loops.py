"""The compiled time loops of one direction of an LSTM or GRU.

Arrays over steps stay in row order: at time t, the row of rank r is at step `firsts[r] + stride * t`. Arrays over rows
are in packing order. Each time step has two phases: a product, which threads share by columns, and the gates, which
they share by rows. So no sum depends on the number of threads.
"""

from typing import Any

from distseq.kernels.jit import floats, integers, kernel, my_share, subroutine, wait_for_all
from distseq.kernels.simd import LANES, PANEL, TILE_ROWS, add_tile, flush, load, sigmoid, store, tanh

_BYTES = 4
_ROW_BLOCK = 16 * TILE_ROWS

# gates [steps, gate_count * size]; previous and extra [steps, size] hold what backward needs besides them: the state
# before the step, and an LSTM's memory before it or the recurrent share of a GRU's candidate.
_SHARED = (
    "size gate_count times batch_sizes firsts stride weight panels sums sums_width output_width gates previous extra"
)


@subroutine
def _add_product(job: Any, rows: int, a: int, depth: int, first_panel: int, last_panel: int, is_odd: int) -> None:
    """sums[:rows] += a[:rows, :depth] @ the packed weights."""
    for block in range(0, rows, _ROW_BLOCK):
        height = min(_ROW_BLOCK, rows - block)
        tiles = (height + TILE_ROWS - 1) // TILE_ROWS
        for turn in range(last_panel - first_panel):
            # Back and forth, so that each step starts on the weights that the last one left in the cache.
            panel = last_panel - 1 - turn if is_odd else first_panel + turn
            weights = job.panels + _BYTES * panel * depth * PANEL
            row = block
            for tile in range(tiles):
                count = (block + height - row) // (tiles - tile)
                sums = job.sums + _BYTES * (row * job.sums_width + panel * PANEL)
                add_tile(sums, job.sums_width, count, a + _BYTES * row * depth, depth, depth, weights)
                row += count


@subroutine
def _take_recurrent(job: Any, rank: int, column: int, count: int) -> Any:
    """The state's share of a gate. Its place is left holding the bias, for the next step to add to."""
    value = load(job.sums, rank * job.sums_width + column, count)
    store(job.sums, rank * job.sums_width + column, count, load(job.bias_hh, column, count))
    return value


@subroutine
def _projected(job: Any, at: int, column: int, count: int) -> Any:
    return load(job.gates, at + column, count) + load(job.bias_ih, column, count)


@subroutine
def _step_forward(job: Any, rank: int, step: int) -> None:
    size = job.size
    at = step * job.gate_count * size
    for unit in range(0, size, LANES):
        n, own, second, third = size - unit, rank * size + unit, size + unit, 2 * size + unit
        before = load(job.state, own, n)
        first_gate = sigmoid(_projected(job, at, unit, n) + _take_recurrent(job, rank, unit, n))
        keep = sigmoid(_projected(job, at, second, n) + _take_recurrent(job, rank, second, n))
        projected, recurrent = _projected(job, at, third, n), _take_recurrent(job, rank, third, n)
        if job.gate_count == 4:
            show = sigmoid(_projected(job, at, third + size, n) + _take_recurrent(job, rank, third + size, n))
            store(job.gates, at + third + size, n, show)
            candidate, extra = tanh(projected + recurrent), load(job.memory, own, n)
            memory = keep * extra + first_gate * candidate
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


@kernel(f"{_SHARED} bias_ih bias_hh state memory output has_state")
def forward(job: Any) -> None:
    """`gates` comes in as the projected inputs and `sums` as bias_hh. `state` and `memory` advance in place."""
    size, weight, panels = job.size, floats(job.weight), floats(job.panels)
    first_panel, last_panel = my_share(job, job.sums_width // PANEL)
    for panel in range(first_panel, last_panel):  # the transposed weight, as [panel, size, PANEL]
        for block in range(0, size, 64):
            for column in range(panel * PANEL, (panel + 1) * PANEL):
                source = min(column, job.gate_count * size - 1) * size
                target = panel * size * PANEL + column - panel * PANEL
                for k in range(block, min(block + 64, size)):
                    panels[target + k * PANEL] = weight[source + k]
    for time in range(job.times):
        rows = integers(job.batch_sizes)[time]
        if time or job.has_state:
            _add_product(job, rows, job.state, size, first_panel, last_panel, time & 1)
            wait_for_all(job)
        first_rank, last_rank = my_share(job, rows)
        for rank in range(first_rank, last_rank):
            _step_forward(job, rank, integers(job.firsts)[rank] + job.stride * time)
        wait_for_all(job)


@subroutine
def _give(job: Any, rank: int, step: int, column: int, count: int, projected: Any, recurrent: Any) -> None:
    """The gradients of a gate's two shares."""
    width = job.gate_count * job.size
    store(job.d_gates, step * width + column, count, projected)
    store(job.d_recurrent, rank * width + column, count, recurrent)


@subroutine
def _step_backward(job: Any, rank: int, step: int) -> None:
    size = job.size
    at = step * job.gate_count * size
    for unit in range(0, size, LANES):
        n, own, second, third = size - unit, rank * job.sums_width + unit, size + unit, 2 * size + unit
        d_after = flush(load(job.sums, own, n) + load(job.d_output, step * job.output_width + unit, n))
        first_gate, keep = load(job.gates, at + unit, n), load(job.gates, at + second, n)
        candidate, extra = load(job.gates, at + third, n), load(job.extra, step * size + unit, n)
        if job.gate_count == 4:
            show, shown = load(job.gates, at + third + size, n), tanh(keep * extra + first_gate * candidate)
            d_show = d_after * shown * show * (1 - show)
            _give(job, rank, step, third + size, n, d_show, d_show)
            d_memory = flush(load(job.d_memory, rank * size + unit, n) + d_after * show * (1 - shown * shown))
            store(job.d_memory, rank * size + unit, n, d_memory * keep)
            store(job.sums, own, n, 0)
            d_first, d_keep = d_memory * candidate, d_memory * extra
            d_candidate = d_memory * first_gate * (1 - candidate * candidate)
            d_recurrent = d_candidate
        else:
            store(job.sums, own, n, d_after * keep)
            d_candidate = d_after * (1 - keep) * (1 - candidate * candidate)
            d_first, d_keep = d_candidate * extra, d_after * (load(job.previous, step * size + unit, n) - candidate)
            d_recurrent = d_candidate * first_gate
        d_first, d_keep = d_first * first_gate * (1 - first_gate), d_keep * keep * (1 - keep)
        _give(job, rank, step, unit, n, d_first, d_first)
        _give(job, rank, step, second, n, d_keep, d_keep)
        _give(job, rank, step, third, n, d_candidate, d_recurrent)


@kernel(f"{_SHARED} d_output d_gates d_recurrent d_memory has_state")
def backward(job: Any) -> None:
    """`sums` and `d_memory` go in place from the gradients of the last state to those of the first."""
    size, depth = job.size, job.gate_count * job.size
    first_panel, last_panel = my_share(job, job.sums_width // PANEL)
    for block in range(0, depth, 16):  # the weight, as [panel, depth, PANEL]
        for column in range(first_panel * PANEL, last_panel * PANEL, LANES):
            for k in range(block, min(block + 16, depth)):
                value = load(job.weight, k * size + column, size - column)
                store(job.panels, (column // PANEL * depth + k) * PANEL + column % PANEL, LANES, value)
    for time in range(job.times - 1, -1, -1):
        rows = integers(job.batch_sizes)[time]
        first_rank, last_rank = my_share(job, rows)
        for rank in range(first_rank, last_rank):
            _step_backward(job, rank, integers(job.firsts)[rank] + job.stride * time)
        if time or job.has_state:
            wait_for_all(job)
            _add_product(job, rows, job.d_recurrent, depth, first_panel, last_panel, time & 1)
            wait_for_all(job)
