"""From spelling to pronunciation on CMUdict, without stress marks: a BiLSTM and CTC.

--data is a folder with cmudict.dict of github.com/cmusphinx/cmudict. A tenth of the words, each with all its
pronunciations, is held out for the test, and a twentieth for validation. In the test's word_error, a word is right
if the prediction is any of its listed pronunciations; the validation metrics compare with each one separately.
"""

import re
import zlib
from pathlib import Path
from typing import Any

from torch.nn import Embedding, Linear, Sequential
from torch.optim import AdamW

import distseq
from distseq import nn

Rows = list[dict[str, Any]]


def task(data: distseq.Columns, *, hidden: int = 128, dropout: float = 0.1) -> distseq.Task:
    letters, phones = data.characters("word"), data.labels("phones")
    model = Sequential(
        Embedding(len(letters), 32),
        nn.LSTM(32, hidden, num_layers=2, bidirectional=True, dropout=dropout),
        Linear(2 * hidden, 2 * (len(phones) + 1)),
        nn.Upsample(2, split=True),  # two outputs a letter, as "x" is K S; the extra class is the blank
    )
    return distseq.Task(
        model=model,
        criterion=nn.CTC(),
        inputs=letters,
        targets=phones,
        aligned=False,
        metrics={"sequence_error": distseq.ErrorRate(of="sequences"), "token_error": distseq.ErrorRate()},
        optimizer=lambda parameters: AdamW(parameters, lr=6e-3, fused=True),
        schedule=distseq.linear_decay,
        defaults={"epochs": 5, "batch_tokens": 1024, "clip_norm": 1.0},
    )


def splits(folder: str) -> dict[str, Rows]:
    """A hash of the word picks its split, so variants such as read and read(2) stay together."""
    found: dict[str, Rows] = {"train": [], "valid": [], "test": []}
    for line in Path(folder, "cmudict.dict").read_text("utf-8").splitlines():
        entry, *phones = line.partition(" #")[0].split()
        word = re.sub(r"\(\d+\)$", "", entry)
        split = {0: "test", 1: "test", 2: "valid"}.get(zlib.crc32(word.encode()) % 20, "train")
        found[split].append({"word": word, "phones": [phone.rstrip("012") for phone in phones]})
    return found


def word_error(run: str, rows: Rows) -> dict[str, float]:
    predictions = distseq.load(run).predict(rows)
    words = {row["word"] for row in rows}
    right = {row["word"] for row, phones in zip(rows, predictions, strict=True) if phones == row["phones"]}
    return {"words": len(words), "word_error": 1 - len(right) / len(words)}


if __name__ == "__main__":
    distseq.main(task, splits, score=word_error)
