"""Runs the loop on real processes over Gloo. They fork from a warm server, which is far quicker than starting Ray."""

import multiprocessing
import os
import sys
import tempfile
from functools import partial

import cloudpickle
import torch
import torch.distributed as dist

from distseq.api.setup import Arguments, set_up
from distseq.group import Group
from distseq.storage import Location
from distseq.training.engine import Engine
from distseq.training.job import Worker
from distseq.training.loop import train_loop
from distseq.training.run_folder import check_same, write_settings

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch._dynamo", "numba", "distseq.api.training", "distseq.nn"])


class Events(list):
    send = list.append

    def stop_requested(self):
        return False


def on_ranks(size, function):
    """For each rank, the result or exception of `function(worker)` and the events it sent."""
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, f"file://{folder}/meeting", cloudpickle.dumps(function), results)
        processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            found = dict(results.get(timeout=240) for _ in processes)
        finally:
            for process in processes:
                process.kill()
    return [cloudpickle.loads(found[rank]) for rank in range(size)]


def _rank(rank, size, meeting, function, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
    events = Events()
    try:
        result = cloudpickle.loads(function)(Worker(Group.current(), torch.device("cpu"), events))
    except Exception as error:
        result = error
    results.put((rank, cloudpickle.dumps((result, list(events)))))


def make_job(task, *, train, run, valid=None, callbacks=(), **options):
    arguments, folder = Arguments.of(task, options), Location.of(run)
    setup = set_up(arguments, train, valid, folder, Engine(arguments.resources), callbacks)
    check_same(folder, setup.settings["identity"])
    write_settings(setup.job, answers=setup.answers, **setup.settings)
    return setup.job


def train_on(size, task, **arguments):
    """Returns why the run stopped, which all ranks must agree on, and rank 0's warnings."""
    outcomes = on_ranks(size, partial(train_loop, make_job(task, **arguments)))
    for result, _ in outcomes:
        if isinstance(result, Exception):
            raise result
    [(reason, _)] = {(reason, progress.step) for (reason, progress), _ in outcomes}
    return reason, [event["text"] for event in outcomes[0][1] if event["kind"] == "warning"]
