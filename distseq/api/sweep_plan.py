"""The arguments of `sweep`, checked, and the job of each trial."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any

from distseq.api.setup import Arguments, Setup, set_up
from distseq.api.sweep_space import Domain, Space, SweepOptions, Values
from distseq.api.task_functions import TaskFunction, TaskSpec, find_task
from distseq.errors import InputError
from distseq.options import BUILT_IN_TASKS, Resources, RunOptions, options_of, sort_options
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.engine import Engine
from distseq.training.job import Callback

_FREE_TO_CHANGE = (
    *("trials", "concurrent_trials", "max_minutes"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "log_every"),
)
_MOST_PROBES = 8


@dataclass(kw_only=True)
class Plan:
    task: TaskSpec
    train: Any
    valid: Any
    callbacks: Sequence[Callback]
    space: Space
    settings: SweepOptions
    fixed: dict[str, Any]  # the options that all trials share
    trials: int
    function: TaskFunction
    _corpora: Any = field(default=None, init=False)

    @staticmethod
    def of(task: TaskSpec, search: Mapping[str, Domain], options: dict[str, Any], **data: Any) -> Plan:
        function, own = find_task(task), options_of(SweepOptions)
        space, fixed = Space(search, function), {name: value for name, value in options.items() if name not in own}
        owners = SweepOptions, Resources, ReadOptions, RunOptions, function
        settings = SweepOptions(**sort_options(next(iter(space.extremes())) | options, *owners)[0])
        for name in space.domains.keys() & fixed:
            raise InputError(f"{name} is both searched and set to {fixed[name]!r}; drop one of the two")
        if data["valid"] is None:
            raise InputError("a sweep needs validation data to compare its trials on; give --valid")
        if settings.searcher == "optuna" and not find_spec("optuna"):
            raise InputError("the optuna searcher needs Optuna: pip install 'distseq[optuna]'")
        plan = Plan(task=task, function=function, space=space, settings=settings, fixed=fixed, trials=0, **data)
        for values in space.extremes():
            if isinstance(workers := plan.arguments(values).resources.workers, tuple):
                raise InputError(f"a sweep takes a fixed number of workers a trial, got {workers[0]}:{workers[1]}")
        plan.trials = space.count_trials(settings.trials)
        return plan

    @property
    def seed(self) -> int:
        return int(self.fixed.get("seed", 0))

    def options(self, values: Values) -> dict[str, Any]:
        """What `distseq.train` would be given for this trial."""
        options = {name: value for name, value in (self.fixed | values).items() if name != "max_minutes"}
        if options.get("max_steps") and not options.get("validate_every"):
            options["validate_every"] = options["max_steps"]  # or the trial might end without a score
        return options

    def arguments(self, values: Values) -> Arguments:
        is_built_in = self.task in BUILT_IN_TASKS
        return Arguments.of(self.task if is_built_in else self.function, self.options(values))

    def set_up(self, values: Values, run: Location, engine: Engine) -> Setup:
        setup = set_up(
            self.arguments(values), self.train, self.valid, run, engine, self.callbacks, corpora=self._corpora
        )
        self._corpora = setup.corpora
        for corpus in filter(None, setup.corpora):
            corpus.map = map  # trials will hold every CPU, so later encoding must not wait for one
        return setup

    def probe(self, run: Location, engine: Engine) -> Setup:
        """Encodes the data and builds one trial. A fault that several trials share is the caller's, and is raised."""
        varies = self.space.domains.keys() & options_of(self.function)
        others = random.Random(0).sample(range(2, self.trials + 1), min(self.trials, _MOST_PROBES) - 1)
        errors = []
        for number in [1, *others] if varies else [1]:
            try:
                return self.set_up(self.space.draw(number, self.seed), run, engine)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def identity(self, probe: Setup) -> dict[str, dict[str, Any]]:
        """What must not change in the life of a sweep."""
        options = asdict(self.settings) | asdict(probe.job.options) | probe.settings["task_options"]
        options |= probe.settings["reading"]["options"] | {"monitor": probe.job.monitor}
        free = {*_FREE_TO_CHANGE, *self.space.domains}
        return {
            "search": {name: repr(domain) for name, domain in self.space.domains.items()},
            "option": {name: value for name, value in options.items() if name not in free},
            "data": probe.settings["identity"]["data"],
        }
