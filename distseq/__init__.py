"""Padding-free training on variable-length and nested sequences."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distseq import nn
    from distseq.ragged import Ragged

__all__ = ["Ragged", "nn"]

# Names load on first use, so that `distseq --help` does not wait for torch.
_HOMES = {"Ragged": "ragged"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'distseq' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"distseq.{name}")
    return getattr(import_module(f"distseq.{_HOMES[name]}"), name)
