"""The actors of a trial. Tune's own actor is rank 0, and starts the other ranks in its placement group.

They outlive the trial, so only a sweep's first trials wait for processes to start and import torch.
"""

from __future__ import annotations

import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray._common.network_utils import build_address, find_free_port
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distseq.cluster.failures import Failure
from distseq.cluster.tune_ranks import Link, Meeting, Peer, Report, is_question, seat, work

REPORT_SECONDS = 1.0
# How long the other ranks may take to notice that rank 0 has ended.
STRAGGLER_SECONDS = 15


class TrialActor(tune.Trainable):
    """The loop runs in a thread, and each Tune step reports what it has said since the step before."""

    def setup(self, config: dict[str, Any]) -> None:
        self.peers: list[Any] = []
        self.thread = ThreadPoolExecutor(1)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.link, self.is_ready = Link(), False
        self.training: Future[Report] | None = None
        self.pending: list[Any] = []  # the peers' reports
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
        if not (is_done := self.training.done()):
            self._watch_peers()
        report = self.training.result() if is_done else Report()
        report.events = self.link.collect() + report.events
        report.is_question = any(map(is_question, report.events))
        return _result(report, done=is_done)

    def begin(self, pickled: bytes) -> None:
        if folder := self.config["loopback_folder"]:  # torch's TCP store would listen on every interface
            address = Path(folder, uuid.uuid4().hex).as_uri()
        else:
            address = f"tcp://{build_address(ray.util.get_node_ip_address(), find_free_port())}"
        meeting = Meeting(address, self.seats, self.config["cpus"])
        self.pending = [peer.work.remote(pickled, meeting, rank) for rank, peer in enumerate(self.peers, 1)]
        link, self.training = self.link, self.thread.submit(self._lead, pickled, meeting)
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
        peer = ray.remote(num_cpus=config["cpus"], num_gpus=int(config["use_gpu"]))(Peer)
        bundles = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(1, config["workers"]))
        self.peers = self.peers or [peer.options(scheduling_strategy=bundle).remote() for bundle in bundles]
        self.seats = [seat(), *ray.get([peer.seat.remote() for peer in self.peers])]

    def _dismiss_peers(self) -> None:
        peers, self.peers = self.peers, []
        for peer in peers:
            ray.kill(peer)

    def _watch_peers(self) -> None:
        """A peer that failed alone may leave the loop waiting in a collective. Ending its process breaks that."""
        ended, _ = ray.wait(self.pending, num_returns=len(self.pending), timeout=0) if self.pending else ([], [])
        with suppress(ray.exceptions.RayError):
            if any(isinstance(report.outcome, Failure) for report in ray.get(ended)):
                self._dismiss_peers()

    def _lead(self, pickled: bytes, meeting: Meeting) -> Report:
        reports = [work(pickled, meeting, 0, self.link)]
        for result in self.pending:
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
