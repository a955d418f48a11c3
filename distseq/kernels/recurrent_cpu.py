"""The tuned CPU path of a recurrent layer: large products around the compiled time loops, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distseq.kernels import recurrent_loops as loops
from distseq.kernels.dispatch import through_reference
from distseq.kernels.matmul import matmul
from distseq.kernels.packing import Packing
from distseq.kernels.recurrent_plain import State, Weights, reference
from distseq.kernels.simd import PANEL

# Multiplications a time step that repay one more thread its two barriers.
_WORK_PER_THREAD = 2**16


def tuned(x: Tensor, packing: Packing, weights: Weights, state: State | None) -> tuple[Tensor, State]:
    """As `reference`, for float32 tensors whose shapes have been checked."""
    tensors = [x, *(weight for own in weights for weight in own), *(state or ())]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        output, *last = _Layer.apply(packing, len(weights), len(weights[0]), *tensors)
        return output, last
    return _forward(x, packing, weights, state, saved=None)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packing: Packing, directions: int, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.packing, ctx.directions, ctx.count, ctx.inputs = packing, directions, count, len(tensors)
        saved: list[Tensor] = []
        output, last = _forward(*_arguments(ctx, tensors), saved)
        ctx.save_for_backward(*tensors, *saved)
        return output, *last

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, *d_last: Tensor) -> tuple[Tensor | None, ...]:
        def plain(*tensors: Tensor) -> list[Tensor]:
            output, last = reference(*_arguments(ctx, tensors))
            return [output, *last]

        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.inputs], tensors[ctx.inputs :]
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled():
                return None, None, None, *through_reference(plain, inputs, [d_output, *d_last])
            needed = ctx.needs_input_grad[3:]
            return None, None, None, *_backward(*_arguments(ctx, inputs), saved, d_output, d_last, needed)


def _arguments(ctx: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, Packing, Weights, State | None]:
    weights = [tensors[1 + side * ctx.count : 1 + (side + 1) * ctx.count] for side in range(ctx.directions)]
    return tensors[0], ctx.packing, weights, tensors[1 + ctx.directions * ctx.count :] or None


def _job(packing: Packing, weight_hh: Tensor, direction: int, directions: int, columns: int) -> dict[str, Any]:
    """What both loops are told. Their product with the weight has `columns` columns."""
    width, size = weight_hh.shape
    panels, times = -(-columns // PANEL), len(packing.batch_sizes)
    work = weight_hh.numel() * int(packing.lengths.sum()) // times
    return {
        "threads": min(torch.get_num_threads(), panels, work // _WORK_PER_THREAD),
        "size": size,
        "gate_count": width // size,
        "times": times,
        "batch_sizes": packing.batch_sizes,
        "firsts": packing.starts + packing.lengths - 1 if direction else packing.starts,
        "stride": -1 if direction else 1,
        "weight": weight_hh.contiguous(),
        "panels": weight_hh.new_empty(panels, weight_hh.numel() // columns, PANEL),
        "sums_width": panels * PANEL,
        "output_width": directions * size,
    }


def _forward(
    x: Tensor, packing: Packing, weights: Weights, state: State | None, saved: list[Tensor] | None
) -> tuple[Tensor, State]:
    (width, size), rows, steps, directions = weights[0][1].shape, len(packing.order), len(x), len(weights)
    output = x.new_empty(steps, directions * size)
    last = [x.new_zeros(directions, rows, size) for _ in range(width // size - 2)]
    for part, first in zip(last, state or (), strict=False):
        part.copy_(first)
    for direction, (weight_ih, weight_hh, *biases) in enumerate(weights):
        bias_ih, bias_hh = [bias.contiguous() for bias in biases] or x.new_zeros(2, width)
        job = _job(packing, weight_hh, direction, directions, width)
        gates = matmul(x, weight_ih.t())
        previous, extra = (None, None) if saved is None else x.new_empty(2, steps, size)
        loops.forward(
            **job,
            gates=gates,
            previous=previous,
            extra=extra,
            sums=torch.constant_pad_nd(bias_hh.expand(rows, -1), (0, job["sums_width"] - width)).contiguous(),
            bias_ih=bias_ih,
            bias_hh=bias_hh,
            state=last[0][direction],
            memory=last[-1][direction],
            output=output[:, direction * size :],
            has_state=state is not None,
        )
        if saved is not None:
            saved += [gates, previous, extra]  # type: ignore[list-item]
    return output, last


def _backward(
    x: Tensor,
    packing: Packing,
    weights: Weights,
    state: State | None,
    saved: Sequence[Tensor],
    d_output: Tensor,
    d_last: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    (width, size), directions = weights[0][1].shape, len(weights)
    d_output, d_gates = d_output.contiguous(), x.new_empty(len(x), width)
    d_state = x.new_zeros(directions, len(packing.order), -(-size // PANEL) * PANEL)
    d_state[..., :size] = d_last[0]
    d_memory = d_last[-1].clone(memory_format=torch.contiguous_format)
    d_x: Tensor | None = None
    d_weights: list[Tensor | None] = []
    for direction, own in enumerate(weights):
        gates, previous, extra = (tensor.contiguous() for tensor in saved[3 * direction : 3 * direction + 3])
        loops.backward(
            **_job(packing, own[1], direction, directions, size),
            gates=gates,
            previous=previous,
            extra=extra,
            sums=d_state[direction],
            d_output=d_output[:, direction * size :],
            d_gates=d_gates,
            d_recurrent=x.new_empty(len(packing.order), width),
            d_memory=d_memory[direction],
            has_state=state is not None and any(needed[-len(state) :]),
        )
        wants = needed[1 + direction * len(own) :]
        if needed[0]:
            d_x = matmul(d_gates, own[0], add_to=d_x)
        d_weight_ih = matmul(d_gates.t(), x) if wants[0] else None
        d_bias_ih = d_gates.sum(0)
        d_bias_hh = d_bias_ih.clone()
        if len(d_last) == 1:  # a GRU's reset gate scales the recurrent share of its candidate
            d_bias_hh[2 * size :] = d_gates[:, 2 * size :].mul_(gates[:, :size]).sum(0)
        d_weight_hh = matmul(d_gates.t(), previous) if wants[1] else None
        d_weights += [d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh][: len(own)]
    return [d_x, *d_weights, *[d_state[..., :size], d_memory][: len(state or ())]]
