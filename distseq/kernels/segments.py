"""Reductions over each row of flat values [steps, ...], giving [rows, ...]. An empty row gives zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile
from distseq.ragged import Layout


def segment_sum(values: Tensor, layout: Layout) -> Tensor:
    if cpu := _compiled(values):
        return cpu.Sum.apply(values.contiguous(), layout)
    return segment_sum_reference(values, layout)


def segment_sum_reference(values: Tensor, layout: Layout) -> Tensor:
    wide = values.to(torch.promote_types(values.dtype, torch.float32 if values.is_floating_point() else torch.int64))
    sums = wide.new_zeros(_shape(values, layout)).index_add(0, layout.on(values.device).row_ids, wide)
    return sums.to(values.dtype) if values.is_floating_point() else sums


def segment_mean(values: Tensor, layout: Layout) -> Tensor:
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


def segment_top_mean(values: Tensor, layout: Layout, k: int) -> Tensor:
    """The mean of the k largest in each row, feature by feature; of all, in a shorter row."""
    here = layout.on(values.device)
    by_value = values.detach().argsort(dim=0, descending=True, stable=True)
    by_row = by_value.gather(0, here.row_ids[by_value].argsort(dim=0, stable=True))
    top = values.gather(0, by_row).masked_fill(_column(here.positions >= k, values), 0)
    return segment_sum(top, layout) / _column(here.lengths.clamp(1, k), values)


def _compiled(*tensors: Tensor) -> Any:
    """The module of compiled reductions, if it serves these tensors."""
    if can_compile(*tensors) and all(tensor.dtype == torch.float32 and tensor.numel() for tensor in tensors):
        from distseq.kernels import segments_cpu

        return segments_cpu
    return None


def _take(values: Tensor, places: Tensor, layout: Layout) -> Tensor:
    if not torch.compiler.is_exporting() and layout.lengths.all():
        return values.index_select(0, places)
    with_zeros = torch.cat([values.new_zeros(1, *values.shape[1:]), values])
    return with_zeros.index_select(0, (places + 1) * (layout.on(values.device).lengths > 0))


def _shifted_exp(values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    shift = segment_max(values.detach(), layout).nan_to_num(0, 0, 0)
    return (values - _spread(shift, layout)).exp(), shift


def _spread(rows: Tensor, layout: Layout) -> Tensor:
    return rows.index_select(0, layout.on(rows.device).row_ids)


def _shape(values: Tensor, layout: Layout) -> tuple[int, ...]:
    return layout.lengths.size(0), *values.shape[1:]


def _column(vector: Tensor, values: Tensor) -> Tensor:
    return vector[(slice(None), *[None] * (values.dim() - 1))]


def _is_empty(values: Tensor, layout: Layout) -> Tensor:
    return _column(layout.on(values.device).lengths == 0, values)
