"""A compiled product of a tall matrix with a weight, on one thread. Only the weight is packed."""

from typing import Any

from distseq.kernels.jit import kernel, private
from distseq.kernels.simd import BYTES, LANES, multiply_panel, pack, pack_transposed

# A packed block of the weight, BLOCK by BLOCK, stays in the level 2 cache while all rows pass by.
BLOCK, _ROWS = 256, 48


@kernel("rows depth columns a b is_transposed c is_added room")
def product(job: Any) -> None:
    """Sets c [rows, columns] to a @ b, or adds that. All are contiguous, but for b if it `is_transposed`."""
    job = private(job)
    parts = (job.depth + BLOCK - 1) // BLOCK
    for part in range(parts):
        k = job.depth * part // parts
        depth = job.depth * (part + 1) // parts - k
        for first in range(0, job.columns, BLOCK):
            columns = min(BLOCK, job.columns - first)
            if job.is_transposed:
                for column in range(0, columns, LANES):
                    b = job.b + BYTES * ((first + column) * job.depth + k)
                    pack_transposed(job.room + BYTES * column * depth, b, job.depth, columns - column, depth)
            else:
                pack(job.room, job.b + BYTES * (k * job.columns + first), job.columns, depth, columns)
            for row in range(0, job.rows, _ROWS):
                rows, a = min(_ROWS, job.rows - row), (job.a + BYTES * (row * job.depth + k), job.depth, 1)
                for column in range(0, columns, LANES):
                    c = job.c + BYTES * (row * job.columns + first + column), job.columns
                    panel = job.room + BYTES * column * depth, LANES
                    multiply_panel(c, rows, columns - column, job.is_added or part > 0, a, depth, panel)
