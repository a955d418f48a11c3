"""What a data set holds, and what would stop or slow training on it. One streaming pass."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import Piece, Source
from distseq.data.sources.types import list_lengths

PADDED_BATCH_ROWS = 32
MAX_DISTINCT = 1000
TOP_VALUES = 20


def inspect_source(source: Source) -> dict[str, Any]:
    """Columns with their types, lengths and commonest values, and problems with the place of the first of each."""
    columns = [_Column(column.name, column.type) for column in source.schema]
    problems: dict[tuple[str, str], _Problem] = {}
    usual_input, usual_target = source.default_columns()
    for piece in source.pieces:
        first_row = 0
        for table in piece.tables():
            found = {
                (one.name, what): rows for one in columns for what, rows in one.add(table[one.name].chunk(0)).items()
            }
            found |= _unequal_lengths(table)
            for key, rows in found.items():
                if len(rows):
                    problems.setdefault(key, _Problem(piece, first_row + int(rows[0]))).rows += len(rows)
            first_row += table.num_rows
    listed = [
        {"column": name, "problem": what, "rows": problem.rows, "first": problem.piece.locate(problem.first_row)}
        for (name, what), problem in problems.items()
        # Lists whose lengths mostly differ are not meant to line up, and an optional scalar may be null.
        if not (what.startswith("length differs") and 2 * problem.rows > source.rows)
        and not (usual_input == "form" and what == "null")
    ]
    listed += [{"column": name, "problem": doubt} for name, doubt in source.doubts.items()]
    listed += [{"column": one.name, "problem": twins} for one in columns if (twins := one.twin_labels())]
    return {
        "name": source.name,
        "rows": source.rows,
        "pieces": len(source.pieces),
        "default_input": usual_input,
        "default_target": usual_target,
        "columns": [column.report() for column in columns],
        "problems": listed,
    }


def format_inspection(report: dict[str, Any]) -> str:
    lines = [f"{report['name']}: {report['rows']:,} rows"]
    shown: dict[str, str] = {}
    for column in report["columns"]:
        role = {report["default_input"]: "  (input)", report["default_target"]: "  (target)"}.get(column["name"], "")
        lines += ["", f"{column['name']}: {column['type']}{role}"]
        if lengths := column.get("lengths"):
            twin = shown.setdefault(repr(lengths), column["name"])
            lines += _length_lines(lengths) if twin == column["name"] else [f"  lengths  as {twin}"]
        if "min" in column:
            lines.append(f"  range    {column['min']:.10g} to {column['max']:.10g}")
        if "distinct" in column and column["distinct"] is None:
            lines.append(f"  values   over {MAX_DISTINCT:,} distinct")
        elif column.get("distinct"):
            is_label = column["distinct"] <= TOP_VALUES
            top = [f"{_short(value)} ({count:,})" for value, count in column["top_values"] if is_label or count > 1]
            top = top if is_label else top[:5]
            more = ", ..." * (column["distinct"] > len(top))
            lines.append(f"  values   {column['distinct']:,} distinct" + f": {', '.join(top)}{more}" * bool(top))
    lines += ["", "Problems:" if report["problems"] else "No problems found."]
    for problem in report["problems"]:
        place = f" in {problem['rows']:,} of the rows, first at {problem['first']}" if "rows" in problem else ""
        lines.append(f"  {problem['column']}: {problem['problem']}{place}")
    # Names and values are the user's, and must not act on the terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _length_lines(lengths: dict[str, Any]) -> list[str]:
    spread = ", ".join(f"{name} {lengths[name]:,}" for name in ("min", "median", "p90", "p99", "max"))
    waste = lengths["padding_waste"]
    return [
        f"  lengths  {spread}; {lengths['total']:,} {lengths['unit']} in all",
        f"  padding  {waste:.0%} of a padded batch of {PADDED_BATCH_ROWS} shuffled rows would be padding",
    ]


def _short(value: object) -> str:
    return repr(value[:30] + "..." if isinstance(value, str) and len(value) > 33 else value)


class _Problem:
    def __init__(self, piece: Piece, first_row: int) -> None:
        self.piece, self.first_row, self.rows = piece, first_row, 0


class _Column:
    def __init__(self, name: str, kind: pa.DataType) -> None:
        self.name, self.kind = name, kind
        self.lengths: Counter[int] = Counter()
        self.values: Counter[Any] | None = Counter()  # None once there are too many for labels
        self.extremes: list[float] = []

    def add(self, array: pa.Array) -> dict[str, np.ndarray]:
        """Counts the values, and returns the rows that have each problem."""
        problems = {}
        if pa.types.is_list(self.kind):
            self.lengths += _counts(pc.list_value_length(array))
            problems["empty list"] = np.flatnonzero(pc.equal(pc.list_value_length(array), 0).fill_null(False))
        elif self.kind == pa.string():
            self.lengths += _counts(pc.count_substring_regex(array, r"\S+"))
        rows = np.arange(len(array))
        nulls = [rows[np.asarray(array.is_null())]]
        while pa.types.is_list(array.type):
            rows, array = np.repeat(rows, list_lengths(array)), array.flatten()
            nulls.append(rows[np.asarray(array.is_null())])
        problems["null"] = np.unique(np.concatenate(nulls))
        if pa.types.is_floating(array.type):
            finite = np.asarray(pc.is_finite(array).fill_null(True))
            problems["NaN or infinity"], array = np.unique(rows[~finite]), array.filter(finite)
        if (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)) and array.null_count < len(array):
            seen = [*self.extremes, *pc.min_max(array).as_py().values()]
            self.extremes = [min(seen), max(seen)]
        if self.values is not None and any(is_kind(array.type) for is_kind in _COUNTED):
            is_few = pc.count_distinct(array).as_py() <= MAX_DISTINCT
            self.values += _counts(array) if is_few else Counter()
            if not is_few or len(self.values) > MAX_DISTINCT:
                self.values = None
        return problems

    def twin_labels(self) -> str | None:
        """Labels such as 'pos' and 'Pos ' are usually one class, typed twice."""
        if self.values is None or len(self.values) > TOP_VALUES or self.kind != pa.string():
            return None
        spellings: dict[str, str] = {}
        for value in self.values:
            if (other := spellings.setdefault(value.strip().casefold(), value)) != value:
                return f"{_short(other)} and {_short(value)} differ only in case or spaces"
        return None

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"name": self.name, "type": str(self.kind).replace("item: ", "")}
        is_list = pa.types.is_list(self.kind)
        if self.lengths and (is_list or max(self.lengths) > 2):
            report["lengths"] = _length_report(self.lengths) | {"unit": "steps" if is_list else "words"}
        if self.extremes:
            report["min"], report["max"] = self.extremes
        if self.values is None:
            report["distinct"] = None
        elif self.values:
            top = heapq.nlargest(TOP_VALUES, self.values.items(), key=lambda item: item[1])
            report |= {"distinct": len(self.values), "top_values": [list(item) for item in top]}
        return report


_COUNTED: list[Callable[[pa.DataType], bool]] = [
    pa.types.is_string,
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_floating,
]


def _counts(array: pa.Array) -> Counter[Any]:
    values, counts = pc.value_counts(array.drop_null()).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def _unequal_lengths(table: pa.Table) -> dict[tuple[str, str], np.ndarray]:
    lengths = {one.name: pc.list_value_length(table[one.name]) for one in table.schema if pa.types.is_list(one.type)}
    first, *others = lengths or [""]
    return {
        (name, f"length differs from {first}"): np.flatnonzero(
            pc.not_equal(lengths[name], lengths[first]).fill_null(False)
        )
        for name in others
    }


def _length_report(counts: Counter[int]) -> dict[str, Any]:
    lengths, rows = np.array(sorted(counts.items())).T
    total, share = int(lengths @ rows), np.cumsum(rows) / rows.sum()
    # A batch is as long as its longest row. This is the chance that rows drawn for it are all within each length.
    drawn = np.arange(min(PADDED_BATCH_ROWS, rows.sum()))
    within = (np.maximum(np.cumsum(rows)[:, None] - drawn, 0) / (rows.sum() - drawn)).prod(1)
    padded = float(lengths @ np.diff(within, prepend=0) * rows.sum())
    quantiles = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    return {name: int(lengths[np.searchsorted(share, level)]) for name, level in quantiles.items()} | {
        "mean": total / int(rows.sum()),
        "total": total,
        "padding_waste": max(0.0, 1 - total / padded) if padded else 0.0,
    }
