"""The one place that chooses a library for large matrix products."""

from functools import cache

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile

# Below this many multiplications, or rows, setting up another library costs more than it saves.
_SMALL, _FEW_ROWS = 2**21, 256


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` without a gradient, contiguous, and added in place to `add_to` if that is given."""
    if add_to is not None and add_to.dtype != a.dtype:
        return add_to.add_(matmul(a, b))
    is_large = a.dtype == b.dtype == torch.float32 and a.numel() * b.size(1) >= _SMALL
    if is_large and a.size(1) == b.size(0) and can_compile(a, b) and (library := best_library()) != "torch":
        # A narrow weight's gradient is quicker transposed, and is small enough to transpose back.
        if not a.is_contiguous() and a.size(1) > 8 * b.size(1) and a.size(0) > b.size(1) and add_to is None:
            return matmul(b.t(), a.t()).t().contiguous()
        if library == "onednn":
            return _onednn(a, b) if add_to is None else add_to.add_(_onednn(a, b))
        if a.is_contiguous() and a.size(0) >= _FEW_ROWS and b.size(1) >= 32 and torch.get_num_threads() == 1:
            return _compiled(a, b, add_to)
    # With `out`, autocast leaves the type alone.
    return torch.mm(a, b, out=a.new_empty(0)) if add_to is None else add_to.addmm_(a, b)


@cache
def best_library() -> str:
    """MKL is not tuned for AMD. Decided by the CPU's features, not by timing, so that a run repeats exactly."""
    from distseq.kernels.jit import TARGET

    features = TARGET[2].split(",")
    is_amd = "+sse4a" in features
    if is_amd and "+avx512f" in features and torch.backends.mkldnn.is_available():
        return "onednn"
    return "compiled" if is_amd and "+avx2" in features else "torch"


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return product


def _compiled(a: Tensor, b: Tensor, add_to: Tensor | None) -> Tensor:
    from distseq.kernels.matmul_loops import BLOCK, product

    rows, (depth, columns), is_transposed = a.size(0), b.shape, b.t().is_contiguous()
    if add_to is not None and not (add_to.is_contiguous() and add_to.shape == (rows, columns)):
        return add_to.addmm_(a, b)
    c = a.new_empty(rows, columns) if add_to is None else add_to
    product(
        rows=rows,
        depth=depth,
        columns=columns,
        a=a,
        b=b if is_transposed else b.contiguous(),
        is_transposed=is_transposed,
        c=c,
        is_added=add_to is not None,
        room=a.new_empty(BLOCK, BLOCK),
    )
    return c
