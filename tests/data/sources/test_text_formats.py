import gzip
import json
import lzma
import math

import pyarrow as pa
import pytest
from source_files import column, read, write

from distseq.data.sources import limits, lines, open_source
from distseq.errors import InputError

CONLLU = """\
# newdoc id = d1
# sent_id = s1
# text = Don't #
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	0	root	_	_
2	n't	not	PART	_	_	1	advmod	_	_
2.1	go	go	VERB	_	_	_	_	_	_
3	#	#	SYM	_	_	1	dep	_	_

1	NA	NA	X	_	_	0	root	_	_

"""


@pytest.fixture(params=[7, 1 << 20], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", request.param)


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("content", [CONLLU, "\ufeff" + CONLLU.replace("\n", "\r\n"), "\n\n" + CONLLU.rstrip()])
def test_conllu_words_leave_out_multiword_tokens_and_empty_nodes(tmp_path, content):
    path = write(tmp_path / "a.conllu", content)
    first, second = read(path)
    assert (first["id"], first["form"], first["upos"]) == ([1, 2, 3], ["Do", "n't", "#"], ["AUX", "PART", "SYM"])
    assert (first["sent_id"], first["text"], second["sent_id"], second["form"]) == ("s1", "Don't #", None, ["NA"])
    assert open_source(path).default_columns() == ("form", "upos")


@pytest.mark.parametrize(
    "content",
    [
        '#\tO\n"\tB-x\n\t\nnull\tO\n',
        '-DOCSTART- O\n\n# O\n"  B-x \n\n\nnull O',
        '# id = 1\n#\tO\n"\tB-x\n\n# a comment\nnull\tO\n\n',
    ],
)
def test_conll(tmp_path, content):
    path = write(tmp_path / "a.conll", content)
    assert read(path) == [{"tokens": ["#", '"'], "tags": ["O", "B-x"]}, {"tokens": ["null"], "tags": ["O"]}]
    assert open_source(path).default_columns() == ("tokens", "tags")


def test_conll_with_more_columns(tmp_path):
    path = write(tmp_path / "eng.testa", "EU NNP B-NP B-ORG\n\n")
    assert read(path) == [{"tokens": ["EU"], "column_2": ["NNP"], "column_3": ["B-NP"], "tags": ["B-ORG"]}]
    assert column(path, "pos", columns=("word", "pos", "chunk", "entity")) == [["NNP"]]


def test_plain_text_is_a_row_a_line(tmp_path):
    source = open_source(write(tmp_path / "a.txt", ' a,"b\u2028c \n\n007'))
    assert column(source, "text") == [' a,"b\u2028c ', "007"]
    assert source.pieces[0].locate(1).endswith("a.txt, line 3")
    assert source.default_columns() == ("text", None)


def test_jsonl_keeps_text_and_widens_over_the_whole_file(tmp_path):
    early = {"day": "2024-01-02", "x": [], "y": [None], "deep": {"days": ["2024-01-02 10:00:00"]}, "id": 1}
    late = {"day": "2024-01-03", "x": [[1, 2.5]], "y": ["a"], "deep": {"n": 1}, "new": "NA", "id": 2**64 - 1}
    rows = read(write(tmp_path / "a.jsonl", jsonl(*[early] * 70, late)))
    assert rows[0] == early | {"deep": early["deep"] | {"n": None}, "new": None}
    assert rows[-1] == late | {"deep": {"days": None, "n": 1}}


def test_jsonl_lists_of_nothing_but_nulls(tmp_path):
    rows = [{"x": [None, None], "y": []}, {"x": [], "y": None}]
    assert read(write(tmp_path / "a.jsonl", jsonl(*rows))) == rows


def test_jsonl_as_python_writes_nan(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"x": [1], "s": "[NaN]"}, {"x": [math.nan, -math.inf], "s": "a"}))
    assert str(read(path)) == "[{'x': [1.0], 's': '[NaN]'}, {'x': [nan, -inf], 's': 'a'}]"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": 2}\n{"a": [1', "line 4: not one whole JSON object"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "line 2: column 'a' holds string, but int64 on earlier lines"),
        ("a.jsonl", '{"a": [1, "x"]}\n', "line 1: column 'a' mixes number and string"),
        ("a.jsonl", '{"a": 1} {"a": 2}\n', "line 1: not one whole JSON object"),
        ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1: .*twice"),
        ("a.json", '[{"a": 1}]', "line 1: expected a JSON object.*jq"),
        ("a.jsonl", '{"a":' + "[" * 17 + "]" * 17 + "}", "column 'a': .* limit of 16 levels"),
        ("a.jsonl", '{"a":' + "[" * 10**5 + "]" * 10**5 + "}", "line 1: .* limit of 16 levels"),
        ("a.jsonl", "{}\n", "has no rows"),
        ("a.conllu", CONLLU[:-12], "line 10: expected 10 columns"),
        ("a.conllu", CONLLU.replace("\n\n", "\n"), "line 9: expected word 4"),
        ("a.conllu", "# only a comment\n", "has no rows"),
        ("a.conll", "a\tO\nb\tO\n\nc\n", "line 4: expected 2 columns, found 1"),
        ("a.txt", "fine\ncafé\n".encode("cp1252"), "line 2: not utf-8 text.*--encoding"),
        ("a.txt", "fine\n".encode("utf-16"), "line 1: not utf-8 text.*--encoding"),
        ("a.txt.gz", gzip.compress(b"line\n" * 999, mtime=0)[:-12], "a.txt.gz .*truncated"),
        ("a.txt.xz", lzma.compress(b"line\n" * 999)[:-12], "a.txt.xz .*truncated"),
        ("a.xlsx", b"PK\x03\x04\x00", "cannot tell the format.*--format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_name_their_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_source(write(tmp_path / name, content))


@pytest.mark.parametrize(("name", "content"), [("a.txt", "x" * (2 << 20)), ("a.conll", "a\tO\n" * 99)], ids="tc")
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 200)
    with pytest.raises(InputError, match="line 1: the row is over the limit"):
        open_source(write(tmp_path / name, content))


def test_keys_that_vary_by_row_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_KEYS", 50)
    with pytest.raises(InputError, match="limit of 50 distinct keys"):
        open_source(write(tmp_path / "a.jsonl", jsonl(*({"counts": {f"w{n}": 1}} for n in range(200)))))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_one_option(tmp_path, encoding):
    assert column(write(tmp_path / "a.txt", "café\n".encode(encoding)), "text", encoding=encoding) == ["café"]


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")])
def test_compressed(tmp_path, suffix, codec):
    with pa.output_stream(tmp_path / f"a.conllu.{suffix}", compression=codec) as stream:
        stream.write(CONLLU.encode())
    assert column(tmp_path, "form") == [["Do", "n't", "#"], ["NA"]]
