import json
from itertools import combinations

import pytest
from source_files import write

from distseq.data import inspection
from distseq.data.inspection import format_inspection, inspect_source
from distseq.data.sources import limits, open_source


def test_lengths_labels_and_padding(monkeypatch):
    monkeypatch.setattr(inspection, "PADDED_BATCH_ROWS", 2)
    monkeypatch.setattr(limits, "TABLE_BYTES", 30)
    lengths = [1, 2, 2, 3, 12]
    report = inspect_source(open_source({"tokens": [["a"] * n for n in lengths], "label": list("xyyxy")}))
    tokens, label = json.loads(json.dumps(report))["columns"]
    batches = list(combinations(lengths, 2))
    waste = 1 - sum(map(sum, batches)) / sum(2 * max(batch) for batch in batches)
    assert [tokens["lengths"][key] for key in ("min", "median", "max", "total")] == [1, 2, 12, 20]
    assert tokens["lengths"]["padding_waste"] == pytest.approx(waste)
    assert label["top_values"] == [["y", 3], ["x", 2]]
    assert "'y' (3), 'x' (2)" in format_inspection(report) and report["problems"] == []


def test_problems_give_their_first_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", 30)
    fine = {"x": [[1.0]], "tags": ["a"], "label": "pos"}
    changes = [{}, {"x": [[float("nan")]]}, {"tags": ["a", None]}, {"x": [], "tags": []}, {"label": "Pos"}]
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps(fine | change) for change in changes))
    report = inspect_source(open_source(path))
    assert {(one["column"], one["problem"], one.get("first", "")[-6:]) for one in report["problems"]} == {
        ("x", "NaN or infinity", "line 2"),
        ("tags", "null", "line 3"),
        ("tags", "length differs from x", "line 3"),
        ("x", "empty list", "line 4"),
        ("tags", "empty list", "line 4"),
        ("label", "'pos' and 'Pos' differ only in case or spaces", ""),
    }
    json.dumps(report, allow_nan=False)


def test_many_values_are_not_held_and_text_cannot_act_on_the_terminal():
    report = inspect_source(open_source({"id": range(2000), "\x1b[2J": ["\x07"] * 2000}))
    assert report["columns"][0] == {"name": "id", "type": "int64", "min": 0, "max": 1999, "distinct": None}
    assert format_inspection(report).replace("\n", "").isprintable()
