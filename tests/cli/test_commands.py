"""train, evaluate and predict as commands."""

import json
import subprocess
import sys

import pytest
import toy

from distseq.cli import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and gives its exit status or message, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    toy.write("rows.jsonl", toy.sentences(30))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["distseq", *line.replace("TOY", toy.__file__).split()])
        try:
            status = main()
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run


def test_train_evaluate_predict(command, tmp_path):
    status, out, err = command("train tagger --train rows.jsonl --valid rows.jsonl --run run --epochs 2 --hidden 8")
    assert status is None and json.loads(out)["stopped_by"] == "epochs" and "epoch 2" in err
    assert json.loads(command("evaluate run rows.jsonl")[1]).items() >= {"rows": 30, **json.loads(out)["valid"]}.items()
    assert json.loads(command("predict run rows.jsonl --output out.jsonl")[1]) == {"rows": 30}
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [len(row.pop("prediction")) for row in written] == [len(row["tokens"]) for row in written]
    assert written == toy.sentences(30)


def test_flags_override_the_file_which_overrides_the_task(command, tmp_path):
    (tmp_path / "run.toml").write_text(
        'train = "rows.jsonl"\nbatch-tokens = 30\nmax_steps = 9\nhidden = 4\nsparse = false'
    )
    assert json.loads(command("train TOY --config run.toml --run run --max-steps 2")[1])["step"] == 2
    settings = json.loads((tmp_path / "run/run.json").read_text())
    assert settings["options"].items() >= {"batch_tokens": 30, "max_steps": 2, "epochs": 2, "seed": 0}.items()
    assert settings["task_options"].items() >= {"hidden": 4, "sparse": False, "dropout": 0.3}.items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train taggr", "did you mean 'tagger'"),
        ("train missing.py", "does not exist"),
        ("train TOY:nothing", "must define a function `nothing(data)`"),
        ("train tagger --epocs 2", "--epochs"),
        ("train tagger --epochs 0", "epochs must be at least 1, got 0"),
        ("train tagger --workers 3:2", "MIN <= MAX"),
        ("train tagger --workers two", "not a valid integer"),
        ("train tagger --precision flaot64", "did you mean 'float64'"),
        ("train tagger --patience 2", "patience needs validation data"),
        ("train tagger --valid rows.jsonl --monitor acuracy", "did you mean 'accuracy'"),
        ("train tagger --input tokns", "did you mean 'tokens'"),
        ("train tagger --replay 3", "not a distseq run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(command, tmp_path, line, message):
    status, out, err = command(f"{line} --train rows.jsonl --run run")
    assert status and message in f"{status}{err}" and out == ""
    assert not (tmp_path / "run").exists()


def test_help_shows_the_tasks_options_and_defaults(command):
    assert "--batch-tokens" in command("train --help")[1]
    shown = " ".join(command("train TOY --help")[1].split())
    assert "--hidden INTEGER [default: 6]" in shown


def test_a_failed_step_opens_under_pdb_with_no_ray_imported(command):
    toy.write("rows.jsonl", [*toy.sentences(30), toy.sentence(["trap"])])
    line = "train TOY --train rows.jsonl --run run --trap bug --workers 0"
    with pytest.raises(ZeroDivisionError):
        command(line)
    arguments = [*line.replace("TOY", toy.__file__).split(), "--pdb", "--replay", str(len(toy.steps("run")) + 1)]
    keys = "p self.how, 'ray' in __import__('sys').modules\nquit\n"
    ended = subprocess.run([sys.executable, "-m", "distseq", *arguments], input=keys, capture_output=True, text=True)
    assert "('bug', False)" in ended.stdout and "rows.jsonl, line 31" in ended.stderr and ended.returncode == 1
