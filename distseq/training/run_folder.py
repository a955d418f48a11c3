"""A run's settings on disk, and the check that a resume is the same run."""

from __future__ import annotations

import json
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

import distseq
from distseq.errors import InputError
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoints
from distseq.training.description import describe_task, outline
from distseq.training.job import Job
from distseq.training.learner import make_optimizer
from distseq.training.logs import METRICS, TIMINGS
from distseq.training.schedules import Horizon
from distseq.training.tensor_files import checksum, read_record, write_record

SETTINGS, MODEL = "run.json", "model.json"
# The options that decide the weights. The others may change when a run is resumed.
_FIXED = ("seed", "batch_tokens", "learning_rate", "clip_norm", "precision")


def identity_of(job: Job, *, task_options: dict[str, Any], digests: dict[str, str | None]) -> dict[str, dict[str, Any]]:
    """What must not change in the life of a run, in sections whose entries can be named to the user."""
    task = job.task
    optimizer = make_optimizer(task, job.options)
    settings = {name: repr(value) for name, value in optimizer.param_groups[0].items() if name != "params"}
    for speed_only in ("fused", "foreach", "capturable"):
        settings.pop(speed_only, None)
    scheduler = task.schedule and task.schedule(optimizer, Horizon(job.options.epochs, 1000))
    fields = [json.dumps(asdict(field)).encode() for field in task.fields]
    identity = {
        "option": {name: getattr(job.options, name) for name in _FIXED} | {"monitor": job.monitor} | task_options,
        "data": {name: digest and digest[:12] for name, digest in digests.items()},
        "task": {
            "columns": [list(field.columns) for field in task.fields],
            "encoding of the columns": checksum(b"".join(fields))[:12],
            "streams": task.streams,
            "criterion": getattr(task.criterion, "__name__", type(task.criterion).__name__),
            "optimizer": type(optimizer).__name__,
            "schedule": scheduler and type(scheduler).__name__,
        },
        "optimizer setting": settings,
        "module": outline(task.network),
    }
    return dict(json.loads(json.dumps(identity, default=repr)))


def check_same(run: Location, identity: dict[str, dict[str, Any]]) -> None:
    """A run that has no checkpoint yet has nothing to lose, so it may change."""
    if not (run / SETTINGS).exists():
        if foreign := [
            child.name for child in run.children() if child.name in (MODEL, METRICS, TIMINGS, "checkpoints")
        ]:
            raise InputError(
                f"{run} holds {foreign[0]} but no {SETTINGS}, so it is not a distseq run; choose another folder"
            )
        return
    if read_settings(run).get("exported"):
        raise InputError(f"{run} is an export, which cannot be trained further; choose another folder")
    if not Checkpoints(run, print).steps():
        return
    differences = []
    for section, before in read_settings(run)["identity"].items():
        now = identity[section]
        # Releases of torch and distseq add and drop settings, so only the layers themselves must be on both sides.
        names = [
            name
            for name in before | now
            if (name in before and name in now) or (section == "module" and ":" not in name)
        ]
        differences += [
            f"{section} {name}: was {before.get(name, 'absent')}, now {now.get(name, 'absent')}"
            for name in names
            if before.get(name) != now.get(name)
        ]
    if differences:
        listed = "".join(f"\n  {line}" for line in differences[:6]) + "\n  ..." * (len(differences) > 6)
        raise InputError(
            f"{run} holds a different run, which was left as it is. Choose another folder, or undo:{listed}"
        )


def read_settings(run: Location) -> dict[str, Any]:
    if not (run / SETTINGS).exists():
        if (run / "best" / SETTINGS).exists():
            raise InputError(f"{run} is not a run, but holds one; for the winner of a sweep, pass {run / 'best'}")
        raise InputError(f"{run} is not a distseq run: it has no {SETTINGS}")
    return read_record(run / SETTINGS)


def write_settings(job: Job, *, answers: dict[str, Any], **settings: Any) -> None:
    versions = {"distseq": distseq.__version__, "torch": str(torch.__version__), "pyarrow": version("pyarrow")}
    record = {"options": asdict(job.options), "versions": versions | {"python": platform.python_version()}} | settings
    write_record(job.run / SETTINGS, json.loads(json.dumps(record, default=repr)), indent=1)
    model = describe_task(job.task)
    write_record(job.run / MODEL, model | {"answers": answers})
