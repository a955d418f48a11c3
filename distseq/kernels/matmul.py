"""The one place that chooses how to compute a large matrix product."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile

# Below this many multiplications, or rows, packing costs more than it saves.
_SMALL, _FEW_ROWS = 2**21, 256


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` without a gradient, contiguous, and added in place to `add_to` if that is given."""
    if add_to is not None and add_to.dtype != a.dtype:
        return add_to.add_(matmul(a, b))
    is_large = a.dtype == b.dtype == torch.float32 and a.numel() * b.size(1) >= _SMALL
    if is_large and a.size(1) == b.size(0) and can_compile(a, b) and (scope := compiled_scope()) != "none":
        # A narrow weight's gradient is quicker transposed, and is small enough to transpose back.
        if not a.is_contiguous() and a.size(1) > 8 * b.size(1) and a.size(0) > b.size(1) and add_to is None:
            return matmul(b.t(), a.t()).t().contiguous()
        is_tall = a.is_contiguous() and a.size(0) >= _FEW_ROWS and b.size(1) >= 32
        if scope == "all" or (is_tall and torch.get_num_threads() == 1):
            return _compiled(a, b, add_to)
    # With `out`, autocast leaves the type alone.
    return torch.mm(a, b, out=a.new_empty(0)) if add_to is None else add_to.addmm_(a, b)


@cache
def compiled_scope() -> Literal["all", "tall", "none"]:
    """MKL is not tuned for AMD. Decided by the CPU's features, not by timing, so that a run repeats exactly."""
    from distseq.kernels.jit import TARGET

    features = set(TARGET[2].split(","))
    if not {"+sse4a", "+avx2"} <= features:  # only AMD has SSE4a
        return "none"
    return "all" if "+avx512f" in features else "tall"


def _compiled(a: Tensor, b: Tensor, add_to: Tensor | None) -> Tensor:
    from distseq.kernels.matmul_loops import BLOCK, product

    (rows, depth), columns = a.shape, b.size(1)
    if add_to is not None and not (add_to.is_contiguous() and add_to.shape == (rows, columns)):
        return add_to.addmm_(a, b)
    c = a.new_empty(rows, columns) if add_to is None else add_to
    threads = max(min(torch.get_num_threads(), rows * depth * columns // _SMALL), 1)
    a_is_transposed, b_is_transposed = a.t().is_contiguous(), b.t().is_contiguous()
    product(
        threads,
        rows=rows,
        depth=depth,
        columns=columns,
        a=a if a_is_transposed else a.contiguous(),
        a_is_transposed=a_is_transposed,
        b=b if b_is_transposed else b.contiguous(),
        b_is_transposed=b_is_transposed,
        c=c,
        is_added=add_to is not None,
        room=a.new_empty(threads, 2, BLOCK, BLOCK),
        slots=threads,
    )
    return c
