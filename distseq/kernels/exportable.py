"""Recurrences as torch.export can trace them with any number of rows and steps: a scan over padded time.

`scan_op(step, carries, inputs, constants)` is used directly: `scan` itself refuses a length that depends on the data.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan_op

from distseq.kernels.recurrent_plain import State, Weights, cell, zero_state
from distseq.ragged import Layout


class _Grid:
    """Moves steps between [steps, ...] and [times, rows, ...]. A spare time keeps the scan from ever being empty."""

    def __init__(self, layout: Layout, device: torch.device, reverse: bool = False) -> None:
        lengths, longest = layout.lengths, layout.max_length
        self.shape = (longest + 2, lengths.size(0))
        times = lengths.index_select(0, layout.row_ids) - 1 - layout.positions if reverse else layout.positions
        self.places = (times * lengths.size(0) + layout.row_ids).to(device)
        self.is_real = (torch.arange(longest + 2)[:, None, None] < lengths[:, None]).to(device)

    def pad(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(self.shape[0] * self.shape[1], flat.size(1)).index_copy(0, self.places, flat.detach())
        return padded.view(*self.shape, flat.size(1))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)


def recurrent_layer(x: Tensor, layout: Layout, weights: Weights, state: State | None) -> tuple[Tensor, State]:
    state = state or zero_state(x, layout.lengths.size(0), weights)
    outputs, last_states = [], []
    for direction, own in enumerate(weights):
        grid = _Grid(layout, x.device, reverse=direction == 1)
        projected, first = grid.pad(F.linear(x, *own[::2])), [part[direction].detach().clone() for part in state]
        last, output = _scan_cells(first, projected, grid.is_real, [weight.detach() for weight in own[1::2]])
        outputs.append(grid.unpad(output))
        last_states.append(last)
    return torch.cat(outputs, -1), [torch.stack(parts) for parts in zip(*last_states, strict=True)]


def _scan_cells(first: State, projected: Tensor, is_real: Tensor, weights: State) -> tuple[State, Tensor]:
    def step(*tensors: Tensor) -> list[Tensor]:
        before, (projected, is_real, *weights) = tensors[: len(first)], tensors[len(first) :]
        after = cell(projected, before, *weights)
        return [*(torch.where(is_real, new, old) for new, old in zip(after, before, strict=True)), after[0]]

    *last, output = scan_op(step, list(first), [projected, is_real], tuple(weights))
    return last, output


def best_paths(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, layout: Layout) -> Tensor:
    grid = _Grid(layout, emissions.device)
    rows, is_last = layout.lengths.size(0), grid.is_real & ~grid.is_real.roll(-1, 0)

    def forward(arriving: Tensor, step: Tensor, transitions: Tensor) -> list[Tensor]:
        scores = arriving + step
        best, previous = (scores[:, :, None] + transitions).max(1)
        return [best - best.amax(1, keepdim=True), previous, scores]

    def backward(following: Tensor, previous: Tensor, scores: Tensor, is_last: Tensor, end: Tensor) -> list[Tensor]:
        tags = torch.where(is_last, (scores + end).argmax(1, keepdim=True), previous.gather(1, following))
        return [tags, tags.clone()]

    first = start.detach().repeat(rows, 1)
    _, pointers, scores = scan_op(forward, [first], [grid.pad(emissions)], (transitions.detach(),))
    from_the_end = [part.flip(0) for part in (pointers, scores, is_last)]
    _, tags = scan_op(backward, [pointers.new_zeros(rows, 1)], from_the_end, (end.detach(),))
    return grid.unpad(tags.flip(0))[:, 0]
