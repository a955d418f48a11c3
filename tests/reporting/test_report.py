import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from click.testing import CliRunner
from s3_server import s3, s3_endpoint  # noqa: F401

import distseq
from distseq import nn
from distseq.cli.commands import cli
from distseq.reporting import curves, worst_rows
from distseq.reporting.timings import read_timings
from distseq.storage import Location
from distseq.training.tensor_files import read_record, write_record

ROWS, VALID = toy.sentences(30), toy.sentences(12, seed=1)
QUICK = {"workers": 0, "quiet": True}
ATTACK = "</style></title></text></svg>\"'><script src=//evil.invalid onload=x>{{7*7}}&amp;"
TAGS = """html head meta title style body h1 h2 p b i code div span section figure figcaption article dl dt dd bdi
table tr th td details summary pre svg g path text polyline polygon circle rect marker"""


class Page(HTMLParser):
    """Fails on any element or attribute that could run code or reach the network."""

    def __init__(self, file):
        super().__init__()
        self.html, self.sections, self.wrong, self._section = Location.of(file).read().decode(), {}, 0, "head"
        self.feed(self.html)
        self.sections = {name: " ".join(text.split()) for name, text in self.sections.items()}

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split()
        assert not [name for name, _ in attributes if re.match("on|src|href", name)]
        self._section = dict(attributes)["id"] if tag == "section" else self._section
        self.wrong += ("class", "wrong") in attributes

    def handle_data(self, data):
        self.sections[self._section] = f"{self.sections.get(self._section, '')} {data}"

    def __getitem__(self, section):
        return self.sections[section]

    def worst(self):
        """(line, loss) of the first list of rows."""
        listed = self["worst"].partition("By the row's summed loss")[0]
        return [(int(line), float(loss)) for loss, line in re.findall(r"loss ([\d.e-]+) ·.*?line (\d+)", listed)]


def report(run, **options):
    return Page(distseq.report(run, **options))


def edit(file, change):
    record = read_record(Location.of(file))
    change(record)
    write_record(Location.of(file), record)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    valid = toy.write(folder / "valid.jsonl", VALID)
    return distseq.train(toy.task, train=ROWS, valid=valid, run=folder / "run", criterion="plain", **QUICK)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_the_command_shows_a_whole_run(trained, run):
    printed = CliRunner().invoke(cli, ["report", str(run)], catch_exceptions=False).stdout
    assert json.loads(printed) == {"output": str(run / "report.html")}
    page = Page(run / "report.html")
    assert f"Finished 2 epochs in {trained.step} steps" in page["head"]
    assert f"{trained.valid['accuracy']:.5g} accuracy at step {trained.best_step}" in page["head"]
    assert f"step 3: {toy.steps(run)[2]['loss']:.5g}" in page["learning"]
    assert all(word in page["time"] for word in ("tokens a second", "loading", "compute", "waiting", "rank 0"))
    assert re.search("Sequential.*Embedding · 65 weights.*LSTM.*hidden_size=6.*Linear · 39 weights", page["model"])
    assert "batch_tokens 40" in page["settings"] and f"torch {torch.__version__}" in page["settings"]


@pytest.mark.parametrize("task", [toy.task, toy.two_heads, lambda data: toy.language(data, streams=None)])
def test_worst_rows_have_the_loss_that_evaluate_gives_them(tmp_path, task):
    valid = toy.write(tmp_path / "valid.jsonl", VALID)
    distseq.train(task, train=ROWS, valid=valid, run=tmp_path / "run", max_steps=2, **QUICK)
    losses = {line: distseq.evaluate(tmp_path / "run", [row], workers=0)["loss"] for line, row in enumerate(VALID, 1)}
    worst = report(tmp_path / "run").worst()
    assert [loss for _, loss in worst] == pytest.approx(sorted(losses.values(), reverse=True)[:10], rel=1e-4)
    assert all(loss == pytest.approx(losses[line], rel=1e-4) for line, loss in worst)


def test_mistakes_are_marked_but_not_ignored_steps(run):
    tokens = toy.WORDS * 20
    [tags] = distseq.load(run).predict([{"tokens": tokens}])
    tags[100:103] = ["ABC"[tags[100] == "A"], "unseen", "_"]
    page = report(run, data=[toy.sentence(tokens, tags), toy.sentence(["w1"], ["_"])])
    assert page.wrong == 2 and "steps 91 to 150 of 240" in page["worst"]
    assert "scored 1 of the 2 rows" in page["worst"] and "unseen in training: 1" in page["worst"]


