"""A sweep's folder: sweep.json says what is searched, and each trial is a run folder with a trial.json."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from distseq.errors import InputError
from distseq.storage import Location
from distseq.strict_json import to_json
from distseq.training.checkpoints import Checkpoints
from distseq.training.run_folder import SETTINGS
from distseq.training.tensor_files import read_record, write_record

PLAN, TRIAL, TRIALS, RESULTS, BEST = "sweep.json", "trial.json", "trials", "results.json", "best"


@dataclass
class Trial:
    number: int
    values: dict[str, Any]  # of the searched options
    status: str = "unfinished"  # or finished, stopped (by ASHA) or failed
    validations: list[dict[str, Any]] = field(default_factory=list)  # {"step", "valid"}; None for what is not finite
    step: int = 0
    stop_step: int | None = None  # where ASHA ends it
    seconds: float = 0.0
    error: str | None = None


@dataclass(frozen=True)
class Goal:
    monitor: str
    higher_is_better: bool

    def merit(self, validation: dict[str, Any]) -> float:
        """Higher is better, whatever the metric."""
        score = validation["valid"].get(self.monitor)
        return float("-inf") if score is None else float(score if self.higher_is_better else -score)

    def best(self, trial: Trial) -> dict[str, Any] | None:
        """The validation of the trial's best checkpoint."""
        scored = [validation for validation in trial.validations if validation["valid"].get(self.monitor) is not None]
        return max(scored, key=self.merit, default=None)

    def ranked(self, trials: list[Trial]) -> list[Trial]:
        """Best first. The validation loss settles ties."""

        def key(trial: Trial) -> tuple[Any, ...]:
            best = self.best(trial) or {"valid": {}}
            return trial.status == "failed", -self.merit(best), -Goal("loss", False).merit(best), trial.number

        return sorted(trials, key=key)


class SweepFolder:
    def __init__(self, root: Location) -> None:
        self.root = root
        if not (root / PLAN).exists():
            for name in (SETTINGS, TRIALS, RESULTS, BEST):
                if (root / name).exists():
                    raise InputError(f"{root} holds {name} but no {PLAN}, so it is not a sweep; choose another folder")
        files = (child / TRIAL for child in (root / TRIALS).children() if child.name.isdecimal())
        self.trials = {trial.number: trial for trial in (Trial(**read_record(f)) for f in files if f.exists())}
        for trial in self.trials.values():
            if trial.status == "unfinished":
                self.rewind(trial)

    def run_of(self, number: int) -> Location:
        return self.root / TRIALS / f"{number:03}"

    def save(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        write_record(self.run_of(trial.number) / TRIAL, json.loads(to_json(asdict(trial))))

    def rewind(self, trial: Trial) -> None:
        """Forgets what a killed trial reported after its last checkpoint."""
        trial.step = max(Checkpoints(self.run_of(trial.number), print).steps(), default=0)
        trial.validations = [validation for validation in trial.validations if validation["step"] <= trial.step]

    def with_work(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.step and trial.status != "failed"]

    def adopt(self, plan: dict[str, dict[str, Any]]) -> None:
        """Refuses a plan other than the stored one, unless the sweep has nothing to lose; then it starts afresh."""
        plan = json.loads(json.dumps(plan, default=repr))
        if not (self.with_work() or (self.root / BEST).exists()):
            for number in list(self.trials):
                self.run_of(self.trials.pop(number).number).delete()
            (self.root / RESULTS).delete()
            write_record(self.root / PLAN, plan, indent=1)
            return
        differences = [
            f"{section} {name}: was {before.get(name, 'absent')}, now {plan[section].get(name, 'absent')}"
            for section, before in read_record(self.root / PLAN).items()
            # Releases add and drop options, so those count only if they are on both sides.
            for name in (before.keys() | plan[section] if section == "search" else before.keys() & plan[section])
            if before.get(name) != plan[section].get(name)
        ]
        if differences:
            listed = "".join(f"\n  {line}" for line in sorted(differences))
            raise InputError(
                f"{self.root} holds a different sweep, which was left as it is. Choose another folder, or undo:{listed}"
            )


def inside(run: str, name: str) -> str:
    """A path in the folder `run`, spelled as the caller did, so that a URI keeps its credentials and query."""
    path, mark, query = run.partition("?") if "://" in run else (run, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"
