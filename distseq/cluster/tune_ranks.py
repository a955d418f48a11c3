"""What every rank of a trial does. The peers import this module, and so are spared importing Tune."""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle

from distseq.cluster.failures import Failure
from distseq.cluster.mailbox import Echo
from distseq.group import Group, PeerLost
from distseq.training.engine import tune_process
from distseq.training.job import Event, Worker
from distseq.training.learner import PeerFailed


@dataclass
class Report:
    events: list[Event] = field(default_factory=list)
    is_question: bool = False  # the loop waits for the answer
    outcome: Any = None  # the function's result, or a Failure
    lost: str | None = None  # why a worker is gone


class Link:
    """Holds events until they are collected."""

    def __init__(self, most: int | None = None) -> None:
        self.events: deque[Event] = deque(maxlen=most)
        self.answers: SimpleQueue[None] = SimpleQueue()
        self.is_urgent = threading.Event()
        self.stop = False

    def send(self, event: Event) -> None:
        self.events.append(event)
        if is_question(event):
            self.is_urgent.set()
            self.answers.get()

    def stop_requested(self) -> bool:
        return self.stop

    def collect(self) -> list[Event]:
        return [self.events.popleft() for _ in range(len(self.events))]


def is_question(event: Event) -> bool:
    return event["kind"] == "record" and "valid" in event["record"]


@dataclass(frozen=True)
class Seat:
    node: str
    gpu: str | None


@dataclass(frozen=True)
class Meeting:
    address: str
    seats: list[Seat]
    cpus: int

    def device(self, rank: int) -> torch.device:
        mine = self.seats[rank]
        if mine.gpu is None:
            return torch.device("cpu")
        # NCCL's fast paths need each rank to see the GPUs of the others on its node.
        gpus = [str(other.gpu) for other in self.seats if other.node == mine.node]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        device = torch.device("cuda", gpus.index(mine.gpu))
        torch.cuda.set_device(device)
        return device


def seat() -> Seat:
    return Seat(ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None))


class Peer:
    def seat(self) -> Seat:
        return seat()

    def work(self, pickled: bytes, meeting: Meeting, rank: int) -> Report:
        link = Link(most=1000)
        report = work(pickled, meeting, rank, link)
        report.events = link.collect()
        return report


def work(pickled: bytes, meeting: Meeting, rank: int, link: Any) -> Report:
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
        warnings.showwarning = lambda message, *_: worker.warn(str(message))
        try:
            return Report(outcome=cloudpickle.loads(pickled)(worker))
        except PeerLost as error:
            return Report(lost=str(error))
        except PeerFailed:
            return Report()
        except (Exception, SystemExit) as error:
            return Report(outcome=Failure.of(error, f"the worker of rank {rank}"))
