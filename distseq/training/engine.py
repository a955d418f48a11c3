"""Where work runs. This engine uses the calling process; distseq.cluster has the one for Ray."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from distseq.group import Group
from distseq.options import Resources
from distseq.storage import Location
from distseq.training.generators import borrowed_generators
from distseq.training.job import Link, Worker
from distseq.training.runner import local_device

T = TypeVar("T")


class Engine:
    def __init__(self, resources: Resources, default_cache: Location | None = None) -> None:
        self.resources, self._threads = resources, torch.get_num_threads()
        usual = default_cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distseq"
        self.cache = Location.of(resources.cache or os.environ.get("DISTSEQ_CACHE") or usual)

    def start(self) -> None:
        """Does now what the first use of workers would."""

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        """For reading and encoding the pieces of a data set."""
        return map(function, items)

    def launch(self, function: Callable[[Worker], T], link: Link) -> T:
        """Runs `function` on every rank of one group, and returns rank 0's result."""
        with borrowed_generators():
            return function(Worker(Group(), self._device(), link))

    def serve(self, start: Callable[[torch.device], Callable[[Any], T]], items: Iterable[Any]) -> Iterator[T]:
        """Calls `start` once on each worker, then what it returned on each item. Results stream back in order."""
        return map(start(self._device()), items)

    def share(self, *folders: Location) -> None:
        """Makes sure that every worker sees these folders."""

    def close(self) -> None:
        torch.set_num_threads(self._threads)

    def _device(self) -> torch.device:
        tune_process(self.resources.cpus_per_worker)
        return local_device(self.resources.device)


def tune_process(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large blocks back to the kernel, and every step faults the same pages in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
