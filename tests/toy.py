"""Small tasks and data for the trainer's tests. As a module of its own, every worker can import it."""

import json
import os
import random
import signal
from pathlib import Path

import torch
from torch.nn import Embedding, Linear, Sequential

import distseq
from distseq import nn

WORDS = [f"w{number}" for number in range(12)]


def sentences(count, seed=0, longest=9):
    """Each word's tag follows from the word before it."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        numbers = [rng.randrange(len(WORDS)) for _ in range(rng.randint(1, longest))]
        rows.append(sentence([WORDS[n] for n in numbers], ["ABC"[n % 3] for n in [0, *numbers[:-1]]]))
    return rows


def sentence(tokens, tags=None):
    return {"tokens": tokens, "tags": tags or ["ABC"[i % 3] for i in range(len(tokens))], "long": len(tokens) > 4}


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


class Trap(torch.nn.Module):
    """Misbehaves in training on the rows that hold one token."""

    def __init__(self, inner, token, how):
        super().__init__()
        self.inner, self.token, self.how = inner, token, how
        self.branch, self.never = Linear(3, 3), Linear(3, 3)

    def forward(self, words):
        scores, hit = self.inner(words), (words.flat == self.token)[:, None]
        if self.how == "memory" and len(words.flat) > 12:
            torch.empty(1 << 50)
        if not (self.training and hit.any()):
            return scores
        if self.how == "bug":
            print("about to fail")
            raise ZeroDivisionError("the trap was sprung")
        if self.how.startswith("die") and not (once := Path(self.how.partition(":")[2])).exists():
            once.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "nan":
            return scores.with_flat(scores.flat * torch.where(hit, torch.nan, 1.0))
        return scores.with_flat(torch.where(hit, self.branch(scores.flat), scores.flat))


CRITERIA = {
    "crf": lambda: nn.CRF(3),
    "plain": torch.nn.CrossEntropyLoss,
    "summed": lambda: torch.nn.CrossEntropyLoss(reduction="sum"),
    "weighted": lambda: torch.nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0])),
    "ignoring": lambda: torch.nn.CrossEntropyLoss(ignore_index=1),
}
OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.02),
    "sgd": lambda weights: torch.optim.SGD(weights, 1.0),
    "decaying": lambda weights: torch.optim.AdamW(weights, 0.02, weight_decay=0.1),
    "lbfgs": lambda weights: torch.optim.LBFGS(weights, 0.3, max_iter=3),
}
SCHEDULES = {
    "linear": distseq.linear_decay,
    "none": None,
    "cycle": lambda optimizer, horizon: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=horizon.steps),
    "steps": lambda optimizer, _: torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9]),
    "plateau": lambda optimizer, _: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0),
}


def task(data, *, hidden=6, dropout=0.3, criterion="crf", optimizer="adam", schedule="linear", trap="", sparse=False):
    words, tags = data.tokens("tokens"), data.labels("tags", ignore="_")
    model = Sequential(
        Embedding(len(words), 5, sparse=sparse),
        nn.Dropout(dropout),
        nn.LSTM(5, hidden, bidirectional=True),
        nn.Dropout(dropout),
        Linear(2 * hidden, 3),
    )
    return distseq.Task(
        model=Trap(model, (*words.vocabulary, "trap").index("trap"), trap) if trap else model,
        criterion=CRITERIA[criterion](),
        inputs=words,
        targets=tags,
        optimizer=OPTIMIZERS[optimizer],
        schedule=SCHEDULES[schedule],
        defaults={"batch_tokens": 40, "epochs": 2, "log_every": 1, "precision": "float64"},
    )


def two_heads(data):
    words, tags, long = data.tokens("tokens"), data.labels("tags", ignore="_"), data.labels("long")
    embed, read = Embedding(len(words), 5), nn.GRU(5, 4)
    each, whole = Linear(4, 3), Sequential(nn.Reduce("mean"), nn.Dropout(0.2), Linear(4, 2))
    model = nn.DAG().connect(embed, read, each).connect(read, whole).set_input(embed).set_output([each, whole])
    return distseq.Task(
        model=model,
        criterion=nn.ParallelCriterion([torch.nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()], [1.0, 0.3]),
        inputs=words,
        targets=[tags, long],
        optimizer=OPTIMIZERS["sgd"],
        defaults={"batch_tokens": 40, "epochs": 1, "log_every": 1, "precision": "float64"},
    )


def language(data, *, streams=4, dropout=0.2):
    words = data.tokens("tokens", end=True)
    return distseq.Task(
        model=Sequential(Embedding(len(words), 5), nn.LSTM(5, 6, 2, dropout=dropout)),
        criterion=nn.LinearCrossEntropy(6, len(words)),
        inputs=words.shifted(),
        targets=words,
        metrics={"perplexity": distseq.Perplexity()},
        streams=streams,
        optimizer=OPTIMIZERS["adam"],
        defaults={"batch_tokens": 20, "epochs": 2, "log_every": 1, "precision": "float64"},
    )


def weights(run, checkpoint="last"):
    from distseq.storage import Location
    from distseq.training.checkpoints import Checkpoints

    return Checkpoints(Location.of(run), print).choose(checkpoint).tree("model")


def records(run):
    """metrics.jsonl, timings aside."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name != "tokens_per_second"} for line in lines]


def steps(run):
    return [record for record in records(run) if "step" in record]


def assert_same_run(run, other, tolerance=1e-9):
    """With no tolerance, bit for bit."""
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=tolerance)
    for ours, theirs in zip(records(run), records(other), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            if value is None or not tolerance:
                assert value == theirs[name]
            else:
                torch.testing.assert_close(value, theirs[name], rtol=0, atol=tolerance)
