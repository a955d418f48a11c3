"""Checkpoints, resuming, stopping and replaying, in this process."""

import json
import random
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import distseq
from distseq import InputError
from distseq.storage import Location
from distseq.training.lock import locked
from distseq.training.tensor_files import read_record

DATA = {"train": toy.sentences(50), "valid": toy.sentences(9, 1)}


def train(run, task=toy.task, **options):
    return distseq.train(task, run=run, **DATA | {"workers": 0, "device": "cpu"} | options)


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run, "checkpoints").iterdir())


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


@settings(max_examples=10)
@given(
    stops=st.lists(st.integers(1, 14), min_size=1, max_size=3, unique=True),
    schedule=st.sampled_from(sorted(toy.SCHEDULES)),
    precision=st.sampled_from(["float32", "float64", "bfloat16"]),
)
def test_stopping_anywhere_changes_nothing(stops, schedule, precision):
    options = {"schedule": schedule, "precision": precision, "validate_every": 4}
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        train(whole, **options)
        for stop in sorted(stops):
            train(broken, max_steps=stop, **options)
        train(broken, **options)
        toy.assert_same_run(whole, broken, tolerance=0)


def test_torchs_global_generator_resumes_too(tmp_path):
    def noisy(data):
        task = toy.task(data)
        task.model.register_forward_hook(lambda module, _, scores: scores + torch.randn(3) * module.training)
        return task

    train(tmp_path / "whole", noisy)
    train(tmp_path / "broken", noisy, max_steps=3)
    train(tmp_path / "broken", noisy)
    toy.assert_same_run(tmp_path / "whole", tmp_path / "broken", tolerance=0)


def test_the_callers_generators_go_on_undisturbed(tmp_path):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: train(tmp_path, max_steps=2)) == draws(lambda: None)


def test_the_log_has_each_step_once_and_a_line_an_epoch(tmp_path):
    result = train(tmp_path, log_every=2)
    steps = [record for record in result.history if "step" in record]
    epochs = [record for record in result.history if "valid" in record]
    assert [record["step"] for record in steps] == list(range(2, result.step + 1, 2))
    assert all(record["tokens"] <= 40 for record in steps)
    assert [record["epoch"] for record in epochs] == [1, 2]
    assert all(record["tokens_per_second"] > 0 and record["valid"].keys() == {"loss", "accuracy"} for record in epochs)
    assert distseq.evaluate(result, DATA["valid"]) == {"rows": 9, "step": result.best_step, **result.valid}


@pytest.mark.parametrize("schedule", ["linear", "cycle"])
def test_more_epochs_join_the_longer_schedule(tmp_path, schedule):
    first = train(tmp_path / "grown", schedule=schedule, epochs=1).step
    train(tmp_path / "grown", schedule=schedule, epochs=3)
    train(tmp_path / "long", schedule=schedule, epochs=3)
    grown, long = ([(s["tokens"], s["learning_rate"]) for s in toy.steps(tmp_path / run)] for run in ("grown", "long"))
    assert grown[first:] == long[first:]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"hidden": 7}, "hidden: was 6, now 7"),
        ({"batch_tokens": 41}, "batch_tokens: was 40, now 41"),
        ({"train": DATA["train"][:-1]}, "data train"),
        ({"valid": None}, "data valid"),
        ({"task": lambda data: toy.task(data, dropout=0.1)}, r"model\.1:p: was 0.3, now 0.1"),
        ({"task": lambda data: toy.task(data, optimizer="sgd")}, "optimizer: was Adam, now SGD"),
    ],
)
def test_a_different_run_is_refused_by_name(tmp_path, change, named):
    train(tmp_path, max_steps=2)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=named):
        train(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_folder_of_another_tool_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(InputError, match="not a distseq run"):
        train(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"


def test_a_finished_run_is_not_touched(tmp_path):
    first, before = train(tmp_path), contents(tmp_path)
    assert train(tmp_path) == first
    assert contents(tmp_path) == before


def test_a_live_run_is_refused(tmp_path):
    with locked(Location.of(tmp_path / ".lock")), pytest.raises(InputError, match="in use by another process"):
        train(tmp_path)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    wrong = [row | {"tags": ["C"] * len(row["tags"])} for row in DATA["valid"]]
    result = train(tmp_path, valid=wrong, monitor="loss", epochs=8, checkpoint_every=1, keep_checkpoints=2)
    assert result.best_step < result.step - 1
    assert saved_steps(tmp_path) == [result.best_step, result.step - 1, result.step]
    assert distseq.load(tmp_path).step == result.best_step
    assert distseq.load(tmp_path, checkpoint="last").step == result.step


def test_checkpoints_by_time(tmp_path):
    train(tmp_path, checkpoint_minutes=0, max_steps=3)
    assert saved_steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"5", b"6", 1)])
