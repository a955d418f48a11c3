"""JSON Lines: one object a line."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from distseq.data.sources import limits
from distseq.data.sources.files import File
from distseq.data.sources.lines import Numbered, TextFile, joined, matches
from distseq.data.sources.types import common_type
from distseq.errors import InputError
from distseq.read_options import ReadOptions

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_TYPE_CHANGE = re.compile(r".*Column\(/([^/]*).*\) changed from (\w+) to (\w+).*")
_SAFE_DEPTH = 256


class JsonLines(TextFile):
    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.schema, self.rows = pa.schema([]), 0
        for block in self.filled_lines():
            self._check_shape(block)
            while len(block):  # small steps at first, as memory grows with rows times distinct keys
                step, block = block[: 64 + self.rows], block[64 + self.rows :]
                self.schema = self._widened(step)
                self.rows += len(step)
                if _count_keys(pa.struct(self.schema)) > limits.MAX_JSON_KEYS:
                    raise InputError(
                        f"{self.at_line(step.numbers[-1])}: over the limit of {limits.MAX_JSON_KEYS:,} distinct keys; "
                        "store keys that vary from row to row as lists"
                    )

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        # The file's own types: another file's may be ones that JSON cannot be parsed as.
        # Older Arrow loses the items of a list of nulls, unless it is told that they are strings.
        schema = pa.schema((name, _as_text(self.schema.field(name).type, pa.types.is_null)) for name in wanted.names)
        return (parse_objects(block.items, schema) for block in self.filled_lines())

    def row_lines(self) -> Iterator[np.ndarray]:
        return (block.numbers for block in self.filled_lines())

    def _check_shape(self, block: Numbered) -> None:
        if len(others := block[~matches(block.items, r"^\s*\{")]):
            line = others.items[0].as_py().strip()
            hint = "; for one JSON array, convert it with: jq -c '.[]'" * line.startswith("[")
            raise InputError(f"{self.at_line(others.numbers[0])}: expected a JSON object, found {line[:40]!r}{hint}")
        if (row := first_too_deep(block.items)) is not None:
            raise limits.too_deep(self.at_line(block.numbers[row]))

    def _widened(self, block: Numbered) -> pa.Schema:
        """The schema so far, widened to hold the block too. Halving a block that fails finds its first bad line."""
        try:
            types = dict(zip(self.schema.names, self.schema.types, strict=True))
            for column in infer_schema(block.items):
                known = types.get(column.name, pa.null())
                types[column.name] = common_type(known, column.type)
                if types[column.name] is None:
                    raise pa.ArrowInvalid(f"column {column.name!r} holds {column.type}, but {known} on earlier lines")
            return pa.schema(types)
        except pa.ArrowException as error:
            if len(block) == 1:
                cause = _syntax_fault(block.items[0].as_py()) or _TYPE_CHANGE.sub(
                    r"column '\1' mixes \2 and \3 values", str(error)
                )
                raise InputError(f"{self.at_line(block.numbers[0])}: {cause[:300]}") from None
        self.schema = self._widened(block[: len(block) // 2])
        return self._widened(block[len(block) // 2 :])


def parse_objects(lines: pa.Array, schema: pa.Schema | None = None) -> pa.Table:
    text = joined(lines)
    if matches(lines, r"[:,\[]\s*(NaN|-?Infinity)\s*[,\]}]").any():
        return _parse_in_python(lines, schema)
    table = pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=text.size + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore"),
    )
    if table.num_rows != len(lines):
        raise pa.ArrowInvalid("expected one JSON object a line")
    return table


def _parse_in_python(lines: pa.Array, schema: pa.Schema | None) -> pa.Table:
    """Python writes NaN and Infinity, which are not JSON and which Arrow refuses."""
    try:
        rows = [json.loads(line) for line in lines.to_pylist()]
        types = dict.fromkeys(key for row in rows for key in row)
        types = types if schema is None else {column.name: column.type for column in schema}
        return pa.table({name: pa.array([row.get(name) for row in rows], kind) for name, kind in types.items()})
    except (ValueError, TypeError, OverflowError) as error:
        raise pa.ArrowInvalid(str(error)) from None


def infer_schema(lines: pa.Array) -> pa.Schema:
    table = parse_objects(lines)
    # Arrow takes strings that look like dates for timestamps, but JSON has none.
    types = {column.name: _as_text(column.type, pa.types.is_timestamp) for column in table.schema}
    for name, kind in types.items():
        if kind == pa.float64() and 2**63 <= pc.max(pc.abs(table[name])).as_py() < 1e38:
            with suppress(pa.ArrowInvalid):  # hashes used as ids overflow int64, and a float would round them
                types[name] = parse_objects(lines, pa.schema([(name, pa.decimal128(38))])).schema.types[0]
    return pa.schema(types)


def first_too_deep(lines: pa.Array) -> int | None:
    """Finds nesting that would overflow the stack of Arrow's parser. Less than that is refused from the schema."""
    long = np.flatnonzero(np.asarray(pc.binary_length(lines)) > _SAFE_DEPTH)
    for row, line in zip(long, lines.take(long).cast(pa.binary()).to_pylist(), strict=True):
        if line.count(b"[") + line.count(b"{") > _SAFE_DEPTH:
            folded = np.frombuffer(_STRING.sub(b"", line), np.uint8) | 0x20  # square brackets become curly
            brackets = folded[(folded == ord("{")) | (folded == ord("}"))]
            if np.cumsum(np.where(brackets == ord("{"), 1, -1)).max(initial=0) > _SAFE_DEPTH:
                return int(row)
    return None


def _count_keys(kind: pa.DataType) -> int:
    return sum(pa.types.is_struct(kind) + _count_keys(kind.field(index).type) for index in range(kind.num_fields))


def _as_text(kind: pa.DataType, is_chosen: Callable[[pa.DataType], bool]) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type, is_chosen))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_text(field.type, is_chosen)) for field in kind])
    return pa.string() if is_chosen(kind) else kind


def _syntax_fault(line: str) -> str | None:
    try:
        json.loads(line)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "character").split(" (char")[0]
        return f"not one whole JSON object ({cause}); is the line cut short, or the object spread over lines?"
    return None
