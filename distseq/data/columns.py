"""The training data as a task function sees it: ask for a column, get a fitted field."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.cache import cache_key, recall, remember
from distseq.data.corpus import Corpus
from distseq.data.fields import END, IGNORED, UNKNOWN, Field, Floats, Ids, Labels, Split, Tokens
from distseq.data.statistics import gather_statistics, gather_transitions
from distseq.errors import InputError
from distseq.ragged.arrow import is_list

F = TypeVar("F", bound=Field)
Kind = Literal["text", "integer", "float", "boolean", "other"]
_VALUE_TYPES = {"integer": "int64", "float": "double", "boolean": "bool"}
_TESTS: dict[Kind, tuple[Callable[[pa.DataType], bool], ...]] = {
    "text": (pa.types.is_string, pa.types.is_large_string),
    "integer": (pa.types.is_integer,),
    "float": (pa.types.is_floating, pa.types.is_decimal),
    "boolean": (pa.types.is_boolean,),
}


class Columns:
    """Every answer is kept in `answers`, which a run stores, so the task can be rebuilt without the data."""

    def __init__(self, corpus: Corpus | None, answers: dict[str, Any] | None = None) -> None:
        self._corpus = corpus
        self.answers = dict(answers or {})

    @property
    def names(self) -> list[str]:
        return list(self._answer(["names"], lambda corpus: corpus.source.schema.names))

    @property
    def usual(self) -> tuple[str | None, str | None]:
        """The input and target columns that the file format implies, if any."""
        first, second = self._answer(["usual"], lambda corpus: corpus.source.default_columns())
        return first, second

    def kind(self, column: str) -> Kind:
        """What the column's innermost values are."""
        kind: Kind = self._type(column)[0]
        return kind

    def depth(self, column: str) -> int:
        """How many levels of lists the column has."""
        return int(self._type(column)[1])

    def tokens(
        self,
        column: str,
        *,
        split: Split = None,
        lowercase: bool = False,
        min_count: int = 1,
        max_size: int | None = None,
        end: bool = False,
        per_row: bool = False,
    ) -> Tokens:
        """Ids by falling frequency, 0 for the unknown. `split` cuts each text up; `end` closes each row with <eos>."""
        draft = Tokens(
            columns=(column,),
            value_type=self._value_type(column, split),
            split=split,
            lowercase=lowercase,
            marker="end" if end else None,
            per_row=per_row,
        )

        def fit(corpus: Corpus) -> dict[str, Any]:
            found = gather_statistics(draft, corpus)
            if end and not found.depth:
                raise InputError(f"{corpus.source.name}, column {column!r}: end=True needs lists of tokens, or split=")
            assert found.counts is not None
            frequent = found.counts.filter(pc.field("counts") >= min_count)
            ranked = frequent.sort_by([("counts", "descending"), ("values", "ascending")])["values"].to_pylist()
            reserved = [UNKNOWN, END] if end else [UNKNOWN]
            vocabulary = list(dict.fromkeys(reserved + ranked))[: max_size and max(max_size, len(reserved))]
            return {"depth": found.depth, "tokens": found.values + end * found.lists, "vocabulary": vocabulary}

        return self._fitted(draft, ["tokens", column, split, lowercase, min_count, max_size, end, per_row], fit)

    def characters(self, column: str, *, lowercase: bool = False) -> Tokens:
        """The characters of each text, one level deeper than the column."""
        return self.tokens(column, split="characters", lowercase=lowercase)

    def labels(self, column: str, *, split: Split = None, ignore: object = None, per_row: bool = False) -> Labels:
        """Classes in sorted order. `ignore` (for integers, -100) marks steps that count in no loss or metric."""
        if ignore is None and self.kind(column) == "integer":
            ignore = IGNORED
        draft = Labels(
            columns=(column,),
            value_type=self._value_type(column, split),
            split=split,
            ignore=None if ignore is None else pa.scalar(ignore).cast(pa.string()).as_py(),
            per_row=per_row,
        )

        def fit(corpus: Corpus) -> dict[str, Any]:
            found = gather_statistics(draft, corpus)
            assert found.counts is not None
            names = set(found.counts["values"].to_pylist()) - {draft.ignore}
            if not names:
                raise InputError(f"{corpus.source.name}, column {column!r}: there are no labels")
            vocabulary = sorted(names, key=float if draft.value_type in ("int64", "double") else str)
            return {"depth": found.depth, "tokens": found.values, "vocabulary": vocabulary}

        return self._fitted(draft, ["labels", column, split, draft.ignore, per_row], fit)

    def transitions(self, labels: Labels) -> list[list[int]]:
        """The pairs of ids that follow each other in the data; `len(labels)` stands for a row's start and end."""
        question = ["transitions", labels.columns, labels.split, labels.ignore]
        return list(self._answer(question, lambda corpus: gather_transitions(labels, corpus)))

    def ids(self, column: str, *, size: int | None = None) -> Ids:
        """Whole numbers as they are. `size` defaults to one more than the largest in training."""
        draft = Ids(columns=(column,)) if size is None else Ids(columns=(column,), size=size)

        def fit(corpus: Corpus) -> dict[str, Any]:
            found = gather_statistics(draft, corpus)
            assert found.counts is not None
            largest = max(pc.max(found.counts["values"]).as_py() or 0, 0)
            return {"depth": found.depth, "tokens": found.values, "size": size or largest + 1}

        return self._fitted(draft, ["ids", column, size], fit)

    def floats(
        self, columns: str | Sequence[str], *, scale: bool = True, vectors: bool | None = None, per_row: bool = False
    ) -> Floats:
        """Features scaled to mean 0 and deviation 1 over the training data.

        With `vectors`, the innermost lists are feature vectors and not steps: the default for lists of lists.
        """
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        widths = [
            self._width(name) if (self.depth(name) > 1 if vectors is None else vectors) else None for name in names
        ]
        draft = Floats(columns=names, widths=tuple(widths), per_row=per_row)

        def fit(corpus: Corpus) -> dict[str, Any]:
            depth = 0 if per_row else self.depth(names[0]) - (widths[0] is not None)
            found = gather_statistics(replace(draft, depth=depth), corpus)
            assert found.mean is not None and found.squares is not None
            deviation = np.sqrt(found.squares / max(found.values, 1))
            varies = scale & (deviation > 1e-12 * abs(found.mean))
            mean, spread = found.mean * scale, np.where(varies, deviation, 1.0)
            return {"depth": depth, "tokens": found.values, "mean": mean.tolist(), "scale": spread.tolist()}

        return self._fitted(draft, ["floats", names, scale, widths, per_row], fit)

    def _value_type(self, column: str, split: Split) -> Any:
        return "string" if split else _VALUE_TYPES.get(self.kind(column), "string")

    def _type(self, column: str) -> Any:
        def look(corpus: Corpus) -> tuple[Kind, int]:
            kind, depth = corpus.source.schema.field(corpus.source.column(column)).type, 0
            while is_list(kind):
                kind, depth = kind.value_type, depth + 1
            return next((name for name, tests in _TESTS.items() if any(test(kind) for test in tests)), "other"), depth

        return self._answer(["type", column], look)

    def _width(self, column: str) -> int:
        def look(corpus: Corpus) -> int:
            for piece in corpus.source.pieces:
                for table in piece.tables([corpus.source.column(column)]):
                    lists = table.column(0)
                    while is_list(lists.type) and is_list(lists.type.value_type):
                        lists = pc.list_flatten(lists)
                    if is_list(lists.type) and len(widths := pc.list_value_length(lists).drop_null()):
                        return int(pc.mode(widths)[0]["mode"].as_py())
            raise InputError(f"{corpus.source.name}, column {column!r}: there are no vectors")

        return int(self._answer(["width", column], look))

    def _fitted(self, draft: F, question: list[Any], fit: Callable[[Corpus], dict[str, Any]]) -> F:
        def cached_fit(corpus: Corpus) -> Any:
            file = corpus.cache / "fields" / f"{cache_key(corpus.digest, question)}.json"
            if (learned := recall(file)) is None:
                remember(file, learned := fit(corpus))
            return learned

        learned = self._answer(question, cached_fit)
        attributes: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in learned.items()}
        return replace(draft, **attributes)

    def _answer(self, question: list[Any], look: Callable[[Corpus], Any]) -> Any:
        key = json.dumps(question)
        if key not in self.answers:
            if self._corpus is None:
                raise InputError(f"the task asks for {key}, which it did not when the run was trained")
            self.answers[key] = look(self._corpus)
        return self.answers[key]


def with_unseen(field: F, corpus: Corpus) -> F:
    """A label field that also has ids for the labels that only this evaluation data holds."""
    if not isinstance(field, Labels):
        return field
    counts = gather_statistics(field, corpus).counts
    assert counts is not None
    return replace(field, unseen=tuple(sorted(set(counts["values"].to_pylist()) - {*field.vocabulary, field.ignore})))
