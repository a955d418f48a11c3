"""The actors of a trial. Tune's own actor is rank 0, and starts the other ranks in its placement group.

They outlive the trial, so only a sweep's first trials wait for processes to start and import torch.
"""

from __future__ import annotations

import os
import threading
import uuid
import warnings
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle, tune
from ray._common.network_utils import build_address, find_free_port
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distseq.cluster.failures import Failure
from distseq.cluster.mailbox import Echo
from distseq.group import Group, PeerLost
from distseq.training.engine import tune_process
from distseq.training.job import Event, Worker
from distseq.training.learner import PeerFailed

REPORT_SECONDS = 1.0
# How long the other ranks may take to notice that rank 0 has ended.
STRAGGLER_SECONDS = 15


@dataclass
class Report:
    events: list[Event] = field(default_factory=list)
    is_question: bool = False  # the loop waits for the answer
    outcome: Any = None  # the function's result, or a Failure
    lost: str | None = None  # why a worker is gone


class _Link:
    """Holds events until they are collected."""

    def __init__(self, most: int | None = None) -> None:
        self.events: deque[Event] = deque(maxlen=most)
        self.answers: SimpleQueue[None] = SimpleQueue()
        self.is_urgent = threading.Event()
        self.stop = False

    def send(self, event: Event) -> None:
        self.events.append(event)
        if _is_question(event):
            self.is_urgent.set()
            self.answers.get()

    def stop_requested(self) -> bool:
        return self.stop

    def collect(self) -> list[Event]:
        return [self.events.popleft() for _ in range(len(self.events))]


def _is_question(event: Event) -> bool:
    return event["kind"] == "record" and "valid" in event["record"]


class TrialActor(tune.Trainable):
    """The loop runs in a thread, and each Tune step reports what it has said since the step before."""

    def setup(self, config: dict[str, Any]) -> None:
        self.peers: list[Any] = []
        self.thread = ThreadPoolExecutor(1)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.link, self.is_ready = _Link(), False
        self.training: Future[Report] | None = None
        return True

    def step(self) -> dict[str, Any]:
        if self.training is None:
            if self.is_ready:  # the driver had no work left
                return _result(Report(), done=True)
            self._gather_peers()
            self.is_ready = True
            return _result(Report(), done=False)
        self.link.is_urgent.wait(REPORT_SECONDS)
        self.link.is_urgent.clear()
        is_done = self.training.done()
        report = self.training.result() if is_done else Report()
        report.events = self.link.collect() + report.events
        report.is_question = any(map(_is_question, report.events))
        return _result(report, done=is_done)

    def begin(self, pickled: bytes) -> None:
        link, self.training = self.link, self.thread.submit(self._lead, pickled)
        self.training.add_done_callback(lambda _: link.is_urgent.set())

    def answer(self, stop: bool, to_question: bool) -> None:
        self.link.stop = stop
        if to_question:
            self.link.answers.put(None)

    def cleanup(self) -> None:
        self.answer(stop=True, to_question=True)
        self._dismiss_peers()

    def _gather_peers(self) -> None:
        config, group = self.config, ray.util.get_current_placement_group()
        peer = ray.remote(num_cpus=config["cpus"], num_gpus=int(config["use_gpu"]))(_Peer)
        bundles = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(1, config["workers"]))
        self.peers = self.peers or [peer.options(scheduling_strategy=bundle).remote() for bundle in bundles]
        self.seats = [_seat(), *ray.get([peer.seat.remote() for peer in self.peers])]

    def _dismiss_peers(self) -> None:
        while self.peers:
            ray.kill(self.peers.pop())

    def _lead(self, pickled: bytes) -> Report:
        if folder := self.config["loopback_folder"]:  # torch's TCP store would listen on every interface
            address = Path(folder, uuid.uuid4().hex).as_uri()
        else:
            address = f"tcp://{build_address(ray.util.get_node_ip_address(), find_free_port())}"
        meeting = _Meeting(address, self.seats, self.config["cpus"])
        pending = [peer.work.remote(pickled, meeting, rank) for rank, peer in enumerate(self.peers, 1)]
        reports = [_work(pickled, meeting, 0, self.link)]
        for result in pending:
            try:
                reports.append(ray.get(result, timeout=STRAGGLER_SECONDS))
            except ray.exceptions.RayError as error:
                reports.append(Report(lost=str(error)))
                self._dismiss_peers()
        events = [event for report in reports for event in report.events]
        # A fault on one rank looks like a lost peer to the others.
        cause = next((report for report in reports if isinstance(report.outcome, Failure)), reports[0])
        lost = cause.outcome is None and next((report.lost for report in reversed(reports) if report.lost), "unknown")
        return Report(events, outcome=cause.outcome, lost=lost or None)


def _result(report: Report, *, done: bool) -> dict[str, Any]:
    return {"report": cloudpickle.dumps(report), "done": done}


@dataclass(frozen=True)
class _Seat:
    node: str
    gpu: str | None


@dataclass(frozen=True)
class _Meeting:
    address: str
    seats: list[_Seat]
    cpus: int

    def device(self, rank: int) -> torch.device:
        mine = self.seats[rank]
        if mine.gpu is None:
            return torch.device("cpu")
        # NCCL's fast paths need each rank to see the GPUs of the others on its node.
        gpus = [str(seat.gpu) for seat in self.seats if seat.node == mine.node]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        device = torch.device("cuda", gpus.index(mine.gpu))
        torch.cuda.set_device(device)
        return device


def _seat() -> _Seat:
    return _Seat(ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None))


class _Peer:
    def seat(self) -> _Seat:
        return _seat()

    def work(self, pickled: bytes, meeting: _Meeting, rank: int) -> Report:
        link = _Link(most=1000)
        report = _work(pickled, meeting, rank, link)
        report.events = link.collect()
        return report


def _work(pickled: bytes, meeting: _Meeting, rank: int, link: Any) -> Report:
    """Each trial has a process group of its own. Closing it releases the ranks that wait for one that failed."""
    tune_process(meeting.cpus)
    with ExitStack() as cleanup:
        cleanup.enter_context(redirect_stdout(Echo(link, "stdout", rank)))
        cleanup.enter_context(redirect_stderr(Echo(link, "stderr", rank)))
        cleanup.enter_context(warnings.catch_warnings())
        device = meeting.device(rank)
        if len(meeting.seats) > 1:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, meeting.address, world_size=len(meeting.seats), rank=rank)
            cleanup.callback(dist.destroy_process_group)
        worker = Worker(Group.current(), device, link)
        warnings.showwarning = lambda message, *_: worker.warn(str(message))  # type: ignore[assignment]
        try:
            return Report(outcome=cloudpickle.loads(pickled)(worker))
        except PeerLost as error:
            return Report(lost=str(error))
        except PeerFailed:
            return Report()
        except (Exception, SystemExit) as error:
            return Report(outcome=Failure.of(error, f"the worker of rank {rank}"))
