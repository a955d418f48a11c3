"""Sweeps on one Ray of two CPUs, which outlives them so that a leak would show."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import ray
import sweep_task
from sweep_task import losses, task, write_data

import distseq
from distseq import Grid, LogUniform
from distseq.cluster.session import connected

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connected(embedded_cpus=2):
        yield


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def wait_until_all_is_free():
    def is_free():
        groups = {group["state"] for group in ray.util.placement_group_table().values()}
        return ray.available_resources().get("CPU") == 2 and groups <= {"REMOVED"}

    wait_for(is_free, 60)


def assert_same_as_alone(trial, data, folder):
    alone = distseq.train(task, **data, run=folder, workers=0, max_steps=trial["step"], **trial["options"])
    assert losses(trial["run"]) == pytest.approx(losses(alone), rel=1e-4)


def test_a_killed_sweep_resumes_and_frees_every_cpu(data, tmp_path):
    run = tmp_path / "sweep"
    flags = ["--train", data["train"], "--valid", data["valid"], "--run", str(run), "--trials", "12"]
    command = [sys.executable, "-m", "distseq", "sweep", sweep_task.__file__, *flags]
    command += ["--search", "learning-rate=loguniform:1e-4,1e-1"]

    def ended():
        records = {file.parent: json.loads(file.read_text()) for file in run.glob("trials/*/trial.json")}
        return [folder for folder, record in records.items() if record["status"] != "unfinished"]

    def written(folders):
        return {file: file.stat().st_mtime_ns for folder in folders for file in folder.rglob("*.json*")}

    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": address}) as process:
        try:
            wait_for(lambda: len(ended()) >= 3 or process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until_all_is_free()
    done = ended()
    before = written(done)
    assert 3 <= len(done) < 12

    def note_process(record, model):
        Path(tmp_path, f"process-{os.getpid()}").touch()

    search = {"learning_rate": LogUniform(1e-4, 1e-1)}
    result = distseq.sweep(task, **data, run=run, trials=12, search=search, callbacks=[note_process])
    wait_until_all_is_free()
    assert written(done) == before
    assert result.complete and {trial["status"] for trial in result.trials} == {"finished", "stopped"}
    assert len(list(tmp_path.glob("process-*"))) <= 2
    assert {trial["validations"] for trial in result.trials} <= {1, 3, 4}
    for trial in result.trials:
        assert_same_as_alone(trial, data, tmp_path / f"alone-{trial['trial']}")


def test_trials_of_two_workers_survive_faults_and_free_every_cpu(data, tmp_path):
    sweep = partial(distseq.sweep, task, **data, run=tmp_path / "sweep", workers=2, marker=str(tmp_path / "died"))
    result = sweep(
        search={"fault": Grid(["die", "raise", "nan", "validation", ""]), "learning_rate": Grid([0.1, 1e-4])}
    )
    wait_until_all_is_free()
    trials = sorted(result.trials, key=lambda trial: trial["trial"])
    assert [trial["status"] for trial in trials] == ["finished", "stopped", *["failed"] * 6, "finished", "stopped"]
    assert (tmp_path / "died").exists()
    assert "rank 1" in trials[6]["error"] and "told to" in trials[6]["error"]
    assert losses(trials[0]["run"]) == losses(trials[8]["run"])
    assert_same_as_alone(trials[8], data, tmp_path / "alone")
