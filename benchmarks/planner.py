"""Runs the real planner for 8 to 256 ranks on real lengths, and estimates from it how training would scale.

The estimate is a model, not a measurement: a step takes the slowest rank's compute, then a ring all-reduce with no
overlap. DIR holds the folders ud_english_ewt and movie_reviews.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from timing import ROOT

import distseq
from distseq.data.plan import plan_batches, split_by_cost
from distseq.ragged import Ragged
from distseq.training.touched_rows import find_tables

# The script, its training file, and the tokens that a rank gets.
JOBS = [
    ("ewt_tagger.py", "ud_english_ewt/en_ewt-ud-train.conllu", 528),
    ("reviews_classifier.py", "movie_reviews/train.parquet", 5950),
]
COLLECTIVES_A_STEP, SECONDS_A_HOP = 5, 50e-6


def step_figures(words: Ragged, sizes: np.ndarray, batch: np.ndarray, ranks: int) -> tuple[float, float, int]:
    """The slowest rank's cost over the mean, the least that any split could reach, and the distinct words."""
    costs = sizes[batch]
    mean, slowest = costs.sum() / ranks, max(costs[share].sum() for share in split_by_cost(costs, ranks))
    return slowest / mean, max(costs.max() / mean, 1), len(words[batch].flat.unique())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--speeds", required=True, nargs=2, type=float, help="tokens a second of one rank, for each job"
    )
    parser.add_argument("--gigabits", default=10.0, type=float, help="a second, for each rank")
    options = parser.parse_args()
    print("| Job | Ranks | Slowest / mean | Worst step that allows 1.05 | MB a step | Estimated speed-up |")
    print("|---|---|---|---|---|---|")
    for (script, file, tokens), speed in zip(JOBS, options.speeds, strict=True):
        function = runpy.run_path(str(ROOT / "jobs" / script))["task"]
        task, loader = distseq.prepare(function, train=options.data / file, batch_tokens=10**9)
        [everything] = loader.epoch(0)
        words, sizes, [table] = everything.share.values[0], everything.share.sizes, find_tables(task.network)
        dense = sum(weight.nbytes for weight in task.network.parameters()) - table.weight.nbytes
        for ranks in (8, 32, 64, 256):
            epochs = (plan_batches(sizes, tokens * ranks, seed=0, epoch=epoch) for epoch in range(3))
            batches = [batch for epoch in epochs for batch in epoch]
            slowest, least, touched = np.array([step_figures(words, sizes, batch, ranks) for batch in batches]).T
            sent = dense + touched.mean() * table.weight[0].nbytes
            talking = (
                2 * (ranks - 1) * (sent / ranks / (options.gigabits * 1e9 / 8) + COLLECTIVES_A_STEP * SECONDS_A_HOP)
            )
            alone = np.mean([sizes[batch].sum() for batch in batches]) / speed
            speed_up = alone / (slowest.mean() * alone / ranks + talking)
            worst = f"{slowest[least <= 1.05].max():.3f}" if (least <= 1.05).any() else "none allows it"
            print(f"| `{script}` | {ranks} | {slowest.mean():.3f} | {worst} | {sent / 1e6:.1f} | {speed_up:.1f}x |")


if __name__ == "__main__":
    main()
