"""What the layers along a sequence have in common."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from distseq.nn.carry import carried, is_carried, recall, remember
from distseq.ragged import Ragged
from distseq.tracing import is_exporting


class SequenceLayer(torch.nn.Module):
    """Works along the innermost ragged axis of a Ragged, or along axis 1 of a tensor [rows, steps, ...]."""

    def along(self, x: Ragged) -> Ragged:
        raise NotImplementedError

    def length(self, steps: Any) -> Any:
        """The length of the output for a row of `steps`."""
        return steps

    def forward(self, x: Ragged | Tensor) -> Any:
        if isinstance(x, Ragged):
            return self.along(x)
        if not isinstance(x, Tensor):
            raise TypeError(f"{type(self).__name__} takes a Ragged or a tensor, got {type(x).__name__}")
        return self.along(Ragged.from_dense(x)).flat.unflatten(0, (x.size(0), self.length(x.size(1))))


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be 1 or more, got {size}")


def check_features(layer: torch.nn.Module, x: Ragged, features: int) -> None:
    if x.flat.shape[1:] != (features,):
        raise ValueError(f"{type(layer).__name__} takes [rows, steps, {features}], got shape {x.shape}")


def uncarried(container: torch.nn.Module) -> AbstractContextManager[Any]:
    """Inside it, the modules in `container` start afresh, and remember nothing."""
    return carried(torch.nn.Module(), {}) if is_carried(container) else nullcontext()


def with_history(layer: torch.nn.Module, x: Ragged, steps: int) -> tuple[Ragged, Tensor | None]:
    """Inside `carried`: flat x with up to `steps` of each row's past before it, and where x's own steps now are."""
    if not steps or is_exporting() or not is_carried(layer):
        return x, None
    own = None
    if before := recall(layer):
        past, counts = before[0], before[1].long().cpu()
        own = (torch.arange(x.layout.steps) + counts.cumsum(0)[x.layout.row_ids]).to(x.device)
        x = Ragged.cat([Ragged.from_padded(past.to(x.dtype), counts), x], 1)
    kept = x.lengths.clamp(max=steps)
    is_recent = x.layout.positions >= (x.lengths - kept)[x.layout.row_ids]
    recent = Ragged(x.flat.detach()[is_recent], kept).to_padded()
    remember(layer, [torch.nn.functional.pad(recent, (0, 0, 0, steps - recent.size(1))), kept])
    return x, own
