import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch

import distseq
from distseq import Ragged, nn

QUICK = {"workers": 0, "quiet": True}
ROWS = [{"text": text} for text in ["the cat sat down", "the dog ran off", "the cat sat down", "a bird flew up"]] * 10


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"hidden": 32, "epochs": 25, "learning_rate": 0.02, "dropout": 0.0}
    return distseq.train("lm", train=ROWS, run=tmp_path_factory.mktemp("lm"), **options, **QUICK)


def test_goes_on_from_the_prompt(run):
    assert distseq.generate(run, "the dog", length=4, temperature=0) == "the dog ran off\nthe"
    assert distseq.generate(run, "the cat sat down\na ", length=2, top_k=1) == "the cat sat down\na bird flew"
    assert distseq.generate(run, "the", length=0) == "the"


def test_draws_follow_the_model_and_the_seed(run):
    text = distseq.generate(run, length=1000)
    assert Counter(text.splitlines())["the cat sat down"] / 200 == pytest.approx(0.5, abs=0.12)
    assert text.startswith(distseq.generate(run, length=50))
    assert not text.startswith(distseq.generate(run, length=50, seed=1))


def test_unknown_words_are_reported_and_never_drawn(run):
    with pytest.warns(UserWarning, match="'zebra'"):
        text = distseq.generate(run, "the zebra", length=200, temperature=1e6)
    assert text.startswith("the zebra") and "<unk>" not in text


@pytest.mark.parametrize("option", [{"length": -1}, {"temperature": -0.1}, {"temperature": float("nan")}, {"top_k": 0}])
def test_bad_options_are_refused(run, option):
    with pytest.raises(distseq.InputError, match=f"{next(iter(option))} must be at least"):
        distseq.generate(run, **option)


@pytest.mark.parametrize(
    ("layer", "steps_read"),
    [
        (lambda: nn.GRU(16, 16), 31),
        (lambda: nn.TransformerEncoder(16, 2, causal=True, positions="rotary", window=4), 31),
        (lambda: nn.TransformerEncoder(16, 2, causal=True, positions="sinusoidal"), sum(range(2, 32))),
    ],
)
def test_equals_reading_the_whole_text_again_but_reads_it_once_if_it_can(tmp_path, layer, steps_read):
    sizes = []

    def task(data):
        letters = data.tokens("text", split="characters", end=True)
        model = torch.nn.Sequential(torch.nn.Embedding(len(letters), 16), layer(), torch.nn.Linear(16, len(letters)))
        model[2].bias.data[:2] = -100  # one long row
        model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].flat)))
        return distseq.Task(
            model=model, criterion=torch.nn.CrossEntropyLoss(), inputs=letters.shifted(), targets=letters
        )

    distseq.train(task, train=ROWS, run=tmp_path, max_steps=1, **QUICK)
    sizes.clear()
    distseq.generate(tmp_path, "t", length=0, task=task)
    overhead = sum(sizes)
    text = distseq.generate(tmp_path, "t", length=30, temperature=0, task=task)
    assert sum(sizes) - 2 * overhead == steps_read
    model = distseq.load(tmp_path, task=task)
    ids = [1, *map(model.task.targets.names.index, text)]
    assert model.module(Ragged.from_list([ids])).flat.argmax(-1).tolist()[1:-1] == ids[2:]


def test_tokens_with_spaces_are_separated_by_tabs(tmp_path):
    rows = [{"events": ["log in", "add to cart", "pay"]}] * 20
    distseq.train("lm", train=rows, run=tmp_path, hidden=16, epochs=20, learning_rate=0.03, **QUICK)
    assert distseq.generate(tmp_path, "log in", length=3, temperature=0) == "log in\tadd to cart\tpay\n"


def test_a_run_of_the_penn_treebank_job_needs_no_code(tmp_path):
    task = runpy.run_path(str(Path(__file__).parents[2] / "jobs" / "ptb_lm.py"))["task"]
    distseq.train(task, train=ROWS, run=tmp_path, hidden=8, max_steps=1, **QUICK)
    assert len(distseq.generate(tmp_path, "the", length=9).replace("\n", " <eos> ").split()) == 10


def test_another_kind_of_model_is_refused(tmp_path):
    distseq.train("tagger", train=[{"tokens": [1, 2], "tags": ["a", "b"]}], run=tmp_path, crf=False, epochs=1, **QUICK)
    with pytest.raises(distseq.InputError, match="not a language model"):
        distseq.generate(tmp_path)
