"""Class labels as the criteria take them."""

import torch
from torch import Tensor

from distseq.errors import InputError
from distseq.ragged import Ragged

IGNORED = -100


def checked_labels(labels: Tensor, classes: int, name: str) -> Tensor:
    """As int64. Their range is checked on the host only, since a GPU would have to wait for it."""
    if labels.numel() and labels.is_floating_point():
        raise InputError(f"{name} must be whole numbers, got {labels.dtype}")
    labels = labels.long()
    if labels.is_cpu and labels.numel():
        low, high = map(int, labels.aminmax())
        if (low < 0 or high >= classes) and len(
            wrong := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]
        ):
            raise InputError(f"{name} must be from 0 to {classes - 1}, or {IGNORED}; got {int(wrong[0])}")
    return labels


def count_labels(target: Ragged | Tensor) -> Tensor:
    """How many are not ignored, as float64."""
    return ((target.flat if isinstance(target, Ragged) else target) != IGNORED).sum(dtype=torch.float64)
