"""A run's JSON-lines logs."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from distseq.storage import Location
from distseq.strict_json import to_json

METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"


class Log:
    """Opening it drops what was written after step `resumed_at`, so that every step stands once."""

    def __init__(self, file: Location, *, resumed_at: int) -> None:
        self.file = file
        self._lines = [to_json(record) + "\n" for record in read_log(file) if step_of(record) <= resumed_at]
        file.write("".join(self._lines).encode())
        if file.is_local:
            self._lines.clear()

    def add(self, record: dict[str, Any]) -> None:
        if self.file.is_local:
            with Path(self.file.path).open("a") as file:
                file.write(to_json(record) + "\n")
        else:
            self._lines.append(to_json(record) + "\n")

    def sync(self) -> None:
        """Makes the records so far durable. An object store cannot append, so it gets the whole log again."""
        if self.file.is_local:
            with Path(self.file.path).open("a") as file:
                os.fsync(file.fileno())
        else:
            self.file.write("".join(self._lines).encode())


def read_log(file: Location) -> list[dict[str, Any]]:
    records = []
    for line in file.read().splitlines() if file.exists() else ():
        with suppress(ValueError):  # a kill can cut the last line short
            records.append(json.loads(line))
    return records


def step_of(record: dict[str, Any]) -> int:
    return int(record["step"] if "step" in record else record["after_step"])
