"""A weighted sum of criteria, for a model with several outputs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from distseq.nn.loss import loss_count, loss_total, mean_loss
from distseq.nn.tables import is_table, leaves, map_leaves, matched


class ParallelCriterion(Module):
    """The sum of weight x total / count over a table of criteria; the output and target have the same nesting.

    Each term keeps its own count, so a loss for each step and a loss for each row mix exactly on any split of a batch.
    `weights` is a table like `criteria`, and defaults to ones.
    """

    def __init__(self, criteria: Any, weights: Any = None) -> None:
        super().__init__()
        if not is_table(criteria) or not leaves(criteria):
            raise ValueError(f"criteria must be a table of 1 or more, got {criteria!r}")
        self.criteria = criteria
        self.weights = map_leaves(lambda _: 1.0, criteria) if weights is None else weights
        matched(criteria, self.weights, "weights")
        for number, criterion in enumerate(leaves(criteria)):
            if isinstance(criterion, Module):
                self.add_module(str(number), criterion)

    def forward(self, output: Any, target: Any) -> Tensor:
        return mean_loss(self.total(output, target), self.count(target))

    def total(self, output: Any, target: Any) -> Tensor:
        terms = self._terms(weights=self.weights, output=output, target=target)
        return torch.cat([weight * loss_total(criterion, *pair) for criterion, weight, *pair in terms])

    def count(self, target: Any) -> Tensor:
        counts = [loss_count(*term) for term in self._terms(target=target)]
        return torch.cat([count.to(leaves(target)[0].device) for count in counts])

    def decode(self, output: Any) -> Any:
        """Each output as its criterion decodes it, or as it is."""
        decoded = iter(c.decode(part) if hasattr(c, "decode") else part for c, part in self._terms(output=output))
        return map_leaves(lambda _: next(decoded), self.criteria)

    def _terms(self, **tables: Any) -> list[tuple[Any, ...]]:
        parts = [matched(self.criteria, table, name) for name, table in tables.items()]
        return list(zip(leaves(self.criteria), *parts, strict=True))
