import csv
import random

import pytest
from click.testing import CliRunner

import distseq
from distseq.cli.commands import cli

QUICK = {"workers": 0, "quiet": True}
LEARN = {"hidden": 16, "epochs": 10, "learning_rate": 0.03, "dropout": 0.0, **QUICK}
CYCLE = ["Log in", "Search", "Check out"]


def test_an_unsorted_log_gives_each_user_one_event_even_where_the_log_usually_ends(tmp_path):
    lengths = {user: 2 if user % 5 else 3 + user % 3 for user in range(40)}
    lines = [f"{user},2024-01-0{day + 1},{CYCLE[day % 3]}\n" for user, days in lengths.items() for day in range(days)]
    random.Random(0).shuffle(lines)
    log, output = tmp_path / "log.csv", tmp_path / "next.csv"
    log.write_text("user,timestamp,event\n" + "".join(lines))
    run = distseq.train("lm", train=log, group_by="user", order_by="timestamp", run=tmp_path / "run", **LEARN)
    assert distseq.load(run).predict([{"event": CYCLE[:2]}]) == [["Log in", "Search", "<eos>"]]

    command = ["predict", tmp_path / "run", log, "--next-token", "--output", output, "--workers", 0]
    assert CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False).exit_code == 0
    found = {int(row["user"]): row["prediction"] for row in csv.DictReader(output.read_text().splitlines())}
    assert found == {user: CYCLE[days % 3] for user, days in lengths.items()}


@pytest.mark.parametrize("streams", [0, 2])
def test_ids_stay_numbers_and_an_empty_row_gets_the_usual_first_one(tmp_path, streams):
    run = distseq.train("lm", train=[{"events": [7, 8, 9]}] * 60, run=tmp_path, streams=streams, **LEARN)
    rows = [{"events": [7, 8]}, {"events": []}, {"events": [7]}]
    assert distseq.load(run).predict(rows, next_token=True) == [9, 7, 8]


def test_other_models_are_refused(tmp_path):
    rows = [{"tokens": ["a"], "tags": ["X"]}, {"tokens": ["b"], "tags": ["Y"]}]
    run = distseq.train("tagger", train=rows, run=tmp_path, epochs=1, hidden=4, **QUICK)
    with pytest.raises(distseq.InputError, match="not a language model"):
        distseq.predict(run, rows, next_token=True, **QUICK)
