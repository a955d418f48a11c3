"""Modules that turn each row's steps into one value."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Sequential, Tanh

from distseq.errors import suggestion
from distseq.kernels import segments
from distseq.nn.fusion import is_stepwise, rowwise
from distseq.nn.grouping import Grouping
from distseq.nn.layer import check_positive
from distseq.nn.tables import map_leaves
from distseq.ragged import Layout, Ragged
from distseq.tracing import is_exporting

_TOP_SLACK = 2**14
_REDUCTIONS = {
    "sum": segments.segment_sum,
    "mean": segments.segment_mean,
    "max": segments.segment_max,
    "logsumexp": segments.segment_logsumexp,
    "first": segments.segment_first,
    "last": segments.segment_last,
}


class Reducer(Module):
    """Removes the innermost ragged axis of a Ragged, or axis 1 of a tensor. An empty row gives zeros."""

    def reduce(self, values: Tensor, layout: Layout) -> Tensor:
        """[steps, ...] to [rows, ...]."""
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        return map_leaves(self._reduce_innermost, x)

    def _reduce_innermost(self, x: Tensor | Ragged) -> Tensor | Ragged:
        rows = x if isinstance(x, Ragged) else Ragged.from_dense(x)
        return rows.with_innermost(self.reduce(rows.flat, rows.layouts[-1]))


@rowwise
class Reduce(Reducer):
    """`how` is "sum", "mean", "max", "logsumexp", "first" or "last"."""

    def __init__(self, how: str) -> None:
        super().__init__()
        if how not in _REDUCTIONS:
            raise ValueError(f"there is no reducer {how!r}; {suggestion(how, _REDUCTIONS)}")
        self.how = how

    def reduce(self, values: Tensor, layout: Layout) -> Tensor:
        return _REDUCTIONS[self.how](values, layout)

    def extra_repr(self) -> str:
        return repr(self.how)


@rowwise
class TopKMean(Reducer):
    """The mean of each feature's k largest values; of all of them, in a shorter row."""

    def __init__(self, k: int) -> None:
        super().__init__()
        check_positive(k=k)
        self.k = k

    def reduce(self, values: Tensor, layout: Layout) -> Tensor:
        columns = values.unsqueeze(-1).flatten(1).to(torch.result_type(values, 1.0))
        grouping, means = Grouping.of(layout, _TOP_SLACK, values.device), []
        for group, padded in zip(grouping.groups, grouping.pad(columns), strict=True):
            padded, is_real = padded.masked_fill(~group.mask[..., None], -math.inf), group.mask[..., None]
            if is_exporting():  # the longest row is not known to reach k
                padded, is_real = F.pad(padded, (0, 0, 0, self.k), value=-math.inf), F.pad(is_real, (0, 0, 0, self.k))
            is_top = is_real[:, : self.k]
            means.append(padded.topk(is_top.size(1), 1).values.masked_fill(~is_top, 0).sum(1) / is_top.sum(1))
        return grouping.by_row(means).view(layout.lengths.size(0), *values.shape[1:])

    def extra_repr(self) -> str:
        return f"k={self.k}"


@rowwise
class FinalStates(Reducer):
    """Of a bidirectional RNN's output: the forward half at the last step, the backward half at the first."""

    def reduce(self, values: Tensor, layout: Layout) -> Tensor:
        if values.dim() != 2 or values.size(1) % 2:
            raise ValueError(f"FinalStates needs one feature axis of even size, got steps of {tuple(values.shape[1:])}")
        return segments.segment_ends(values, layout)


class _Pooling(Reducer):
    def scores(self, values: Tensor) -> Tensor:
        """[steps, features] to [steps]."""
        raise NotImplementedError

    def reduce(self, values: Tensor, layout: Layout) -> Tensor:
        if values.dim() != 2:
            raise ValueError(f"{type(self).__name__} needs one feature axis, got steps of {tuple(values.shape[1:])}")
        return segments.segment_pool(values, self.scores(values), layout)

    def weights(self, x: Ragged) -> Ragged:
        """The share that each step has in its row's result."""
        return x.with_flat(segments.segment_softmax(self.scores(x.flat), x.layouts[-1]))


@rowwise
class Attention(_Pooling):
    """A weighted mean of the steps, with weights softmax(w . tanh(V x + b))."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.features, self.hidden = features, hidden
        self.score = Sequential(Linear(features, hidden), Tanh(), Linear(hidden, 1, bias=False))

    def scores(self, values: Tensor) -> Tensor:
        if tuple(map(type, self.score)) == (Linear, Tanh, Linear) and is_stepwise(self.score):
            first, last = cast(Linear, self.score[0]), cast(Linear, self.score[2])
            return segments.tanh_score(values, first.weight, first.bias, last.weight.squeeze(0))
        return self.score(values).squeeze(-1)


@rowwise
class GatedAttention(_Pooling):
    """Attention with weights softmax(w . (tanh(V x + b) * sigmoid(U x + c))), after Ilse et al. (2018)."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.features, self.hidden = features, hidden
        self.content, self.gate = Linear(features, hidden), Linear(features, hidden)
        self.score = Linear(hidden, 1, bias=False)

    def scores(self, values: Tensor) -> Tensor:
        return self.score(self.content(values).tanh() * self.gate(values).sigmoid()).squeeze(-1)
