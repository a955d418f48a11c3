"""Connectionist temporal classification: targets that are not aligned with the steps."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distseq.errors import InputError
from distseq.nn.labels import IGNORED, checked_labels, count_labels
from distseq.ragged import Layout, Ragged


class CTC(nn.Module):
    """A criterion on unnormalised scores [rows, frames, classes] and labels [rows, any length].

    The blank is the last class by default, so labels keep their ids. Labels of -100 are left out. A row with too few
    frames for its labels has no finite loss: it adds nothing, is counted in `infeasible_rows`, and is reported by a
    warning, which repeats as that count doubles.
    """

    def __init__(self, blank: int = -1) -> None:
        super().__init__()
        self.blank = blank
        self.infeasible_rows = 0

    def forward(self, output: Ragged, target: Ragged) -> Tensor:
        """The negative log-likelihood, summed over rows."""
        blank, target = self._blank(output), self._labels(output, target)
        is_infeasible = _frames_needed(target) > output.lengths
        before, skipped = self.infeasible_rows, int(is_infeasible.sum())
        self.infeasible_rows += skipped
        if self.infeasible_rows.bit_length() > before.bit_length():
            row = int(is_infeasible.nonzero()[0])
            warnings.warn(
                f"CTC left out {skipped} of {len(output)} rows, which have too few frames for their labels (one has "
                f"{int(output.lengths[row])} and needs {int(_frames_needed(target)[row])}), and "
                f"{self.infeasible_rows} rows so far; give the model more frames",
                stacklevel=2,
            )
        if not (is_used := ~is_infeasible & (output.lengths > 0)).all():
            output, target = output[is_used], target[is_used]
        scores = output.flat.log_softmax(-1, dtype=torch.promote_types(output.dtype, torch.float32))
        if not len(output):
            return scores.sum()
        frames, labels = output.with_flat(scores).to_padded().transpose(0, 1), target.flat.to(scores.device)
        return F.ctc_loss(frames, labels, output.lengths, target.lengths, blank, reduction="sum")

    def total(self, output: Ragged, target: Ragged) -> Tensor:
        return self(output, target)

    def count(self, target: Ragged) -> Tensor:
        return count_labels(target)

    def infeasible(self, output: Ragged, target: Ragged) -> Tensor:
        """[rows]: true where there are fewer frames than the labels, and a blank between equal neighbours, need."""
        return _frames_needed(self._labels(output, target)) > output.lengths

    def decode(self, output: Ragged) -> Ragged:
        """Greedy: the best class of each frame, less repeats and blanks."""
        blank = self._blank(output)
        best = output.with_flat(output.flat.argmax(-1).cpu())
        return _filtered(best, (best.flat != blank) & ~_repeats(best)).to(output.device)

    def _blank(self, output: Ragged) -> int:
        if not isinstance(output, Ragged) or output.depth != 1 or output.dim() != 3:
            raise ValueError(f"output must be a Ragged [rows, frames, classes], got shape {list(output.shape)}")
        classes = output.size(-1)
        if not -classes <= self.blank < classes:
            raise ValueError(f"blank must be one of the output's {classes} classes, got {self.blank}")
        return self.blank % classes

    def _labels(self, output: Ragged, target: Ragged) -> Ragged:
        """On the host, without the ignored ones."""
        blank = self._blank(output)
        if not isinstance(target, Ragged) or target.dim() != 2 or len(target) != len(output):
            raise ValueError(f"target must be a Ragged [{len(output)}, labels], got shape {list(target.shape)}")
        labels = checked_labels(target.flat.cpu(), output.size(-1), "target")
        if (labels == blank).any():
            raise InputError(f"target holds the blank, class {blank}; the output needs one class more than the labels")
        return _filtered(target.with_flat(labels), labels != IGNORED)

    def extra_repr(self) -> str:
        return f"blank={self.blank}"


def _repeats(labels: Ragged) -> Tensor:
    """[steps]: true where a label equals the one before it in its row."""
    return (labels.flat == labels.flat.roll(1)) & (labels.layout.positions > 0)


def _count_by_row(layout: Layout, mask: Tensor) -> Tensor:
    return torch.zeros_like(layout.lengths).index_add(0, layout.row_ids, mask.long())


def _filtered(labels: Ragged, keep: Tensor) -> Ragged:
    return Ragged(labels.flat[keep], _count_by_row(labels.layout, keep))


def _frames_needed(labels: Ragged) -> Tensor:
    return labels.lengths + _count_by_row(labels.layout, _repeats(labels))
