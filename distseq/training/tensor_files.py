"""Nested state as JSON plus safetensors, with checksums. Reading it runs no code."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from distseq.errors import InputError
from distseq.storage import Location

FORMAT_VERSION = 1


class Damaged(InputError):
    """A stored file is missing, cut short or altered."""


def dump_tree(tree: Any) -> tuple[Any, bytes]:
    """The outline of `tree` for JSON, and a safetensors file in which each tensor is named by its path."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": path}
        if isinstance(value, dict):
            items = [[key, outline(item, f"{path}/{key}".lstrip("/"))] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": items}
        if isinstance(value, list | tuple):
            items = [outline(item, f"{path}/{place}") for place, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(
            f"cannot store {path}: a checkpoint holds tensors and plain values, not {type(value).__name__}"
        )

    return outline(tree, ""), safetensors.torch.save(tensors)


def load_tree(outline: Any, content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def build(value: Any) -> Any:
        match value:
            case {"tensor": path}:
                return tensors[path].clone()  # aligned like a fresh tensor, so kernels round as before
            case {"dict": items}:
                return {key: build(item) for key, item in items}
            case {"counter": items}:
                return Counter(dict(items))
            case {"tuple": items}:
                return tuple(map(build, items))
            case {"float": text}:
                return float(text)
        return list(map(build, value)) if isinstance(value, list) else value

    return build(outline)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_record(file: Location, record: dict[str, Any], *, indent: int | None = None) -> None:
    """A JSON object that carries the format version and its own checksum."""
    text = json.dumps({"format": FORMAT_VERSION, **record, "sha256": _record_checksum(record)}, indent=indent)
    file.write(f"{text}\n".encode())


def read_record(file: Location) -> dict[str, Any]:
    try:
        record: dict[str, Any] = dict(json.loads(file.read()))
        version, expected = int(record.pop("format")), record.pop("sha256")
    except FileNotFoundError:
        raise Damaged(f"{file} is missing") from None
    except (ValueError, TypeError, KeyError):
        raise Damaged(f"{file} is damaged") from None
    if expected != _record_checksum(record):
        raise Damaged(f"{file} does not match its checksum")
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format {version}, but this distseq reads up to {FORMAT_VERSION}; upgrade it")
    return record


def _record_checksum(record: dict[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())
