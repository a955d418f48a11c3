"""Padding-free training on variable-length and nested sequences."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distseq import nn as nn
    from distseq.api.debugging import prepare as prepare
    from distseq.api.debugging import replay as replay
    from distseq.api.exporting import export as export
    from distseq.api.generation import generate as generate
    from distseq.api.inspection import inspect as inspect
    from distseq.api.model import Model as Model
    from distseq.api.model import load as load
    from distseq.api.scoring import evaluate as evaluate
    from distseq.api.scoring import predict as predict
    from distseq.api.sweeping import Choice as Choice
    from distseq.api.sweeping import Grid as Grid
    from distseq.api.sweeping import LogUniform as LogUniform
    from distseq.api.sweeping import Uniform as Uniform
    from distseq.api.sweeping import sweep as sweep
    from distseq.api.training import train as train
    from distseq.cli.script import main as main
    from distseq.data.columns import Columns as Columns
    from distseq.data.fields import Field as Field
    from distseq.data.fields import Floats as Floats
    from distseq.data.fields import Ids as Ids
    from distseq.data.fields import Labels as Labels
    from distseq.data.fields import Tokens as Tokens
    from distseq.errors import InputError as InputError
    from distseq.errors import TrainingError as TrainingError
    from distseq.options import AtLeast as AtLeast
    from distseq.ragged import Ragged as Ragged
    from distseq.reporting.page import report as report
    from distseq.training.metrics import Accuracy as Accuracy
    from distseq.training.metrics import ErrorRate as ErrorRate
    from distseq.training.metrics import ImpossibleRows as ImpossibleRows
    from distseq.training.metrics import Mean as Mean
    from distseq.training.metrics import MeanError as MeanError
    from distseq.training.metrics import Metric as Metric
    from distseq.training.metrics import Perplexity as Perplexity
    from distseq.training.metrics import SpanF1 as SpanF1
    from distseq.training.schedules import Horizon as Horizon
    from distseq.training.schedules import linear_decay as linear_decay
    from distseq.training.task import Task as Task

__version__ = "0.1.0"

# The public names, by module. They load on first use, so that `distseq --help` does not wait for torch.
_PUBLIC = {
    "api.debugging": ["prepare", "replay"],
    "api.exporting": ["export"],
    "api.generation": ["generate"],
    "api.inspection": ["inspect"],
    "api.sweeping": ["Choice", "Grid", "LogUniform", "Uniform", "sweep"],
    "api.model": ["Model", "load"],
    "api.scoring": ["evaluate", "predict"],
    "api.training": ["train"],
    "cli.script": ["main"],
    "data.columns": ["Columns"],
    "data.fields": ["Field", "Floats", "Ids", "Labels", "Tokens"],
    "errors": ["InputError", "TrainingError"],
    "options": ["AtLeast"],
    "ragged": ["Ragged"],
    "reporting.page": ["report"],
    "training.metrics": [
        "Accuracy",
        "ErrorRate",
        "ImpossibleRows",
        "Mean",
        "MeanError",
        "Metric",
        "Perplexity",
        "SpanF1",
    ],
    "training.schedules": ["Horizon", "linear_decay"],
    "training.task": ["Task"],
}

if not TYPE_CHECKING:
    __all__ = ["nn", *(name for names in _PUBLIC.values() for name in names)]

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> Any:
        if name == "nn":
            return import_module("distseq.nn")
        for module, names in _PUBLIC.items():
            if name in names:
                return getattr(import_module(f"distseq.{module}"), name)
        raise AttributeError(f"module 'distseq' has no attribute {name!r}")
