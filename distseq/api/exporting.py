"""Writes a trained model to a folder of its own."""

from __future__ import annotations

import json
import os
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distseq.api.model import load
from distseq.api.program import Untraceable, signature, trace
from distseq.api.task_functions import TaskSpec
from distseq.errors import InputError
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoint, Checkpoints, Progress
from distseq.training.run_folder import MODEL, SETTINGS
from distseq.training.tensor_files import read_record, write_record

PROGRAM, SIGNATURE = "program.pt2", "program.json"
# What loading needs. The rest of run.json says where the training data was, and how to resume.
_KEPT = ("task_options", "options", "reading", "versions")


def export(
    run: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str],
    task: TaskSpec | None = None,
    checkpoint: str | int = "best",
    program: bool = True,
) -> dict[str, Any]:
    """Writes a new folder that `load`, `evaluate` and `predict` take in place of the run, and says what it holds.

    With `program` it also holds a torch.export program, unless the model cannot be traced: then `no_program` says why.
    """
    folder = Location.of(output)
    _check_free(folder)
    model, stored = load(run, task=task, checkpoint=checkpoint), read_record(Location.of(run) / MODEL)
    written = {"output": str(folder), "step": model.step, "needs_task": "task" not in stored, "program": None}
    files = {}
    if program:
        try:
            files = {PROGRAM: trace(model.task), SIGNATURE: json.dumps(signature(model.task)).encode()}
            written["program"] = str(folder / PROGRAM)
        except Untraceable as reason:
            written["no_program"] = str(reason)
            warnings.warn(f"{folder} gets the model but no {PROGRAM}: {reason}", stacklevel=2)
    settings = {name: model.settings[name] for name in _KEPT}
    with _whole(folder) as draft:
        for name, content in files.items():
            (draft / name).write(content)
        weights = Checkpoint.take(Progress(step=model.step), model=model.task.network.state_dict())
        weights.write(Checkpoints(draft, warnings.warn).path(model.step))
        write_record(draft / MODEL, stored)
        task_name = posixpath.basename(model.settings["task"])
        write_record(draft / SETTINGS, {"task": task_name, "exported": True, **settings}, indent=1)
    return written


def _check_free(folder: Location) -> None:
    if folder.info().is_file or folder.children():
        raise InputError(f"{folder} already exists, and was left as it is; export to a new or empty folder")


@contextmanager
def _whole(folder: Location) -> Iterator[Location]:
    """Where to write. An object store cannot rename a folder, so there run.json, written last, marks a whole one."""
    _check_free(folder)  # again, since tracing takes a while
    if folder.is_local:
        with folder.at(os.path.realpath(folder.path)).replacing() as draft:  # a rename never replaces a filled folder
            yield draft
        return
    try:
        yield folder
    except BaseException:
        folder.delete()
        raise
