"""One target for every step of a sequence."""

from typing import Any

import torch
from torch import Tensor

from distseq.nn import loss
from distseq.nn.sequencer_criterion import SequencerCriterion, as_rows
from distseq.ragged import Ragged


class RepeaterCriterion(SequencerCriterion):
    """A SequencerCriterion whose target [rows, ...] is the same at every step.

    Each row's losses are added up, or averaged if `size_average`; rows then combine as `criterion` combines them.
    """

    def forward(self, output: Any, target: Any) -> Tensor:
        if not isinstance(output, Ragged):
            return super().forward(output, target.expand(len(output), *target.shape))
        total = self.total(output, target)
        return total.sum() if loss.reduction_of(self.criterion) == "sum" else loss.mean_loss(total, self.count(target))

    def total(self, output: Any, target: Any) -> Tensor:
        output = as_rows(output)
        if output.depth > 1 or len(output) != len(target):
            raise ValueError(f"an output of shape {output.shape} does not fit {len(target)} targets, one for each row")
        lengths = output.lengths.unique().tolist()
        if not self.size_average or len(lengths) < 2:
            return self._summed(output, target) / (max([1, *lengths]) if self.size_average else 1)
        groups = {length: (output.lengths == length).nonzero()[:, 0] for length in lengths if length}
        return torch.stack([self._summed(output[rows], target[rows]) / n for n, rows in groups.items()]).sum(0)

    def count(self, target: Any) -> Tensor:
        return loss.loss_count(self.criterion, target)

    def _summed(self, output: Ragged, target: Tensor) -> Tensor:
        return loss.loss_total(self.criterion, output.values, target[output.layout.on(target.device).row_ids])
