"""How long a user waits for help and for the first step, and what checkpoints and logs cost. Caches are warm."""

import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from timing import ROOT, Row, private_environment

import distseq
from distseq.training.journal import Journal
from distseq.training.loop import Loop
from distseq.training.tensorboard import MirroredLog

# Each script writes the time at which it got there to the file named by its first argument.
ARRIVE = "open(PATH, 'w').write(str(time.time()))"
IMPORT_TORCH = f"import torch; {ARRIVE}"
DISTSEQ = f"""
import distseq
def arrive(record, model): {ARRIVE}
distseq.main("tagger", callbacks=[arrive], max_steps=1, log_every=1, quiet=True)
"""
BARE_TRAINER = f"""
import torch, ray.train.torch
def step():
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    if ray.train.get_context().get_world_rank() == 0: {ARRIVE}
run = ray.train.RunConfig(storage_path=PATH + "-ray")
ray.train.torch.TorchTrainer(step, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run).fit()
"""


def seconds_to_arrive(script: str, environment: dict[str, str], *flags: object) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        clock = Path(scratch, "clock")
        command = [
            sys.executable,
            "-c",
            f"import time; PATH = {str(clock)!r}\n{script}",
            f"--run={scratch}/run",
            *flags,
        ]
        started = time.time()
        subprocess.run(list(map(str, command)), env=environment, check=True, capture_output=True)
        return float(clock.read_text()) - started


def seconds_for_help() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "distseq", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def medians(rounds: int, *sides: Callable[[], float]) -> list[float]:
    """Interleaved, after one round to warm up."""
    times = [[side() for side in sides] for _ in range(rounds + 1)]
    return list(map(statistics.median, zip(*times[1:], strict=True)))


def recording_share(data: Path) -> float:
    """The processor time that checkpoints and logs take on any thread, over the time of a run of three epochs."""
    spent = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments, **options)
            spent.append(time.thread_time() - started)
            return result

        return call

    task = runpy.run_path(str(ROOT / "jobs/ewt_tagger.py"))["task"]
    methods = [(Loop, "_save"), (Loop, "_record"), (Loop, "_tell"), (Journal, "_write"), (MirroredLog, "_write")]
    with tempfile.TemporaryDirectory() as run, ExitStack() as patches:
        for owner, name in methods:  # where one calls another the time counts twice, so the share is an upper bound
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        started = time.perf_counter()
        distseq.train(task, train=data / "ud_english_ewt/en_ewt-ud-train.conllu", run=run, workers=0, epochs=3)
        return sum(spent) / (time.perf_counter() - started)


def rows(data: Path) -> Iterator[Row]:
    [seconds] = medians(5, seconds_for_help)
    yield Row("`distseq --help`", "0.3 s", 0.3 / seconds, 1, f"{seconds:.2f} s")
    file = data / "ud_english_ewt/en_ewt-ud-train.conllu"
    with private_environment() as environment:
        cases = [(0, "`import torch`", IMPORT_TORCH, 1 / 2, 7), (2, "a bare TorchTrainer", BARE_TRAINER, 1 / 0.75, 2)]
        for workers, against, script, floor, rounds in cases:
            start = partial(seconds_to_arrive, DISTSEQ, environment, f"--train={file}", f"--workers={workers}")
            ours, theirs = medians(rounds, start, partial(seconds_to_arrive, script, environment))
            name = f"First step of the tagger, `--workers {workers}`"
            yield Row(name, f"{against}: {theirs:.2f} s", theirs / ours, floor, f"{ours:.2f} s")
    share = recording_share(data)
    yield Row("Checkpoints and logs", "2% of a run", 0.02 / share, 1, f"{share:.1%}")
