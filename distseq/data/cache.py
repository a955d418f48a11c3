"""Keys and small records of the cache. Whatever is missing or damaged there is made again."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from distseq.storage import Location

# Part of every key. Raise it when a change makes the same file and fields encode differently.
ENCODING_VERSION = 1


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([ENCODING_VERSION, *parts], sort_keys=True).encode()).hexdigest()[:32]


def remember(file: Location, value: Any) -> None:
    file.write(json.dumps({"checksum": cache_key(value), "value": value}).encode())


def recall(file: Location) -> Any:
    """What `remember` wrote, or None."""
    try:
        record = json.loads(file.read())
        return record["value"] if record["checksum"] == cache_key(record["value"]) else None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
