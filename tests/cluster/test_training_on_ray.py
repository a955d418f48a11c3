"""The trainer under real Ray Train. One embedded Ray serves most tests, since each start takes many seconds."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import toy

import distseq

pytestmark = pytest.mark.ray
DATA = {"train": toy.sentences(220), "valid": toy.sentences(7, 1), "device": "cpu"}


class TestOnOneRay:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def ray(cls, private_cache):
        from distseq.cluster.session import connected

        with connected(embedded_cpus=3):
            yield

    def test_0_2_and_3_workers_agree_through_a_killed_worker(self, tmp_path, capsys):
        rows = [*DATA["train"], toy.sentence(["trap"])]
        arguments = DATA | {"train": rows, "max_steps": 50, "checkpoint_every": 2, "trap": f"die:{tmp_path / 'died'}"}

        def damage_rays_records(record, model):
            for file in Path(os.environ["DISTSEQ_CACHE"], "ray").glob("*"):
                (file / "checkpoint_manager_snapshot.json").write_text("{")

        distseq.train(toy.task, run=tmp_path / "2", workers=2, callbacks=[damage_rays_records], **arguments)
        assert (tmp_path / "died").exists() and "a worker was lost" in capsys.readouterr().err
        for workers in (0, 3):
            assert distseq.train(toy.task, run=tmp_path / str(workers), workers=workers, **arguments).step == 50
            toy.assert_same_run(tmp_path / "2", tmp_path / str(workers), tolerance=1e-9)

    def test_a_bug_fails_once_with_its_rank_and_traceback(self, tmp_path, capsys):
        arguments = DATA | {"train": [*DATA["train"], toy.sentence(["trap"])], "trap": "bug"}
        with pytest.raises(distseq.TrainingError, match=r"the worker of rank [01] failed") as failure:
            distseq.train(toy.task, run=tmp_path, workers=2, **arguments)
        message = str(failure.value)
        assert message.count("ZeroDivisionError: the trap was sprung") == message.count("Traceback") == 1
        assert 'toy.py", line' in message and f"--replay {len(toy.steps(tmp_path)) + 1} " in message
        assert capsys.readouterr().out.count("about to fail") == 1


def test_an_embedded_ray_is_private_and_quiet_and_ctrl_c_saves(tmp_path):
    train, run = toy.write(tmp_path / "rows.jsonl", DATA["train"]), tmp_path / "run"
    options = {"train": train, "epochs": 1000, "precision": "float32", "device": "cpu"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "distseq", "train", toy.__file__, *flags, f"--run={run}", "--workers=2"]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)
    try:
        while driver.poll() is None and len(logged(run)) < 45:
            time.sleep(0.1)
        family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        sockets = [socket for process in family if is_alive(process) for socket in process.net_connections("inet")]
        [head] = [process for process in family if is_alive(process) and "dashboard.py" in " ".join(process.cmdline())]
        head_home = head.environ()["HOME"]
        asks_no_cloud = head_home != os.environ["HOME"] and Path(head_home, "ray_bootstrap_config.yaml").exists()
        with pytest.raises(distseq.InputError, match="in use by another process"):
            distseq.train(toy.task, run=run, **options)
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        out, err = driver.communicate(timeout=120)
    finally:
        driver.kill()

    assert asks_no_cloud
    assert {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address} <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }
    assert (driver.returncode, out) == (130, "")
    expected = "training on 2 cpu workers", "epoch ", "stopped and saved"
    assert all(line.startswith(expected) for line in err.rstrip().splitlines()), err
    assert distseq.load(run, checkpoint="last").step == toy.steps(run)[-1]["step"]
    psutil.wait_procs(family[1:], timeout=2)
    assert not [process.cmdline() for process in family if is_alive(process)]

    distseq.train(toy.task, run=tmp_path / "here", workers=0, max_steps=40, **options)
    there, here = ([step["loss"] for step in toy.steps(folder)[:40]] for folder in (run, tmp_path / "here"))
    assert there == pytest.approx(here, abs=1e-3)


def logged(run):
    file = run / "metrics.jsonl"
    return file.read_text().splitlines() if file.exists() else []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
