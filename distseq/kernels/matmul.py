"""The one place that chooses a library for large matrix products."""

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_SMALL = 2**21


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` without a gradient, contiguous, and added in place to `add_to` if that is given."""
    if a.dtype == torch.float32 and a.numel() * b.size(1) >= _SMALL and can_compile(a, b) and prefers_onednn():
        product = _onednn(a, b)
    elif add_to is not None and add_to.dtype == a.dtype:
        return add_to.addmm_(a, b)
    else:
        product = torch.mm(a, b, out=a.new_empty(0))  # with `out`, autocast leaves the type alone
    return product if add_to is None else add_to.add_(product)


def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD. Decided by the CPU's features, not by timing, so that a run repeats exactly."""
    from distseq.kernels.jit import TARGET

    is_amd = "+sse4a" in TARGET[2]
    return is_amd and "+avx512f" in TARGET[2] and torch.backends.mkldnn.is_available()


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    # It copies an `a` that is not contiguous, so for a weight gradient let that be the smaller operand.
    if a.t().is_contiguous() and not a.is_contiguous() and a.numel() > b.numel() + a.size(0) * b.size(1):
        return _onednn(b.t().contiguous(), a.t()).t().contiguous()
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return product