def test_large_data_is_sampled_and_says_so(run, tmp_path, monkeypatch):
    for part in range(3):
        toy.write(tmp_path / f"part-{part}.jsonl", toy.sentences(100, seed=part))
    monkeypatch.setattr(worst_rows, "MOST_ROWS", 9)
    sampled = report(run, data=tmp_path / "part-*.jsonl")["worst"]
    assert "scored 9 of the 300 rows" in sampled and "at random" in sampled and "part-2.jsonl, line" in sampled
    monkeypatch.setattr(worst_rows, "MOST_SECONDS", 0)
    assert re.search("scored 1 of the 300 rows.*Time ran out", report(run, data=tmp_path / "part-*.jsonl")["worst"])


def test_faults_in_the_arguments_are_raised(run, tmp_path):
    bad = toy.write(tmp_path / "bad.jsonl", [VALID[0], toy.sentence(["w1", "w2"], ["A"])])
    faults = {
        r"bad\.jsonl, line 2": {"data": bad},
        "does not exist": {"task": tmp_path / "absent.py"},
        "not an HTML file": {"output": run / "run.json"},
        "checkpoint must be": {"checkpoint": 999},
    }
    for message, options in faults.items():
        with pytest.raises(distseq.InputError, match=message):
            distseq.report(run, **options)
    with pytest.raises(distseq.InputError, match="not a distseq run"):
        distseq.report(tmp_path)
    assert not list(tmp_path.rglob("*.html"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("private.jsonl", "has changed"), ("absent.jsonl", "not found"), ("other://bucket/rows", "outside the run's")],
)
def test_a_run_cannot_make_the_page_show_other_data(run, tmp_path, name, reason):
    toy.write(tmp_path / "private.jsonl", [toy.sentence(["secret"])])
    edit(run / "run.json", lambda settings: settings["data"].update(valid=name))
    page = report(run)
    assert reason in page["worst"] and "--data PATH" in page["worst"] and "secret" not in page.html


def test_relative_data_is_found_from_another_directory(run, tmp_path):
    toy.write(tmp_path / "beside.jsonl", VALID)
    edit(run / "run.json", lambda settings: settings["data"].update(valid="beside.jsonl"))
    assert "scored 12 of the 12 rows" in report(run)["worst"]


def test_code_that_a_run_names_is_not_executed(tmp_path):
    file, mark = tmp_path / "own.py", tmp_path / "executed"
    file.write_text(f"import toy\nopen({str(mark)!r}, 'w').close()\ntask = lambda data: toy.task(data, trap='branch')")
    valid = toy.write(tmp_path / "valid.jsonl", VALID)
    distseq.train(file, train=ROWS, valid=valid, run=tmp_path / "run", max_steps=2, **QUICK)
    mark.unlink()
    page = report(tmp_path / "run")
    assert "--task FILE.py" in page["worst"] and "Trap" in page["model"] and not mark.exists()
    assert len(report(tmp_path / "run", task=file).worst()) == 10


def hostile(data, *, note: str = ""):
    words, tags = data.tokens(ATTACK), data.labels("tags")
    embed, score = torch.nn.Embedding(len(words), 4), torch.nn.Linear(4, len(tags))
    if note.endswith("fail"):
        raise ValueError(ATTACK)
    return distseq.Task(
        model=nn.DAG().connect(embed, score).set_input(embed).set_output(score).set_label(embed, ATTACK),
        criterion=torch.nn.CrossEntropyLoss(),
        inputs=words,
        targets=tags,
        metrics={ATTACK: distseq.Accuracy()},
    )


def test_text_stays_text(tmp_path):
    rows = toy.write(tmp_path / "<script>.jsonl", [{ATTACK: ["<img src=x>", "b"], "tags": ["<iframe>", "B"]}] * 3)
    search, folder = {"note": distseq.Grid([ATTACK, "fail"])}, tmp_path / "<object>"
    distseq.sweep(hostile, search=search, train=rows, valid=rows, run=folder, epochs=1, **QUICK)
    edit(
        folder / "trials/001/run.json",
        lambda settings: settings["identity"]["module"].update({"model.nodes.1": ATTACK}),
    )
    page = report(folder)
    for section in ("head", "options", "ranking", "learning", "model", "settings", "worst"):
        assert ATTACK in page[section]
    assert all(text in page["worst"] for text in ("<img src=x>", "<iframe>", "<script>.jsonl"))
    assert f"{ATTACK} (Embedding #0)" in page["model"] and "Why trial 2 failed" in page["ranking"]


