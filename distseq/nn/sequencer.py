"""Any step cell, run along a sequence."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from distseq.kernels.packing import Packing, select
from distseq.nn.carry import is_carried, recall, remember
from distseq.nn.layer import SequenceLayer, check_positive, uncarried
from distseq.nn.randomness import as_rows, call_keys
from distseq.nn.reverse import SeqReverseSequence
from distseq.nn.table_modules import JoinTable
from distseq.ragged import Ragged
from distseq.tracing import is_exporting


class Sequencer(SequenceLayer):
    """Runs `state = cell(x, state)` along each row of a Ragged, a tensor [rows, steps, ...] or a list of steps.

    The state is None at first, then a tensor or a tuple of tensors, rows first; the first tensor is the step's output.
    torch's RNNCell, GRUCell and LSTMCell are such cells. A module that takes only `x` is applied to every step.
    """

    def __init__(self, cell: Module) -> None:
        super().__init__()
        self.cell = cell
        arguments = inspect.signature(cell.forward).parameters.values()
        self._has_state = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in arguments) > 1

    def forward(self, x: Ragged | Tensor | Sequence[Tensor]) -> Any:
        if not isinstance(x, list | tuple):
            return super().forward(x)  # type: ignore[arg-type]
        return type(x)(super().forward(torch.stack(x, 1)).unbind(1)) if x else x

    def along(self, x: Ragged) -> Ragged:
        keys = call_keys(self, x, x.depth + 1)
        if not self._has_state:
            with as_rows(keys):
                return x.with_flat(self.cell(x.flat))
        if is_exporting():
            raise NotImplementedError("a Sequencer's loop over time cannot be exported; use nn.LSTM or nn.GRU")
        packing, before = Packing.of(x.layouts[-1]), recall(self)
        sizes = packing.batch_sizes.tolist() or [0]  # with no steps, a call on no rows still gives the shapes
        places = packing.pack(torch.arange(len(x.flat))).split(sizes)
        running, finished, outputs = [select(part, packing.order) for part in before or ()], [], []
        # One split, not a slice a step, whose backward pass would take quadratic time.
        for step, chosen in zip(packing.pack(x.flat).split(sizes), places, strict=True):
            if running and len(step) < len(running[0]):
                finished.append([part[len(step) :] for part in running])
                running = [part[: len(step)] for part in running]
            with as_rows(keys, chosen):
                state = self.cell(step, running[0] if len(running) == 1 else tuple(running) or None)
            running = [state] if isinstance(state, Tensor) else list(state)
            outputs.append(running[0])
        if is_carried(self):
            if not before:
                finished.insert(0, [part.new_zeros(len(packing.order) - sizes[0], *part.shape[1:]) for part in running])
            remember(
                self, [select(torch.cat(parts), packing.ranks) for parts in zip(running, *finished[::-1], strict=True)]
            )
        return x.with_flat(packing.unpack(torch.cat(outputs)))


class BiSequencer(Module):
    """`cell` run forwards and `backward_cell` backwards, with `merge` on the list of their outputs.

    By default the backward cell is a copy with fresh weights, and the outputs are joined. No state is carried.
    """

    def __init__(self, cell: Module, backward_cell: Module | None = None, merge: Module | None = None) -> None:
        super().__init__()
        self.forwards = Sequencer(cell)
        self.backwards = Sequencer(_fresh_copy(cell) if backward_cell is None else backward_cell)
        self.merge = JoinTable(-1) if merge is None else merge

    @property
    def cell(self) -> Module:
        return self.forwards.cell

    @property
    def backward_cell(self) -> Module:
        return self.backwards.cell

    def forward(self, x: Ragged | Tensor | Sequence[Tensor]) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(self.forward(torch.stack(x, 1)).unbind(1)) if x else x
        reverse = SeqReverseSequence(x.depth if isinstance(x, Ragged) else 1)
        with uncarried(self):
            return self.merge([self.forwards(x), reverse(self.backwards(reverse(x)))])


class Repeater(Module):
    """Shows `cell` the same input [rows, ...] for `steps` steps, and returns a Ragged. No state is carried."""

    def __init__(self, cell: Module, steps: int) -> None:
        super().__init__()
        check_positive(steps=steps)
        self.sequencer, self.steps = Sequencer(cell), steps

    @property
    def cell(self) -> Module:
        return self.sequencer.cell

    def forward(self, x: Tensor) -> Ragged:
        with uncarried(self):
            return self.sequencer(Ragged.from_dense(x.unsqueeze(1).expand(-1, self.steps, *x.shape[1:])))


def _fresh_copy(cell: Module) -> Module:
    twin = copy.deepcopy(cell)
    for module in reversed(list(twin.modules())):  # children first, as when they were built
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return twin
