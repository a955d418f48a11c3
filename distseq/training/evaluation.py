"""The loss and metrics of a whole data set, with every row counted once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from distseq.data.encoding import Batch
from distseq.group import Group
from distseq.nn import loss_count, loss_total
from distseq.training.metrics import Scored
from distseq.training.runner import Runner, StreamStates

Tallies = dict[str, np.ndarray]
# Without gradients a device fits far more than a training step, and larger batches run faster.
MIN_BATCH_TOKENS = 4096


def evaluate_shares(runner: Runner, shares: Iterable[Batch], group: Group) -> dict[str, float]:
    """The same result on every rank."""
    totals: Tallies = {}
    states: StreamStates = {}
    runner.task.network.eval()
    with torch.no_grad():
        for share in shares:
            tallies, states = runner.over(share, partial(_tally, runner, states))
            totals = _added([totals, *tallies])
    totals = _added(group.gather(totals))
    sums, counts = np.split(totals["loss"], 2)
    metrics: Any = runner.task.metrics
    values = {name: float(metric.value(totals[name].tolist())) for name, metric in metrics.items()}
    return {"loss": float((sums[counts > 0] / counts[counts > 0]).sum()) if counts.any() else float("nan"), **values}


def evaluation_budget(runner: Runner, batch_tokens: int) -> int:
    """Streams keep the chunk length of training, since a model without carried state sees no further back."""
    return batch_tokens if runner.task.streams else max(batch_tokens, MIN_BATCH_TOKENS)


def _tally(runner: Runner, states: StreamStates, parts: list[Batch]) -> tuple[list[Tallies], StreamStates]:
    task, tallies = runner.task, []
    next_states: StreamStates = {}
    for part in parts:
        target = task.targets_of(part, runner.device)
        known = task.without_unseen(target)
        with runner.computing(part, states, next_states) as inputs:
            output = task.model(inputs)
            total = loss_total(task.criterion, output, known)
        scored = Scored(output, target, task.targets, total, partial(task.predictions, output))
        numbers = {name: metric.tally(scored.part(metric.on)) for name, metric in (task.metrics or {}).items()}
        numbers["loss"] = total.tolist() + loss_count(task.criterion, known).tolist()
        tallies.append({name: np.array([float(number) for number in tally]) for name, tally in numbers.items()})
    return tallies, next_states


def _added(tallies: list[Tallies]) -> Tallies:
    filled = [tally for tally in tallies if tally]
    return {name: np.sum([tally[name] for tally in filled], axis=0) for name in filled[0]} if filled else {}
