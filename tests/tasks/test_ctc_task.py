import random

import numpy as np
import pytest

import distseq

QUICK = {"workers": 0, "quiet": True}
SMALL = {"hidden": 32, "layers": 1, "epochs": 6, "learning_rate": 0.01, **QUICK}
SOUNDS = {"a": ["AH"], "b": ["B"], "x": ["K", "S"], "h": [], "o": ["OW"]}


def spellings(rows, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices(list(SOUNDS), k=draw.randint(2, 6))) for _ in range(rows)]
    return [{"word": word, "phones": [phone for letter in word for phone in SOUNDS[letter]]} for word in words]


def recordings(rows, seed=0):
    """Each digit sounds for 8 to 12 frames, and a silence follows."""
    draw, found = np.random.default_rng(seed), []
    for _ in range(rows):
        digits = draw.integers(0, 3, draw.integers(1, 4))
        sounds = [sound for digit in digits for sound in [digit] * draw.integers(8, 13) + [3] * 4]
        frames = 50 + 10 * np.eye(4)[sounds] + draw.normal(size=(len(sounds), 4))
        found.append({"frames": frames, "transcript": "".join(map(str, digits))})
    return found


@pytest.mark.parametrize("encoder", ["lstm", "gru", "transformer"])
def test_learns_targets_longer_and_shorter_than_their_inputs(tmp_path, encoder):
    run = distseq.train("ctc", train=spellings(300), run=tmp_path, encoder=encoder, **SMALL)
    scores = distseq.evaluate(run, spellings(100, seed=1), **QUICK)
    assert scores["token_error"] < 0.03 and scores["sequence_error"] < 0.1 and scores["impossible_rows"] == 0
    assert distseq.load(run).predict([{"word": "xhox"}, {"word": ""}]) == [["K", "S", "OW", "K", "S"], []]


def test_learns_a_transcript_from_float_frames(tmp_path):
    run = distseq.train("ctc", train=recordings(150), valid=recordings(40, seed=1), run=tmp_path, **SMALL)
    assert run.valid["token_error"] < 0.05


@pytest.mark.filterwarnings("ignore:CTC left out")
def test_impossible_rows_are_reported_and_unseen_labels_are_errors(tmp_path):
    rows = [{"word": "ab", "phones": phones} for phones in (["A", "B"], ["A", "A"], ["A", "B", "A"])]
    with pytest.warns(UserWarning, match="left out 2 of 3 rows"):
        run = distseq.train("ctc", train=rows, valid=rows, run=tmp_path, upsample=1, **SMALL)
    assert run.valid["impossible_rows"] == 2
    assert distseq.evaluate(run, [{"word": "ab", "phones": ["NEW"]}], **QUICK)["sequence_error"] == 1


@pytest.mark.parametrize(
    ("texts", "split"),
    [(["K AE T", "D AO G"], "words"), (["cat", "dog"], "characters"), ([f"a{n} b" for n in range(300)], "characters")],
)
def test_target_strings_are_cut_into_symbols_or_spelled_out(texts, split):
    task, _ = distseq.prepare("ctc", train=[{"tokens": [1, 2, 1], "target": text} for text in texts])
    assert task.targets.split == split


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"x": "ab", "y": 1}, "list of labels"),
        ({"x": "ab", "y": [0.5]}, "list of labels"),
        ({"x": 1, "y": "ab"}, "frames"),
    ],
)
def test_columns_that_are_no_sequences_are_refused(row, message):
    with pytest.raises(distseq.InputError, match=message):
        distseq.prepare("ctc", train=[row], input="x", target="y")


def test_inputs_of_unequal_length_are_refused_with_their_row():
    rows = [{"a": ["p"], "b": ["q", "q"], "y": "x"}, {"a": ["p", "p"], "b": ["q"], "y": "x"}]
    with pytest.raises(distseq.InputError, match=r"index 0.*steps"):
        distseq.prepare("ctc", train=rows, input=("a", "b"), target="y")
