"""Embedding tables whose gradient travels as the rows that some rank touched. The other rows are zero everywhere."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distseq.kernels.dispatch import is_eager
from distseq.training.buckets import Lane

# A smaller table is quicker to send whole.
LEAST_WEIGHTS = 1 << 18


class TouchedRows:
    """The optimiser gets a sparse gradient only if the module asked for one, so its updates are unchanged."""

    def __init__(self, module: Any, lane: Lane) -> None:
        self.module, self.weight, self.lane = module, module.weight, lane
        self._dense = None if module.sparse else torch.empty_like(self.weight, requires_grad=False)
        self._rows = torch.empty(0, dtype=torch.int64)

    @contextmanager
    def looking_up(self) -> Iterator[None]:
        """Around a forward pass, so that the backward pass does not fill a whole table with zeros."""
        if self._dense is None:
            yield
            return
        vars(self.module)["forward"] = partial(_look_up, self.module)
        try:
            yield
        finally:
            del vars(self.module)["forward"]

    def touched(self) -> np.ndarray:
        if (gradient := self.weight.grad) is None:
            return np.empty(0, np.int64)
        return np.unique(gradient._indices().numpy(force=True)) if gradient.is_sparse else np.arange(len(gradient))

    def send(self, touched_by_rank: list[np.ndarray]) -> None:
        rows = self._rows = torch.from_numpy(np.unique(np.concatenate(touched_by_rank))).to(self.weight.device)
        values = self.weight.new_zeros(len(rows), self.weight.size(1))
        if (gradient := self.weight.grad) is not None and gradient.is_sparse:
            values.index_add_(0, torch.searchsorted(rows, gradient._indices()[0]), gradient._values())
        elif gradient is not None:  # the model also used the table in some other way
            values = gradient
        self.lane.mine[: values.numel()].view_as(values).copy_(values)
        self.lane.send(values.numel())

    def publish(self, factor: float) -> None:
        values = self.lane.summed.view(-1, self.weight.size(1)).to(self.weight.dtype) * factor
        if self._dense is None:
            self.weight.grad = torch.sparse_coo_tensor(
                self._rows[None], values, self.weight.shape, is_coalesced=True, check_invariants=False
            )
        else:  # all of it is cleared, since an optimiser may have written to it
            self.weight.grad = self._dense.zero_().index_copy_(0, self._rows, values)


def find_tables(network: nn.Module) -> list[nn.Module]:
    """On a GPU only those that ask for it, since finding the rows there makes the host wait."""
    owners = Counter(weight for module in network.modules() for weight in module.parameters(recurse=False))

    def is_table(module: Any) -> bool:
        weight = module._parameters.get("weight")
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag) or weight is None or not weight.requires_grad:
            return False
        return module.sparse or (
            type(module) is nn.Embedding
            and weight.is_cpu
            and weight.numel() >= LEAST_WEIGHTS
            and owners[weight] == 1
            and not (module.scale_grad_by_freq or "forward" in vars(module))
            and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        )

    return list({module.weight: module for module in network.modules() if is_table(module)}.values())


def _look_up(table: nn.Embedding, input: Tensor) -> Tensor:
    settings = table.padding_idx, table.max_norm, table.norm_type
    return F.embedding(input, table.weight, *settings, sparse=is_eager(table.weight))
