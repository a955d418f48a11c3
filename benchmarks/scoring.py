"""`predict` and `evaluate`, from a CoNLL-U file and a saved model to the result, beside a length-sorted loop."""

import json
import runpy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import baseline
import torch
from timing import DEVICE, ROOT, Comparison, Row

import distseq

BATCH_ROWS = 96  # the baseline is fastest from 64 to 128


class SortedLoop:
    """The tuned baseline's tagger, as its author would serve it."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.model, self.saved = baseline.Tagger(True, data).to(DEVICE).eval(), folder / "baseline.pt"
        train = self.model.read(data, "train")
        words = baseline.index((word for row in train for word, _ in row), 2)
        letters = baseline.index(letter for row in train for word, _ in row for letter in word)
        tags = baseline.index(tag for row in train for _, tag in row)
        torch.save([self.model.state_dict(), words, letters, tags], self.saved)

    def batches(self, data: Path, split: str) -> Iterator[tuple[list[int], Any]]:
        weights, words, letters, self.tags = torch.load(self.saved)
        self.model.load_state_dict(weights)
        self.rows = self.model.read(data, split)
        encoded = [
            [(words.get(word, 0), [letters.get(c, 0) for c in word], self.tags[tag] - 1) for word, tag in row]
            for row in self.rows
        ]
        order = sorted(range(len(encoded)), key=lambda place: len(encoded[place]))
        for start in range(0, len(order), BATCH_ROWS):
            places = order[start : start + BATCH_ROWS]
            yield places, self.model.collate([encoded[place] for place in places])

    @torch.inference_mode()
    def predict(self, data: Path, split: str, output: Path) -> None:
        found = {}
        for places, batch in self.batches(data, split):
            found.update(zip(places, self.model.crf.decode(*self.model.emissions(*batch[:3])), strict=True))
        names = list(self.tags)
        with output.open("w") as file:
            for place, row in enumerate(self.rows):
                record = {"form": [word for word, _ in row], "prediction": [names[tag] for tag in found[place]]}
                file.write(json.dumps(record) + "\n")

    @torch.inference_mode()
    def evaluate(self, data: Path, split: str) -> tuple[float, float]:
        loss = right = count = 0.0
        for _, batch in self.batches(data, split):
            scores, mask = self.model.emissions(*batch[:3])
            loss -= float(self.model.crf(scores, batch[3], mask))
            right += int(((baseline.pad(self.model.crf.decode(scores, mask))[0] == batch[3]) & mask).sum())
            count += int(mask.sum())
        return loss / count, right / count


def rows(data: Path) -> Iterator[Row]:
    task = runpy.run_path(str(ROOT / "jobs/ewt_tagger.py"))["task"]
    files = {split: data / f"ud_english_ewt/en_ewt-ud-{split}.conllu" for split in ("train", "dev")}
    with tempfile.TemporaryDirectory() as scratch:
        folder, options = Path(scratch), {"workers": 0, "cpus_per_worker": 1, "quiet": True}
        run = distseq.train(task, train=files["train"], run=folder / "run", max_steps=20, **options)
        theirs = SortedLoop(data, folder)

        def evaluate(file: Path) -> None:
            with tempfile.TemporaryDirectory() as cache:  # empty, since the baseline has none
                distseq.evaluate(run, file, cache=cache, **options)

        for split, size in {"dev": "2,001 sentences", "train": "12,544 sentences"}.items():
            predict = partial(distseq.predict, run, files[split], output=folder / "ours.conllu", **options)
            pairs = {
                "predict": (predict, partial(theirs.predict, data, split, folder / "theirs.jsonl")),
                "evaluate": (partial(evaluate, files[split]), partial(theirs.evaluate, data, split)),
            }
            for name, pair in pairs.items():
                yield Comparison(f"`{name}`, {size}", "a length-sorted loop", *pair, floor=2).measure()
