"""Ranks on one machine, which can share memory and spare each other Gloo's threads and TCP."""

from __future__ import annotations

import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from distseq.group import Group, PeerLost

T = TypeVar("T")
SHARED_MEMORY = Path("/dev/shm")
SPIN_SECONDS = 0.005


@dataclass(frozen=True, kw_only=True)
class Neighbours(Group):
    """Its `sum` and `gather` are for small values, which go through rank 0 on Unix sockets."""

    memory: Tensor = field(compare=False)  # bytes that every rank has mapped
    lines: list[Connection]  # from rank 0 to the others in order, or from another to rank 0

    @staticmethod
    def meet(group: Group, size_bytes: int, cleanup: ExitStack) -> Neighbours | None:
        """None if the ranks are on several machines, or there is no room."""
        folder = group.broadcast(SHARED_MEMORY / f"distseq-{uuid.uuid4().hex}")
        file, address, memory = folder / "memory", str(folder / "socket"), None
        with ExitStack() as meeting:
            meeting.callback(shutil.rmtree, folder, ignore_errors=True)
            mine = meeting.enter_context(socket.socket(socket.AF_UNIX))
            with suppress(OSError):
                if group.rank == 0:
                    folder.mkdir(0o700)
                    with file.open("xb") as opened:  # reserved now, since running out later would be a bus error
                        os.posix_fallocate(opened.fileno(), 0, size_bytes)
                    mine.bind(address)
                    mine.listen(group.size)
            group.barrier()
            with suppress(OSError):
                if group.rank:
                    mine.connect(address)
                    mine.sendall(group.rank.to_bytes(4))
                if Path(address).exists():
                    memory = torch.from_file(str(file), shared=True, size=size_bytes, dtype=torch.uint8)
            if not all(group.gather(memory is not None)) or memory is None:
                return None
            sockets = [mine] if group.rank else [mine.accept()[0] for _ in range(group.size - 1)]
            if group.rank == 0:
                sockets.sort(key=lambda other: other.recv(4, socket.MSG_WAITALL))
            lines = [cleanup.enter_context(Connection(one.detach())) for one in sockets]
        return Neighbours(group.rank, group.size, memory=memory, lines=lines)

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.from_numpy(self._combined(tensor.numpy(), sum)))

    def gather(self, value: T) -> list[T]:
        values: list[T] = self._combined(value, list)
        return values

    def _combined(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        try:
            if self.rank:
                self.lines[0].send(value)
                return _received(self.lines[0])
            result = combine([value, *map(_received, self.lines)])
            for line in self.lines:
                line.send(result)
        except (EOFError, OSError) as error:
            raise PeerLost("the connection to another worker was closed") from error
        return result


def _received(line: Connection) -> Any:
    """A core that goes idle is slow to wake, so a short wait only gives way to other processes."""
    deadline = time.monotonic() + SPIN_SECONDS
    while not line.poll() and time.monotonic() < deadline:
        os.sched_yield()
    return line.recv()
