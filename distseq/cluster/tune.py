"""Runs a queue of trials on Ray Tune.

Tune reserves all of a trial's workers in one placement group, so trials cannot starve each other, and it passes the
actors of an ended trial on to the next. The queue keeps the record; Tune's own folder is scratch.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from ray import cloudpickle, tune
from ray.tune.search import Searcher

from distseq.cluster.capacity import GRACE_SECONDS, Request
from distseq.cluster.failures import Failure, caught
from distseq.cluster.session import environment, is_embedded
from distseq.cluster.tune_actors import TrialActor
from distseq.errors import InputError, TrainingError

_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end the trials without a checkpoint
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the dispatcher sets the limit
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # its banner ignores verbose=0
}


class Attempt(Protocol):
    """A running trial, on the driver."""

    function: Callable[[Any], Any]  # for each of its workers

    def send(self, event: dict[str, Any]) -> None: ...

    def stop_requested(self) -> bool: ...

    def finish(self, outcome: Any) -> None: ...

    def lose(self, why: str) -> None: ...


class Queue(Protocol):
    def waiting(self) -> int: ...

    def start(self) -> Attempt | None: ...


def run_trials(queue: Queue, request: Request, most_at_once: int | None, warn: Callable[[str], None]) -> None:
    dispatcher = _Dispatcher(queue, request, most_at_once, warn)
    group = tune.PlacementGroupFactory([request.per_worker] * request.most)
    with TemporaryDirectory(prefix="distseq-") as scratch, environment(_ENVIRONMENT), _quiet():
        settings = {"workers": request.most, "cpus": request.cpus, "use_gpu": request.use_gpu}
        tune.run(
            TrialActor,
            config=settings | {"loopback_folder": scratch if is_embedded() else None},
            resources_per_trial=group,
            search_alg=_Slots(dispatcher),
            callbacks=[dispatcher],
            stop=_Stopper(dispatcher),
            num_samples=-1,
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=scratch,
            verbose=0,
        )
    if dispatcher.error:
        raise dispatcher.error


class _Dispatcher(tune.Callback):
    """A Tune trial gets its values only once its actors are ready, so that they reflect the latest scores."""

    def __init__(self, queue: Queue, request: Request, most_at_once: int | None, warn: Callable[[str], None]) -> None:
        self.queue, self.request, self.most_at_once, self.warn = queue, request, most_at_once, warn
        self.starting: set[str] = set()
        self.running: dict[str, Attempt] = {}
        self.error: BaseException | None = None
        self.room, self.failed_starts = 1, 0
        self.measured_at, self.enough_at, self.busy_at = 0.0, time.monotonic(), time.monotonic()

    def wants_more(self) -> bool:
        return len(self.starting) < self.queue.waiting() and len(self.starting) + len(self.running) < self.room

    def is_over(self) -> bool:
        return self.error is not None or not (self.running or self.queue.waiting())

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if (now := time.monotonic()) - self.measured_at < 3:
            return
        # On a cluster as many again wait for a place, holding nothing, which is what makes an autoscaler add nodes.
        fit = self.request.places() // self.request.most * (1 if is_embedded() else 2)
        self.room, self.measured_at = max(min(fit, self.most_at_once or fit), 1), now
        if not (shortage := self.request.shortage()):
            self.enough_at = now
        elif now - self.enough_at > GRACE_SECONDS:
            self.error = InputError(shortage)
        if self.running:
            self.busy_at = now
        elif now - self.busy_at > 2 * GRACE_SECONDS:
            self.warn("waiting for the cluster to free or add workers")

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        """Tune asks for the actor's next report only after this, so the answer reaches it first."""
        name, actor, report = trial.trial_id, trial.temporary_state.ray_actor, cloudpickle.loads(result.pop("report"))
        with self._keeping_error():
            if name in self.starting:
                self.starting.remove(name)
                self.failed_starts = 0
                return self._assign(name, actor)
            if not (attempt := self.running.get(name)):
                return None
            for event in report.events:
                attempt.send(event)
            if not result["done"]:
                actor.answer.remote(attempt.stop_requested(), report.is_question)
            elif report.lost:
                self.running.pop(name).lose(report.lost)
            else:
                self.running.pop(name).finish(report.outcome)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self._keeping_error():
            if attempt := self.running.pop(trial.trial_id, None):
                return attempt.lose(str(trial.get_error()))
            self.starting.discard(trial.trial_id)
            self.failed_starts += 1
            if self.failed_starts > self.room + 2:
                raise TrainingError(f"Ray cannot start a trial's workers. Its last error:\n{trial.get_error()}")

    def _assign(self, name: str, actor: Any) -> None:
        while attempt := self.queue.start():
            # Pickled by hand, so that an import error on the worker is the trial's own failure.
            pickled = caught("pickling the task", cloudpickle.dumps, attempt.function)
            if not isinstance(pickled, Failure):
                self.running[name] = attempt
                actor.begin.remote(pickled)
                return
            attempt.finish(pickled)

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        """Tune would wrap it in errors of its own, or blame the trial."""
        try:
            yield
        except BaseException as error:
            self.error = self.error or error


class _Slots(Searcher):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__(metric="training_iteration", mode="max")
        self.dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        if self.dispatcher.is_over():
            return Searcher.FINISHED
        if not self.dispatcher.wants_more():
            return None
        self.dispatcher.starting.add(trial_id)
        return {}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "") -> None:
        pass


class _Stopper(tune.Stopper):
    """Ends Tune even if some of its trials still wait for resources."""

    def __init__(self, dispatcher: _Dispatcher) -> None:
        self.dispatcher = dispatcher

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.dispatcher.is_over()

    def __reduce__(self) -> Any:
        return tune.stopper.NoopStopper, ()  # Tune pickles its state for a restore that never comes


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            yield
    finally:
        logger.setLevel(level)
