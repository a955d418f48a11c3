"""Sweeps in this process. tests/cluster/test_tune.py runs them on Ray."""

import json
import shutil
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
from s3_server import s3, s3_endpoint  # noqa: F401
from sweep_task import losses, task, write_data

import distseq
from distseq import Choice, Grid, InputError, LogUniform, TrainingError, Uniform
from distseq.storage import Location
from distseq.training.tensor_files import read_record, write_record

RATES = {"learning_rate": Grid([0.01, 0.001, 0.1, 0.0001])}


@pytest.fixture
def sweep(tmp_path):
    return partial(distseq.sweep, task, **write_data(tmp_path), run=tmp_path / "sweep", workers=0, search=RATES)


def by_number(result):
    return sorted(result.trials, key=lambda trial: trial["trial"])


def snapshot(folder):
    return {
        file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"
    }


def test_weak_trials_stop_and_the_best_run_is_an_ordinary_one(sweep, tmp_path, capsys):
    result = sweep(cache=tmp_path / "cache")
    assert [(trial["status"], trial["validations"]) for trial in by_number(result)] == [
        ("finished", 4),
        ("stopped", 1),
        ("finished", 4),
        ("stopped", 1),
    ]
    assert [trial["trial"] for trial in result.trials] == [3, 1, 2, 4]
    assert result.options == {"learning_rate": 0.1} and result.complete
    assert all(len(losses(trial["run"])) == trial["step"] for trial in result.trials)
    assert json.loads((tmp_path / "sweep/results.json").read_text()) == asdict(result)
    assert result.table() in capsys.readouterr().err
    assert len(list((tmp_path / "cache/shards").iterdir())) == 2
    files = [file for file in snapshot(tmp_path / "sweep") if file.parent.name != "tensorboard"]
    assert {file.suffix for file in files} <= {".json", ".jsonl", ".safetensors", ".lock"}

    shutil.rmtree(tmp_path / "sweep/trials")
    valid = sweep.keywords["valid"]
    assert distseq.evaluate(result, valid, workers=0)["loss"] == pytest.approx(result.score)
    assert distseq.predict(result, valid, output=tmp_path / "out.jsonl", workers=0) == 12
    with pytest.raises(InputError, match="different sweep"):
        sweep(epochs=1)


def test_a_rising_metric_is_ranked_downwards_and_asha_can_be_off(sweep):
    result = sweep(monitor="accuracy", asha=False, epochs=2)
    scores = [trial["score"] for trial in result.trials]
    assert scores == sorted(scores, reverse=True) and scores[0] > scores[-1]
    assert {trial["status"] for trial in result.trials} == {"finished"}


def test_failed_trials_do_not_end_the_sweep(sweep, tmp_path):
    result = sweep(search={"fault": Grid(["build", "nan", "raise", ""])})
    assert result.options == {"fault": ""}
    assert [trial["status"] for trial in result.trials] == ["finished", "failed", "failed", "failed"]
    for line, cause in zip(result.table().splitlines()[2:], ["cannot be built", "not finite", "told to"], strict=True):
        assert cause in line


def test_a_sweep_in_which_all_failed_raises_and_may_be_changed(sweep):
    with pytest.raises(TrainingError, match=r"(?s)every trial failed.*ZeroDivisionError"):
        sweep(fault="raise")
    assert sweep(epochs=1).complete


@pytest.mark.parametrize("records", [3, 14, 45])
def test_an_interrupted_sweep_ends_as_an_unbroken_one(sweep, tmp_path, records):
    whole, seen = sweep(run=tmp_path / "whole"), []

    def interrupt(record, model):
        seen.append(record)
        if len(seen) == records:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(callbacks=[interrupt])
    for resumed, unbroken in zip(sweep().trials, whole.trials, strict=True):
        assert (resumed["status"], resumed["valid"]) == (unbroken["status"], unbroken["valid"])
        assert losses(resumed["run"]) == losses(unbroken["run"])


def test_a_trial_killed_after_its_verdict_goes_no_further(sweep, tmp_path):
    before, file = sweep(), Location.of(tmp_path / "sweep/trials/002/trial.json")
    write_record(file, read_record(file) | {"status": "unfinished"})
    assert [by_number(sweep())[1][key] for key in ("status", "step")] == ["stopped", by_number(before)[1]["step"]]


