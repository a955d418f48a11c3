"""Dropout that gives a row the same mask in any batch."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distseq.kernels.dropout import keyed_dropout
from distseq.nn.randomness import call_keys, derive
from distseq.ragged import Ragged


class Dropout(torch.nn.Module):
    """As torch's, on a tensor or Ragged. Inside `keyed` the mask follows the row; outside, torch's generator."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, got {p}")
        self.p = p

    def forward(self, x: Tensor | Ragged) -> Any:
        if not self.training or self.p == 0:
            return x
        flat = x.flat if isinstance(x, Ragged) else x
        has_features = flat.dim() > 1
        rows, width = (math.prod(flat.shape[:-1]), flat.size(-1)) if has_features else (flat.numel(), 1)
        if find := call_keys(self, x, x.dim() - has_features):
            keys = find()
        else:
            keys = derive(np.uint64(int(torch.randint(2**62, (), device="cpu"))), np.arange(rows, dtype=np.uint64))
        dropped = keyed_dropout(flat.reshape(rows, width), keys, self.p).view(flat.shape)
        return x.with_flat(dropped) if isinstance(x, Ragged) else dropped

    def extra_repr(self) -> str:
        return f"p={self.p}"
