"""Chooses between this process and Ray."""

from contextlib import closing
from dataclasses import replace

import torch

from distseq.cluster.discovery import check_outlives_job, has_cluster
from distseq.options import Resources
from distseq.storage import Location
from distseq.training.engine import Engine


def open_engine(resources: Resources, run: Location) -> closing[Engine]:
    if resources.workers is None and not has_cluster():
        gpus = 0 if resources.device == "cpu" else torch.cuda.device_count()
        resources = replace(resources, workers=gpus if gpus > 1 else 0)
    if resources.workers == 0:
        engine = Engine(resources)
    else:
        from distseq.cluster.engine import RayEngine  # only now, because workers=0 must not import Ray

        engine = RayEngine(resources, run)
    check_outlives_job(engine.cache, "--cache")
    return closing(engine)
