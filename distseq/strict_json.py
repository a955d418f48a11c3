"""JSON that every parser accepts."""

import json
import math
from typing import Any


def to_json(value: Any) -> str:
    """NaN and infinity become null."""
    return json.dumps(finite(value))


def finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
