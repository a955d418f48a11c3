"""Random keys that follow the rows, so that dropout does not depend on how a batch is split.

A scope holds one 64-bit key for each row of the leading axis. Layers and steps derive their keys from those by
hashing. A container that turns steps into rows opens an inner scope with the keys of those steps.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from distseq.kernels.dropout import keyed_dropout
from distseq.ragged import Ragged
from distseq.tracing import is_exporting

Keys = Callable[[], np.ndarray]  # lazy, as most scopes hold no dropout


class UnknownRowsError(ValueError):
    """The leading axis of a value is not the rows that the keys are for."""


@dataclass
class _Scope:
    names: dict[Module, str]
    keys: Keys
    calls: Counter[str] = field(default_factory=Counter)


_scope: ContextVar[_Scope | None] = ContextVar("distseq_keys", default=None)


@contextmanager
def keyed(model: Module, *, seed: int, step: int, rows: Tensor) -> Iterator[None]:
    """Makes the dropout masks of `model` a function of seed, step, layer, row id and position.

    `rows` [rows] holds the id of each row of the batch. torch.nn.Dropout modules take part too.
    """
    ids = rows.numpy(force=True).astype(np.uint64)
    names = {module: name for name, module in model.named_modules()}
    stock = [module for module in names if type(module) is torch.nn.Dropout and "forward" not in vars(module)]
    for module in stock:
        vars(module)["forward"] = partial(_stock_dropout, module)
    try:
        with _entered(_Scope(names, cache(lambda: _derive(_digest(seed, step), ids)))):
            yield
    finally:
        for module in stock:
            del vars(module)["forward"]


def dropped(layer: Module, x: Tensor | Ragged, p: float) -> Any:
    """x after this call of the dropout `layer`."""
    if is_exporting():
        return torch.nn.functional.dropout(x, p)  # type: ignore[arg-type]
    if torch.compiler.is_dynamo_compiling():  # it cannot trace uint64; as a decorator this would slow every import
        return torch.compiler.disable(dropped)(layer, x, p)
    flat = x.flat if isinstance(x, Ragged) else x
    has_features = flat.dim() > 1
    rows, width = (math.prod(flat.shape[:-1]), flat.size(-1)) if has_features else (flat.numel(), 1)
    if find := call_keys(layer, x, x.dim() - has_features):
        if _is_checkpointed():
            raise UnknownRowsError("keyed dropout cannot run under torch.utils.checkpoint, which would redraw its mask")
        keys = find()
    else:
        keys = _derive(np.uint64(int(torch.randint(2**62, (), device="cpu"))), np.arange(rows, dtype=np.uint64))
    result = keyed_dropout(flat.reshape(rows, width), keys, p).view(flat.shape)
    return x.with_flat(result) if isinstance(x, Ragged) else result


def is_keyed() -> bool:
    return not is_exporting() and _scope.get() is not None


def call_keys(layer: Module, x: Tensor | Ragged, axes: int) -> Keys | None:
    """Counts a call of `layer`, and gives it a key for each index of the first `axes` axes of x, flattened."""
    if is_exporting() or (scope := _scope.get()) is None:
        return None
    name = scope.names.get(layer, f"<{type(layer).__name__}>")
    scope.calls[name] += 1
    call = scope.calls[name]

    def find() -> np.ndarray:
        keys = scope.keys()
        if x.shape[:1] != keys.shape:
            raise UnknownRowsError(
                f"layer {name!r} got shape {tuple(x.shape)} in a batch of {len(keys)} rows, so its dropout cannot tell "
                "which row an element belongs to. Pass the Ragged itself or a tensor with rows first, "
                "or wrap the layer in nn.MapReduce"
            )
        keys = _derive(_digest(name, call), keys)
        layouts = x.layouts if isinstance(x, Ragged) else ()
        for layout in layouts[: axes - 1]:
            keys = _derive(keys.repeat(layout.lengths.numpy()), layout.positions.numpy().view(np.uint64))
        # Axis by axis, so that a key does not depend on how far an axis is padded.
        for axis in range(1 + len(layouts), axes):
            keys = _derive(keys[:, None], np.arange(x.size(axis), dtype=np.uint64)).ravel()
        return keys

    return cache(find)


def as_rows(keys: Keys | None, chosen: Tensor | None = None) -> AbstractContextManager[None]:
    """An inner scope, with its own call counts, whose rows have these keys, or the `chosen` ones among them."""
    if keys is None or (outer := _scope.get()) is None:
        return nullcontext()
    if chosen is None:
        return _entered(_Scope(outer.names, keys))
    # A batch of no rows may be run on a stand-in row.
    return _entered(_Scope(outer.names, lambda: (keys() if len(keys()) else np.zeros(1, np.uint64))[chosen.numpy()]))


def _stock_dropout(layer: torch.nn.Dropout, x: Any) -> Any:
    """torch's Dropout is often inside code that the user cannot change, so where it cannot be keyed it only warns."""
    if layer.training and layer.p:
        try:
            return dropped(layer, x, layer.p)
        except UnknownRowsError:
            warnings.warn(
                "a torch.nn.Dropout is checkpointed, or its input does not have rows first; it uses torch's "
                "generator, so this run depends on how batches are split",
                stacklevel=1,
            )
    return torch.nn.Dropout.forward(layer, x)


def _is_checkpointed() -> bool:
    """Whether the backward pass will run this forward code again. The reentrant kind runs it in a Function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_in_function or (hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")


def _derive(keys: np.ndarray | np.uint64, counters: np.ndarray) -> np.ndarray:
    """SplitMix64: output number `counters` of the generators seeded with `keys`."""
    bits = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def _digest(*parts: int | str) -> np.uint64:
    text = "\0".join(map(str, parts))
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
