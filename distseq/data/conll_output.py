"""Renders a table as CoNLL or CoNLL-U, a column at a time. `first_row` is how many rows were written before it."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources.conll import CONLLU_FIELDS, OTHER_LINES
from distseq.data.sources.types import list_lengths, lists_of
from distseq.data.text_output import as_text, printable

_BREAKS = re.compile(r"[\t\r\n]")
_MISC_ESCAPES = {"\\": "\\\\", "|": "\\p", " ": "\\s", "\t": "\\t", "\r": "\\r", "\n": "\\n"}


class UnwritableError(ValueError):
    """The format has no place for these values."""


class _Sentences:
    """A list with an item for each word is a step column; any other value is a note. That may differ by row."""

    def __init__(self, table: pa.Table, first_row: int) -> None:
        self.columns = {name: printable(table[name].combine_chunks()) for name in table.column_names}
        words = self.columns.pop(_word_column(table))
        if not pa.types.is_list(words.type):
            words = pa.array([(text and text.split()) or [] for text in words.to_pylist()], pa.list_(pa.string()))
        self.lengths = list_lengths(words)
        for row in np.flatnonzero(self.lengths == 0)[:1]:
            raise UnwritableError(
                f"row {first_row + row + 1} has no words, which CoNLL cannot show; use .jsonl or .parquet"
            )
        self.words, self.starts = _texts(words.flatten()), self.lengths.cumsum() - self.lengths
        self.positions = np.arange(len(self.words)) - self.starts.repeat(self.lengths)
        self.is_step = {
            name: list_lengths(column) == self.lengths
            for name, column in self.columns.items()
            if pa.types.is_list(column.type)
        }

    def steps(self, name: str, null: str = "") -> pa.Array:
        """Text for each word, which is null in the rows where this column is a note."""
        column, lengths = self.columns[name], list_lengths(self.columns[name])
        places = (lengths.cumsum() - lengths).repeat(self.lengths) + self.positions
        is_note = ~self.is_step[name].repeat(self.lengths)
        return _texts(column.flatten()).fill_null(null).take(pa.array(places, mask=is_note))

    def comments(self) -> list[list[str]]:
        comments: list[list[str]] = [[] for _ in self.lengths]
        for name, column in self.columns.items():
            rows = np.flatnonzero(~self.is_step[name]) if name in self.is_step else np.arange(len(column))
            for row, value in zip(rows.tolist(), column.take(rows).to_pylist(), strict=True):
                if value is not None and name != OTHER_LINES:
                    comments[row].append(_BREAKS.sub(" ", f"# {name} = {as_text(value)}"))
        return comments

    def blocks(self, fields: list[pa.Array]) -> list[str]:
        """For each row, its words' lines."""
        lines = pc.binary_join_element_wise(*fields, "\t")
        return list(pc.binary_join(lists_of(lines, self.lengths), "\n").to_pylist())


def conll(table: pa.Table, first_row: int) -> str:
    """A column for each list that has an item a word, so predictions come last, as conlleval wants them."""
    sentences = _Sentences(table, first_row)
    for name, is_step in sentences.is_step.items():
        for row in np.flatnonzero(~is_step)[:1]:
            raise UnwritableError(
                f"row {first_row + row + 1}: column {name!r} has no item for each word; use .jsonl or .conllu"
            )
    blocks = sentences.blocks([_field(texts) for texts in (sentences.words, *map(sentences.steps, sentences.is_step))])
    return "".join("\n".join([*notes, block, "\n"]) for notes, block in zip(sentences.comments(), blocks, strict=True))


def conllu(table: pa.Table, first_row: int) -> str:
    """Lists without a field of their own go in MISC, as `Prediction=NOUN`, and other values in comments."""
    sentences = _Sentences(table, first_row)
    own = {"id": _texts(pa.array(sentences.positions + 1)), "form": sentences.words}
    own |= {name: sentences.steps(name) for name in CONLLU_FIELDS[2:] if name in sentences.is_step}
    *fields, misc = (_field(own.get(name, pa.nulls(len(sentences.words), pa.string()))) for name in CONLLU_FIELDS)
    extras = {name: sentences.steps(name, "null") for name in sentences.is_step if name not in CONLLU_FIELDS[2:]}
    if "id" in extras and extras["id"].equals(own["id"]):
        del extras["id"]
    blocks = sentences.blocks([*fields, _with_extras(misc, extras)])
    others = sentences.columns[OTHER_LINES].to_pylist() if OTHER_LINES in sentences.columns else [None] * len(blocks)
    return "".join("\n".join(_lines(*row)) for row in zip(blocks, sentences.comments(), others, strict=True))


def _with_extras(misc: pa.Array, extras: dict[str, pa.Array]) -> pa.Array:
    """They replace the items of the same names."""
    keys = [(name[:1].upper() + name[1:]).translate(str.maketrans(_MISC_ESCAPES)) + "=" for name in extras]
    items = pc.split_pattern(misc, "|")
    flat, is_dropped = items.flatten(), pc.equal(items.flatten(), "_")
    for key in keys:
        is_dropped = pc.or_(is_dropped, pc.starts_with(flat, key))
    parts = [pc.binary_join(lists_of(pc.if_else(is_dropped, "", _joined("|", flat)), list_lengths(items)), "")]
    for key, values in zip(keys, extras.values(), strict=True):
        for character, escape in _MISC_ESCAPES.items():
            values = pc.replace_substring(values, character, escape)
        parts.append(_joined(f"|{key}", values).fill_null(""))
    joined = pc.utf8_slice_codeunits(_joined(*parts), 1)
    return pc.if_else(pc.equal(joined, ""), "_", joined)


def _lines(block: str, comments: list[str], other_lines: object) -> Iterator[str]:
    """A multiword token goes back before its first word, and an empty node after the word that it follows."""
    others = as_text(other_lines or "").split("\n")
    yield from (line for line in others if line.startswith("#"))
    yield from comments
    if placed := [found for line in others if (found := re.match(r"(\d+)([-.])\d+\t.*", line))]:
        words = [(number, 1, line) for number, line in enumerate(block.split("\n"), 1)]
        between = [(int(found[1]) + (found[2] == "."), 0, found[0]) for found in placed]
        lines = sorted(words + [entry for entry in between if 1 <= entry[0] <= len(words) + 1], key=lambda e: e[:2])
        block = "\n".join(line for *_, line in lines)
    yield from (block, "\n")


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


def _texts(values: pa.Array) -> pa.Array:
    if pa.types.is_string(values.type) or pa.types.is_integer(values.type):
        return values.cast(pa.string())
    return pa.array([None if value is None else as_text(value) for value in values.to_pylist()], pa.string())


def _field(texts: pa.Array) -> pa.Array:
    texts = texts.fill_null("")
    for character in "\t\r\n":
        texts = pc.replace_substring(texts, character, " ")
    return pc.if_else(pc.equal(pc.ascii_trim(texts, " "), ""), "_", texts)


def _joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
