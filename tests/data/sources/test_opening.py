import os
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from s3_server import s3, s3_endpoint  # noqa: F401
from source_files import column, read, rows_of, write

from distseq.data.sources import ReadOptions, limits, open_source
from distseq.data.writers import check_output, write_tables
from distseq.errors import InputError
from distseq.storage import Location

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def parquet(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def digests(data, **options):
    return [piece.digest() for piece in open_source(data, ReadOptions(**options)).pieces]


def test_a_folder_as_spark_writes_it(tmp_path):
    dense = {"type": 1, "values": [1.0, 2.0, 3.0]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [5.0]}
    parquet(tmp_path / "year=2024/zip=007/part-0.snappy.parquet", x=pa.array([dense, None, sparse], VECTOR))
    parquet(tmp_path / "year=2024/zip=007/part-1.snappy.parquet", x=pa.array([], VECTOR))
    parquet(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb/000000_0", x=pa.array([sparse], VECTOR))
    for name in ("_SUCCESS", "._SUCCESS.crc", "year=2024/zip=007/.part-0.snappy.parquet.crc", "README.md"):
        write(tmp_path / name, "not data")
    assert read(tmp_path) == [
        {"x": [1, 2, 3], "year": 2024, "zip": "007"},
        {"x": None, "year": 2024, "zip": "007"},
        {"x": [0, 0, 5], "year": 2024, "zip": "007"},
        {"x": [0, 0, 5], "year": None, "zip": "a/b"},
    ]
    assert [table.num_rows for table in open_source(tmp_path).tables(["zip"])] == [3, 1]


@pytest.mark.parametrize(
    ("extra", "message"), [("_delta_log/0.json", "Delta"), ("_temporary/0", "not finished"), ("b.csv", "mixes formats")]
)
def test_folders_that_would_give_wrong_rows_are_refused(tmp_path, extra, message):
    parquet(tmp_path / "a.parquet", x=[1])
    write(tmp_path / extra, "x\n1\n")
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)


def test_globs_and_lists(tmp_path, monkeypatch):
    root = tmp_path / "data [2]"
    for name in ("a.txt", "b.txt", "sub/c.txt", "sub/d.text", ".hidden.txt"):
        write(root / name, name)
    assert column(root / "*.txt", "text") == ["a.txt", "b.txt"]
    assert column(root / "**/*.txt", "text") == ["a.txt", "b.txt", "sub/c.txt"]
    assert column([root / "s?b", str(root / "a.txt")], "text") == ["sub/c.txt", "sub/d.text", "a.txt"]
    monkeypatch.chdir(root)
    assert open_source("s*/*.txt").pieces[0].locate(0) == "sub/c.txt, line 1"
    with pytest.raises(InputError, match=r"found no data files in \*.csv"):
        open_source("*.csv")
    with pytest.raises(InputError, match=r"c\.txt does not exist"):
        open_source("c.txt")


def test_files_with_different_schemas_merge_by_name(tmp_path):
    parquet(tmp_path / "a.parquet", x=pa.array([[1]], pa.list_(pa.int32())), tag=pa.array(["a"]).dictionary_encode())
    parquet(tmp_path / "b.parquet", TAG=pa.array(["b"], pa.large_string()), x=[[0.5]], new=[True])
    assert read(tmp_path) == [{"x": [1.0], "tag": "a", "new": None}, {"x": [0.5], "tag": "b", "new": True}]
    parquet(tmp_path / "c.parquet", tag=[3])
    with pytest.raises(InputError, match=r"'tag' holds string in .*a.parquet but int64 in .*c.parquet"):
        open_source(tmp_path)


def test_column_names():
    source = open_source({"Tokens": [1], "tag": [1], "TAG": [1]})
    assert (source.column("tokens"), source.column("TAG")) == ("Tokens", "TAG")
    with pytest.raises(InputError, match="the dict has no column 'token'; did you mean 'Tokens'"):
        source.column("token")
    with pytest.raises(InputError, match="'tag' or 'TAG'"):
        source.column("Tag")
    assert open_source(source) is source


def test_a_big_parquet_file_is_cut_into_small_pieces_of_bounded_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 40_000)
    monkeypatch.setattr(limits, "TABLE_BYTES", 4_000)
    values = np.arange(10_000)
    path = parquet(tmp_path / "a.parquet", 1000, x=values)
    pieces = pickle.loads(pickle.dumps(open_source(path).pieces))
    tables = [table for piece in pieces for table in piece.tables()]
    assert len(pieces) == 5 and len(pickle.dumps(pieces[0])) < 2000
    assert max(table.nbytes for table in tables) <= 4_100
    assert pa.concat_tables(tables)["x"].to_pylist() == values.tolist()
    assert pieces[1].locate(4) == f"{path}, row 2005"
    before = digests(path)
    values[2500] = 2500_000
    after = digests(parquet(path, 1000, x=values))
    assert before[0] == after[0] and before[1] != after[1]


