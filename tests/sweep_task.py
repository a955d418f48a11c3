"""A tiny task and data set for the tests of sweeps. The task can be told to break."""

import json
import os
import random
from pathlib import Path

import torch

import distseq
from distseq.group import Group


class Breaking(torch.nn.Module):
    def __init__(self, fault: str, marker: str) -> None:
        super().__init__()
        self.fault, self.marker, self.calls = fault, marker, 0

    def forward(self, scores):
        self.calls += 1
        is_last_rank = Group.current().rank == Group.current().size - 1
        if self.fault == "raise" or (self.fault == "validation" and is_last_rank and not self.training):
            raise ZeroDivisionError("told to")
        if self.fault == "die" and is_last_rank and self.calls == 12 and not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        return scores * float("nan") if self.fault == "nan" else scores


def task(data: distseq.Columns, *, width: int = 4, fault: str = "", marker: str = "", bias: bool = True):
    if fault == "build":
        raise ValueError("cannot be built")
    words, tags = data.tokens("words"), data.labels("tags")
    layers = [torch.nn.Embedding(len(words), width), torch.nn.Linear(width, len(tags), bias=bias)]
    return distseq.Task(
        model=torch.nn.Sequential(*layers, *[Breaking(fault, marker)] * bool(fault)),
        criterion=torch.nn.CrossEntropyLoss(),
        inputs=words,
        targets=tags,
        defaults={"epochs": 4, "batch_tokens": 24, "monitor": "loss", "log_every": 1},
    )


def write_data(folder: Path) -> dict[str, str]:
    generator, paths = random.Random(0), {}
    for name, rows in (("train", 40), ("valid", 12)):
        sentences = [[generator.randrange(12) for _ in range(generator.randint(2, 7))] for _ in range(rows)]
        lines = [{"words": [f"w{n}" for n in row], "tags": ["abc"[n % 3] for n in row]} for row in sentences]
        paths[name] = str(folder / f"{name} set.jsonl")
        Path(paths[name]).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return paths


def losses(run) -> list[float]:
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]
