import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import sweep_task
from click.testing import CliRunner
from sweep_task import losses, write_data

from distseq import InputError
from distseq.cli.commands import cli

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def arguments(tmp_path):
    data = write_data(tmp_path)
    paths = ["--train", data["train"], "--valid", data["valid"], "--run", str(tmp_path / "it's a $weep")]
    return ["sweep", sweep_task.__file__, *paths]


def run(arguments):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_printed_command_reproduces_the_winner(arguments, tmp_path):
    (tmp_path / "sweep.toml").write_text('width = 9\nmarker = "-a b"\nclip-norm = 0\n')
    searches = ["learning-rate=loguniform:1e-3,1e-1", "width=uniform:2,6", "bias=grid:no", "patience=choice:none,9"]
    flags = ["--trials", "3", "--workers", "0", "--config", str(tmp_path / "sweep.toml")]
    result = run([*arguments, *flags, *(word for search in searches for word in ("--search", search))])
    assert result["options"]["bias"] is False and result["options"]["width"] in range(2, 7)
    program, *words = shlex.split(result["command"])
    again = run(words)
    assert program == "distseq" and again["valid"]["loss"] == result["score"]
    assert losses(again["run"]) == losses(result["best"])


def test_a_config_file_can_hold_the_search(arguments, tmp_path):
    (tmp_path / "sweep.toml").write_text('search = ["width=grid:2,3", "seed=grid:1,2"]\nepochs = 1\nworkers = 0\n')
    assert len(run([*arguments, "--config", str(tmp_path / "sweep.toml")])["trials"]) == 4


@pytest.mark.parametrize(
    ("searches", "message"),
    [
        (["width"], "takes NAME=grid"),
        (["width=1,2"], "takes NAME=grid"),
        (["width=gird:1,2"], "did you mean 'grid'"),
        (["width=grid:1,2.5"], "not a valid integer"),
        (["width=grid:"], "at least one value"),
        (["width=uniform:1,2,3"], "two numbers"),
        (["learning-rate=loguniform:0,1"], "0 < low < high"),
        (["precision=choice:float8"], "float8"),
        (["width=grid:1", "width=grid:2"], "searched twice"),
    ],
)
def test_a_bad_search_is_refused(arguments, searches, message):
    with pytest.raises(InputError, match=message):
        run([*arguments, *(word for search in searches for word in ("--search", search))])


def test_bad_data_is_refused_before_ray_starts(arguments, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match="nowhere"):
        run([*arguments, "--search", "width=grid:1,2", "--train", "nowhere.jsonl"])


def test_the_flags_need_no_heavy_import():
    check = "import sys, distseq.cli.sweep; assert not {'torch', 'ray', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_job_script_sweeps_what_the_flags_leave_open(tmp_path, monkeypatch, capsys):
    words = [("The", "DET"), ("dog", "NOUN"), ("runs", "VERB")]
    sentence = "".join(f"{n}\t{word}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n" for n, (word, tag) in enumerate(words, 1))
    for split in ("train", "dev"):
        (tmp_path / f"en_ewt-ud-{split}.conllu").write_text(f"{sentence}\n" * 4)
    flags = f"--data {tmp_path} --run {tmp_path}/sweep --workers 0 --trials 2 --epochs 1 --hidden 8"
    monkeypatch.syspath_prepend(JOBS)
    monkeypatch.setattr(sys, "argv", ["sweep_tagger.py", *flags.split(), "--search", "dropout=grid:0,0.5"])
    runpy.run_path(str(JOBS / "sweep_tagger.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out)
    assert sorted(trial["options"]["dropout"] for trial in result["trials"]) == [0, 0.5]
    assert result["options"].keys() == {"dropout", "learning_rate"} and "ewt_tagger.py --train" in result["command"]
