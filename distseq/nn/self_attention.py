"""Multi-head self-attention within each row."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from distseq.nn.dropout import Dropout
from distseq.nn.fusion import rowwise
from distseq.nn.grouping import Group, Grouping
from distseq.nn.layer import with_history
from distseq.nn.randomness import as_rows, call_keys
from distseq.ragged import Layout, Ragged
from distseq.tracing import is_exporting

# The padding, times the width, that costs as much as one more group.
_CPU_SLACK, _GPU_SLACK = 2**19, 2**26


@rowwise
class SelfAttention(Module):
    """The attention of a TransformerEncoder layer, with the parameters of torch.nn.MultiheadAttention."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool, window: int | None, rotary: bool) -> None:
        super().__init__()
        self.heads, self.causal, self.window, self.rotary = heads, causal, window, rotary
        self.in_proj_weight = Parameter(torch.nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = Parameter(torch.zeros(3 * width))
        self.out_proj, self.drop = Linear(width, width), Dropout(dropout)
        torch.nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Ragged) -> Tensor:
        """The flat result [steps, width]."""
        width = x.size(-1)
        projected = x.innermost.with_values(F.linear(x.flat, self.in_proj_weight, self.in_proj_bias))
        projected, own = with_history(self, projected, self.window - 1 if self.causal and self.window else 0)
        qkv = projected.values.unflatten(1, (3, self.heads, width // self.heads))
        if self.rotary:
            qkv = _rotated(qkv, projected.layout)
        grouping = Grouping.of(projected.layout, (_CPU_SLACK if qkv.is_cpu else _GPU_SLACK) // width, qkv.device)
        keys, results = call_keys(self, x, x.depth), []
        for group, padded in zip(grouping.groups, grouping.pad(qkv), strict=True):
            with as_rows(keys, group.rows):
                results.append(self._attend(padded, group))
        attended = grouping.unpad(results).flatten(1)
        return self.out_proj(attended if own is None else attended.index_select(0, own))

    def _attend(self, qkv: Tensor, group: Group) -> Tensor:
        """From [rows, steps, 3, heads, features] to [rows, steps, heads, features]."""
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if is_exporting() or (self.drop.training and self.drop.p):
            scores = (query * query.size(-1) ** -0.5) @ key.transpose(2, 3)
            return (self.drop(scores.masked_fill(~self._visible(group), -math.inf).softmax(-1)) @ value).transpose(1, 2)
        if (self.window is None or self.window >= query.size(2)) and (self.causal or group.is_full):
            return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key, value, self._visible(group)).transpose(1, 2)

    def _visible(self, group: Group) -> Tensor:
        """Broadcasts to [rows, heads, queries, keys]. Every query sees something, or its gradient would be NaN."""
        real = group.mask[:, None, None, :]
        if not self.causal and self.window is None:
            return real
        steps = torch.arange(group.mask.size(1), device=real.device)
        behind = steps[:, None] - steps
        near = behind.abs() < (self.window or math.inf)
        return near & (behind >= 0) if self.causal else near & (real | (behind == 0))


def waves(layout: Layout, pairs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The sine and cosine [steps, pairs] of each step's position, at wavelengths from 2 pi towards 20,000 pi."""
    dtype = torch.promote_types(like.dtype, torch.float32)

    def make() -> tuple[Tensor, Tensor]:
        rates = 10_000 ** (-torch.arange(pairs, dtype=dtype, device=like.device) / pairs)
        angles = layout.on(like.device).positions[:, None] * rates
        return angles.sin().to(like.dtype), angles.cos().to(like.dtype)

    return layout.cached(("waves", pairs, like.dtype, like.device), make)


def _rotated(qkv: Tensor, layout: Layout) -> Tensor:
    """Rotary positions (Su et al., 2021) on the queries and keys of [steps, 3, heads, features]."""
    sin, cos = (wave[:, None, None] for wave in waves(layout, qkv.size(-1) // 2, qkv))
    query_and_key, value = qkv.split([2, 1], 1)
    first, second = query_and_key.chunk(2, -1)
    return torch.cat([torch.cat([first * cos - second * sin, first * sin + second * cos], -1), value], 1)
