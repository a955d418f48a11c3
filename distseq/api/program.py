"""A task's model as a torch.export program on plain tensors, with the JSON that says how to feed it."""

from __future__ import annotations

import io
import warnings
from contextlib import redirect_stderr
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from distseq.data.fields import Field, Floats
from distseq.nn.tables import leaves, map_leaves, matched
from distseq.ragged import Ragged
from distseq.training.metrics import flat
from distseq.training.prediction import prediction_names
from distseq.training.task import Task

_NOT_FOR_SERVING = ("tokens", "per_row", "ignore", "unseen", "marker")


class Untraceable(Exception):
    """No program can stand in for this model."""


class OnTensors(torch.nn.Module):
    """Takes, for each input, its flat values and then its lengths from the outermost in."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.network = task, task.network

    def forward(self, *tensors: Tensor) -> dict[str, Any]:
        remaining = iter(tensors)

        def take(field: Field) -> Tensor | Ragged:
            value: Tensor | Ragged = next(remaining)
            for lengths in reversed([next(remaining) for _ in range(field.depth)]):
                value = Ragged(value, lengths)
            return value

        output = self.task.model(map_leaves(take, self.task.inputs))
        predicted = matched(self.task.targets, self.task.predictions(output), "the prediction")
        named = dict(zip(prediction_names(self.task), map(flat, predicted), strict=True))
        return named | {"scores": map_leaves(flat, output)}


def trace(task: Task) -> bytes:
    """The saved program, once it has agreed with the model on other shapes than the one it was traced with."""
    if task.streams or not task.aligned or any(getattr(field, "marker", None) for field in task.fields):
        raise Untraceable("only models that tag or classify have one")
    model, example = OnTensors(task).eval(), _batch(task, [3, 2, 4])
    try:
        # A failed trace prints pages of its graph.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), torch.no_grad():
            program = torch.export.export(model, example, dynamic_shapes=(tuple({0: Dim.DYNAMIC} for _ in example),))
            runnable = program.module()
            for lengths in [5, 0, 1, 9, 2], [1]:
                batch = _batch(task, lengths)
                found, wanted = runnable(*batch)["scores"], model(*batch)["scores"]
                torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3, equal_nan=True)
            return _saved(program)
    except Exception as error:  # a model may raise anything when its sizes are symbols
        first_line = str(error).strip().partition("\n")[0][:200]
        raise Untraceable(f"torch.export cannot trace the model ({type(error).__name__}: {first_line})") from None


def signature(task: Task) -> dict[str, Any]:
    def describe(field: Field) -> dict[str, Any]:
        settings = {name: value for name, value in asdict(field).items() if name not in _NOT_FOR_SERVING}
        return {"kind": type(field).__name__.lower(), "dtype": str(_dtype(task, field)).split(".")[1], **settings}

    outputs = dict(zip(prediction_names(task), map(describe, leaves(task.targets)), strict=True))
    return {"inputs": [describe(field) for field in leaves(task.inputs)], "outputs": outputs}


def _dtype(task: Task, field: Field) -> torch.dtype:
    is_double = any(weights.dtype == torch.float64 for weights in task.network.parameters())
    return torch.int64 if not isinstance(field, Floats) else torch.float64 if is_double else torch.float32


def _batch(task: Task, row_lengths: list[int]) -> tuple[Tensor, ...]:
    """Made-up rows, in which all inputs have the same lengths at each level."""
    fields, generator = leaves(task.inputs), torch.Generator().manual_seed(0)
    levels = [torch.tensor(row_lengths)]
    while len(levels) < max(field.depth for field in fields):
        levels.append(torch.arange(int(levels[-1].sum())) % 3 + 1)
    tensors = []
    for field in fields:
        steps = int(levels[field.depth - 1].sum()) if field.depth else len(row_lengths)
        if isinstance(field, Floats):
            values = torch.randn(steps, len(field), dtype=_dtype(task, field), generator=generator)
        else:
            values = torch.randint(len(field), (steps,), generator=generator)
        tensors += [values, *(lengths.clone() for lengths in levels[: field.depth])]  # shared ones would trace as one
    return tuple(tensors)


def _saved(program: ExportedProgram) -> bytes:
    program.example_inputs = None  # they would be stored as a pickle
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it quotes the user's paths and source
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()
