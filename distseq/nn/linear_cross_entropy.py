"""An output layer fused with its loss."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distseq.kernels.cross_entropy import best_classes, linear_cross_entropy
from distseq.kernels.dispatch import is_eager
from distseq.nn.labels import IGNORED, checked_labels, count_labels
from distseq.ragged import Ragged

Batch = TypeVar("Batch", Ragged, Tensor)


class LinearCrossEntropy(nn.Module):
    """A criterion that owns the output layer, and never holds the scores of all tokens for all classes at once.

    It takes features [..., in_features] and labels [...], dense or Ragged; -100 is ignored. `weight` is
    [classes, in_features], so `criterion.weight = embedding.weight` ties it.
    """

    def __init__(self, in_features: int, classes: int) -> None:
        super().__init__()
        if min(in_features, classes) < 1:
            raise ValueError(f"in_features and classes must be 1 or more, got {in_features} and {classes}")
        self.in_features, self.classes = in_features, classes
        self.weight = nn.Parameter(torch.empty(classes, in_features))
        self.bias = nn.Parameter(torch.empty(classes))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    def forward(self, output: Ragged | Tensor, target: Ragged | Tensor) -> Tensor:
        """The mean over the labels that are not ignored; 0 if there are none."""
        count = (_flat(target) != IGNORED).count_nonzero()
        return self.total(output, target) / (max(int(count), 1) if is_eager(count) else count.clamp(min=1))

    def total(self, output: Ragged | Tensor, target: Ragged | Tensor) -> Tensor:
        if output.shape[:-1] != target.shape or getattr(output, "layouts", ()) != getattr(target, "layouts", ()):
            raise ValueError(
                f"target must have one label for each step of the output, {list(output.shape)}, and the same lengths; "
                f"got {list(target.shape)}"
            )
        labels = checked_labels(_flat(target).flatten(), self.classes, "target")
        return linear_cross_entropy(self._features(output), self.weight, self.bias, labels)

    def count(self, target: Ragged | Tensor) -> Tensor:
        return count_labels(target)

    def logits(self, output: Batch) -> Batch:
        """[..., classes], all at once."""
        scores = F.linear(_flat(output), self.weight, self.bias)
        return output.with_flat(scores) if isinstance(output, Ragged) else scores

    def decode(self, output: Batch) -> Batch:
        """The best class, [...]."""
        best = best_classes(self._features(output), self.weight, self.bias).view(_flat(output).shape[:-1])
        return output.with_flat(best) if isinstance(output, Ragged) else best

    def _features(self, output: Ragged | Tensor) -> Tensor:
        if output.shape[-1] != self.in_features:
            raise ValueError(f"output must have shape [..., {self.in_features}], got {list(output.shape)}")
        flat = _flat(output)
        return flat if flat.dim() == 2 else flat.reshape(-1, self.in_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.classes}"


def _flat(batch: Ragged | Tensor) -> Tensor:
    return batch.flat if isinstance(batch, Ragged) else batch
