"""One module over every entry of a table."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from distseq.nn.fusion import is_stepwise, rowwise
from distseq.nn.randomness import is_keyed
from distseq.nn.tables import elements, like

_FEWEST_ENTRIES = 4
_MOST_VALUES = 2**14  # for each entry; past this, copying costs more than the calls it saves


@rowwise
class MapTable(Module):
    """Applies `module` to each entry of a table of any length, and returns a table of the same type.

    With `shared=False` each position (for a dict, in the order of its sorted keys) has its own copy of `module`.
    Copies appear as they are needed, so give `length` or call `resize` before making an optimiser.
    """

    def __init__(self, module: Module, shared: bool = True, length: int = 1) -> None:
        super().__init__()
        self.module, self.shared = module, shared
        if not shared:
            self.copies = ModuleList()
        self.resize(length)

    @property
    def length(self) -> int:
        """How many sets of weights there are."""
        return 1 if self.shared else 1 + len(self.copies)

    def resize(self, length: int) -> Self:
        """Makes the copies that a table of `length` needs."""
        while not self.shared and self.length < length:
            with torch.inference_mode(False):
                self.copies.append(copy.deepcopy(self.module))
        return self

    def forward(self, table: Any) -> Any:
        entries = elements(table)
        if not self.shared:
            return like(table, [module(entry) for module, entry in zip(self._own(table), entries, strict=True)])
        if _can_merge(entries) and is_stepwise(self.module):
            return like(table, self._merged(entries))
        return like(table, [self.module(entry) for entry in entries])

    def _merged(self, entries: list[Tensor]) -> Any:
        # Copies, as views of one result could not be changed in place.
        if entries[0].dim() == 1:
            return torch.unbind_copy(self.module(torch.stack(entries)))
        return torch.split_with_sizes_copy(self.module(torch.cat(entries)), [entry.size(0) for entry in entries])

    def _own(self, table: Any) -> list[Module]:
        if is_keyed() and len(table) > self.length:
            raise ValueError(
                f"MapTable(shared=False) has weights for {self.length} entries and got {len(table)}; "
                f"call resize({len(table)}) before training, so that the optimiser sees them all"
            )
        modules = [self.module, *self.resize(len(table)).copies][: len(table)]
        if not isinstance(table, dict):
            return modules
        by_key = dict(zip(sorted(table, key=str), modules, strict=True))
        return [by_key[key] for key in table]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        start = f"{prefix}copies."
        self.resize(1 + len({key.removeprefix(start).split(".")[0] for key in state_dict if key.startswith(start)}))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _can_merge(entries: list[Any]) -> bool:
    """Whether these are many small tensors that differ at most in a leading axis which is not their features."""
    if len(entries) < _FEWEST_ENTRIES or torch.compiler.is_compiling() or any(type(e) is not Tensor for e in entries):
        return False
    first = entries[0]
    start = int(first.dim() > 1)
    kinds = {(e.shape[start:], e.dtype, e.device, e.layout, e.requires_grad) for e in entries}
    is_small = sum(map(Tensor.numel, entries)) <= _MOST_VALUES * len(entries)
    return len(kinds) == 1 and first.dim() > 0 and first.layout == torch.strided and is_small
