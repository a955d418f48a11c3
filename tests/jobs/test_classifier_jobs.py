import json
import random
import runpy
from pathlib import Path

import distseq

JOBS = Path(__file__).parents[2] / "jobs"


def test_the_review_model_finds_the_sentence_that_matters(tmp_path):
    rng, filler = random.Random(0), [["it", "is", "long"], ["so", "it", "is"]]
    rows = [{"tokens": rng.sample([*filler, ["so", label]], 3), "label": label} for label in ["good", "bad"] * 10]
    task = runpy.run_path(str(JOBS / "reviews_classifier.py"))["task"]
    run = distseq.train(task, train=rows, valid=rows, run=tmp_path, epochs=4, batch_tokens=32, workers=0, quiet=True)
    assert run.valid["accuracy"] == 1


def test_musk_holds_out_each_molecule_once_and_never_reads_its_name(tmp_path, capsys):
    lines = [
        f"{'NON-' * (bag % 2)}MUSK-{bag},{bag}_{n},{'0,' * 166}{1 - bag % 2}." for bag in range(20) for n in (1, 2)
    ]
    (tmp_path / "clean1.data").write_text("\n".join(lines))
    main = runpy.run_path(str(JOBS / "musk_classifier.py"))["main"]
    main(["--data", str(tmp_path), "--run", str(tmp_path / "run"), "--epochs", "1"], standalone_mode=False)
    output = capsys.readouterr()
    assert json.loads(output.out) == {"rows": 20, "accuracy": 0.5}  # the features say nothing
    assert output.err.count("on 2 molecules") == 10
