"""An adapter for modules that want padding and a mask."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from distseq.nn.grouping import Group, Grouping
from distseq.nn.randomness import as_rows, call_keys
from distseq.nn.tables import elements, is_table
from distseq.ragged import Ragged

_SLACK = 2**15


class Padded(Module):
    """Runs `module(padded, mask)` on a Ragged's rows, in groups of like length; `module` must take rows first.

    The mask [rows, steps] is true at real steps. `mask` names a keyword to pass it by, and if that ends in
    "padding_mask", as torch's do, it is true at padding. Where the module returns a table, `output` picks from it
    by position or key. With `pooled` the result is one value for each row, not each step.
    """

    def __init__(
        self,
        module: Module,
        *,
        mask: str | None = None,
        output: int | str = 0,
        padding: float = 0,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.mask, self.output, self.padding, self.pooled = module, mask, output, padding, pooled

    def forward(self, x: Ragged) -> Any:
        if not isinstance(x, Ragged):
            raise TypeError(f"Padded takes a Ragged, got {type(x).__name__}")
        layout, keys, results = x.layouts[-1], call_keys(self, x, x.depth), []
        grouping = Grouping.of(layout, _SLACK, x.device)
        for group, padded in zip(grouping.groups, grouping.pad(x.flat), strict=True):
            with as_rows(keys, group.rows):
                results.append(self._run(padded, group))
        return x.with_innermost(grouping.by_row(results)) if self.pooled else x.with_flat(grouping.unpad(results))

    def _run(self, padded: Tensor, group: Group) -> Tensor:
        padded = padded.masked_fill(~group.mask[(..., *[None] * (padded.dim() - 2))], self.padding)
        if self.mask is None:
            result = self.module(padded, group.mask)
        else:
            result = self.module(
                padded, **{self.mask: ~group.mask if self.mask.endswith("padding_mask") else group.mask}
            )
        if is_table(result):
            result = result[self.output] if isinstance(self.output, str) else elements(result)[self.output]
        expected = group.mask.shape[: 1 if self.pooled else 2]
        if result.shape[: len(expected)] != expected:
            raise ValueError(
                f"the padded module must return a shape that starts with {tuple(expected)}, got {tuple(result.shape)}; "
                "for one value a row, pass pooled=True"
            )
        return result
