"""An output layer and its cross-entropy."""

import torch.nn.functional as F
from torch import Tensor


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum")


def best_classes(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias).argmax(-1)
