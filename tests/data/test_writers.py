import csv
import json
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from source_files import read, write

from distseq.data.sources import open_source
from distseq.data.writers import check_output, write_tables
from distseq.errors import InputError

TAGGED = pa.table({"tokens": [["#", '"', "é"], ["NA"]], "prediction": [["O", "B|x", "O"], ["O"]]})
CONLLU = """\
# newdoc id = d1
# sent_id = s1
# text = Don't
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	0	root	_	SpaceAfter=No
2	n't	not	PART	_	_	1	advmod	_	_
2.1	go	go	VERB	_	_	_	_	_	_

"""


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.arrow", "a.JSONL", "a.csv", "a.tsv.gz", "a.jsonl.xz", "a.parquet.zst"]
)
def test_what_is_written_is_read_back(tmp_path, name):
    table = TAGGED.append_column("note", [["007", 'a,\t"b"\nc']]).append_column("score", [[0.1, None]])
    assert write_tables([table[:0], table[:1], table[1:]], tmp_path / "new" / name) == 2
    assert read(tmp_path / "new") == table.to_pylist()
    assert [path.name for path in (tmp_path / "new").iterdir()] == [name]


def test_conll_has_predictions_last_and_scalars_in_comments(tmp_path):
    write_tables([TAGGED.append_column("prediction_topic", [["a\nb", "c"]])], tmp_path / "a.conll")
    assert (tmp_path / "a.conll").read_text().endswith("\n\n# prediction_topic = c\nNA\tO\n\n")
    assert read(tmp_path / "a.conll", columns=("tokens", "prediction")) == TAGGED.to_pylist()


def test_conllu_keeps_every_line_and_the_predictions(tmp_path):
    [table] = open_source(write(tmp_path / "in.conllu", CONLLU)).tables()
    write_tables([table], tmp_path / "a.conllu")
    assert (tmp_path / "a.conllu").read_text() == CONLLU
    table = table.append_column("prediction", [[["A", "B|C"]]]).append_column("prediction_topic", [["x"]])
    write_tables([table], tmp_path / "a.conllu")
    [row] = read(tmp_path / "a.conllu")
    assert (row["upos"], row["misc"]) == (["AUX", "PART"], ["SpaceAfter=No|Prediction=A", r"Prediction=B\pC"])
    assert "# prediction_topic = x" in row["other_lines"]


def test_conllu_from_other_columns(tmp_path):
    write_tables([pa.table({"id": ["r1"], "text": ["a b"], "prediction": [["X", "Y"]]})], tmp_path / "a.conllu")
    [row] = read(tmp_path / "a.conllu")
    assert (row["form"], row["misc"], row["other_lines"]) == (["a", "b"], ["Prediction=X", "Prediction=Y"], "# id = r1")


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    texts = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "a\r=A1", "-5"]
    write_tables([pa.table({"=name": texts, "n": [-1.5] * 8})], tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "n"]
    assert rows == [["'" + text, "-1.5"] for text in texts[:6]] + [["a\r=A1", "-1.5"], ["-5", "-1.5"]]


def test_jsonl_is_strict_json_for_every_type(tmp_path):
    columns = {
        "floats": pa.array([[0.1, float("nan")]], pa.list_(pa.float32())),
        "when": [{"at": datetime(2024, 1, 2)}],
        "raw": [b"\xff"],
        "big": [Decimal(2**64)],
    }
    write_tables([pa.table(columns)], tmp_path / "a.jsonl")
    expected = {"floats": [0.1, None], "when": {"at": "2024-01-02 00:00:00.000000"}, "raw": "/w==", "big": 2**64}
    assert json.loads((tmp_path / "a.jsonl").read_text()) == expected


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz"])
def test_a_failure_leaves_the_old_output_and_nothing_else(tmp_path, name):
    def failing():
        yield TAGGED
        raise OSError("from the model")

    old = write(tmp_path / name, "old")
    with pytest.raises(OSError, match="from the model"):
        write_tables(failing(), old)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tokens": [["a"], []]}, "row 2 has no words"),
        ({"tokens": [["a"]], "prediction": [["x", "y"]]}, "'prediction' has no item for each word"),
        ({"prediction": [1]}, "needs a column of words"),
    ],
)
def test_what_conll_cannot_hold_is_refused(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        write_tables([pa.table(columns)], tmp_path / "a.conll")
    assert not list(tmp_path.iterdir())


def test_check_output(tmp_path):
    check_output(tmp_path / "new/a.csv")
    assert not list(tmp_path.iterdir())
    write(tmp_path / "folder.csv/file", "")
    for name, message in [("a.xlsx", "must end in"), ("folder.csv", "is a folder"), ("folder.csv/file/a.csv", "Not a")]:
        with pytest.raises(InputError, match=message):
            check_output(tmp_path / name)
