"""Sums gradients over ranks, in a fixed order, and scales them."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from distseq.group import Group

SHARED_MEMORY = Path("/dev/shm")


class Gradients:
    """After the backward pass: `stage`, a collective, `exchange`, a collective, `norm`, `scale`.

    The two collectives are the caller's, which has numbers of its own to sum. They order the use of shared memory.
    """

    def __init__(self, network: nn.Module, group: Group) -> None:
        self.group = group
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        sparse = {module.weight for module in network.modules() if getattr(module, "sparse", False) is True}
        self._sparse = [parameter for parameter in self.parameters if parameter in sparse]
        dense = [parameter for parameter in self.parameters if parameter not in sparse]
        types = dict.fromkeys(parameter.dtype for parameter in dense) if group.size > 1 else ()
        self._buffers = [_Buffer([p for p in dense if p.dtype == dtype], group) for dtype in types]
        self._loose = self._sparse if self._buffers else self.parameters

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def stage(self) -> list[bool]:
        """Returns which parameters this rank used."""
        for buffer in self._buffers:
            buffer.stage()
        return [parameter.grad is not None for parameter in self.parameters]

    def exchange(self) -> None:
        for buffer in self._buffers:
            buffer.exchange()
        for parameter in self._sparse:  # only the touched rows travel
            mine = None if parameter.grad is None else parameter.grad.to_sparse(1).coalesce().cpu()
            if parts := [part for part in self.group.gather(mine) if part is not None]:
                parameter.grad = sum(parts[1:], parts[0]).coalesce().to(parameter.device)

    def norm(self) -> Tensor:
        parts = [buffer.summed for buffer in self._buffers] + self._loose_values()
        # dot accumulates in blocks, so it is faster than vector_norm on a CPU and no less exact.
        flats = [part.reshape(-1).to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
        squares = [torch.dot(part, part).double() for part in flats]
        return torch.stack(squares).sum().sqrt() if squares else self.parameters[0].new_zeros((), dtype=torch.float64)

    def scale(self, factor: float, used: list[float]) -> None:
        """Leaves no gradient on a parameter that no rank used, so the optimiser does not touch it."""
        for buffer in self._buffers:
            buffer.publish(factor)
        if values := self._loose_values():
            torch._foreach_mul_(values, factor)
        for parameter, users in zip(self.parameters, used, strict=True):
            if not users:
                parameter.grad = None

    def _loose_values(self) -> list[Tensor]:
        gradients = [parameter.grad for parameter in self._loose if parameter.grad is not None]
        return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


class _Buffer:
    """The gradients of one dtype, end to end.

    CPU ranks on one machine add theirs up in shared memory, each a slice, at a fraction of the cost of sockets.
    """

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        self.parameters, self.group = parameters, group
        sizes, first = [parameter.numel() for parameter in parameters], parameters[0]
        self.shared = _shared_rows(group, sum(sizes), first.dtype) if first.is_cpu else None
        self.mine = first.new_empty(sum(sizes)) if self.shared is None else self.shared[group.rank]
        self.summed = self.mine if self.shared is None else self.shared[-1]
        self.views = [part.view(p.shape) for part, p in zip(self.mine.split(sizes), parameters, strict=True)]

    def stage(self) -> None:
        for view, parameter in zip(self.views, self.parameters, strict=True):
            view.zero_() if parameter.grad is None else view.copy_(parameter.grad.to_dense())

    def exchange(self) -> None:
        if self.shared is None:
            self.group.sum(self.mine)
            return
        *parts, total = self.shared.tensor_split(self.group.size, dim=1)[self.group.rank]
        torch.add(parts[0], parts[1], out=total)
        for part in parts[2:]:
            total += part

    def publish(self, factor: float) -> None:
        torch.mul(self.summed, factor, out=self.mine)
        for view, parameter in zip(self.views, self.parameters, strict=True):
            parameter.grad = view


def _shared_rows(group: Group, size: int, dtype: torch.dtype) -> Tensor | None:
    """[ranks + 1, size], mapped by every rank; None if they are on several machines or there is no room."""
    path = group.broadcast(SHARED_MEMORY / f"distseq-{uuid.uuid4().hex}")
    count, rows = (group.size + 1) * size, None
    try:
        with suppress(OSError):
            if group.rank == 0 and SHARED_MEMORY.is_dir():
                path.touch(0o600, exist_ok=False)
                with path.open("r+b") as file:  # reserved now, since running out later would be a bus error
                    os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        group.barrier()
        if path.exists() and path.stat().st_size == count * dtype.itemsize:
            rows = torch.from_file(str(path), shared=True, size=count, dtype=dtype).view(-1, size)
        return rows if all(group.gather(rows is not None)) else None
    finally:
        with suppress(OSError):
            path.unlink()
