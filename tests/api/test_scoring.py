import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toy
from source_files import write

import distseq
from distseq import InputError, nn
from distseq.api import model as model_module
from distseq.data.sources import limits

ROWS = [row | {"id": f"{place:03}"} for place, row in enumerate(toy.sentences(25, seed=1))]
QUICK = {"workers": 0, "quiet": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return distseq.train(toy.task, train=toy.sentences(60), run=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lookup(data, *, per_row: bool = False):
    """Learns the label that goes with each code."""
    codes, labels = data.tokens("code"), data.labels("label", per_row=per_row)
    layers = [torch.nn.Embedding(len(codes), len(labels)), *[nn.Reduce("last")] * per_row]
    return distseq.Task(
        model=torch.nn.Sequential(*layers),
        criterion=torch.nn.CrossEntropyLoss(),
        inputs=codes,
        targets=labels,
        defaults={"epochs": 4, "learning_rate": 2.0},
    )


def test_predict_needs_no_target_and_keeps_the_columns_and_the_order(run, monkeypatch):
    alone = [distseq.load(run).predict([row])[0] for row in ROWS]
    monkeypatch.setattr(model_module, "CHUNK_TOKENS", 20)
    monkeypatch.setattr(limits, "TABLE_BYTES", 300)
    rows = [{"id": row["id"], "TOKENS": row["tokens"]} for row in ROWS] + [{"id": None, "TOKENS": []}]
    files = [toy.write("a.jsonl", rows[:18]), toy.write("b.jsonl", rows[18:])]
    expected = [row | {"prediction": tags} for row, tags in zip(rows, [*alone, []], strict=True)]
    assert distseq.predict(run, files, **QUICK).to_pylist() == expected
    assert distseq.predict(run, files, output="out.parquet", **QUICK) == 26
    assert pq.read_table("out.parquet").to_pylist() == expected
    with pytest.raises(InputError, match="already has a column 'prediction'"):
        distseq.predict(run, "out.parquet", **QUICK)


def test_a_failed_predict_leaves_the_earlier_output(run, tmp_path):
    write(tmp_path / "out" / "tags.jsonl", "earlier")
    files = [toy.write("a.jsonl", ROWS), toy.write("b.jsonl", [ROWS[0], {"tokens": ["w1", None]}])]
    with pytest.raises(InputError, match=r"b\.jsonl, line 2, column 'tokens'"):
        distseq.predict(run, files, output="out/tags.jsonl", **QUICK)
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["earlier"]


def test_evaluate_agrees_with_predict_and_counts_unseen_labels_as_errors(run):
    predictions = distseq.load(run).predict(ROWS)
    rows = [row | {"tags": tags} for row, tags in zip(ROWS, predictions, strict=True)]
    assert distseq.evaluate(run, pa.table(pa.array(rows)).to_reader(), **QUICK)["accuracy"] == 1
    rows[3]["tags"] = ["NEW"] * len(rows[3]["tags"])
    scores = distseq.evaluate(run, rows, **QUICK)
    assert scores["rows"] == 25 and 0 < scores["loss"] < 9
    assert scores["accuracy"] == pytest.approx(1 - len(rows[3]["tags"]) / sum(map(len, predictions)))


def test_text_that_looks_like_numbers_is_read_as_in_training(tmp_path):
    write(tmp_path / "train.csv", "code,label\n007,01\n7,1\n1.50,2.0\n1.5,2\nNA,null\nx,y\ny,x\nz,z\nu,u\nv,v\nw,w\n")
    write(tmp_path / "valid.csv", "code,label\n1.50,2.0\n7,1\n1.5,2\n")
    write(tmp_path / "zeros.csv", "code,label\n007,01\n7,1\n")
    write(tmp_path / "stray.csv", "code,label\n" + "7,1\n" * 30 + "NA,null\n")
    run = distseq.train(lookup, train="train.csv", valid="valid.csv", run="run", **QUICK)
    assert run.history[-1]["valid"]["accuracy"] == 1
    for name in ("valid.csv", "zeros.csv", "stray.csv"):
        assert distseq.evaluate(run, name, checkpoint="last", **QUICK)["accuracy"] == 1
    assert distseq.predict(run, "zeros.csv", checkpoint="last", **QUICK).to_pylist() == [
        {"code": "007", "label": "01", "prediction": "01"},
        {"code": "7", "label": "1", "prediction": "1"},
    ]


def test_long_tables_are_read_like_the_training_data(tmp_path):
    write(tmp_path / "train.csv", "ann,2,a,A\nbob,9,b,B\nann,1,b,A\nbob,3,a,B\n")
    write(tmp_path / "test.csv", "cy,10,b,B\ndi,5,a,A\ncy,9,a,B\n")
    options = {"columns": "user,time,code,label", "group_by": "user", "order_by": "time", "per_row": True}
    run = distseq.train(lookup, train="train.csv", valid="test.csv", run="run", **options, **QUICK)
    assert distseq.evaluate(run, "test.csv", **QUICK)["accuracy"] == run.valid["accuracy"] == 1
    steps = [{"user": "cy", "time": 2, "code": "b"}, {"user": "cy", "time": 1, "code": "a"}]
    assert distseq.predict(run, toy.write("steps.jsonl", steps), **QUICK).to_pylist() == [
        {"user": "cy", "time": [1, 2], "code": ["a", "b"], "prediction": "B"}
    ]
    assert distseq.load(run).predict([{"code": ["b", "a"]}, {"code": ["b"]}]) == ["A", "B"]  # grouped already


def test_inspect_takes_read_options(tmp_path):
    write(tmp_path / "steps.csv", "user,code\nann,a\nbob,b\nann,c\n")
    assert json.loads(json.dumps(distseq.inspect("steps.csv", group_by="user")))["rows"] == 2
    with pytest.raises(InputError, match="did you mean 'group_by'"):
        distseq.inspect("steps.csv", groupby="user")