def test_a_finished_sweep_is_not_redone_but_can_be_extended(sweep, tmp_path):
    sweep = partial(sweep, search={"learning_rate": LogUniform(1e-3, 1e-1), "width": Choice([2, 4])}, epochs=2)
    first, before = sweep(trials=2), snapshot(tmp_path / "sweep/trials")
    assert sweep(trials=2, log_every=5, seed=0).trials == first.trials
    longer = sweep(trials=3)
    assert by_number(longer)[:2] == by_number(first) and len(longer.trials) == 3
    assert before.items() <= snapshot(tmp_path / "sweep/trials").items()
    assert losses(longer) == losses(longer.trials[0]["run"])


def test_the_time_budget_ends_the_sweep_and_the_same_call_goes_on(sweep):
    slow = [lambda record, model: time.sleep(1.3) if "valid" in record else None]
    partial_result = sweep(max_minutes=0.02, callbacks=slow)
    assert not partial_result.complete
    assert [(trial["status"], trial["validations"]) for trial in partial_result.trials] == [("unfinished", 1)]
    assert [trial["validations"] for trial in by_number(sweep(max_minutes=5))] == [4, 1, 4, 1]


def test_max_steps_within_an_epoch_still_gives_scores(sweep):
    assert {(trial["status"], trial["best_step"]) for trial in sweep(max_steps=3).trials} == {("finished", 3)}


def test_optuna_runs_a_sweep(sweep):
    pytest.importorskip("optuna")
    result = sweep(
        search={"learning_rate": LogUniform(1e-3, 1), "fault": Grid(["", "raise"])}, searcher="optuna", trials=8
    )
    assert [trial["status"] == "failed" for trial in by_number(result)] == [False, True] * 4


def test_a_changed_sweep_is_refused_and_left_alone(sweep, tmp_path):
    sweep = partial(sweep, epochs=1)
    sweep()
    before = snapshot(tmp_path / "sweep")
    for change, message in [
        ({"search": {"learning_rate": Grid([0.01])}}, "search learning_rate: was Grid"),
        ({"search": RATES | {"width": Grid([4])}}, "search width: was absent"),
        ({"epochs": 2}, "option epochs: was 1, now 2"),
        ({"width": 5}, "option width: was 4, now 5"),
        ({"asha": False}, "option asha"),
        ({"valid": sweep.keywords["train"]}, "data valid"),
    ]:
        with pytest.raises(InputError, match=message):
            sweep(**change)

    def other_code(data, *, width=4):
        return task(data, width=width + 1)

    with pytest.raises(InputError, match="different run"):
        distseq.sweep(other_code, **sweep.keywords)
    assert snapshot(tmp_path / "sweep") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"search": {}}, "something to search"),
        ({"search": {"widht": Grid([1])}}, "did you mean 'width'"),
        ({"search": {"width": [1, 2]}}, "must be a Grid"),
        ({"search": {"width": Choice([1, "wide"])}}, "width must be int"),
        ({"search": {"width": Uniform(0.5, 3)}}, "width must be int"),
        ({"search": {"fault": Uniform(0, 1)}}, "fault must be str"),
        ({"search": {"epochs": Uniform(0, 3)}}, "epochs must be at least 1"),
        ({"search": {"workers": Grid([1, 2])}}, "whole sweep"),
        ({"learning_rate": 0.1}, "both searched and set"),
        ({"workers": (1, 2)}, "fixed number of workers"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"trails": 3}, "did you mean 'trials'"),
        ({"max_minutes": -1}, "max_minutes must be at least 0"),
        ({"valid": None}, "needs validation data"),
        ({"monitor": "acuracy"}, "did you mean 'accuracy'"),
        ({"train": "nowhere.jsonl"}, "nowhere.jsonl"),
    ],
)
def test_bad_input_is_refused(sweep, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        sweep(**change)
    assert not (tmp_path / "sweep/sweep.json").exists()


def test_a_sweep_lives_on_an_object_store(sweep, s3):  # noqa: F811
    sweep = partial(sweep, run=s3.uri("sweep"), search={"width": Grid([2, 3])}, epochs=1)
    result = sweep()
    assert sweep() == result and s3.endpoint not in json.dumps(asdict(result))
    assert distseq.evaluate(result, sweep.keywords["valid"], workers=0)["loss"] == pytest.approx(result.score)


def test_a_folder_of_other_things_is_refused(sweep, tmp_path):
    (tmp_path / "sweep/best").mkdir(parents=True)
    with pytest.raises(InputError, match="not a sweep"):
        sweep()
