"""Each job, and then its hand-tuned PyTorch baseline for as many epochs. The best epoch of each counts."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, Row, output_of

WORKERS = 2 if DEVICE.type == "cpu" else min(torch.cuda.device_count(), 2)


def rnn(gates: int, inputs: int, hidden: int) -> int:
    return 6 * gates * hidden * (inputs + hidden)


@dataclass(frozen=True)
class Workload:
    script: str
    folder: str
    epochs: int
    floor: float
    metric: str
    flops_per_token: float  # of the matrix products, forward and backward

    def train(self, data: Path, *flags: object, workers: int = WORKERS) -> dict[str, Any]:
        """What the job printed, with the speed of its best epoch."""
        with tempfile.TemporaryDirectory() as run:
            shared = ["--data", data / self.folder, "--run", run, "--workers", workers, "--cpus-per-worker", 1]
            result = output_of(f"jobs/{self.script}", *shared, "--epochs", self.epochs, *flags)
            records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
            return result | {"tokens_per_second": max(record.get("tokens_per_second", 0) for record in records)}


# A word of EWT has 4.1 letters, and a sentence of the reviews 23 words.
TAGGER_FLOPS = 2 * rnn(4, 228, 256) + 4.1 * 2 * rnn(4, 32, 64) + 6 * 512 * 17
DOCUMENTS_FLOPS = 2 * rnn(3, 100, 64) + 6 * 128 * 128 + (2 * rnn(3, 128, 64) + 6 * 128 * 128) / 23
WORKLOADS = {
    "tagger": Workload("ewt_tagger.py", "ud_english_ewt", 5, 2, "accuracy", TAGGER_FLOPS),
    "documents": Workload("reviews_classifier.py", "movie_reviews", 4, 3, "accuracy", DOCUMENTS_FLOPS),
    "lm": Workload("ptb_lm.py", "ptb", 1, 2, "perplexity", 2 * rnn(4, 200, 200) + 6 * 200 * 10_000),
}


def rows(data: Path) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        peak, ours = peak_flops(), workload.train(data)
        speed, metric = ours["tokens_per_second"], workload.metric
        detail = f"{speed:,.0f} tokens/s, {metric} {ours['valid'][metric]:.4g}"
        detail += f", {speed * workload.flops_per_token / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        floors = {"tuned": workload.floor} if DEVICE.type == "cpu" else {"standard": 2, "tuned": 1}
        for recipe, floor in floors.items():
            flags = ["--data", data, "--workers", WORKERS, "--epochs", workload.epochs]
            theirs = output_of("benchmarks/baseline.py", name, recipe, *flags)
            against = f"`{recipe}`: {theirs['tokens_per_second']:,} tokens/s, {metric} {theirs[metric]:.4g}"
            yield Row(f"`jobs/{workload.script}`", against, speed / theirs["tokens_per_second"], floor, detail)


def peak_flops() -> float:
    """The arithmetic limit: large float32 products, on as many cores or cards at once as a job uses."""
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        return sum(pool.map(_flops, range(WORKERS), chunksize=1))


def _flops(rank: int) -> float:
    torch.set_num_threads(1)
    operands = torch.randn(2048, 1024), torch.randn(1024, 1024)
    x, weight = (one.to_mkldnn() if DEVICE.type == "cpu" else one.cuda(rank) for one in operands)
    start, products = time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        product = torch.nn.functional.linear(x, weight)
        products += 1
    product.to_dense().cpu()  # a card has only queued them so far
    return products * 2 * 2048 * 1024 * 1024 / (time.perf_counter() - start)
