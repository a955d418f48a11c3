"""What a sweep searches, and how it picks the next values. No heavy imports here."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, Literal

from distseq.errors import InputError, suggestion
from distseq.options import AtLeast, Option, Resources, RunOptions, check_values, options_of
from distseq.read_options import ReadOptions

USUAL_TRIALS = 12
RANDOM_TRIALS_BEFORE_OPTUNA = 5
_FOR_THE_WHOLE_SWEEP = {"monitor", "max_minutes", *options_of(Resources), *options_of(ReadOptions)}


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    trials: Annotated[
        int | None, f"How many trials in all. Unset: {USUAL_TRIALS}, rounded up to whole grids.", AtLeast(1)
    ] = None
    searcher: Annotated[Literal["random", "optuna"], "How values that are not on a grid are drawn."] = "random"
    asha: Annotated[bool, "Stop trials that fall behind the others."] = True
    asha_grace: Annotated[int, "The validation at which trials are first compared.", AtLeast(1)] = 1
    asha_factor: Annotated[int, "One in so many trials goes on, for so many times as long.", AtLeast(2)] = 3
    concurrent_trials: Annotated[int | None, "Most trials at once. Unset: as many as fit.", AtLeast(1)] = None

    def __post_init__(self) -> None:
        check_values(SweepOptions, vars(self))


@dataclass(init=False)
class _Values:
    values: list[Any]

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable) or not (given := list(values)):
            raise InputError(f"{type(self).__name__} needs a list of at least one value, got {values!r}")
        self.values = list({repr(value): value for value in given}.values())


class Grid(_Values):
    """Each of these values, with each value of every other grid."""


class Choice(_Values):
    """One of these values, drawn for each trial."""


@dataclass
class _Range:
    low: float
    high: float

    def __post_init__(self) -> None:
        are_numbers = all(isinstance(bound, int | float) for bound in (self.low, self.high))
        floor = 0 if isinstance(self, LogUniform) else -math.inf
        if not (are_numbers and floor < self.low < self.high < math.inf):
            rule = f"{'0 < ' * (floor == 0)}low < high"
            raise InputError(f"{type(self).__name__} needs finite numbers {rule}, got {self.low!r} and {self.high!r}")


class Uniform(_Range):
    """A number from low to high, both included. A whole number, if the option takes only those."""


class LogUniform(_Range):
    """Like Uniform, but even on a log scale."""


Domain = Grid | Choice | Uniform | LogUniform
Values = dict[str, Any]


class Space:
    """The searched options of a task. Making it checks every name, value and bound."""

    def __init__(self, search: Mapping[str, Domain], function: Callable[..., Any]) -> None:
        if not isinstance(search, Mapping) or not search:
            raise InputError("a sweep needs something to search, such as --search learning-rate=loguniform:1e-4,1e-2")
        self.domains = dict(sorted(search.items()))
        self._whole = set()
        for name, domain in self.domains.items():
            option = searchable(name, function)
            if not isinstance(domain, Domain):
                raise InputError(f"the search for {name} must be a Grid, Choice, Uniform or LogUniform, got {domain!r}")
            if isinstance(domain, _Range) and int in option.kinds and float not in option.kinds:
                self._whole.add(name)
        self.grids = {name: domain.values for name, domain in self.domains.items() if isinstance(domain, Grid)}
        self.grid_size = math.prod(map(len, self.grids.values()))

    def extremes(self) -> Iterable[Values]:
        """Sets of values that between them hold every listed value and every bound."""
        listed = {
            name: domain.values if isinstance(domain, _Values) else [domain.low, domain.high]
            for name, domain in self.domains.items()
        }
        for place in range(max(map(len, listed.values()))):
            yield {name: values[place % len(values)] for name, values in listed.items()}

    def count_trials(self, wanted: int | None) -> int:
        """No more than there are different trials, since the same options give the same run."""
        if wanted is not None and wanted < self.grid_size:
            raise InputError(
                f"trials must be at least the grid's size, {self.grid_size}, got {wanted}; or use a choice"
            )
        different = math.prod(self._size(name, domain) for name, domain in self.domains.items())
        return int(min(wanted or self.grid_size * math.ceil(USUAL_TRIALS / self.grid_size), different))

    def draw(self, number: int, seed: int, tried: Sequence[Values] = ()) -> Values:
        """Random values for trial `number` (from 1). Trials take the points of the grid in turn."""
        generator = random.Random(f"{seed} {number}")
        for attempt in count():
            values = {name: self._sample(name, domain, generator) for name, domain in self.domains.items()}
            values |= self._grid_point(number)
            if values not in tried or attempt > 20 * len(tried):
                break
        return values

    def suggest(self, number: int, seed: int, tried: Sequence[tuple[Values, float | None]]) -> Values:
        """Optuna's next values, given (values, score to maximise) of the trials so far. No study is stored."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        kinds = {name: self._distribution(name, domain) for name, domain in self.domains.items()}
        sampler_seed = random.Random(f"{seed} {number}").getrandbits(32)
        sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=RANDOM_TRIALS_BEFORE_OPTUNA)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for values, score in tried:
            if score is not None:
                study.add_trial(optuna.create_trial(params=self._coded(values), distributions=kinds, value=score))
        study.enqueue_trial(self._coded(self._grid_point(number)))
        coded, before = study.ask(kinds).params, [values for values, _ in tried]
        values = {
            name: domain.values[coded[name]] if isinstance(domain, _Values) else coded[name]
            for name, domain in self.domains.items()
        }
        return self.draw(number, seed, before) if values in before else values

    def _grid_point(self, number: int) -> Values:
        point, place = {}, number - 1
        for name, values in reversed(self.grids.items()):
            place, index = divmod(place, len(values))
            point[name] = values[index]
        return point

    def _size(self, name: str, domain: Domain) -> float:
        if isinstance(domain, _Values):
            return len(domain.values)
        return domain.high - domain.low + 1 if name in self._whole else math.inf

    def _sample(self, name: str, domain: Domain, generator: random.Random) -> Any:
        if isinstance(domain, _Values):
            return generator.choice(domain.values)
        margin = 0.5 * (name in self._whole)  # so that rounding is fair to the bounds
        low, high = domain.low - margin, domain.high + margin
        if isinstance(domain, LogUniform):
            value = math.exp(generator.uniform(math.log(low), math.log(high)))
        else:
            value = generator.uniform(low, high)
        return min(max(round(value) if margin else value, domain.low), domain.high)

    def _distribution(self, name: str, domain: Domain) -> Any:
        from optuna import distributions

        if isinstance(domain, _Values):
            return distributions.CategoricalDistribution(range(len(domain.values)))
        kind: Any = distributions.IntDistribution if name in self._whole else distributions.FloatDistribution
        return kind(domain.low, domain.high, log=isinstance(domain, LogUniform))

    def _coded(self, values: Values) -> Values:
        """Listed values by their place, because Optuna takes only plain ones."""
        return {
            name: domain.values.index(value) if isinstance(domain := self.domains[name], _Values) else value
            for name, value in values.items()
        }


def searchable(name: str, function: Callable[..., Any]) -> Option:
    if name in _FOR_THE_WHOLE_SWEEP or name in options_of(SweepOptions):
        raise InputError(f"cannot search {name}: it applies to the whole sweep")
    options = options_of(RunOptions) | options_of(function)
    if name not in options:
        choices = [choice for choice in options if choice not in _FOR_THE_WHOLE_SWEEP]
        raise InputError(f"cannot search the unknown option {name!r}; {suggestion(str(name), choices)}")
    return options[name]
