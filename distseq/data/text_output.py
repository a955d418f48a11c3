"""Renders a table in each text format. `first_row` is how many rows were written before it."""

from __future__ import annotations

import base64
import csv
import json
import re
from collections import defaultdict
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from distseq.data.sources.conll import CONLLU_FIELDS, OTHER_LINES
from distseq.data.sources.types import with_values
from distseq.strict_json import finite

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")
_BREAKS = re.compile(r"[\t\r\n]")
_MISC_ESCAPES = str.maketrans({"\\": "\\\\", "|": "\\p", " ": "\\s", "\t": "\\t", "\r": "\\r", "\n": "\\n"})


class UnwritableError(ValueError):
    """The format has no place for these values."""


def jsonl(table: pa.Table, first_row: int) -> str:
    return "".join(_json(row) + "\n" for row in _rows(table))


def delimited(table: pa.Table, first_row: int, *, delimiter: str) -> str:
    """Lists and structs are JSON in their cells."""
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter)
    if first_row == 0:
        writer.writerow(map(_cell, table.column_names))
    writer.writerows(map(_cell, row.values()) for row in _rows(table))
    # With "\n" as its line end, the csv module of Python 3.11 would not quote a "\r" in a cell.
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def conll(table: pa.Table, first_row: int) -> str:
    """A column for each list that has an item a word, so predictions come last, as conlleval wants them."""
    first = _word_column(table)
    lines = []
    for index, row in enumerate(_rows(table), first_row + 1):
        steps, notes = _steps_and_notes(row, first, index)
        for name, value in notes.items():
            if isinstance(value, list) or (value is None and pa.types.is_list(table.schema.field(name).type)):
                raise UnwritableError(f"row {index}: column {name!r} has no item for each word; use .jsonl or .conllu")
        lines += [_comment(name, value) for name, value in notes.items() if value is not None and name != OTHER_LINES]
        lines += ["\t".join(map(_field, word)) for word in zip(*steps.values(), strict=True)]
        lines.append("")
    return "\n".join(lines) + "\n"


def conllu(table: pa.Table, first_row: int) -> str:
    """Lists without a field of their own go in MISC, as `Prediction=NOUN`, and other values in comments."""
    first = _word_column(table)
    lines = []
    for index, row in enumerate(_rows(table), first_row + 1):
        others = defaultdict(list)
        for line in _text(row.pop(OTHER_LINES, None) or "").split("\n"):
            others[_place(line)].append(line)
        steps, notes = _steps_and_notes(row, first, index)
        forms = steps.pop(first)
        own = {"id": range(1, len(forms) + 1), "form": forms}
        fields = [own.get(name) or steps.pop(name, ["_"] * len(forms)) for name in CONLLU_FIELDS]
        if steps.get("id") == list(own["id"]):
            del steps["id"]
        keys = [(name[:1].upper() + name[1:]).translate(_MISC_ESCAPES) + "=" for name in steps]
        lines += others["comment"] + [_comment(name, value) for name, value in notes.items() if value is not None]
        for word, extras in zip(zip(*fields, strict=True), zip(forms, *steps.values(), strict=True), strict=True):
            misc = [item for item in _field(word[-1]).split("|") if item != "_" and not item.startswith(tuple(keys))]
            misc += [key + _text(value).translate(_MISC_ESCAPES) for key, value in zip(keys, extras[1:], strict=True)]
            lines += [*others[word[0]], "\t".join([*map(_field, word[:-1]), "|".join(misc) or "_"])]
        lines += [*others[len(forms) + 1], ""]
    return "\n".join(lines) + "\n"


def _place(line: str) -> int | str | None:
    """The word that a line comes before: the first of a multiword token's, or the one after an empty node."""
    if found := re.match(r"(\d+)([-.])\d+\t", line):
        return int(found[1]) + (found[2] == ".")
    return "comment" if line.startswith("#") else None


def _word_column(table: pa.Table) -> str:
    lists = [column for column in table.schema if pa.types.is_list(column.type)]
    names = [column.name for column in lists if not column.name.startswith("prediction")]
    texts = [column.name for column in lists if column.name in names and column.type.value_type == pa.string()]
    usual = [name for name in names if name.lower() in ("form", "tokens", "words")]
    # Plain text has no list of words, but a tagger's prediction has an item for each.
    sentences = [name for name in table.column_names if name.lower() == "text" and table[name].type == pa.string()]
    if not (candidates := usual + texts + sentences + names):
        raise UnwritableError("CoNLL needs a column of words, and there is none; use .jsonl or .parquet")
    return str(candidates[0])


def _steps_and_notes(row: dict[str, Any], first: str, index: int) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The row's lists that have an item a word, the words first, and its other values."""
    words = row.pop(first)
    steps = {first: words.split() if isinstance(words, str) else words}
    if not steps[first]:
        raise UnwritableError(f"row {index} has no words, which CoNLL cannot show; use .jsonl or .parquet")
    steps |= {name: value for name, value in row.items() if isinstance(value, list) and len(value) == len(steps[first])}
    return steps, {name: value for name, value in row.items() if name not in steps}


def _comment(name: str, value: Any) -> str:
    return _BREAKS.sub(" ", f"# {name} = {_text(value)}")


def _field(value: Any) -> str:
    text = "" if value is None else _BREAKS.sub(" ", _text(value))
    return text if text.strip(" ") else "_"


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return _cell(_text(value)) if isinstance(value, list | dict | bytes) else value


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return _json(value) if isinstance(value, list | dict | None) else str(value)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_json_value)
    except ValueError:  # JSON has no NaN or infinity
        return _json(finite(value))


def _json_value(value: Any) -> int | float | str:
    if not isinstance(value, Decimal):
        return _text(value)
    if value == int(value):
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else str(value)


def _rows(table: pa.Table) -> list[dict[str, Any]]:
    columns = [_printable(column.combine_chunks()) for column in table.columns]
    return list(pa.table(columns, names=table.column_names).to_pylist())


def _printable(array: pa.Array) -> pa.Array:
    """Times as text, which keeps nanoseconds, and float32 by its own shortest digits: 0.1, not 0.10000000149."""
    if pa.types.is_list(array.type):
        return with_values(array, _printable(array.flatten()))
    if pa.types.is_struct(array.type) and array.type.num_fields:
        fields = [_printable(field) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in array.type], mask=array.is_null())
    if pa.types.is_float32(array.type):
        return array.cast(pa.string()).cast(pa.float64())
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type) or pa.types.is_time(array.type)
    return array.cast(pa.string()) if is_time else array
