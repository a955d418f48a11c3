"""Gradients around the compiled reductions. Every tensor is contiguous float32 on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from distseq.kernels import segment_loops as loops
from distseq.kernels.dispatch import through_reference
from distseq.kernels.jit import Kernel
from distseq.kernels.matmul import matmul
from distseq.ragged import Layout

_PER_THREAD = 2**15  # values
_BLOCK = 256  # steps

Reference = Callable[..., Tensor]


def threads_for(values: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), values.numel() // _PER_THREAD))


def _run(kernel: Kernel, layout: Layout, values: Tensor, **arrays: Tensor) -> None:
    rows, width = len(layout.lengths), values.numel() // layout.steps
    kernel(threads_for(values), rows=rows, width=width, offsets=layout.offsets, values=values, **arrays)


def _reduced(kernel: Kernel, layout: Layout, values: Tensor, **arrays: Tensor) -> Tensor:
    output = values.new_empty(len(layout.lengths), *values.shape[1:])
    _run(kernel, layout, values, output=output, **arrays)
    return output


class Sum(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return _reduced(loops.add, layout, values)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        return d_output.contiguous().index_select(0, ctx.layout.row_ids), None


class Max(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, reference: Reference) -> Tensor:
        output = _reduced(loops.maximum, layout, values)
        ctx.layout, ctx.reference = layout, partial(reference, layout=layout)
        ctx.save_for_backward(values, output)
        return output.clone()  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        values, output = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *through_reference(ctx.reference, [values], d_output), None, None
        d_values, shares = torch.empty_like(values), torch.zeros_like(output)
        arrays = {"output": output, "d_output": d_output.contiguous(), "shares": shares, "d_values": d_values}
        _run(loops.maximum_backward, ctx.layout, values, **arrays)
        return d_values, None, None


class Pool(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scores: Tensor, layout: Layout, reference: Reference) -> Tensor:
        weights = torch.empty_like(scores)
        output = _reduced(loops.pool, layout, values, scores=scores, weights=weights)
        ctx.layout, ctx.reference = layout, partial(reference, layout=layout)
        ctx.save_for_backward(values, scores, weights)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        values, scores, weights = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *through_reference(ctx.reference, [values, scores], d_output), None, None
        d_values, d_scores = torch.empty_like(values), torch.empty_like(scores)
        arrays = {"weights": weights, "d_output": d_output.contiguous(), "d_values": d_values, "d_scores": d_scores}
        _run(loops.pool_backward, ctx.layout, values, **arrays)
        return d_values, d_scores, None, None


class TanhScore(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Tensor, bias: Tensor, weight: Tensor, reference: Reference) -> Tensor:
        hidden, scores = matmul(x, projection.t()), x.new_empty(len(x))
        steps, width = hidden.shape
        loops.tanh_score(
            threads_for(hidden), steps=steps, width=width, hidden=hidden, bias=bias, weight=weight, scores=scores
        )
        ctx.reference = reference
        ctx.save_for_backward(x, projection, bias, weight, hidden)
        return scores

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> Any:
        x, projection, bias, weight, hidden = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *through_reference(ctx.reference, [x, projection, bias, weight], d_scores), None
        (steps, width), blocks = hidden.shape, -(-len(hidden) // _BLOCK)
        d_hidden, sums = torch.empty_like(hidden), hidden.new_zeros(2, blocks, width)
        sizes = {"blocks": blocks, "block": _BLOCK, "steps": steps, "width": width}
        arrays = {"d_scores": d_scores.contiguous(), "d_hidden": d_hidden, "d_biases": sums[0], "d_weights": sums[1]}
        loops.tanh_score_backward(threads_for(hidden), hidden=hidden, weight=weight, **sizes, **arrays)
        d_x = matmul(d_hidden, projection) if ctx.needs_input_grad[0] else None
        return d_x, matmul(d_hidden.t(), x), *sums.sum(1), None
