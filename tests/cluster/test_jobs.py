"""`ray job submit` on two nodes that get distseq and the user's code from --working-dir alone."""

import json
import random
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from ray_nodes import RAY, two_machines, wait_for

import distseq
from distseq.storage import Location
from distseq.training.logs import METRICS, read_log

pytestmark = pytest.mark.ray

OPTIONS = {"epochs": 2, "batch_tokens": 40, "precision": "float64", "log_every": 1, "checkpoint_every": 4}
FIRST_STEPS, HELD_STEP = 5, 11
LAYER = """
import torch

class Squash(torch.nn.Module):
    def forward(self, steps):
        return torch.tanh(steps)
"""
SCRIPT = f"""
import time
from pathlib import Path

from torch.nn import CrossEntropyLoss, Embedding, Linear, Sequential

import distseq
from distseq import nn
from user_layer import Squash

def task(data):
    words, tags = data.tokens("words"), data.labels("tags")
    model = Sequential(Embedding(len(words), 8), nn.Dropout(0.3), nn.LSTM(8, 8), Squash(), Linear(8, len(tags)))
    return distseq.Task(model=model, criterion=CrossEntropyLoss(), inputs=words, targets=tags)

def hold(record, model):
    if record.get("step") == {HELD_STEP}:
        time.sleep(1)  # for the lines so far to reach the log
        (Path.home() / "reached").touch()
        while not (Path.home() / "released").exists():
            time.sleep(0.05)

if __name__ == "__main__":
    distseq.main(task, callbacks=[hold], **{OPTIONS})
"""


@pytest.fixture(scope="module")
def cluster():
    with two_machines() as cluster:
        code = cluster.folder / "code"
        shutil.copytree(Path(distseq.__file__).parent, code / "distseq", ignore=shutil.ignore_patterns("__pycache__"))
        (code / "user_layer.py").write_text(LAYER)
        (code / "train.py").write_text(SCRIPT)
        draw = random.Random(0)
        rows = [draw.choices("abcdefgh", k=draw.randint(1, 9)) for _ in range(120)]
        lines = [json.dumps({"words": row, "tags": ["x" if word < "d" else "y" for word in row]}) for row in rows]
        (cluster.folder / "train.jsonl").write_text("\n".join(lines))
        cluster.head.run("mkdir private && mount -t tmpfs tmpfs private")
        cluster.head.start_ray("--head --num-cpus 1")
        cluster.worker.start_ray(f"--address {cluster.head.address}:6379 --num-cpus 1")
        yield cluster


def submit(cluster, *flags):
    entrypoint = ["python", "train.py", "--train", cluster.folder / "train.jsonl", *flags]
    command = f"{RAY} job submit --address http://127.0.0.1:8265 --working-dir code --log-color false"
    return cluster.head.spawn(f"{command} -- {shlex.join(map(str, entrypoint))}")


def curve(run):
    return [record for record in read_log(Location.of(run / METRICS)) if "loss" in record]


def assert_same_curve(found, expected):
    assert [(r["step"], r["epoch"], r["tokens"]) for r in found] == [
        (r["step"], r["epoch"], r["tokens"]) for r in expected
    ]
    assert [r["loss"] for r in found] == pytest.approx([r["loss"] for r in expected], abs=1e-9, rel=0)


@pytest.fixture(scope="module")
def local_curve(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(cluster.folder / "code")
        task = runpy.run_path(str(cluster.folder / "code" / "train.py"))["task"]
        distseq.train(task, train=cluster.folder / "train.jsonl", run=cluster.folder / "local", workers=0, **OPTIONS)
    return curve(cluster.folder / "local")


@pytest.fixture(scope="module")
def first_jobs(cluster):
    """At the same time, because one of them does nothing but wait."""
    folder = cluster.folder
    jobs = {
        "no gpu": submit(cluster, "--run", folder / "unused", "--device", "cuda"),
        "default": submit(cluster, "--run", folder / "run", "--max-steps", FIRST_STEPS),
        "private": submit(cluster, "--run", folder / "other", "--cache", folder / "private" / "cache"),
        "relative": submit(cluster, "--run", "runs/lost"),
    }
    return {name: finish() for name, finish in jobs.items()} | {"curve": curve(folder / "run")}


def test_the_nodes_have_no_distseq_of_their_own(cluster):
    for node in (cluster.head, cluster.worker):
        assert "No module named 'distseq'" in node.spawn("python -c 'import distseq'")().stdout


def test_a_job_uses_every_cpu_and_follows_the_local_curve(first_jobs, local_curve):
    job = first_jobs["default"]
    assert job.returncode == 0 and "succeeded" in job.stdout, job.stdout
    assert "training on 2 cpu workers" in job.stdout
    assert_same_curve(first_jobs["curve"], local_curve[:FIRST_STEPS])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no gpu", r"1 worker needs 1 CPU and 1 GPU, .* it has 2 CPU and 0 GPU.*--device cpu"),
        ("private", r"the node 192.0.2.2 cannot see \S+/private/cache.*mounted at the same path on every node"),
        ("relative", r"\S+/runs/lost is inside the job's temporary working directory.*Give --run an absolute path"),
    ],
)
def test_a_hopeless_job_fails_before_training_with_the_cure(first_jobs, name, message):
    job = first_jobs[name]
    assert job.returncode != 0 and re.search(r"Job '\w+' failed", job.stdout), job.stdout
    assert re.search(f"^error: {message}", job.stdout, re.MULTILINE), job.stdout
    assert "Traceback" not in job.stdout and "training on" not in job.stdout


def test_a_resubmitted_elastic_job_resumes_and_outlives_a_node(cluster, first_jobs, local_curve):
    assert local_curve[HELD_STEP]["epoch"] == 1
    finish = submit(cluster, "--run", cluster.folder / "run", "--workers", "1:2")
    wait_for(lambda: (cluster.folder / "reached").exists() or finish.is_done())
    cluster.worker.kill()
    (cluster.folder / "released").touch()
    job = finish()

    assert job.returncode == 0, job.stdout
    log = job.stdout[job.stdout.index("resuming") : job.stdout.rindex("}") + 1].split("\n")
    expected = [
        f"resuming from step {FIRST_STEPS} on 2 cpu workers",
        "warning: a worker was lost.*",
        f"resuming from step (8|{FIRST_STEPS}) on 1 cpu worker",  # the newer checkpoint may not be whole yet
        r"epoch 1, step \d+: .* tokens/s",
        r"epoch 2, step \d+: .* tokens/s",
        r'\{.*"stopped_by": ?"epochs".*\}',
    ]
    ours = [line for line in log if line.strip() and not re.search(r"^\(raylet\)|^\s| left$", line)]
    assert re.fullmatch("\n".join(expected), "\n".join(ours)), job.stdout
    assert "\x1b" not in job.stdout and "\r" not in job.stdout
    assert_same_curve(curve(cluster.folder / "run"), local_curve)
