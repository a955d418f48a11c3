"""Multiple-instance learning on MUSK1: a molecule is a bag of conformations, pooled by gated attention.

It trains a run for each of ten folds, and prints the accuracy over all held-out molecules.
--data is a folder with clean1.data, from archive.ics.uci.edu/dataset/74/musk+version+1.
"""

import json

import click
import numpy as np
import pyarrow as pa
from torch.nn import CrossEntropyLoss, Linear, ReLU, Sequential

import distseq
from distseq import nn
from distseq.data.sources import ReadOptions, open_source

FOLDS = 10
READING = ReadOptions(columns=("molecule", "conformation", "features:166", "label"), group_by="molecule")


def task(data: distseq.Columns, *, dropout: float = 0.5) -> distseq.Task:
    # The names of molecules and conformations give the label away, so they are not inputs.
    features, labels = data.floats("features"), data.labels("label", per_row=True)
    conformation = Sequential(
        Linear(len(features), 256), ReLU(), nn.Dropout(dropout), Linear(256, 128), ReLU(), nn.Dropout(dropout)
    )
    return distseq.Task(
        model=Sequential(nn.MapReduce(conformation, nn.GatedAttention(128, 64)), Linear(128, len(labels))),
        criterion=CrossEntropyLoss(),
        inputs=features,
        targets=labels,
        schedule=distseq.linear_decay,
        defaults={"batch_tokens": 64},
    )


@click.command(help=__doc__)
@click.option("--data", required=True, metavar="DIR", help="The folder that holds clean1.data.")
@click.option("--run", required=True, metavar="DIR", help="The folder for the ten runs. The same command resumes.")
@click.option("--workers", default=0, show_default=True, help="Ray workers; 0 runs in this process.")
@click.option("--epochs", default=20, show_default=True, help="Passes over each fold's training bags.")
@click.option("--seed", default=0, show_default=True, help="Decides the folds and the runs.")
def main(data: str, run: str, **options: int) -> None:
    bags = pa.concat_tables(open_source(f"{data}/clean1.data", READING).tables(["features", "label"]))
    shuffled = np.random.default_rng(options["seed"]).permutation(len(bags))
    by_label = sorted(shuffled, key=lambda bag: bags["label"][bag][0].as_py())
    folds = np.argsort(by_label) % FOLDS  # each with its share of both classes
    right = 0
    for fold in range(FOLDS):
        trained = distseq.train(task, train=bags.filter(folds != fold), run=f"{run}/fold-{fold}", quiet=True, **options)
        scores = distseq.evaluate(trained, bags.filter(folds == fold), workers=0)
        right += round(scores["accuracy"] * scores["rows"])
        click.echo(f"fold {fold}: accuracy {scores['accuracy']:.3f} on {scores['rows']} molecules", err=True)
    click.echo(json.dumps({"rows": len(bags), "accuracy": right / len(bags)}))


if __name__ == "__main__":
    main()
