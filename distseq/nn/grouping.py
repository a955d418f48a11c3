"""Rows in groups of like length, for the computations that need rectangles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distseq.ragged import Layout
from distseq.tracing import is_exporting

_STEP_COST = 32  # a padded row of n steps costs n * (n + this)


class Group(NamedTuple):
    rows: Tensor  # on the host
    mask: Tensor  # [rows, longest], true at real steps
    is_full: bool


class Grouping:
    """Each group wastes at most `slack` on padding. Empty rows are in no group, unless all are empty."""

    def __init__(self, layout: Layout, slack: int, device: torch.device) -> None:
        self.groups: list[Group] = []
        self._lengths = layout.lengths
        self._needs_filler = is_exporting() or not layout.steps
        lengths = torch.cat([layout.lengths, layout.lengths.new_zeros(1)])  # the extra row is for a batch of none
        starts, places, used = torch.zeros_like(lengths), [], 0
        for rows, longest, is_full in _split(layout, slack):
            steps, last = torch.arange(longest), (lengths[rows, None] - 1).clamp(min=0)
            self.groups.append(Group(rows, (steps <= last).to(device, non_blocking=True), is_full))
            # Padding repeats the row's own last step, so that not even a NaN can reach another row.
            places.append((layout.offsets[rows, None] + torch.minimum(steps, last)).flatten())
            starts = starts.index_copy(0, rows, used + torch.arange(rows.size(0)) * longest)
            used += rows.size(0) * longest
        self._places = torch.cat(places).to(device, non_blocking=True)
        self._steps = (starts[layout.row_ids] + layout.positions).to(device, non_blocking=True)
        self._is_dense = not self._needs_filler and len(self.groups) == 1 and self.groups[0].is_full

    @staticmethod
    def of(layout: Layout, slack: int, device: torch.device) -> "Grouping":
        return layout.cached(("grouping", slack, device), lambda: Grouping(layout, slack, device))

    def pad(self, flat: Tensor) -> list[Tensor]:
        """[steps, ...] to [rows, longest, ...] for each group."""
        if self._needs_filler:
            flat = torch.cat([flat, flat.new_zeros(1, *flat.shape[1:])])
        gathered = flat if self._is_dense else flat.index_select(0, self._places)
        parts = gathered.split([group.mask.numel() for group in self.groups]) if len(self.groups) > 1 else [gathered]
        return [
            part.reshape(*group.mask.shape, *flat.shape[1:]) for part, group in zip(parts, self.groups, strict=True)
        ]

    def unpad(self, padded: Sequence[Tensor]) -> Tensor:
        parts = [part.flatten(0, 1) for part in padded]
        return parts[0] if self._is_dense else torch.cat(parts).index_select(0, self._steps)

    def by_row(self, results: Sequence[Tensor]) -> Tensor:
        """From one value for each row of each group to [rows, ...], with zeros for empty rows."""
        with_zeros = torch.cat([results[0].new_zeros(1, *results[0].shape[1:]), *results])
        rows = torch.cat([group.rows for group in self.groups])
        places = rows.new_zeros(self._lengths.size(0) + 1).index_copy(0, rows, torch.arange(rows.size(0)) + 1)
        return with_zeros.index_select(0, (places[:-1] * (self._lengths > 0)).to(with_zeros.device))


def _split(layout: Layout, slack: int) -> Iterator[tuple[Tensor, int, bool]]:
    """The rows of each group, its longest length, and whether all its rows are that long."""
    if is_exporting():
        yield torch.arange(layout.lengths.size(0)), layout.max_length + 2, False  # sizes 0 and 1 would be special cases
        return
    if not layout.steps:
        yield torch.zeros(1, dtype=torch.int64), 1, False
        return
    ordered, order = layout.lengths.sort(descending=True, stable=True)
    lengths = ordered[ordered > 0].tolist()
    first, waste = 0, 0
    for row, length in enumerate([*lengths, 0]):
        waste += (lengths[first] - length) * (lengths[first] + length + _STEP_COST)
        if waste > slack or not length:
            yield order[first:row], lengths[first], lengths[first] == lengths[row - 1]
            first, waste = row, 0
