import io
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_files import write

from distseq.cli import main

GOOD = '{"tokens": ["a", "b"], "tags": ["X", "Y"]}\n'
NUMBERS = '{"tokens": [0.5, 1.5], "tags": ["X", "Y"]}\n'
pq.write_table(pa.table({"tokens": [["a"]], "tags": [["X"]]}), PARQUET := io.BytesIO())
CASES = {
    "misnamed.jsonl": (GOOD.replace("tokens", "token"), " has no column 'tokens'; did you mean 'token'?"),
    "unequal.jsonl": (
        GOOD + "\n" + GOOD.replace(', "Y"', ""),
        ", line 3, column 'tags': has 1 steps, but 'tokens' has 2",
    ),
    "null.jsonl": (GOOD + GOOD.replace('"b"', "null"), ", line 2, column 'tokens': a value is missing"),
    "unlabelled.jsonl": (GOOD + '{"tokens": ["a"]}', ", line 2, column 'tags': a value is missing"),
    "nan.jsonl": (NUMBERS + NUMBERS.replace("1.5", "NaN"), ", line 2, column 'tokens': "),
    "cut.jsonl": (GOOD + GOOD[:25], ", line 2"),
    "cut.parquet": (PARQUET.getvalue()[:-20], " (is it truncated or damaged?)"),
    "empty.jsonl": ("", " has no rows"),
    "header.csv": ("tokens,tags\n", " has no rows"),
}


@pytest.mark.parametrize("role", ["--train", "--valid"])
@pytest.mark.parametrize("name", CASES)
def test_bad_data_is_refused_in_one_line_before_training(name, role, tmp_path, monkeypatch):
    content, problem = CASES[name]
    monkeypatch.chdir(tmp_path)
    write(tmp_path / name, content)
    write(tmp_path / "good.jsonl", NUMBERS if name == "nan.jsonl" else GOOD)
    data = ["--train", "good.jsonl"] * (role == "--valid") + [role, name]
    flags = ["--run", "run", "--input", "tokens", "--target", "tags", "--workers", "0"]
    monkeypatch.setattr(sys, "argv", ["distseq", "train", "tagger", *data, *flags])
    with pytest.raises(SystemExit) as stop:
        main()
    message = stop.value.code  # Python prints it, and exits with 1
    assert name + problem in message and "\n" not in message and len(message) < 250
    assert not (tmp_path / "run" / "run.json").exists()
