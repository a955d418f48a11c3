import random

import pytest

import distseq

QUICK = {"workers": 0, "quiet": True}
SMALL = {"embedding": 16, "hidden": 16, "epochs": 6, "learning_rate": 0.02, "dropout": 0.1, **QUICK}


def sentences(count, seed):
    """Names are new each time. Their spelling shows that they are names, and the word before shows their type."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        cue, kind = rng.choice([("in", "LOC"), ("met", "PER")])
        first, second, other = ("".join(rng.choices("abcdefgh", k=4)) for _ in range(3))
        name = [first.title(), second.title()][: rng.randint(1, 2)]
        tags = ["O", *[f"B-{kind}", f"I-{kind}"][: len(name)], "O", "O"]
        rows.append({"tokens": [cue, *name, other, "."], "tags": tags})
    return rows


@pytest.mark.parametrize(
    "options", [QUICK | {"max_steps": 60}, SMALL | {"encoder": "gru"}, SMALL | {"encoder": "transformer"}]
)
def test_unseen_names_are_tagged_from_spelling_and_context(tmp_path, options):
    run = distseq.train("tagger", train=sentences(120, 0), run=tmp_path, **options)
    assert distseq.evaluate(run, sentences(60, 1), **QUICK)["f1"] > 0.9
    rows = [{"tokens": ["met", "Abba", "cafe", "."]}, {"tokens": []}]
    assert distseq.load(run).predict(rows) == [["O", "B-PER", "O", "O"], []]


def test_a_long_table_of_large_numbers_is_regressed_in_its_own_units(tmp_path):
    rng, lines = random.Random(0), ["machine,time,load,mode,target"]
    for machine in range(60):
        for time in rng.sample(range(6), 6):
            load, mode = rng.uniform(5000, 6000), rng.choice(["on", "off"])
            lines.append(f"m{machine},{time},{load},{mode},{load + 500 * (mode == 'on')}")
    (file := tmp_path / "log.csv").write_text("\n".join(lines))
    reading = {"group_by": "machine", "order_by": "time", "input": ["load", "mode"]}
    run = distseq.train("tagger", train=file, run=tmp_path / "run", **reading, **SMALL)
    assert distseq.evaluate(run, file, **QUICK)["mean_error"] < 80  # guessing the mean is off by over 300
    [found] = distseq.load(run).predict([{"load": [5500.0, 5500.0], "mode": ["off", "on"]}])
    assert found == pytest.approx([5500, 6000], abs=150)