def test_a_damaged_checkpoint_falls_back(tmp_path, capsys, name, damage):
    train(tmp_path / "whole")
    train(tmp_path / "broken", max_steps=5, checkpoint_every=3)
    file = tmp_path / "broken/checkpoints/step-00000005" / name
    file.write_bytes(damage(file.read_bytes()))
    with (tmp_path / "broken/metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "ep')
    train(tmp_path / "broken")
    shown = capsys.readouterr().err
    assert shown.count(f"warning: {file}") == 1 and "resuming from step 3" in shown
    toy.assert_same_run(tmp_path / "whole", tmp_path / "broken", tolerance=0)


def test_a_run_whose_only_checkpoint_is_damaged_is_not_overwritten(tmp_path):
    train(tmp_path, max_steps=2)
    (tmp_path / "checkpoints/step-00000002/training.safetensors").unlink()
    with pytest.raises(InputError, match="no earlier checkpoint is whole"):
        train(tmp_path)
    assert len(toy.steps(tmp_path)) == 2


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path):
    def fill_the_disk(record, model):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    train(tmp_path / "whole")
    train(tmp_path / "full", max_steps=2, keep_checkpoints=1)
    try:
        with pytest.raises(InputError, match="cannot save step 3"):
            train(tmp_path / "full", max_steps=3, keep_checkpoints=1, callbacks=[fill_the_disk], quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert saved_steps(tmp_path / "full") == [2]
    train(tmp_path / "full")
    toy.assert_same_run(tmp_path / "whole", tmp_path / "full", tolerance=0)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_then_ends_the_process(tmp_path, number, error):
    handler = signal.getsignal(number)
    with pytest.raises(error):
        train(tmp_path, callbacks=[lambda record, _: record.get("step") == 2 and signal.raise_signal(number)])
    assert saved_steps(tmp_path) == [3]
    assert signal.getsignal(number) is handler


def test_each_way_to_stop(tmp_path):
    def outcome(name, **options):
        result = train(tmp_path / name, epochs=30, **options)
        assert saved_steps(result)[-1] == result.step
        return result.stopped_by, result.step

    assert outcome("steps", max_steps=4) == ("max_steps", 4)
    assert outcome("time", max_minutes=0) == ("max_minutes", 1)
    assert outcome("callback", callbacks=[lambda record, _: record["step"] == 3]) == ("callback", 3)
    assert outcome("patience", learning_rate=0, validate_every=2, patience=2) == ("patience", 6)
    assert outcome("target", stop_at=0.7)[0] == "stop_at"
    accuracies = [record["valid"]["accuracy"] for record in toy.records(tmp_path / "target") if "valid" in record]
    assert max(accuracies[:-1]) < 0.7 <= accuracies[-1]


@pytest.mark.parametrize("task", [toy.task, toy.language])
def test_any_step_replays_with_its_loss(tmp_path, task):
    train(tmp_path, task, checkpoint_every=4)
    before = contents(tmp_path)
    for logged in toy.steps(tmp_path)[::5]:
        replay = distseq.replay(task, step=logged["step"], run=tmp_path, device="cpu", **DATA)
        assert replay.run() == replay.run() == logged["loss"]
        assert len(replay.inputs.flat) == logged["tokens"]
    assert contents(tmp_path) == before


def test_a_failed_step_is_saved_named_and_replayed(tmp_path):
    rows = toy.sentences(50)
    rows[20] = toy.sentence(["trap"])
    arguments = {"train": toy.write(tmp_path / "rows.jsonl", rows), "run": tmp_path / "run", "trap": "bug"}
    with pytest.raises(ZeroDivisionError) as failure:
        distseq.train(toy.task, **arguments)
    [step] = [saved + 1 for saved in saved_steps(tmp_path / "run")]
    assert f"--replay {step}" in failure.value.__notes__[1]
    replay = distseq.replay(toy.task, step=step, **arguments)
    assert replay.places[replay.rows.index(20)].endswith("rows.jsonl, line 21")
    with pytest.raises(ZeroDivisionError):
        replay.run()


def test_a_stored_version_1_run_opens_and_resumes(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/version-1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    data = {name: fixture / f"{name}.jsonl" for name in ("train", "valid")}
    expected = json.loads((fixture / "expected.json").read_text())
    assert distseq.evaluate(run, data["valid"]) == pytest.approx(expected["evaluate"], abs=1e-9)
    assert distseq.load(run).predict(data["valid"]) == expected["predict"]
    distseq.train(toy.task, run=run, **data)
    assert [step["loss"] for step in toy.steps(run)] == pytest.approx(expected["losses"], abs=1e-9)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    train(tmp_path, max_steps=2, checkpoint_every=1)
    file = tmp_path / "checkpoints/step-00000002/checkpoint.json"
    assert read_record(Location.of(file))["progress"]["step"] == 2
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="upgrade"):
        train(tmp_path)
