import math
import random

import pytest

import distseq

QUICK = {"workers": 0, "quiet": True}


def counting(rows, seed=0):
    """From one of 8 starts, 4 ids in order: log(8) nats in each row of 5 targets."""
    starts = random.Random(seed).choices(range(8), k=rows)
    return [{"id": row, "events": [100 + start + step for step in range(4)]} for row, start in enumerate(starts)]


@pytest.mark.parametrize("encoder", ["lstm", "gru", "transformer"])
def test_event_ids_reach_the_entropy_of_their_source_and_never_pass_it(tmp_path, encoder):
    options = {"encoder": encoder, "hidden": 32, "epochs": 8, "learning_rate": 0.01, "dropout": 0.0}
    run = distseq.train("lm", train=counting(150), run=tmp_path, **options, **QUICK)
    scores = distseq.evaluate(run, counting(300, seed=1), **QUICK)
    assert 0.98 < scores["perplexity"] / 8 ** (1 / 5) < 1.1
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert distseq.load(run).predict([{"events": [103, 104]}])[0][1:] == [104, 105]


def test_prose_carries_state_from_line_to_line(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("".join(f"it is {day}\n" for day in ["mon", "tue", "wed", "thu"]) * 30)
    options = {"train": file, "valid": file, "hidden": 32, "epochs": 15, "learning_rate": 0.03, "dropout": 0.0, **QUICK}
    joined = distseq.train("lm", run=tmp_path / "joined", **options)
    apart = distseq.train("lm", run=tmp_path / "apart", streams=0, **options)
    assert joined.valid["perplexity"] < 1.1 < 4 ** (1 / 4) <= apart.valid["perplexity"]
    assert distseq.generate(joined, "it is mon\nit is tue\n", length=7, temperature=0).endswith("wed\nit is thu")


@pytest.mark.parametrize(
    ("lines", "options", "split", "has_streams"),
    [
        (["anna", "bob"], {}, "characters", False),
        (["a b c", "d e f"], {}, "words", True),
        (["a b c", "d e f"], {"split": "characters"}, "characters", True),
        (["acgt" * 100], {}, "characters", True),
    ],
)
def test_what_a_text_file_is_taken_for(tmp_path, lines, options, split, has_streams):
    (tmp_path / "text.txt").write_text("\n".join(lines))
    task, _ = distseq.prepare("lm", train=tmp_path / "text.txt", **options)
    assert (task.targets.split, task.streams is not None) == (split, has_streams)


def test_tied_weights_are_stored_as_json_and_score_the_same(tmp_path):
    rows = [{"text": " ".join(f"w{(row + step) % 40}" for step in range(9))} for row in range(40)]
    task, _ = distseq.prepare("lm", train=rows, hidden=8)
    assert task.criterion.weight is task.model[0].weight
    run = distseq.train("lm", train=rows, valid=rows, run=tmp_path, hidden=8, epochs=1, **QUICK)
    assert "needs_code" not in (tmp_path / "model.json").read_text()
    assert distseq.evaluate(run, rows, **QUICK)["perplexity"] == pytest.approx(run.valid["perplexity"])


@pytest.mark.parametrize(
    ("value", "message"), [([0.5], "list of tokens"), ([["a"]], "list of tokens"), (3, "--group-by")]
)
def test_a_column_that_holds_no_tokens_is_refused(value, message):
    with pytest.raises(distseq.InputError, match=message):
        distseq.prepare("lm", train=[{"x": value}], input="x")
