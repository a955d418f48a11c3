"""Any criterion as a sum and a count, which add up across micro-batches and workers as a mean does not."""

import copy
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distseq.nn.labels import IGNORED
from distseq.nn.tables import leaves, map_leaves
from distseq.ragged import Ragged

_OVER_CLASSES = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_ELEMENTWISE = {
    F.l1_loss: nn.L1Loss,
    F.mse_loss: nn.MSELoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.kl_div: nn.KLDivLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
    F.hinge_embedding_loss: nn.HingeEmbeddingLoss,
}


def loss_total(criterion: Any, output: Any, target: Any) -> Tensor:
    """[terms]: the differentiable sums. The loss is (loss_total / loss_count).sum()."""
    if _counts_itself(criterion):
        return criterion.total(output, target).reshape(-1)
    output, flat_target = flat_pair(output, target)
    if isinstance(output, Tensor) and isinstance(flat_target, Tensor) and flat_target.shape == (*output.shape, 1):
        flat_target = flat_target.squeeze(-1)  # `output - target` would broadcast [n] against [n, 1]
    is_sum = reduction_of(criterion) == "sum"
    if is_stock(criterion):
        return call_stock(criterion, output, flat_target, "sum").reshape(1)
    if not (count := 1 if is_sum else float(loss_count(criterion, target))):
        return leaves(output)[0].flatten()[:0].sum().reshape(1)  # a mean of nothing would be NaN
    if (loss := criterion(output, flat_target)).numel() != 1:
        raise ValueError(f"a criterion must return one number, got shape {tuple(loss.shape)}")
    return loss.reshape(1) * count


def loss_count(criterion: Any, target: Any) -> Tensor:
    """[terms], float64: what each sum is divided by. It depends on the targets alone."""
    if _counts_itself(criterion):
        return torch.as_tensor(criterion.count(target), dtype=torch.float64).reshape(-1)
    first = leaves(target)[0]
    flat = first.flat if isinstance(first, Ragged) else first
    if reduction_of(criterion) == "sum":
        count: Any = len(first)
    elif has_shares(criterion, flat):
        count = shares(criterion, flat).sum(dtype=torch.float64)
    else:
        count = size(criterion, flat) if is_stock(criterion) else real_steps(criterion, flat)
    return torch.as_tensor(count, dtype=torch.float64, device=flat.device).reshape(1)


def mean_loss(total: Tensor, count: Tensor) -> Tensor:
    """The sum of total / count over terms, where a term that counts nothing adds zero."""
    return (total / count.masked_fill(count == 0, 1).to(total.device)).sum().to(total.dtype)


def reduction_of(criterion: Any) -> str:
    reduction: str = _option(criterion, "reduction", "mean")
    if reduction == "none":
        raise ValueError("a criterion must reduce its losses to one number, but its reduction is 'none'")
    return reduction


def is_stock(criterion: Any) -> bool:
    """Whether it is one of torch's criteria whose denominator is known, as a module, function or partial."""
    return is_over_classes(criterion) or _is_among(criterion, _ELEMENTWISE)


def is_over_classes(criterion: Any) -> bool:
    return _is_among(criterion, _OVER_CLASSES)


def call_stock(criterion: Any, output: Tensor, target: Tensor, reduction: str) -> Tensor:
    if not is_over_classes(criterion):
        if output.shape != target.shape:  # torch would broadcast [n, 1] against [n]
            raise ValueError(f"the output has shape {tuple(output.shape)}, but the target {tuple(target.shape)}")
        target = target.to(torch.promote_types(output.dtype, torch.float32))
    if not isinstance(criterion, nn.Module):
        return criterion(output, target, reduction=reduction)
    altered: Any = copy.copy(criterion)
    altered.reduction = reduction
    return altered(output, target)


def has_shares(criterion: Any, target: Tensor) -> bool:
    """Whether a stock mean weighs its targets one by one."""
    return is_over_classes(criterion) and not target.is_floating_point()


def shares(criterion: Any, labels: Tensor) -> Tensor:
    """What each label adds to the denominator: its class weight, or nothing if it is ignored."""
    real, weight = _counted(criterion, labels), _option(criterion, "weight", None)
    return real if weight is None else weight.to(labels.device)[labels.long() * real] * real


def size(criterion: Any, target: Tensor) -> int:
    """The denominator of a stock mean that weighs all targets alike."""
    if reduction_of(criterion) == "batchmean":
        return len(target)
    return target.numel() // target.size(min(1, target.dim() - 1)) if is_over_classes(criterion) else target.numel()


def count_per_step(criterion: Any, target: Tensor) -> int:
    """How many values a stock mean averages within one step of a flat target."""
    if not is_stock(criterion) or reduction_of(criterion) != "mean":
        return 1
    is_soft = is_over_classes(criterion) and target.is_floating_point()
    return max(math.prod(target.shape[1 + is_soft :]), 1)


def real_steps(criterion: Any, target: Tensor) -> Tensor:
    """The number of steps of a flat target, less the ignored labels."""
    count = _counted(criterion, target).sum() if target.dim() == 1 else len(target)
    return torch.as_tensor(count, dtype=torch.float64, device=target.device)


def _counted(criterion: Any, target: Tensor) -> Tensor:
    if target.is_floating_point() or not target.dtype.is_signed:
        return torch.ones_like(target, dtype=torch.bool)
    return target != _option(criterion, "ignore_index", IGNORED)


def flat_pair(output: Any, target: Any) -> tuple[Any, Any]:
    """Both with each Ragged replaced by its flat values, once their steps are known to line up."""
    produced, wanted = leaves(output)[0], leaves(target)[0]
    if isinstance(wanted, Ragged) != isinstance(produced, Ragged):
        raise ValueError(f"the output has shape {tuple(produced.shape)}, but the target {tuple(wanted.shape)}")
    if isinstance(wanted, Ragged) and produced.layouts != wanted.layouts:
        raise ValueError("the output and the target must have the same number of steps in each row")
    return map_leaves(lambda value: value.flat if isinstance(value, Ragged) else value, (output, target))


def _counts_itself(criterion: Any) -> bool:
    return callable(getattr(criterion, "total", None)) and callable(getattr(criterion, "count", None))


def _is_among(criterion: Any, table: dict[Any, Any]) -> bool:
    if isinstance(criterion, nn.Module):
        return any(type(criterion).forward is kind.forward for kind in table.values())
    function = criterion.func if isinstance(criterion, partial) else criterion
    return any(function is known for known in table)


def _option(criterion: Any, name: str, default: Any) -> Any:
    return (
        criterion.keywords.get(name, default) if isinstance(criterion, partial) else getattr(criterion, name, default)
    )
