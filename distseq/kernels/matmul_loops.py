"""A compiled matrix product that reads either operand transposed, and needs no set-up for a new shape."""

from typing import Any

from distseq.kernels.jit import kernel, my_share, private, subroutine
from distseq.kernels.simd import BYTES, LANES, TILE_ROWS, multiply_panel, pack, pack_transposed

# A packed block of each operand, BLOCK by BLOCK, stays in the level 2 cache.
BLOCK, _ROWS = 256, 8 * TILE_ROWS


@subroutine
def _multiply_block(job: Any, rows: Any, columns: Any, k: int, depth: int, room: int) -> None:
    """Adds one stretch of the inner axis to c[rows, columns], which are (first, count). `room` holds b's block."""
    a_room, group = room + BYTES * BLOCK * BLOCK, LANES if job.a_is_transposed else _ROWS
    if job.a_is_transposed:
        pack(a_room, job.a + BYTES * (k * job.rows + rows[0]), job.rows, depth, rows[1])
    for row in range(0, rows[1], group):
        a = job.a + BYTES * ((rows[0] + row) * job.depth + k), job.depth, 1
        if job.a_is_transposed:
            a = a_room + BYTES * row * depth, 1, LANES
        for column in range(0, columns[1], LANES):
            c = job.c + BYTES * ((rows[0] + row) * job.columns + columns[0] + column), job.columns
            panel = room + BYTES * column * depth, LANES
            multiply_panel(c, min(group, rows[1] - row), columns[1] - column, job.is_added or k > 0, a, depth, panel)


@kernel("rows depth columns a a_is_transposed b b_is_transposed c is_added room slots")
def product(job: Any) -> None:
    """Sets c [rows, columns] to a @ b, or adds that. `room` is [slots, 2, BLOCK, BLOCK].

    Threads share the longer axis of c, so no sum depends on how many there are.
    """
    job = private(job)
    room = job.room + BYTES * 2 * BLOCK * BLOCK * my_share(job, job.slots)[0]
    by_rows = job.rows >= job.columns
    first, last = my_share(job, (max(job.rows, job.columns) + LANES - 1) // LANES)
    top, bottom = (first * LANES, min(last * LANES, job.rows)) if by_rows else (0, job.rows)
    left, right = (0, job.columns) if by_rows else (first * LANES, min(last * LANES, job.columns))
    parts = (job.depth + BLOCK - 1) // BLOCK
    for start in range(left, right, BLOCK):
        columns = min(BLOCK, right - start)
        for part in range(parts):
            k = job.depth * part // parts
            depth = job.depth * (part + 1) // parts - k
            if job.b_is_transposed:
                for column in range(0, columns, LANES):
                    b = job.b + BYTES * ((start + column) * job.depth + k)
                    pack_transposed(room + BYTES * column * depth, b, job.depth, columns - column, depth)
            else:
                pack(room, job.b + BYTES * (k * job.columns + start), job.columns, depth, columns)
            for row in range(top, bottom, BLOCK):
                _multiply_block(job, (row, min(BLOCK, bottom - row)), (start, columns), k, depth, room)
