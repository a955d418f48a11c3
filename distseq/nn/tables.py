"""A table is a list, tuple or dict, and may nest. Everything else is a leaf."""

from collections.abc import Callable, Iterable
from typing import Any


def is_table(value: object) -> bool:
    return isinstance(value, (list, tuple, dict))


def elements(table: Any) -> list[Any]:
    """The entries of the outermost level."""
    if not is_table(table):
        raise TypeError(f"expected a table (list, tuple or dict), got {type(table).__name__}")
    return list(table.values() if isinstance(table, dict) else table)


def like(table: Any, entries: Iterable[Any]) -> Any:
    """A table of the same type and keys, holding `entries`."""
    if isinstance(table, dict):
        rebuilt = table.copy()
        rebuilt.update(zip(table, entries, strict=True))
        return rebuilt
    return table._make(entries) if hasattr(table, "_make") else type(table)(entries)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not is_table(value):
        return function(value)
    return like(value, [map_leaves(function, entry) for entry in elements(value)])


def leaves(value: Any) -> list[Any]:
    return [leaf for entry in elements(value) for leaf in leaves(entry)] if is_table(value) else [value]


def matched(pattern: Any, value: Any, name: str) -> list[Any]:
    """The part of `value` at each leaf of `pattern`. Dicts match by key; lists and tuples match each other."""
    if not is_table(pattern):
        return [value]
    if isinstance(pattern, dict):
        if not isinstance(value, dict) or not pattern.keys() <= value.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(pattern)}, got {_outline(value)}")
        pairs = [(entry, value[key]) for key, entry in pattern.items()]
    else:
        if not isinstance(value, list | tuple) or len(value) != len(pattern):
            raise ValueError(f"{name} must be a list or tuple of {len(pattern)}, got {_outline(value)}")
        pairs = list(zip(pattern, value, strict=True))
    return [part for entry, given in pairs for part in matched(entry, given, name)]


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return f"the keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if is_table(value) else "")