@pytest.mark.parametrize(("task", "monitor"), [(toy.two_heads, "loss"), (toy.language, "perplexity")])
def test_a_sweep_is_ranked_with_or_without_its_results(tmp_path, task, monitor):
    search = {"learning_rate": distseq.LogUniform(1e-4, 1e-1), "seed": distseq.Grid([1, 2, 3])}
    result = distseq.sweep(task, search=search, train=ROWS, valid=VALID, run=tmp_path, trials=3, max_steps=2, **QUICK)
    ranks = ".*".join(f"{rank} {one['trial']} {one['score']:.5g} " for rank, one in enumerate(result.trials, 1))
    for _ in range(2):
        page = report(tmp_path)
        assert re.search(ranks, page["ranking"]) and f"best run: trial {result.trials[0]['trial']}" in page["ranking"]
        assert all(f"{monitor} against {option}" in page["options"] for option in search)
        assert f"lowest validation {monitor}" in page["head"]
        (tmp_path / "results.json").unlink(missing_ok=True)
    shutil.rmtree(tmp_path / "trials")
    assert "No trial has a score yet" in report(tmp_path)["options"]


def test_a_run_is_shown_before_its_first_checkpoint(tmp_path):
    pages = []
    distseq.train(
        toy.task, train=ROWS, run=tmp_path, max_steps=1, callbacks=[lambda *_: pages.append(report(tmp_path))]
    )
    assert "at step 1, with 0 of 2 epochs done. It has no checkpoint yet" in pages[0]["head"]
    assert "LSTM" in pages[0]["model"] and "no checkpoint yet" in pages[0]["worst"]
    page = report(tmp_path)
    assert "Stopped by max_steps" in page["head"] and "tokens a second" in page["head"]
    assert "no validation data" in page["worst"]


def test_an_export_and_a_version_1_run(run, tmp_path):
    distseq.export(run, output=tmp_path / "export", program=False)
    page = report(tmp_path / "export", data=VALID)
    assert "LSTM" in page["model"] and "scored 12 of the 12 rows" in page["worst"]
    old = Path(toy.__file__).parent / "fixtures/version-1/run"
    assert "scored 5 of the 5 rows" in report(old, output=tmp_path / "old.html")["worst"]


def test_a_long_log_keeps_its_spike_and_survives_bad_lines(run):
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"step": {n}, "loss": {500 if n == 77_777 else 1 + n % 2}}}\n' for n in range(100_000))
        file.write('[]\n{"step": "x"}\n{"step": 1, "loss": "y", "valid": {"z": [1]}}\n{"step": 100000, "lo')
    loss = curves.History(Location.of(run) / "metrics.jsonl", None).training["loss"]
    assert curves.MOST_POINTS / 2 < len(loss) <= curves.MOST_POINTS and (np.diff(loss.steps) > 0).all()
    assert (loss.lows.min(), loss.highs.max(), np.median(loss.values)) == (1, 500, 1.5)
    assert abs(loss.steps[loss.highs.argmax()] - 77_777) < 256
    assert Path(distseq.report(run)).stat().st_size < 100_000


def test_time_is_split_over_a_changing_number_of_ranks(run):
    one, two = [{"loading": 1, "waiting": 0}], [{"loading": 1, "waiting": 0}, {"loading": 1, "waiting": 4}]
    toy.write(run / "timings.jsonl", [{"seconds": 10, "ranks": ranks} for ranks in (one, two, two, [{}], [])])
    assert read_timings(Location.of(run) / "timings.jsonl").whole == {"loading": 3, "compute": 23, "waiting": 4}
    assert re.search("busiest of 2 ranks worked 25.0% longer.*last 2 of 3 epochs", report(run)["time"])


def test_a_run_and_its_data_on_an_object_store(s3):  # noqa: F811
    Location.of(s3.uri("valid.jsonl")).write("".join(json.dumps(row) + "\n" for row in VALID).encode())
    distseq.train(toy.two_heads, train=ROWS, valid=s3.uri("valid.jsonl"), run=s3.uri("run"), **QUICK)
    assert distseq.report(s3.uri("run")) == f"s3://{s3.name}/run/report.html"
    page = Page(s3.uri("run/report.html"))
    assert "scored 12 of the 12 rows" in page["worst"] and "endpoint_override" not in page.html
