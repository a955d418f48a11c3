"""An exception on a worker, as a value. Ray would retry it if raised, and bury it in tracebacks of its own."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from distseq.errors import InputError, TrainingError

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    error: InputError | TrainingError

    @staticmethod
    def of(error: BaseException, where: str) -> Failure:
        if isinstance(error, InputError | TrainingError):
            return Failure((InputError if isinstance(error, InputError) else TrainingError)(str(error)))
        return Failure(TrainingError(f"{where} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"))


def caught(where: str, function: Callable[..., T], *args: Any) -> T | Failure:
    try:
        return function(*args)
    except Exception as error:
        return Failure.of(error, where)


def unwrapped(result: T | Failure) -> T:
    if isinstance(result, Failure):
        raise result.error
    return result
