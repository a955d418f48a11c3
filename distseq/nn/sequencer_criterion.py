"""One criterion at every step of a sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from distseq.nn import loss
from distseq.nn.fusion import has_hooks
from distseq.nn.tables import is_table
from distseq.ragged import Ragged


class SequencerCriterion(Module):
    """Applies `criterion` at each step of a time-first tensor, a list of steps or a Ragged.

    On tensors and lists: the sum of the steps' losses, divided by their number if `size_average`.
    On Raggeds every real step weighs the same, and rows of one length give what the tensor would.
    """

    def __init__(self, criterion: Any, size_average: bool = False) -> None:
        super().__init__()
        self.criterion, self.size_average = criterion, size_average

    def forward(self, output: Any, target: Any) -> Tensor:
        if isinstance(target, Ragged):
            mean = loss.mean_loss(self.total(output, target), self.count(target))
            return mean * len(target) if loss.reduction_of(self.criterion) == "sum" else mean
        _check_steps(output, target)
        output, target = _stacked(output), _stacked(target)
        if isinstance(output, Tensor) and isinstance(target, Tensor) and self._can_merge(output, target):
            summed = self._all_steps(output, target)
        else:
            summed = torch.stack([self._one_step(*step) for step in zip(output, target, strict=True)]).sum(0)
        return summed / len(target) if self.size_average else summed

    def total(self, output: Any, target: Any) -> Tensor:
        """For the trainer. It reads any input as the Ragged of the same rows."""
        if not isinstance(target, Ragged):
            _check_steps(output, target)
        output, target = as_rows(output), as_rows(target)
        total = loss.loss_total(self.criterion, output, target)
        return total / loss.count_per_step(self.criterion, target.flat) if not self.size_average else total

    def count(self, target: Any) -> Tensor:
        target = as_rows(target)
        if not self.size_average:
            return torch.tensor([len(target)], dtype=torch.float64, device=target.device)
        if loss.reduction_of(self.criterion) == "sum":
            return loss.real_steps(self.criterion, target.flat).reshape(1)
        return loss.loss_count(self.criterion, target)

    def _can_merge(self, output: Tensor, target: Tensor) -> bool:
        """Whether each step is a batch for a stock criterion that nobody is watching."""
        is_watched = isinstance(self.criterion, Module) and has_hooks(self.criterion)
        return loss.is_stock(self.criterion) and output.dim() > 2 and target.dim() > 1 and not is_watched

    def _all_steps(self, output: Tensor, target: Tensor) -> Tensor:
        steps, pair = len(target), (output.flatten(0, 1), target.flatten(0, 1))
        if loss.reduction_of(self.criterion) == "sum":
            return loss.call_stock(self.criterion, *pair, "sum")
        if not loss.has_shares(self.criterion, target):
            return loss.call_stock(self.criterion, *pair, "sum") / max(loss.size(self.criterion, target[0]), 1)
        totals = loss.call_stock(self.criterion, *pair, "none").view(steps, -1).sum(1)
        return loss.mean_loss(totals, loss.shares(self.criterion, target).reshape(steps, -1).sum(1))

    def _one_step(self, output: Any, target: Any) -> Tensor:
        if loss.is_over_classes(self.criterion) and loss.reduction_of(self.criterion) == "mean":
            return loss.mean_loss(
                loss.loss_total(self.criterion, output, target), loss.loss_count(self.criterion, target)
            )
        return self.criterion(output, target)

    def extra_repr(self) -> str:
        return f"size_average={self.size_average}"


def as_rows(x: Any) -> Ragged:
    """The Ragged of a time-first tensor or a list of steps."""
    return (
        x if isinstance(x, Ragged) else Ragged.from_dense(torch.stack(list(x), 1) if is_table(x) else x.transpose(0, 1))
    )


def _check_steps(output: Any, target: Any) -> None:
    if isinstance(output, Ragged) or len(output) != len(target) or not len(target):
        given = "is a Ragged" if isinstance(output, Ragged) else f"has {len(output)}"
        raise ValueError(f"the target has {len(target)} steps and the output {given}; both need the same, 1 or more")


def _stacked(steps: Any) -> Any:
    """A list of like tensors as one tensor; anything else as it is."""
    if isinstance(steps, Tensor) or not all(isinstance(step, Tensor) for step in steps):
        return steps
    return torch.stack(tuple(steps)) if len({(step.shape, step.dtype) for step in steps}) == 1 else steps
