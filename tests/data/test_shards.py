import os
import shutil

import pyarrow as pa
import pytest
import toy
from corpora import corpus_of, tagging_shards

from distseq import Columns, InputError
from distseq.data import shards as shards_module
from distseq.data.shards import parse_shard
from distseq.data.sources import limits

ROWS = toy.sentences(40)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, tmp_path):
    monkeypatch.setattr(shards_module, "SHARD_BYTES", 500)
    monkeypatch.chdir(tmp_path)


def cached(data, mapper=map, **options):
    """The tokens and tags as the cache holds them."""
    fields, shards = tagging_shards(corpus_of(data, "cache", mapper), **options)
    table = pa.concat_tables(parse_shard(shards.read(index)) for index in range(len(shards.shards)))
    return [[[field.names[id] for id in row] for row in table[place].to_pylist()] for place, field in enumerate(fields)]


def plain(rows):
    return [[row[name] for row in rows] for name in ("tokens", "tags")]


def written(folder):
    return {path: path.stat().st_ino for path in folder.glob("cache/**/*.*")}


def test_the_same_content_at_another_path_writes_nothing(tmp_path):
    assert cached(toy.write("a.jsonl", ROWS)) == plain(ROWS)
    before = written(tmp_path)
    assert cached(shutil.copy("a.jsonl", "b.jsonl")) == plain(ROWS)
    assert written(tmp_path) == before and len(before) > 5


def test_an_edit_is_seen_even_with_the_same_size_and_time(tmp_path):
    cached(toy.write("a.jsonl", ROWS))
    before = (tmp_path / "a.jsonl").stat()
    toy.write("a.jsonl", ROWS[::-1])
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached("a.jsonl") == plain(ROWS[::-1])


def test_other_settings_or_a_new_neighbour_are_not_served_old_shards():
    rows = [toy.sentence(["a", "A", "b"])]
    assert cached(toy.write("a.jsonl", rows))[0] == [["a", "A", "b"]]
    assert cached("a.jsonl", lowercase=True)[0] == [["a", "a", "b"]]
    more = [toy.sentence(["b", "b", "z"])]  # which changes every id
    assert cached(["a.jsonl", toy.write("b.jsonl", more)]) == plain(rows + more)


def test_read_options_are_part_of_the_key(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9\n")
    found = [Columns(corpus_of("a.txt", "cache", encoding=name)).tokens("text") for name in ("cp1252", "cp1251")]
    assert [field.vocabulary[1] for field in found] == ["café", "caf\u0439"]


def test_shards_do_not_depend_on_how_the_reader_batches(monkeypatch):
    _, whole = tagging_shards(corpus_of(ROWS, "one"))
    monkeypatch.setattr(limits, "TABLE_BYTES", 150)
    assert tagging_shards(corpus_of(ROWS, "other"))[1].shards == whole.shards


@pytest.mark.parametrize("pattern", ["fields/*.json", "shards/*/index.json", "shards/*/*.arrow"])
@pytest.mark.parametrize("keep", [None, 0, 30])
def test_missing_and_truncated_files_are_made_again(tmp_path, pattern, keep):
    cached(ROWS)
    file = next(tmp_path.glob(f"cache/{pattern}"))
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    assert cached(ROWS) == plain(ROWS)


def test_changed_bytes_are_never_used(tmp_path):
    cached(ROWS)
    for file in tmp_path.glob("cache/fields/*.json"):
        file.write_text(file.read_text().replace('"w1"', '"w?"'))
    assert cached(ROWS) == plain(ROWS)
    shard = next(tmp_path.glob("cache/shards/*/*.arrow"))
    content = bytearray(shard.read_bytes())
    content[-20] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match="was damaged and has been removed"):
        cached(ROWS)
    assert cached(ROWS) == plain(ROWS)


@pytest.mark.parametrize("passes", [1, 2, 3])
def test_a_file_that_changes_between_passes_leaves_nothing_stale(passes):
    rows, other = [toy.sentence(["a", "b"], ["A", "B"])], [toy.sentence(["c", "a"], ["A", "A"])]
    countdown = iter(range(passes, -9, -1))

    def editing(function, items):
        if next(countdown) == 0:
            toy.write("a.jsonl", other)
        return map(function, items)

    with pytest.raises(InputError, match=r"a\.jsonl changed while it was read"):
        cached(toy.write("a.jsonl", rows), editing)
    assert cached(toy.write("a.jsonl", rows)) == plain(rows)


def test_a_row_id_leads_back_to_its_file_and_line():
    corpus = corpus_of([toy.write("a.jsonl", ROWS[:30]), toy.write("b.jsonl", ROWS[30:])])
    _, shards = tagging_shards(corpus)
    assert [shards.locate(row, corpus.source.pieces) for row in (29, 30)] == ["a.jsonl, line 30", "b.jsonl, line 1"]
