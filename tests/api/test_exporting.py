import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from s3_server import s3, s3_endpoint  # noqa: F401

import distseq
from distseq import InputError, nn

QUICK = {"workers": 0, "quiet": True}
TINY = {"embedding": 8, "hidden": 8, "max_steps": 3, **QUICK}
SENTENCES = [
    {"tokens": ["Ann", "saw", "Åre"], "tags": ["B-PER", "O", "B-LOC"]},
    {"tokens": ["Ann", "Lee", "saw", "Ann"], "tags": ["B-PER", "I-PER", "O", "B-PER"]},
]
SERIES = [
    {"text": "so Good so", "signal": [[1e9 + 1, 2.0], [1e9 + 3, 0.0]], "shop": 7, "label": 100.5},
    {"text": "not good", "signal": [[1e9, 5.0]], "shop": 7, "label": 250.0},
]
# The class Served comes from the manual, so that what it tells users to copy is what is tested.
[SERVED] = re.findall(
    r"```python\n(import json.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.S
)
WITHOUT_DISTSEQ = f"""
import sys
sys.modules.update(dict.fromkeys(["distseq", "numba", "pyarrow", "ray"]))
{SERVED}
print(json.dumps([list(map(Served(folder), batches)) for folder, batches in json.load(sys.stdin).items()]))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (data := folder / "train.jsonl").write_text("\n".join(map(json.dumps, SENTENCES * 4)))
    distseq.train("tagger", train=data, valid=data, run=folder / "run", **TINY)
    return folder / "run"


def test_programs_agree_with_the_models_in_a_process_without_distseq(run, tmp_path):
    options = {"input": ["text", "signal", "shop"], "encoder": "transformer", "layers": 1}
    regressor = distseq.train("classifier", train=SERIES * 4, run=tmp_path / "run", **options, **TINY)
    longer = {"tokens": ["saw", "", "A\u030are", "new", "ANN", "Lee"] * 5}
    other = {"text": "GOOD new " * 9, "signal": [], "shop": 8}
    batches = {
        str(tmp_path / "tagger"): [[*SENTENCES, {"tokens": []}, longer], [{"tokens": ["A"]}], [{"tokens": []}] * 2],
        str(tmp_path / "regressor"): [[*SERIES, other], SERIES[1:]],
    }
    for source, folder in zip([run, regressor], batches, strict=True):
        assert distseq.export(source, output=folder)["program"] == f"{folder}/program.pt2"
    served = subprocess.run(
        [sys.executable, "-c", WITHOUT_DISTSEQ], input=json.dumps(batches), capture_output=True, text=True
    )
    assert served.returncode == 0, served.stderr
    tags, numbers = json.loads(served.stdout)
    assert len(set(tags[0])) > 1
    for found, rows in zip(tags, batches[str(tmp_path / "tagger")], strict=True):
        assert found == [tag for row in distseq.load(run).predict(rows) for tag in row]
    for found, rows in zip(numbers, batches[str(tmp_path / "regressor")], strict=True):
        assert found == pytest.approx(distseq.load(regressor).predict(rows), rel=1e-5)
    with zipfile.ZipFile(tmp_path / "tagger/program.pt2") as archive:
        members = [archive.read(name) for name in archive.namelist()]
    assert not any(b".py" in member or member.startswith(b"PK") for member in members)  # no source paths, no pickles


def test_the_folder_stands_alone_and_names_no_path(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "private-copy")
    written = distseq.export(copy, output=tmp_path / "model", program=False)
    shutil.rmtree(copy)
    scores = distseq.evaluate(run, SENTENCES, **QUICK)
    assert written == {"output": str(tmp_path / "model"), "step": scores["step"], "needs_task": False, "program": None}
    assert distseq.evaluate(tmp_path / "model", SENTENCES, **QUICK) == scores
    files = [file for file in (tmp_path / "model").rglob("*") if file.is_file()]
    assert {file.name for file in files} == {"run.json", "model.json", "checkpoint.json", "model.safetensors"}
    assert not any(b"private" in file.read_bytes() for file in files)
    with pytest.raises(InputError, match="is an export"):
        distseq.train("tagger", train=SENTENCES, run=tmp_path / "model", **TINY)


def test_nothing_is_replaced(run, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for output in notes, tmp_path, run:
        with pytest.raises(InputError, match="already exists"):
            distseq.export(run, output=output)
    assert notes.read_text() == "mine" and list(tmp_path.iterdir()) == [notes]
    (empty := tmp_path / "empty").mkdir()
    distseq.export(run, output=empty, program=False)
    assert distseq.load(empty).step == distseq.load(run).step


def test_a_failed_write_leaves_nothing(run, tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
            distseq.export(run, output=tmp_path / "model", program=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_to_an_object_store(run, s3):  # noqa: F811
    assert distseq.export(run, output=s3.uri("model"), program=False)["output"] == f"s3://{s3.name}/model"
    assert distseq.load(s3.uri("model")).predict(SENTENCES) == distseq.load(run).predict(SENTENCES)
    with pytest.raises(InputError, match="already exists"):
        distseq.export(run, output=s3.uri("model"))


class RowByRow(torch.nn.Module):
    def forward(self, x):
        return x.with_flat(torch.cat([row.cumsum(0) for row in x.to_list()]))


def test_a_model_that_cannot_be_traced_still_gets_its_folder(tmp_path):
    def task(data):
        words, tags = data.tokens("tokens"), data.labels("tags")
        model = torch.nn.Sequential(torch.nn.Embedding(len(words), len(tags)), RowByRow())
        return distseq.Task(model=model, criterion=nn.CRF(len(tags)), inputs=words, targets=tags)

    run = distseq.train(task, train=SENTENCES, run=tmp_path / "run", max_steps=1, **QUICK)
    with pytest.warns(UserWarning, match="no program.pt2: torch.export cannot trace"):
        written = distseq.export(run, output=tmp_path / "model", task=task)
    assert written["needs_task"] and written["program"] is None and not list((tmp_path / "model").glob("program*"))
    exported, trained = (distseq.load(folder, task=task) for folder in (tmp_path / "model", run))
    assert exported.predict(SENTENCES) == trained.predict(SENTENCES)
