import runpy
from pathlib import Path

import pytest

import distseq

JOB = runpy.run_path(str(Path(__file__).parents[2] / "jobs" / "cmudict_ctc.py"))


def test_variants_stay_in_one_split_without_stress_or_comments(tmp_path):
    (tmp_path / "cmudict.dict").write_text("".join(f"w{n} AH0 B # a note\nw{n}(2) EY1 B\n" for n in range(1000)))
    splits = JOB["splits"](tmp_path)
    words = {name: {row["word"] for row in rows} for name, rows in splits.items()}
    assert sum(map(len, words.values())) == len(set.union(*words.values())) == 1000
    assert len(words["test"]) == pytest.approx(100, abs=25)
    assert [row["phones"] for row in splits["test"]] == [["AH", "B"], ["EY", "B"]] * len(words["test"])


def test_a_word_is_right_if_it_matches_any_of_its_pronunciations(tmp_path):
    rows = [{"word": "x", "phones": ["K", "S"]}, {"word": "b", "phones": ["B"]}]
    distseq.train(JOB["task"], train=rows, run=tmp_path, hidden=16, epochs=10, batch_tokens=1, learning_rate=0.1)
    test = [{"word": "x", "phones": ["Z"]}, rows[0], {"word": "b", "phones": ["P"]}]
    assert JOB["word_error"](tmp_path, test) == {"words": 2, "word_error": 0.5}
