"""One LSTM or GRU layer in plain torch: the reference, and cuDNN."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distseq.kernels.packing import Packing

# For each direction: weight_ih, weight_hh, then bias_ih and bias_hh if there are any.
Weights = Sequence[Sequence[Tensor]]
# (h, c) for an LSTM and (h,) for a GRU, each [directions, rows, hidden].
State = Sequence[Tensor]

# Layers are called one by one so that dropout can be keyed; cuDNN then copies the weights, as under autocast.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk", module=__name__)


def zero_state(x: Tensor, rows: int, weights: Weights) -> State:
    width, size = weights[0][1].shape
    return [x.new_zeros(len(weights), rows, size) for _ in range(2 if width == 4 * size else 1)]


def cell(projected: Tensor, state: State, weight_hh: Tensor, bias_hh: Tensor | None = None) -> State:
    """One step in torch's gate order, from the input's share of the gates [rows, gates * hidden]."""
    recurrent = F.linear(state[0], weight_hh, bias_hh)
    if len(state) == 2:
        write, keep, candidate, show = (projected + recurrent).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return show.sigmoid() * memory.tanh(), memory
    size = weight_hh.size(1)
    reset, keep = (projected[:, : 2 * size] + recurrent[:, : 2 * size]).sigmoid().chunk(2, -1)
    candidate = (projected[:, 2 * size :] + reset * recurrent[:, 2 * size :]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def reference(x: Tensor, packing: Packing, weights: Weights, state: State | None) -> tuple[Tensor, State]:
    """A loop over time in plain torch. As in the other paths, the rows of both states are in packing order."""
    state = state or zero_state(x, len(packing.order), weights)
    outputs, last_states = [], []
    for direction, own in enumerate(weights):
        running: State = [part[direction] for part in state]
        steps, finished = [], []
        # One split, not a slice a step, whose backward pass would take quadratic time.
        for projected in F.linear(packing.pack(x, direction == 1), *own[::2]).split(packing.batch_sizes.tolist() or 1):
            if (rows := len(projected)) < len(running[0]):
                finished.append([part[rows:] for part in running])
                running = [part[:rows] for part in running]
            running = cell(projected, running, *own[1::2])
            steps.append(running[0])
        outputs.append(packing.unpack(torch.cat(steps), direction == 1))
        last_states.append([torch.cat(parts) for parts in zip(running, *reversed(finished), strict=True)])
    return torch.cat(outputs, -1), [torch.stack(parts) for parts in zip(*last_states, strict=True)]


def single_step(x: Tensor, weights: Weights, state: State | None, keep_state: bool) -> tuple[Tensor, State]:
    """One step of every row in one direction, as in generation, which would not repay any packing."""
    width, size = weights[0][1].shape
    before = [part[0] for part in state] if state else [x.new_zeros(x.size(0), size)] * 2
    after = (
        torch.lstm_cell(x, before, *weights[0]) if width == 4 * size else [torch.gru_cell(x, before[0], *weights[0])]
    )
    return after[0], [part[None] for part in after if keep_state]


def library(x: Tensor, packing: Packing, weights: Weights, state: State | None) -> tuple[Tensor, State]:
    """torch's own layer, which is cuDNN on a GPU. Rows of one length go in dense, for its fastest kernels."""
    state = state or zero_state(x, len(packing.order), weights)
    rows, is_dense = int(packing.batch_sizes[0]), packing.batch_sizes[0] == packing.batch_sizes[-1]
    first = [part[:, :rows].contiguous() for part in state]
    layer: Any = torch.lstm if len(state) == 2 else torch.gru
    start = first if len(state) == 2 else first[0]
    flat_weights = [weight for own in weights for weight in own]
    # cuDNN keeps what backward needs only in training mode.
    settings = (start, flat_weights, len(weights[0]) == 4, 1, 0.0, torch.is_grad_enabled(), len(weights) == 2)
    if is_dense:
        output, *last = layer(x.reshape(rows, -1, x.size(1)), *settings, True)
        output = output.flatten(0, 1)
    else:
        output, *last = layer(packing.pack(x), torch.from_numpy(packing.batch_sizes), *settings)
        output = packing.unpack(output)
    return output, [torch.cat([new, old[:, rows:]], 1) for new, old in zip(last, state, strict=True)]
