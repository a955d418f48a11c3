"""Dropout whose mask is a hash of a key and a column, so that it is the same on any device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile

_GOLDEN, _FIRST, _SECOND = 0x9E3779B9, 0x7FEB352D, 0x846CA68B  # the last two are lowbias32's multipliers


def keyed_dropout(x: Tensor, keys: np.ndarray, p: float) -> Tensor:
    """x [rows, width] with a share `p` zeroed and the rest scaled up; `keys` [rows] is uint64."""
    if keys.shape != x.shape[:1] or keys.dtype != np.uint64:
        raise ValueError(f"keys must be uint64 of shape {tuple(x.shape[:1])}, got {keys.dtype} of {keys.shape}")
    keys = np.ascontiguousarray(keys)
    if x.dtype == torch.float32 and can_compile(x):
        return _Compiled.apply(x, keys, p)
    return keyed_dropout_reference(x, keys, p)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: np.ndarray, p: float) -> Tensor:
        from distseq.kernels.dropout_loops import drop
        from distseq.kernels.segments_cpu import threads_for

        ctx.keys, ctx.p, output = keys, p, x.new_empty(x.shape)
        x, scale = x.contiguous(), np.array([_scale(p)], np.float32)
        numbers = {"threshold": _threshold(p), "golden": _GOLDEN, "first": _FIRST, "second": _SECOND}
        drop(threads_for(x), rows=x.size(0), width=x.size(1), x=x, keys=keys, output=output, scale=scale, **numbers)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        return keyed_dropout(d_output, ctx.keys, ctx.p), None, None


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
