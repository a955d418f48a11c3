"""Reductions over each row of flat values [steps, ...], giving [rows, ...]. An empty row gives zeros."""

import math
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile
from distseq.ragged import Layout
from distseq.tracing import is_exporting

_FEWEST_VALUES = 2**13  # below this, a backward pass in Python costs more than a compiled sum saves
_load = cache(import_module)


def segment_sum(values: Tensor, layout: Layout) -> Tensor:
    if (dense := _as_dense(values, layout)) is not None:
        return dense.sum(1)
    if not torch.compiler.is_compiling() and values.numel() >= _FEWEST_VALUES and (cpu := _compiled(values)):
        return cpu.Sum.apply(values.contiguous(), layout)
    return segment_sum_reference(values, layout)


def segment_sum_reference(values: Tensor, layout: Layout) -> Tensor:
    if values.dtype in (torch.bfloat16, torch.float16):  # too coarse for a running sum
        return segment_sum_reference(values.float(), layout).to(values.dtype)
    values = values if values.is_floating_point() else values.long()
    return values.new_zeros(_shape(values, layout)).index_add_(0, layout.on(values.device).row_ids, values)


def segment_mean(values: Tensor, layout: Layout) -> Tensor:
    if values.is_floating_point() and (dense := _as_dense(values, layout)) is not None:
        return dense.sum(1) / dense.size(1)
    return segment_sum(values, layout) / _column(layout.on(values.device).lengths.clamp(min=1), values)


def segment_max(values: Tensor, layout: Layout) -> Tensor:
    """Ties share the gradient, as in torch.amax."""
    if cpu := _compiled(values):
        return cpu.Max.apply(values.contiguous(), layout, segment_max_reference)
    return segment_max_reference(values, layout)


def segment_max_reference(values: Tensor, layout: Layout) -> Tensor:
    lowest = -math.inf if values.is_floating_point() else torch.iinfo(values.dtype).min
    rows = _column(layout.on(values.device).row_ids, values).expand_as(values)
    largest = values.new_full(_shape(values, layout), lowest).scatter_reduce(0, rows, values, "amax")
    return largest.masked_fill(_is_empty(values, layout), 0)


def segment_logsumexp(values: Tensor, layout: Layout) -> Tensor:
    weights, shift = _shifted_exp(values, layout)
    return segment_sum(weights, layout).masked_fill(_is_empty(values, layout), 1).log() + shift


def segment_softmax(scores: Tensor, layout: Layout) -> Tensor:
    """[steps, ...], adding up to 1 within each row."""
    weights, _ = _shifted_exp(scores, layout)
    return weights / _spread(segment_sum(weights, layout), layout)


def segment_pool(values: Tensor, scores: Tensor, layout: Layout) -> Tensor:
    """The mean of values [steps, width] under the softmax of scores [steps]."""
    if scores.shape != values.shape[:1]:
        raise ValueError(f"scores must have shape {tuple(values.shape[:1])}, got {tuple(scores.shape)}")
    if cpu := _compiled(values, scores):
        return cpu.Pool.apply(values.contiguous(), scores.contiguous(), layout, segment_pool_reference)
    return segment_pool_reference(values, scores, layout)


def segment_pool_reference(values: Tensor, scores: Tensor, layout: Layout) -> Tensor:
    return segment_sum_reference(values * segment_softmax(scores, layout)[:, None], layout)


def tanh_score(x: Tensor, projection: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    """The score [steps] that additive attention gives each of x [steps, features]."""
    tensors = x, projection, bias, weight
    if (
        not torch.is_autocast_enabled("cpu")
        and bias.shape == weight.shape == projection.shape[:1]
        and (cpu := _compiled(*tensors))
    ):
        return cpu.TanhScore.apply(*(tensor.contiguous() for tensor in tensors), tanh_score_reference)
    return tanh_score_reference(*tensors)


def tanh_score_reference(x: Tensor, projection: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, projection, bias).tanh() @ weight


def segment_first(values: Tensor, layout: Layout) -> Tensor:
    return _take(values, layout.on(values.device).offsets[:-1], layout)


def segment_last(values: Tensor, layout: Layout) -> Tensor:
    return _take(values, layout.on(values.device).offsets[1:] - 1, layout)


def segment_ends(values: Tensor, layout: Layout) -> Tensor:
    """Of values [steps, 2 * width]: the first half at each row's last step, then the second half at its first."""
    offsets, halves = 2 * layout.on(values.device).offsets, values.unflatten(1, (2, values.size(1) // 2)).flatten(0, 1)
    return _take(halves, torch.stack([offsets[1:] - 2, offsets[:-1] + 1], 1), layout).flatten(1)


def _as_dense(values: Tensor, layout: Layout) -> Tensor | None:
    """[rows, steps, ...], if there are steps and all rows have the same number."""
    if torch.compiler.is_compiling() or not layout.steps or len(lengths := set(layout.lengths.tolist())) > 1:
        return None
    return values.view(layout.lengths.numel(), *lengths, *values.shape[1:])


def _compiled(*tensors: Tensor) -> Any:
    """The module of compiled reductions, if it serves these tensors."""
    if can_compile(*tensors) and all(tensor.dtype == torch.float32 and tensor.numel() for tensor in tensors):
        return _load("distseq.kernels.segments_cpu")
    return None


def _take(values: Tensor, places: Tensor, layout: Layout) -> Tensor:
    """values[places], where `places` is [rows, ...]."""
    if is_exporting() or not layout.lengths.numpy().all():
        values = torch.cat([values.new_zeros(1, *values.shape[1:]), values])
        places = (places + 1).masked_fill(_is_empty(places, layout), 0)
    return values.index_select(0, places.flatten()).view(*places.shape, *values.shape[1:])


def _shifted_exp(values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    shift = segment_max(values.detach(), layout).nan_to_num(0, 0, 0)
    return (values - _spread(shift, layout)).exp(), shift


def _spread(rows: Tensor, layout: Layout) -> Tensor:
    return rows.index_select(0, layout.on(rows.device).row_ids)


def _shape(values: Tensor, layout: Layout) -> tuple[int, ...]:
    return layout.lengths.size(0), *values.shape[1:]


def _column(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(vector.size(0), *[1] * (values.dim() - 1))


def _is_empty(values: Tensor, layout: Layout) -> Tensor:
    return _column(layout.on(values.device).lengths == 0, values)
