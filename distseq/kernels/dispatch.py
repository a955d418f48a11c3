"""When the compiled CPU kernels may stand in for plain torch."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def can_compile(*tensors: Tensor) -> bool:
    """Numba is not imported here."""
    return is_eager(*tensors) and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0" and _has_numba()


def is_eager(*tensors: Tensor) -> bool:
    """True for ordinary CPU tensors when nothing is tracing or transforming them."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
        and forward_ad._current_level < 0
        and all(tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
    )


def through_reference(reference: Callable[..., Any], inputs: Sequence[Tensor], d_outputs: Any) -> list[Tensor | None]:
    """Gradients that can be differentiated again, which those of a hand-written backward pass cannot."""
    inputs = [tensor.view_as(tensor) for tensor in inputs]  # distinct, even where two are tied
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(reference(*inputs), wanted, d_outputs, create_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None
