"""One LSTM or GRU layer over a ragged batch, by the best path for its tensors."""

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile
from distseq.kernels.packing import Packing, select
from distseq.kernels.recurrent_plain import State, Weights, library, reference, single_step
from distseq.ragged import Layout
from distseq.tracing import is_exporting


def recurrent_layer(
    x: Tensor, layout: Layout, weights: Weights, state: State | None, keep_state: bool
) -> tuple[Tensor, State]:
    """From [steps, inputs] to [steps, directions * hidden], and with `keep_state` each row's last state."""
    if is_exporting():
        from distseq.kernels import exportable

        return exportable.recurrent_layer(x, layout, weights, state)
    if torch.compiler.is_dynamo_compiling():  # it would unroll time, and compile again for every batch
        return torch.compiler.disable(recurrent_layer)(x, layout, weights, state, keep_state)
    if len(weights) == 1 and layout.steps == layout.lengths.size(0) and layout.max_length == 1:
        return single_step(x, weights, state, keep_state)
    packing = Packing.of(layout)
    state = state and [select(part, packing.order, 1) for part in state]
    output, last = _run(x, packing, weights, state)
    return output, [select(part, packing.ranks, 1) for part in last] if keep_state else []


def _run(x: Tensor, packing: Packing, weights: Weights, state: State | None) -> tuple[Tensor, State | Tensor]:
    width, size = weights[0][1].shape
    # So few steps would not repay packing a wide weight, which torch's GRU, unlike its LSTM, does not do.
    is_brief_gru = width == 3 * size and size >= 512 and x.size(0) <= 8
    if x.size(0) and (x.is_cuda or is_brief_gru):
        return library(x, packing, weights, state)
    parameters = [weight for own in weights for weight in own]
    if len(packing.batch_sizes) and can_compile(x, *parameters, *(state or ())):
        if torch.is_autocast_enabled("cpu") and parameters[0].dtype == torch.float32:
            with torch.autocast("cpu", enabled=False):
                return _run(x.float(), packing, weights, state and [part.float() for part in state])
        if all(tensor.dtype == torch.float32 for tensor in (x, *parameters, *(state or ()))):
            from distseq.kernels.recurrent_cpu import tuned

            return tuned(x, packing, weights, state)
    return reference(x, packing, weights, state)
