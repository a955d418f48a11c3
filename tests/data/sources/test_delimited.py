import csv
import io
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from source_files import column, read, write

from distseq.data.sources import ReadOptions, limits, lines, open_source
from distseq.errors import InputError

CLEAN = "id,value,name\n1,1.5,café\n2,1234.25,NA\n3,-3,007\n"
ROWS = [
    {"id": 1, "value": 1.5, "name": "café"},
    {"id": 2, "value": 1234.25, "name": "NA"},
    {"id": 3, "value": -3.0, "name": "007"},
]
SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
    "title": "Sales, by region\n\n" + CLEAN,
    "title from a spreadsheet": "Sales,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-01-02\nBy,finance\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", ").replace("café", '"café"'),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN[:-1].replace(",", '","').replace("\n", '"\n"') + '"\n',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_rows(tmp_path, spelling):
    assert read(write(tmp_path / "a.CSV", SPELLINGS[spelling])) == ROWS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["NA", "null", "None", "nan"], ["NA", "null", "None", "nan"]),
        (["007", "12", "13"], ["007", "12", "13"]),
        (["+4420123", "+4420124"], ["+4420123", "+4420124"]),
        (["2024-01-02", "true"], ["2024-01-02", "true"]),
        (["123456789012345678901", "1"], ["123456789012345678901", "1"]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["1e3", "0.", ".5", "inf"], [1000.0, 0.0, 0.5, float("inf")]),
        (['"[1, 2]"', "[]", ""], [[1, 2], [], None]),
        (["[CLS]", "a"], ["[CLS]", "a"]),
    ],
)
def test_types(tmp_path, cells, values):
    path = write(tmp_path / "a.csv", "row,x\n" + "".join(f"r,{cell}\n" for cell in cells))
    assert column(path, open_source(path).column("x")) == values


def test_types_are_decided_over_all_blocks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 20)
    write(tmp_path / "a.csv", "x,y,z\n" + "1,1,1.10\n" * 50 + "0.5,007,2\n")
    write(tmp_path / "b.csv", "X,y,z\n2,3,three\n")
    assert open_source(tmp_path).schema.types == [pa.float64(), pa.string(), pa.string()]
    assert read(tmp_path)[0] == {"x": 1.0, "y": "1", "z": "1.10"}


@pytest.mark.parametrize("stray", ["n/a", "#DIV/0!", "about 3", "(3.0)"])
def test_a_stray_cell_among_numbers_is_refused_only_where_the_column_is_used(tmp_path, stray):
    path = write(tmp_path / "a.csv", f"id,x\n1,1.5\n2,2.50\n3,{stray}\n")
    assert column(path, "x") == ["1.5", "2.50", stray]
    with pytest.raises(InputError, match=r"a.csv, line 4, column 'x' holds .* --text-columns x"):
        open_source(path).column("x")
    assert open_source(path, ReadOptions(text_columns=("x",))).column("x") == "x"


def test_an_unclear_decimal_mark_is_asked_for(tmp_path):
    path = write(tmp_path / "a.csv", "id;x\n1;1,234\n2;5,678\n")
    with pytest.raises(InputError, match=r"line 2.*'1,234'.*--decimal"):
        open_source(path).column("x")
    assert column(path, "x", decimal="comma") == [1.234, 5.678]
    assert column(path, "x", decimal="point") == [1234, 5678]


def test_headerless_files(tmp_path):
    path = write(tmp_path / "bags.data", "m1,4,-1,1.\nm1,5,-2,1.\nm2,6,-3,0.\n")
    assert read(path)[0] == {"column_1": "m1", "column_2": 4, "column_3": -1, "column_4": 1.0}
    assert read(path, columns=("bag", "features:2", "label"))[2] == {"bag": "m2", "features": [6, -3], "label": 0}
    assert len(read(path, header="yes")) == 2
    with pytest.raises(InputError, match="has 4 columns, but --columns names 3"):
        read(path, columns=("bag", "features:2"))
    with pytest.raises(InputError, match="line 1, column 'features' holds 'm1'"):
        read(path, columns=("features:3", "label"))


def test_sparse_first_rows_are_not_taken_for_a_title(tmp_path):
    assert len(read(write(tmp_path / "a.csv", "1,,,\n2,3,4,5\n6,7,8,9\n"))) == 3


def test_a_first_row_that_may_be_names_or_values_is_asked_about(tmp_path):
    path = write(tmp_path / "a.csv", "0,1,2\n5,6,7\n")
    with pytest.raises(InputError, match="--header yes or --header no"):
        open_source(path)
    assert (column(path, "2", header="yes"), column(path, "column_3", header="no")) == ([7], [2, 7])


def test_tsv_with_and_without_quoting(tmp_path):
    bare = write(tmp_path / "a.tsv", 'word\ttag\n"\tP\nhi\tX\n"\tP\n')
    quoted = write(tmp_path / "b.tsv", 'tag\tword\nP\t""""\nX\t"two\nlines"\n')
    assert column(bare, "word") == ['"', "hi", '"']
    assert column(quoted, "word") == ['"', "two\nlines"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4\n5", "line 4: expected 2 columns as on line 1, found 1"),
        ("a,b\nx,y\nx,y\nx,y,z,w\nx,y\n", "line 4: expected 2 columns"),
        ('a,b\n1,"cut sho', "line 2: bad quoting"),
        ('a,b\n1,"open\n2,x\n3,"y"\n', "line 2: bad quoting"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("a,b,c\nx,y,1\nx,y,2\nTotal,,3\n", "line 4 is a row of totals"),
        ("a,b\n", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_faults_name_their_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_source(write(tmp_path / "a.csv", content))


def test_an_open_quote_stops_at_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 100)
    with pytest.raises(InputError, match=r"line 2 \(is a quote left open"):
        open_source(write(tmp_path / "a.csv", 'a,b\n1,"x\n' + "2,y\n" * 100))


def test_locate_counts_titles_blank_lines_and_breaks_in_cells(tmp_path):
    path = write(tmp_path / "a.csv", 'Title\n\na,b\n1,"x\ny"\n\n2,z\n3,z\n')
    assert [open_source(path).pieces[0].locate(row) for row in (0, 1)] == [f"{path}, line 4", f"{path}, line 7"]


@given(
    st.lists(st.text('ab ,;"\n\té', max_size=6), min_size=1, max_size=8), st.sampled_from(",;\t"), st.integers(1, 40)
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter, block):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("n", "text", "m"), *((1, text, 2) for text in texts)])
    path = write(tmp_path_factory.mktemp("csv") / "a.csv", content.getvalue())
    with patch.object(lines, "BLOCK_CHARACTERS", block):
        assert column(path, "text", text_columns=("text",)) == texts
