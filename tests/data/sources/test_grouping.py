from datetime import datetime, timedelta
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from source_files import column, read, rows_of, write

from distseq.data.sources import ReadOptions, grouping, limits, open_source
from distseq.errors import InputError
from distseq.storage import Location

BY_TIME = {"group_by": "id", "order_by": "time"}


def ordered(times, **options):
    return column({"id": [1] * len(times), "time": times}, "time", **BY_TIME, **options)[0]


@given(st.lists(st.tuples(st.integers(-3, 9), st.integers(0, 3)), min_size=1, max_size=60), st.sampled_from([int, str]))
def test_spilled_groups_equal_a_dict_of_sorted_lists(events, as_type):
    rows = [{"id": as_type(key), "time": time, "n": n} for n, (key, time) in enumerate(events)]
    groups = {row["id"]: [] for row in rows}
    for row in sorted(rows, key=lambda row: row["time"]):
        groups[row["id"]].append(row["n"])
    with patch.object(grouping, "BUCKET_BYTES", 300), patch.object(limits, "TABLE_BYTES", 200):
        assert [(row["id"], row["n"]) for row in read(rows, **BY_TIME)] == list(groups.items())


def test_groups_span_files_and_are_reused_until_the_content_changes(tmp_path):
    write(tmp_path / "in/1.csv", "ID,time,x\n1.10,2,late\n1.1,1,other\n")
    write(tmp_path / "in/2.csv", "ID,time,x\n1.10,1,early\n")

    def opened():
        return open_source(tmp_path / "in", ReadOptions(**BY_TIME), scratch=Location.of(tmp_path / "scratch"))

    first = opened()
    assert rows_of(first) == [
        {"ID": "1.10", "time": [1, 2], "x": ["early", "late"]},
        {"ID": "1.1", "time": [1], "x": ["other"]},
    ]
    assert first.pieces[0].locate(1) == f"{tmp_path}/in, the rows with ID '1.1'"
    [stored] = tmp_path.glob("scratch/*/0.arrows")
    inode, digest = stored.stat().st_ino, first.pieces[0].digest()
    assert opened().pieces[0].digest() == digest and stored.stat().st_ino == inode
    stored.unlink()
    assert rows_of(opened()) == rows_of(first)
    write(tmp_path / "in/2.csv", "ID,time,x\n1.10,3,later\n")
    assert rows_of(opened())[0]["x"] == ["late", "later"] and opened().pieces[0].digest() != digest


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y, %H:%M:%S",
        "%d %b %Y %H:%M",
        "%a, %B %d, %Y %I:%M%p",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%Y%m%d%H%M",
    ],
)
def test_times_in_any_spelling_order_as_times(spelling):
    times = [(datetime(1999, 11, 25) + timedelta(hours=n**3)).strftime(spelling) for n in range(25)]
    assert ordered(times[::-1]) == times


@pytest.mark.parametrize(
    "times",
    [
        ["-1.5", "009", "10", "10.25"],
        ["9:30", "10:00", "1:00 pm"],
        ["2024-01-01T12:00:00+05:00", "2024-01-01T08:00:00Z", "2024-01-01 04:00 -0500"],
        ["2023-12", "2024-01"],
        [datetime(2024, 1, 1), datetime(2024, 1, 2)],
    ],
)
def test_other_times(times):
    assert ordered(times[::-1]) == times


def test_dates_that_read_two_ways_need_an_option():
    times = ["01/01/2024", "02/01/2024", "01/02/2024"]
    with pytest.raises(InputError, match=r"index 1, column 'time': '02/01/2024' .* --date-order dmy or .* mdy"):
        ordered(times)
    assert ordered(times, date_order="dmy") == times
    assert ordered(times, date_order="mdy") == [times[0], times[2], times[1]]


def test_a_later_file_settles_the_order_of_dates(tmp_path):
    write(tmp_path / "1.csv", "id,time\n1,01/02/2024\n1,02/01/2024\n")
    write(tmp_path / "2.csv", "id,time\n2,13/01/2024\n")
    assert column(tmp_path, "time", **BY_TIME)[0] == ["02/01/2024", "01/02/2024"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,time\n1,2024-01-31\n1,2024-02-30\n", "line 3, column 'time': cannot read '2024-02-30'"),
        ("id,time\n1,13/01/2024\n1,01/13/2024\n", "line 3, column 'time': cannot read"),
        ("id,time\n1,soon\n", "line 2, column 'time': cannot read 'soon'"),
        ("id,time\na,1\n,2\n", "line 3, column 'id': the value is missing"),
        ("id,time\na,1.5\na,nan\n", "line 3, column 'time': the value is missing"),
        ("id,times\na,1\n", "no column 'time'; did you mean 'times'"),
        ("id,time\n1,[1]\n", "must be one value"),
    ],
)
def test_faults(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.csv", content), **BY_TIME)


def test_a_group_past_the_row_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 500)
    with pytest.raises(InputError, match="the rows with id 'big': the row is over the limit"):
        read(pa.table({"id": ["small"] + ["big"] * 99, "x": range(100)}), group_by="id")
