"""Describes a data set before any training."""

from __future__ import annotations

from typing import Any

from distseq.api.reading import open_corpus
from distseq.data.inspection import inspect_source
from distseq.options import Resources, sort_options
from distseq.read_options import ReadOptions
from distseq.training.engine import Engine


def inspect(data: Any, **read_options: Any) -> dict[str, Any]:
    """The data's columns with their types, lengths, commonest values and padding waste, and its problems."""
    [reading] = sort_options(read_options, ReadOptions)
    return inspect_source(open_corpus(data, ReadOptions(**reading), Engine(Resources())).source)
