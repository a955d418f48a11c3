"""Dropout whose mask is a hash of a key and a column, so that it is the same on any device and is never stored."""

import numpy as np
import torch
from torch import Tensor

_GOLDEN, _FIRST, _SECOND = 0x9E3779B9, 0x7FEB352D, 0x846CA68B  # the last two are lowbias32's multipliers


def keyed_dropout(x: Tensor, keys: np.ndarray, p: float) -> Tensor:
    """x [rows, width] with a share `p` zeroed and the rest scaled up; `keys` [rows] is uint64."""
    return keyed_dropout_reference(x, keys, p)


def keyed_dropout_reference(x: Tensor, keys: np.ndarray, p: float) -> Tensor:
    low, high = torch.from_numpy(keys.view(np.int32).reshape(-1, 2)).to(x.device, non_blocking=True).split(1, 1)
    bits = low + torch.arange(x.size(1), dtype=torch.int32, device=x.device) * _signed(_GOLDEN)
    bits = _fold(bits, 16).mul_(_signed(_FIRST)).bitwise_xor_(high)
    bits = _fold(bits, 15).mul_(_signed(_SECOND))
    return x * (_shift(bits, 8) >= _threshold(p)) * _scale(p)


def _threshold(p: float) -> int:
    """The top 24 bits of the hash must reach this for an element to stay."""
    return round(p * 2**24)


def _scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word


def _shift(bits: Tensor, by: int) -> Tensor:
    """An unsigned shift: torch has no uint32 arithmetic."""
    return (bits >> by).bitwise_and_(2 ** (32 - by) - 1)


def _fold(bits: Tensor, by: int) -> Tensor:
    return bits.bitwise_xor_(_shift(bits, by))
