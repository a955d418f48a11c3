"""One training step: the gradient of the global batch, and the update."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from distseq.data.encoding import Batch
from distseq.data.loader import Step
from distseq.group import Group
from distseq.nn import keyed, loss_count, loss_total
from distseq.options import RunOptions
from distseq.training.generators import seed_generators
from distseq.training.gradients import Gradients
from distseq.training.runner import Runner, StreamStates
from distseq.training.schedules import Horizon
from distseq.training.task import Task


class PeerFailed(Exception):
    """The model raised on another rank, which reports it."""


@dataclass
class Outcome:
    loss: float | None = None  # None if every target was ignored
    gradient_norm: float | None = None
    requests: tuple[bool, ...] = ()
    failure: Exception | None = None  # set on every rank if the model raised on any; no weight has changed
    bad_rows: list[int] = field(default_factory=list)  # if the step was skipped for a non-finite loss or gradient


class Learner:
    def __init__(self, runner: Runner, group: Group, options: RunOptions, horizon: Horizon, cleanup: ExitStack) -> None:
        self.runner, self.task, self.group, self.options, self.horizon = runner, runner.task, group, options, horizon
        self.gradients = Gradients(self.task.network, group, cleanup, compress=options.compress_gradients)
        self.optimizer = make_optimizer(self.task, options)
        self.scheduler = self.task.schedule(self.optimizer, horizon) if self.task.schedule else None
        # Else torch warns of a schedule stepped before its optimiser, as it is on a skipped first step or a resume.
        vars(self.optimizer)["_opt_called"] = True
        self.states: StreamStates = {}
        self.seconds_waiting = 0.0

    def learn(self, step: Step, number: int, requests: tuple[bool, ...] = ()) -> Outcome:
        """`requests` ride along with the gradient: each comes back true on all ranks if it was true on any."""
        outcome, next_states = self.differentiate(step, number, requests)
        if outcome.failure:
            return outcome
        # A criterion that sums still counts its rows when all their targets are ignored; momentum must not act then.
        if (outcome.loss or outcome.gradient_norm) and not outcome.bad_rows:
            if isinstance(self.optimizer, torch.optim.LBFGS):
                self.optimizer.step(lambda: self.differentiate(step, number)[0].loss)
            else:
                self.optimizer.step()
        self.states = {} if outcome.bad_rows or step.ends_epoch else next_states
        self._advance_schedule(number)
        return outcome

    def differentiate(self, step: Step, number: int, requests: tuple[bool, ...] = ()) -> tuple[Outcome, StreamStates]:
        """Leaves the clipped gradient of (global loss sum / global count) on the parameters of every rank."""
        counts = loss_count(self.task.criterion, self.task.targets_of(step.share)).cpu()
        # One term is divided by its count after the sum; several need their counts before the backward pass.
        weights = self.group.sum(counts.clone()).reciprocal().nan_to_num(posinf=0.0) if len(counts) > 1 else None
        failure, totals, next_states = None, torch.zeros_like(counts, device=self.runner.device), self.states
        try:
            totals, next_states = self.runner.over(step.share, partial(self._backward, number, weights, totals))
        except Exception as error:
            failure = error

        started = time.perf_counter()
        flags = torch.tensor([failure is not None, *requests], dtype=torch.float64)
        header, totals = self.gradients.sum(torch.cat([counts, flags]), totals)
        all_counts, [failures], agreed = (part.tolist() for part in header.split([len(counts), 1, len(requests)]))
        self.seconds_waiting += time.perf_counter() - started
        if failures:
            return Outcome(failure=failure or PeerFailed()), self.states

        outcome = Outcome(requests=tuple(map(bool, agreed)))
        if any(all_counts):
            *sums, norm = totals.tolist()
            factor = 1 / all_counts[0] if weights is None else 1.0
            outcome.loss = sum(total / count for total, count in zip(sums, all_counts, strict=True) if count)
            outcome.gradient_norm = norm = norm * factor
            if not math.isfinite(outcome.loss + norm):
                outcome.bad_rows = self._blame(step, number)
            else:
                self.gradients.scale(factor * min(1, (self.options.clip_norm or math.inf) / (norm + 1e-6)))
        return outcome, next_states

    def _backward(
        self, number: int, weights: Tensor | None, totals: Tensor, parts: list[Batch], *, is_summed: bool = True
    ) -> tuple[Tensor, StreamStates]:
        self.gradients.clear()
        seed_generators(self.options.seed, number, self.group.rank, device=self.runner.device)
        next_states: StreamStates = {}
        for part in parts:
            with self.gradients.collecting(is_last=is_summed and part is parts[-1]):
                with (
                    keyed(self.task.network, seed=self.options.seed, step=number, rows=torch.from_numpy(part.rows)),
                    self.runner.computing(part, self.states, next_states) as inputs,
                ):
                    target = self.task.targets_of(part, self.runner.device)
                    total = loss_total(self.task.criterion, self.task.model(inputs), target)
                if total.requires_grad:
                    (total if weights is None else total * weights.to(total)).sum().backward()
            totals = totals + total.detach()
        return totals, next_states

    def _blame(self, step: Step, number: int) -> list[int]:
        """The rows whose own loss or gradient is not finite, or else all of the step's."""
        bad = []
        for place, row in enumerate(step.share.rows.tolist()):
            zero = torch.zeros(1, device=self.runner.device)
            total, _ = self._backward(number, None, zero, [step.share[np.array([place])]], is_summed=False)
            gradients = [parameter.grad for parameter in self.gradients.parameters if parameter.grad is not None]
            if not all(value.sum().isfinite() for value in [total, *gradients]):
                bad.append(row)
        return sorted(row for rows in self.group.gather(bad) for row in rows) or sorted(step.rows.tolist())

    def _advance_schedule(self, number: int) -> None:
        # Epochs differ by a step or two, so a run may outlast its horizon; the last rate then holds.
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau) and number < self.horizon.steps:
            self.scheduler.step()

    def validated(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)

    def state(self) -> dict[str, Any]:
        """All that a resume needs besides the weights. A collective, if the task has streams."""
        by_rank = [self.states]
        if self.task.streams:
            by_rank = self.group.gather(torch.utils._pytree.tree_map(lambda state: state.cpu().clone(), self.states))
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.scheduler and self.scheduler.state_dict(),
            "horizon": self.horizon.steps,
            "streams": {stream: state for states in by_rank for stream, state in states.items()},
        }

    def restore(self, weights: dict[str, Any], state: dict[str, Any], steps: int) -> None:
        self.task.network.load_state_dict(weights)
        self.states, optimizer = state["streams"], state["optimizer"]
        if self.scheduler and (state["horizon"] == self.horizon.steps or isinstance(self.scheduler, ReduceLROnPlateau)):
            self.scheduler.load_state_dict(state["schedule"])
        elif self.scheduler:  # the run was lengthened: go to the same step of the longer schedule
            for number in range(1, steps + 1):
                self._advance_schedule(number)
            optimizer = optimizer | {"param_groups": self.optimizer.state_dict()["param_groups"]}
        self.optimizer.load_state_dict(optimizer)


def make_optimizer(task: Task, options: RunOptions) -> torch.optim.Optimizer:
    optimizer = task.optimizer([parameter for parameter in task.network.parameters() if parameter.requires_grad])
    if options.learning_rate is not None:
        usual = optimizer.param_groups[0]["lr"]
        for group in optimizer.param_groups:  # groups keep their ratios to the first
            group["lr"] = options.learning_rate * (group["lr"] / usual if usual else 1)
    return optimizer
