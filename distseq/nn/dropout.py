"""Dropout that gives a row the same mask in any batch."""

from typing import Any

import torch
from torch import Tensor

from distseq.nn.randomness import dropped
from distseq.ragged import Ragged


class Dropout(torch.nn.Module):
    """As torch's, on a tensor or Ragged. Inside `keyed` the mask follows the row; outside, torch's generator."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, got {p}")
        self.p = p

    def forward(self, x: Tensor | Ragged) -> Any:
        return dropped(self, x, self.p) if self.training and self.p else x

    def extra_repr(self) -> str:
        return f"p={self.p}"
