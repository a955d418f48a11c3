import json
import signal
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pyarrow as pa
import pytest
import torch
import toy
from s3_server import s3, s3_endpoint  # noqa: F401
from source_files import read

import distseq
from distseq.data.writers import write_tables

ROWS = toy.sentences(30)
OPTIONS = {"workers": 0, "quiet": True, "checkpoint_every": 2}


TRAIN_AND_HANG = """
import json, sys, distseq, toy

def hang(record, model):
    if record.get("step") == 7:
        print("hanging", flush=True)
        sys.stdin.read()

distseq.train(toy.task, callbacks=[hang], **json.loads(sys.argv[1]))
"""


def steps_of(result):
    return [record for record in result.history if "step" in record]


def test_train_kill_resume_and_predict_with_everything_on_s3(s3, tmp_path):  # noqa: F811
    for name, rows in {"data/a.parquet": ROWS[:20], "data/b.parquet": ROWS[20:]}.items():
        write_tables([pa.Table.from_pylist(rows)], s3.uri(name))
    unbroken = distseq.train(toy.task, train=ROWS, run=tmp_path, **OPTIONS)
    data, run, cache = s3.uri("data"), s3.uri("run"), s3.uri("cache")
    arguments = {"train": data, "run": run, "cache": cache, **OPTIONS}

    command = [sys.executable, "-c", TRAIN_AND_HANG, json.dumps(arguments)]
    with Popen(command, cwd=Path(toy.__file__).parent, stdin=PIPE, stdout=PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "hanging\n"
            with pytest.raises(distseq.InputError, match="is in use by another process"):
                distseq.train(toy.task, **arguments)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and "run/.lock" in s3.keys()  # noqa: SIM118

    seen = []
    resumed = distseq.train(toy.task, callbacks=[lambda record, _: seen.append(record)], **arguments)
    assert 1 < seen[0]["step"] <= 7 < resumed.step
    assert steps_of(resumed) == steps_of(unbroken)
    torch.testing.assert_close(toy.weights(run), toy.weights(tmp_path), rtol=0, atol=0)

    assert distseq.evaluate(resumed, data, cache=cache, workers=0) == distseq.evaluate(unbroken, ROWS, workers=0)
    assert distseq.predict(run, data, output=s3.uri("tagged.jsonl"), cache=cache, workers=0) == 30
    assert read(s3.uri("tagged.jsonl")) == distseq.predict(unbroken, ROWS, workers=0).to_pylist()
    keys = s3.keys()
    assert any(key.startswith("cache/shards/") for key in keys) and not any("/." in f"/{key}" for key in keys)
