"""An output layer and its cross-entropy, a chunk of tokens at a time, with the gradients found on the way."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distseq.kernels.dispatch import can_compile, through_reference
from distseq.kernels.matmul import matmul
from distseq.tracing import is_exporting

# The scores held at once. A chunk still has at least _MIN_TOKENS, or its products would wait on memory.
_CPU_SCORES, _GPU_SCORES, _MIN_TOKENS = 2**22, 2**26, 128
# Up to either, plain torch is quicker.
_FEW_SCORES, _FEW_TOKENS = 2**18, 24


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """The sum over tokens, from x [tokens, features] and labels [tokens], each a class or -100."""
    is_small = x.size(0) <= max(_FEW_TOKENS, _FEW_SCORES // weight.size(0))
    if is_small or torch._C._are_functorch_transforms_active():
        return reference(x, weight, bias, labels)
    if x.is_cpu and (labels < 0).any():  # on a GPU, finding them would stall the host
        return linear_cross_entropy(x[labels >= 0], weight, bias, labels[labels >= 0])
    loss: Tensor = _Loss.apply(x, weight, bias, labels, torch.is_grad_enabled())
    return loss


def reference(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum")


@torch.no_grad()
def best_classes(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    chunks = [x] if is_exporting() else x.tensor_split(_chunk_count(x, weight))
    return torch.cat([F.linear(chunk, weight, bias).argmax(1) for chunk in chunks])


def _chunk_count(x: Tensor, weight: Tensor) -> int:
    tokens = max((_CPU_SCORES if x.is_cpu else _GPU_SCORES) // len(weight), _MIN_TOKENS)
    return max(-(-len(x) // tokens), 1)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, is_grad_enabled: bool) -> Tensor:
        device = x.device.type
        is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        ctx.dtype = torch.get_autocast_dtype(device) if is_cast else weight.dtype
        needed = [is_grad_enabled and is_needed for is_needed in ctx.needs_input_grad[:3]]
        total, ctx.gradients = _in_chunks(x, weight, bias, labels, ctx.dtype, needed)
        ctx.save_for_backward(x, weight, bias, labels)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, labels = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *through_reference(reference, [x.to(weight.dtype), weight, bias, labels], d_total), None
        # Handed over, so that autograd need not copy them. A second backward pass finds them again.
        gradients = ctx.gradients or _in_chunks(x, weight, bias, labels, ctx.dtype, ctx.needs_input_grad[:3])[1]
        ctx.gradients = None
        if not d_total.is_cpu or d_total != 1:
            gradients = [None if gradient is None else gradient.mul_(d_total) for gradient in gradients]
        return *gradients, None, None


def _in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, dtype: torch.dtype, needed: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss and its gradients. Products are in `dtype`; the softmax and all sums are in float32 or better."""
    exact, count = torch.promote_types(dtype, torch.float32), _chunk_count(x, weight)
    x, weight, bias = x.to(dtype), weight.to(dtype), bias.to(exact)
    if weight.shape != (*bias.shape, x.size(1)):
        raise ValueError(f"weight must have shape {[*bias.shape, x.size(1)]}, got {list(weight.shape)}")
    if dtype == torch.float32 and can_compile(x, weight, bias, labels):
        from distseq.kernels import cross_entropy_cpu

        if cross_entropy_cpu.IS_FASTER:
            return cross_entropy_cpu.in_chunks(x, weight, bias, labels, needed, count)
    losses, d_x, d_weight, d_bias = [], [], None, torch.zeros_like(bias)
    with torch.autocast(x.device.type, enabled=False):
        for chunk, own in zip(x.tensor_split(count), labels.tensor_split(count), strict=True):
            scores = matmul(chunk, weight.t()).to(exact)
            losses.append(softmax_in_place(scores, bias, own, any(needed)))
            if needed[2]:
                d_bias += scores.sum(0)
            if needed[0]:
                d_x.append(matmul(scores := scores.to(dtype), weight))
            if needed[1]:
                d_weight = matmul(scores.to(dtype).t(), chunk, add_to=d_weight).to(exact)
            del scores  # before the next chunk's are made
    return torch.cat(losses).sum(), [torch.cat(d_x).to(exact) if d_x else None, d_weight, d_bias if needed[2] else None]


def softmax_in_place(scores: Tensor, bias: Tensor, labels: Tensor, with_gradient: bool) -> Tensor:
    """The loss of each row of `scores + bias`. `scores` is overwritten, with its gradient if that is asked for."""
    is_real, classes = (labels >= 0).to(scores.dtype)[:, None], labels.where(labels != -100, 0)[:, None]
    torch.log_softmax(scores.add_(bias), 1, out=scores)
    losses = -scores.gather(1, classes).where(is_real > 0, 0)
    if with_gradient:
        scores.exp_().mul_(is_real).scatter_add_(1, classes, -is_real)
    return losses[:, 0]
