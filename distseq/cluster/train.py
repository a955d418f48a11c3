"""Runs a function on the ranks of a Ray Train worker group, and replaces workers that die."""

from __future__ import annotations

import logging
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, redirect_stderr, redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ray
import ray.train
import torch
from ray import cloudpickle
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distseq.cluster.capacity import GRACE_SECONDS, Request
from distseq.cluster.controller import FixedCluster, Introduction, LoopbackConfig, NoDatasets
from distseq.cluster.failures import Failure
from distseq.cluster.mailbox import POLL_SECONDS, Echo, Mailbox, Sender
from distseq.cluster.session import environment, is_embedded
from distseq.errors import InputError, TrainingError
from distseq.group import Group, PeerLost
from distseq.storage import Location
from distseq.training.engine import tune_process
from distseq.training.job import Worker
from distseq.training.learner import PeerFailed

T = TypeVar("T")


def launch(function: Callable[[Any], T], link: Any, request: Request, scratch: Location, max_restarts: int) -> T:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
    # Ray Train's records go to a new folder each time. Resuming is the loop's job, so they are never read again.
    records = scratch / "ray" / uuid.uuid4().hex
    with TemporaryDirectory(prefix="distseq-") as rendezvous, environment({"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}):
        backend = "cpu:gloo,cuda:nccl" if request.use_gpu else "gloo"
        trainer = _Trainer(
            _work,
            # Pickled by hand, so that only the workers unpickle it, where an import error can be reported.
            train_loop_config={
                "function": [ray.put(cloudpickle.dumps(function))],
                "mailbox": mailbox,
                "cpus": request.cpus,
            },
            torch_config=LoopbackConfig(backend, rendezvous) if is_embedded() else TorchConfig(backend),
            scaling_config=ray.train.ScalingConfig(
                num_workers=request.most if request.fewest == request.most else (request.fewest, request.most),
                use_gpu=request.use_gpu,
                resources_per_worker=request.per_worker,
            ),
            run_config=ray.train.RunConfig(
                name=records.name,
                storage_path=records.parent.path,
                storage_filesystem=records.filesystem,
                failure_config=ray.train.FailureConfig(max_failures=max_restarts),
                callbacks=[Introduction(mailbox)],
            ),
        )
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        try:
            result: T = _Supervisor(mailbox, link, request).run(trainer)
        finally:
            ray.kill(mailbox)
            records.delete()
    return result


class _Supervisor:
    """The driver's side: relays events, and ends the run when waiting longer cannot help."""

    def __init__(self, mailbox: Any, link: Any, request: Request) -> None:
        self.mailbox, self.link, self.request = mailbox, link, request
        self.controller: Any = None
        self.has_started = False
        self.enough_at = self.heard_at = time.monotonic()

    def run(self, trainer: TorchTrainer) -> Any:
        # Off the main thread, fit() leaves Ctrl-C alone; its own handler would exit with 0 and no checkpoint.
        fit: Future[Any] = Future()
        threading.Thread(target=_settle, args=(fit, trainer.fit), daemon=True).start()
        try:
            is_done = False
            while not is_done:
                is_done = bool(wait([fit], POLL_SECONDS).done)
                self.relay()
                if not is_done:
                    self.check()
            return fit.result().return_value
        except ray.train.TrainingFailedError as error:
            raise TrainingError(f"Ray Train gave up. The same command resumes. Its last error:\n{error}") from None
        except ray.exceptions.RayError as error:
            raise TrainingError(f"Ray itself failed. The same command resumes. Its error:\n{error}") from None
        finally:
            if not fit.done() and self.controller is not None:
                self.controller.abort.remote()
                wait([fit], 30)

    def relay(self) -> None:
        for event in ray.get(self.mailbox.collect.remote(self.link.stop_requested())):
            self.heard_at = time.monotonic()
            if event["kind"] == "failure":
                raise event["error"]
            if event["kind"] == "controller":
                self.controller = cloudpickle.loads(event["actor"])
            elif event["kind"] == "joined" and self.has_started:
                self.link.send(
                    {"kind": "warning", "text": "a worker was lost or added; going on from the last checkpoint"}
                )
            self.has_started |= event["kind"] == "joined"
            self.link.send(event)

    def check(self) -> None:
        now = time.monotonic()
        if now - self.heard_at < 2 or (shortage := self.request.shortage()) is None:
            self.enough_at = now
        elif now - self.enough_at > GRACE_SECONDS:
            raise InputError(shortage)
        if not self.has_started and self.controller is not None:
            if self.link.stop_requested():
                raise KeyboardInterrupt
            if now - self.heard_at > GRACE_SECONDS + 15:
                self.link.send({"kind": "warning", "text": "waiting for the cluster to free or add workers"})


def _settle(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def _work(config: dict[str, Any]) -> Any:
    group, device = Group.current(), get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    tune_process(config["cpus"])
    with (
        closing(Sender(config["mailbox"], group.rank)) as sender,
        redirect_stdout(Echo(sender, "stdout", group.rank)),
        redirect_stderr(Echo(sender, "stderr", group.rank)),
        warnings.catch_warnings(),
    ):
        worker = Worker(group, device, sender)
        warnings.showwarning = lambda message, *_: worker.warn(str(message))
        if group.rank == 0:
            sender.send({"kind": "joined"})
        try:
            return cloudpickle.loads(ray.get(config["function"][0]))(worker)
        except PeerLost:
            raise
        except PeerFailed:
            pass
        except (Exception, SystemExit) as error:
            sender.send({"kind": "failure", "error": Failure.of(error, f"the worker of rank {group.rank}").error})
    return None


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without two helper actors that take seconds to start: one splits Ray Datasets, which the loop never gets,
        and one frees resources after a dead driver, which an embedded Ray does not outlive.
        """
        unneeded = {"DatasetsCallback", "PlacementGroupCleanerCallback"} if is_embedded() else {"DatasetsCallback"}
        usual = super()._create_default_callbacks()
        return [NoDatasets(), *(callback for callback in usual if type(callback).__name__ not in unneeded)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        if is_embedded() and isinstance(self.scaling_config.num_workers, int):
            arguments["scaling_policy"] = FixedCluster(self.scaling_config)
        return super()._initialize_and_run_controller(**arguments)
