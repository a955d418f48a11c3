import math
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sweep_task import task

from distseq import Choice, Grid, InputError, LogUniform, Uniform
from distseq.api.sweep_space import Space, SweepOptions
from distseq.api.sweep_trials import falls_behind


def drawn(space, count, seed=0):
    tried = []
    for number in range(1, count + 1):
        tried.append(space.draw(number, seed, tried))
    return tried


def test_a_grid_is_covered_once_before_it_repeats():
    space = Space({"width": Grid([2, 4, 8]), "bias": Grid([True, False]), "clip_norm": Uniform(0, 1)}, task)
    points = [(values["width"], values["bias"]) for values in drawn(space, 12)]
    assert len(set(points[:6])) == 6 and points[6:] == points[:6]
    assert space.count_trials(None) == 12 and space.count_trials(7) == 7
    with pytest.raises(InputError, match="at least the grid's size, 6, got 5"):
        space.count_trials(5)


@given(st.integers(0, 1000))
def test_a_finite_space_is_used_up_without_repeats(seed):
    space = Space({"width": Uniform(1, 3), "bias": Choice([True, False, True]), "seed": Grid([0, 1])}, task)
    assert space.count_trials(100) == 12
    assert len({tuple(values.values()) for values in drawn(space, 12, seed)}) == 12


def test_ranges_follow_their_scale_and_the_type_of_the_option():
    space = Space(
        {"learning_rate": LogUniform(1e-5, 1e-1), "clip_norm": Uniform(0, 1), "width": LogUniform(1, 4)}, task
    )
    values = [space.draw(number, 0) for number in range(1, 1001)]
    assert statistics.mean(math.log10(v["learning_rate"]) for v in values) == pytest.approx(-3, abs=0.15)
    assert statistics.mean(v["clip_norm"] for v in values) == pytest.approx(0.5, abs=0.04)
    assert len({v["clip_norm"] for v in values}) == 1000
    assert {repr(v["width"]) for v in values} == {"1", "2", "3", "4"}
    assert space.draw(1, 0) == values[0] != space.draw(1, 1)


def test_optuna_homes_in_and_keeps_to_the_grid():
    pytest.importorskip("optuna")
    space, tried = Space({"clip_norm": Uniform(0, 100), "width": Grid([2, 4]), "seed": Uniform(0, 9)}, task), []
    for number in range(1, 51):
        values = space.suggest(number, 0, tried)
        tried.append((values, -math.inf if number == 2 else -abs(values["clip_norm"] - 80)))
    assert [values["width"] for values, _ in tried] == [2, 4] * 25
    assert statistics.median(abs(values["clip_norm"] - 80) for values, _ in tried[20:]) < 15  # 30 at random
    assert space.suggest(50, 0, tried[:-1]) == tried[-1][0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Grid([]),
        lambda: Choice("abc"),
        lambda: Choice(3),
        lambda: Uniform(2, 1),
        lambda: Uniform(0, math.nan),
        lambda: Uniform("a", "b"),
        lambda: LogUniform(0, 1),
    ],
)
def test_bad_domains_are_refused(make):
    with pytest.raises(InputError, match="needs"):
        make()


@given(st.lists(st.lists(st.integers(0, 9), min_size=9, max_size=9), max_size=12), st.integers(1, 2), st.integers(2, 4))
def test_asha_decides_as_rays_scheduler_does(curves, grace, factor):
    from ray.tune.schedulers import ASHAScheduler

    reference = ASHAScheduler(metric="score", mode="max", max_t=1000, grace_period=grace, reduction_factor=factor)
    options, seen = SweepOptions(asha_grace=grace, asha_factor=factor), [[] for _ in range(10)]
    for number, curve in enumerate(curves):
        trial = SimpleNamespace(trial_id=number)
        reference.on_trial_add(None, trial)
        for epoch, score in enumerate(curve, 1):
            stops = reference.on_trial_result(None, trial, {"training_iteration": epoch, "score": score}) == "STOP"
            assert falls_behind(score, seen[epoch], epoch, options) == stops
            seen[epoch].append(score)
            if stops:
                break