def test_a_digest_follows_content_and_options_but_not_paths_or_times(tmp_path):
    first = write(tmp_path / "a/k=1/x.csv", "x\né\n")
    same = write(tmp_path / "b/k=1/y.csv", "x\né\n")
    write(tmp_path / "c/k=2/x.csv", "x\né\n")
    os.utime(same, (0, 0))
    assert digests(tmp_path / "a") == digests(tmp_path / "b") != digests(tmp_path / "c")
    variants = [{}, {"encoding": "cp1252"}, {"header": "no"}, {"format": "text"}, {"text_columns": ("x",)}]
    assert len({digests(first, **options)[0] for options in variants}) == len(variants)
    assert digests(write(same, "x\nè\n")) != digests(first)


@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_and_streams(tmp_path, open_writer):
    table = pa.table({"x": [["a"], [], ["b", "c"]]})
    with open_writer(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert read(tmp_path) == table.to_pylist()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_truncated_file_is_refused_when_opened(tmp_path, name):
    write_tables([pa.table({"x": range(100)})], tmp_path / name)
    write(tmp_path / name, (tmp_path / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} .*truncated"):
        open_source(tmp_path)


def test_a_file_that_changes_after_opening_is_reported(tmp_path):
    source = open_source(write(tmp_path / "a.txt", "a\nb\n"))
    write(tmp_path / "a.txt", "a\n")
    with pytest.raises(InputError, match="changed while it was read"):
        rows_of(source)


def test_a_huge_sparse_vector_is_refused_before_it_is_expanded(tmp_path):
    vectors = [{"type": 0, "size": size, "indices": [0], "values": [1.0]} for size in (1, 2**31 - 1)]
    with pytest.raises(InputError, match="row 2: the row is over the limit of 64 MiB"):
        read(parquet(tmp_path / "a.parquet", x=pa.array(vectors, VECTOR)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "jsonlines"}, "did you mean 'jsonl'"), ({"order_by": "t"}, "--group-by"), ({"encoding": "x"}, "'x'")],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        ReadOptions(**options)


def test_reading_imports_no_heavy_library():
    imports = "import sys, distseq.data.writers, distseq.data.inspection"
    check = "assert not {'torch', 'ray', 'pyspark', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{imports}; {check}"], check=True)


def test_reading_grouping_and_writing_on_s3(s3):  # noqa: F811
    check_output(s3.uri("out.jsonl"))
    write_tables([pa.table({"id": ["a", "b"], "x": [1, 2]})], s3.uri("events/day=1/part.parquet"))
    write_tables([pa.table({"id": ["a"], "x": [3]})], s3.uri("events/day=2/part.csv.gz"))
    assert s3.keys() == ["events/day=1/part.parquet", "events/day=2/part.csv.gz"]
    options, scratch = ReadOptions(group_by="id"), Location.of(s3.uri("scratch"))
    source = pickle.loads(pickle.dumps(open_source(s3.uri("events/*/part.*"), options, scratch=scratch)))
    assert rows_of(source) == [{"id": "a", "x": [1, 3], "day": [1, 2]}, {"id": "b", "x": [2], "day": [1]}]
    assert open_source(s3.uri("events/day=1")).pieces[0].locate(1) == f"s3://{s3.name}/events/day=1/part.parquet, row 2"
    with pytest.raises(InputError, match="nothing does not exist"):
        open_source(s3.uri("nothing"))


def test_any_damage_to_a_parquet_footer_is_read_or_refused(tmp_path):
    """Damaged column metadata makes pyarrow abort the process if it is asked for directly."""
    pq.write_table(pa.table({"tokens": [["a", "b"], []]}), file := tmp_path / "a.parquet", store_schema=False)
    content, refusals = file.read_bytes(), []
    for place in range(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), len(content)):
        for bits in (1, 0x82):
            file.write_bytes(content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :])
            try:
                read(file)
            except InputError as error:
                refusals.append(str(error))
    assert refusals and all("a.parquet" in refusal for refusal in refusals)
