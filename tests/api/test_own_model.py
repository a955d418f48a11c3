"""docs/own-model.md, followed as its reader would."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import distseq
from distseq.cli.commands import cli

PAGE = (Path(__file__).parents[2] / "docs" / "own-model.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def losses_of(page, run, **options):
    same_as_the_loop = {"batch_tokens": 256, "epochs": 2, "clip_norm": 0, "log_every": 1}
    result = distseq.train(page["task"], train=page["train"], run=run, **same_as_the_loop, **options)
    return [record["loss"] for record in result.history if "loss" in record]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page's variables. As in a notebook, its classes are in no module that a worker could import."""
    names = {"__name__": "__main__", "folder": tmp_path_factory.mktemp("page")}
    with contextlib.chdir(names["folder"]):
        for block in blocks("python"):
            exec(block, names)
    return names


def test_the_task_fits_in_25_lines_and_learns_both_targets(page):
    assert len(blocks("python")[0].splitlines()) <= 25
    scores = page["scores"]
    assert scores["accuracy"] > 0.99 and scores["error"] < 8 and scores["close"] > 0.8 and page["recall"] > 0.9
    assert scores["error"] == pytest.approx(page["result"].valid["error"])
    [found] = page["model"].predict([{"pages": ["item", "cart"], "seconds": [5.0, 40.0]}])
    assert found == {"prediction_stage": ["looking", "buying"], "prediction_spent": pytest.approx(40, abs=10)}


def test_the_run_asks_for_its_task(page):
    with pytest.raises(distseq.InputError, match=r"Visits.*--task"):
        distseq.load(page["folder"] / "runs" / "visits")


def test_the_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_task.py").write_text(blocks("python")[0])
    new = [{"pages": row["pages"], "seconds": row["seconds"]} for row in page["valid"]]
    for name, rows in {"train": page["train"], "valid": page["valid"], "new": new}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = blocks("sh")[0].replace("--workers 2", "--workers 0 --epochs 2").splitlines()
    trained, scored, _ = (
        json.loads(CliRunner().invoke(cli, shlex.split(line)[1:], catch_exceptions=False).stdout) for line in lines
    )
    assert scored["rows"] == 100 and scored["loss"] == pytest.approx(trained["valid"]["loss"])
    assert distseq.load("runs/visits", task="my_task.py").module.read.hidden_size == 64
    written = [json.loads(line) for line in Path("predictions.jsonl").read_text().splitlines()]
    assert [len(row["prediction_stage"]) for row in written] == [len(row["pages"]) for row in new]


def test_a_plain_loop_has_the_trainers_losses(page, tmp_path):
    assert page["losses"] == pytest.approx(losses_of(page, tmp_path, workers=0), rel=1e-4)


def test_a_share_with_no_rows_adds_nothing(page):
    built, nothing = page["built"], page["step"].share[page["step"].rows[:0]]
    total = distseq.nn.loss_total(built.criterion, built.model(built.inputs_of(nothing)), built.targets_of(nothing))
    total.sum().backward()
    assert total.tolist() == [0, 0]


@pytest.mark.ray
def test_two_ray_workers_have_the_same_losses_in_the_trainer_and_in_a_loop_of_ones_own(page, tmp_path):
    from distseq.cluster.session import connected

    with connected(embedded_cpus=2):
        assert losses_of(page, tmp_path / "run", workers=2) == pytest.approx(page["losses"], rel=1e-4)
        page["storage"] = str(tmp_path / "ray")
        exec(blocks("py")[0], page)
    assert page["ray_losses"] == pytest.approx(page["losses"], rel=1e-4)
