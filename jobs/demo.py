"""Learns to put the spaces back into English, on two Ray workers, from the manual that ships with Python."""

import argparse
import random
import re
import tempfile
from pydoc_data.topics import topics

from torch.nn import CrossEntropyLoss, Embedding, Linear, ReLU, Sequential

import distseq
from distseq import nn


def task(data: distseq.Columns) -> distseq.Task:
    letters, tags = data.characters("text"), data.labels("tags", split="characters")
    model = Sequential(
        Embedding(len(letters), 24),
        nn.Conv1d(24, 96, 5),
        ReLU(),
        nn.LSTM(96, 64, bidirectional=True),
        Linear(128, len(tags)),
    )
    return distseq.Task(
        model=model,
        criterion=CrossEntropyLoss(),
        inputs=letters,
        targets=tags,
        metrics={"f1": distseq.SpanF1(), "accuracy": distseq.Accuracy()},
        schedule=distseq.linear_decay,
        defaults={"epochs": 5, "batch_tokens": 2048, "learning_rate": 0.015},
    )


def sentences() -> list[dict[str, str]]:
    """Each distinct sentence without its spaces, and a tag for each letter: B begins a word, I is inside one."""
    parts = re.split(r"(?<=[.:])\s|\n\n", "\n\n".join(topics.values()).lower())
    distinct = sorted({"".join(words): words for words in (re.findall("[a-z]+", part) for part in parts)}.items())
    random.Random(0).shuffle(distinct)
    return [
        {"text": text, "tags": "".join("B".ljust(len(word), "I") for word in words)}
        for text, words in distinct
        if len(words) >= 5
    ]


def main(rows: list[dict[str, str]], workers: int) -> None:
    train, valid, held_out = rows[300:], rows[:150], rows[150:300]
    with tempfile.TemporaryDirectory() as folder:
        run = distseq.train(task, train=train, valid=valid, run=f"{folder}/run", cache=folder, workers=workers)
        score = distseq.evaluate(run, held_out, cache=folder, workers=0)
        shown = [row for row in held_out if len(row["text"]) < 70][:6]
        predictions = distseq.load(run).predict(shown, cache=folder)
    print(f"\nWord F1 on {len(held_out)} held-out sentences: {score['f1']:.1%}. The first short ones:\n")
    for row, tags in zip(shown, predictions, strict=True):
        spaced = "".join(" " * (tag == "B") + letter for letter, tag in zip(row["text"], tags, strict=True))
        print(f"    {row['text']}\n -> {spaced.strip()}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="Ray workers; 0 trains in this process.")
    main(sentences(), parser.parse_args().workers)
