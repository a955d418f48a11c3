"""The tuned CPU path of a recurrent layer: large products around the compiled time loops, forward and backward.

On short inputs each torch call costs as much as the arithmetic, so the loops get addresses in place of views.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distseq.kernels import recurrent_loops as loops
from distseq.kernels.dispatch import through_reference
from distseq.kernels.matmul import matmul
from distseq.kernels.packing import Packing
from distseq.kernels.recurrent_plain import State, Weights, reference
from distseq.kernels.simd import LANES

# Multiplications a time step that repay one more thread its two barriers.
_WORK_PER_THREAD = 2**17
# From this many steps and weights, looking for repeated inputs costs little beside projecting them.
_MANY_STEPS, _MANY_WEIGHTS = 512, 2**16


def tuned(x: Tensor, packing: Packing, weights: Weights, state: State | None) -> tuple[Tensor, Tensor]:
    """As `reference`, for float32 tensors whose shapes have been checked. The last state comes stacked."""
    tensors = [x, *(weight for own in weights for weight in own), *(state or ())]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        output, last = _Layer.apply(packing, len(weights), len(weights[0]), *tensors)
        return output, last
    return _forward(x, packing, weights, state, saved=None)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packing: Packing, directions: int, count: int, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.packing, ctx.directions, ctx.count, ctx.inputs = packing, directions, count, len(tensors)
        saved: list[Tensor] = []
        results = _forward(*_arguments(ctx, tensors), saved)
        ctx.save_for_backward(*tensors, *saved)
        return results

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        def plain(*tensors: Tensor) -> list[Tensor]:
            with torch.autocast("cpu", enabled=False):
                output, last = reference(*_arguments(ctx, tensors))
            return [output, *last]

        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        inputs, saved = tensors[: ctx.inputs], tensors[ctx.inputs :]
        if torch.is_grad_enabled():
            return None, None, None, *through_reference(plain, inputs, [d_output, *d_last])
        return None, None, None, *_backward(*_arguments(ctx, inputs), saved, d_output.contiguous(), d_last, needed)


def _arguments(ctx: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, Packing, Weights, State | None]:
    weights = [tensors[1 + side * ctx.count : 1 + (side + 1) * ctx.count] for side in range(ctx.directions)]
    return tensors[0], ctx.packing, weights, tensors[1 + ctx.directions * ctx.count :] or None


def _job(x: Tensor, packing: Packing, weights: Weights, columns: int) -> dict[str, Any]:
    """What both loops are told for every direction. Their product with the weight has `columns` columns."""
    width, size = weights[0][1].shape
    panels, times = -(-columns // LANES), len(packing.batch_sizes)
    return {
        "threads": min(torch.get_num_threads(), panels, width * size * max(x.size(0) // times, 2) // _WORK_PER_THREAD),
        "size": size,
        "gate_count": width // size,
        "rows": len(packing.order),
        "times": times,
        "panels": x.new_empty(panels, width * size // columns, LANES),
        "sums_width": panels * LANES,
        "output_width": len(weights) * size,
        **packing.addresses,
    }


def _at(tensor: Tensor, *indices: int) -> int:
    """The address of tensor[indices]."""
    return tensor.data_ptr() + 4 * sum(map(int.__mul__, indices, tensor.stride()))


def _forward(
    x: Tensor, packing: Packing, weights: Weights, state: State | None, saved: list[Tensor] | None
) -> tuple[Tensor, Tensor]:
    (width, size), steps, directions = weights[0][1].shape, x.size(0), len(weights)
    job, output = _job(x, packing, weights, width), x.new_empty(steps, directions * size)
    shape = (2 if width == 4 * size else 1, directions, job["rows"], size)
    last = torch.stack(tuple(state)).contiguous() if state else x.new_zeros(shape)
    sums = x.new_empty(job["rows"], job["sums_width"])
    is_worth_a_look = saved is None and steps >= _MANY_STEPS and x.size(1) * width >= _MANY_WEIGHTS
    x, sources = _distinct(x) if is_worth_a_look else (x, None)
    for direction, (weight_ih, weight_hh, *biases) in enumerate(weights):
        bias_ih, bias_hh = biases or [x.new_zeros(width)] * 2
        gates, previous, extra = matmul(x, weight_ih.t()), None, None
        if saved is not None:
            previous, extra = x.new_empty(steps, size), x.new_empty(steps, size)
            saved += gates, previous, extra
        loops.forward(
            **job,
            gates=gates,
            previous=previous,
            extra=extra,
            is_reverse=direction,
            has_state=state is not None,
            weight=weight_hh.contiguous(),
            sums=sums,
            sources=sources,
            output=_at(output, 0, direction * size),
            state=_at(last, 0, direction),
            memory=_at(last, shape[0] - 1, direction),
            bias_ih=bias_ih.contiguous(),
            bias_hh=bias_hh.contiguous(),
        )
    return output, last


def _distinct(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The distinct rows and which one each step is, if many repeat, as the embeddings of words do without dropout."""
    bits = x.detach().contiguous().view(torch.int32)
    _, firsts, which = np.unique(bits.sum(1, dtype=torch.int32).numpy(), return_index=True, return_inverse=True)
    if len(firsts) > 0.8 * len(x):
        return x, None
    distinct, sources = bits.index_select(0, torch.from_numpy(firsts)), torch.from_numpy(which)
    is_right = np.array_equal(distinct.index_select(0, sources).numpy(), bits.numpy())  # unlike rows can have one sum
    return (distinct.view(torch.float32), sources) if is_right else (x, None)


def _backward(
    x: Tensor,
    packing: Packing,
    weights: Weights,
    state: State | None,
    saved: Sequence[Tensor],
    d_output: Tensor,
    d_last: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    width, size = weights[0][1].shape
    job, d_gates = _job(x, packing, weights, size), x.new_empty(x.size(0), width)
    d_state = torch.constant_pad_nd(d_last, (0, job["sums_width"] - size)).contiguous()
    d_recurrent = x.new_empty(job["rows"], 4 * size + LANES)  # rows a power of two apart would evict each other
    d_x: Tensor | None = None
    d_weights: list[Tensor | None] = []
    for direction, own in enumerate(weights):
        gates, previous, extra = (tensor.contiguous() for tensor in saved[3 * direction : 3 * direction + 3])
        d_biases = x.new_zeros(width), x.new_zeros(width)
        loops.backward(
            **job,
            gates=gates,
            previous=previous,
            extra=extra,
            is_reverse=direction,
            has_state=state is not None and any(needed[-len(state) :]),
            weight=own[1].contiguous(),
            sums=_at(d_state, 0, direction),
            output=_at(d_output, 0, direction * size),
            memory=_at(d_state, d_state.size(0) - 1, direction),
            bias_ih=d_biases[0],
            bias_hh=d_biases[1],
            d_gates=d_gates,
            d_recurrent=d_recurrent,
            d_recurrent_width=4 * size + LANES,
        )
        wants, by_gate = needed[1 + direction * len(own) :], d_gates.t()
        if needed[0]:
            d_x = matmul(d_gates, own[0], add_to=d_x)
        d_weights.append(matmul(by_gate, x) if wants[0] else None)
        if width == 3 * size:  # a GRU's reset gate scales the recurrent share of its candidate
            d_gates[:, 2 * size :].mul_(gates[:, :size])
        d_weights += [matmul(by_gate, previous) if wants[1] else None, *d_biases[: len(own) - 2]]
    return [d_x, *d_weights, *(d_state[..., :size] if state else ())]
