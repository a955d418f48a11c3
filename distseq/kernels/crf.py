"""Sums and maxima over the tag paths of a linear chain: the choice of path, and the plain reference."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distseq.kernels.dispatch import can_compile, through_reference
from distseq.kernels.packing import Packing
from distseq.ragged import Layout
from distseq.tracing import is_exporting

# Stands for minus infinity, whose gradients are not numbers.
IMPOSSIBLE = -1e30


class Chain(NamedTuple):
    emissions: Tensor  # [steps, tags]
    transitions: Tensor  # [from, to]
    start: Tensor  # [tags]
    end: Tensor  # [tags]


def negative_log_likelihood(chain: Chain, layout: Layout, tags: Tensor) -> Tensor:
    """Summed over rows. `tags` is [steps]; a negative one is unknown, and summed over."""
    if not can_compile(*chain, tags):
        return reference_loss(chain, layout, tags)
    loss: Tensor = _Loss.apply(layout, tags, torch.is_grad_enabled(), *chain)
    return loss


def marginals(chain: Chain, layout: Layout) -> Tensor:
    """[steps, tags], without a gradient."""
    if not can_compile(*chain):
        return reference_marginals(chain, layout)
    return _forward_backward(chain, layout, None, with_gradients=True)[1][0]


def best_paths(chain: Chain, layout: Layout) -> Tensor:
    """[steps]: the tags of each row's highest-scoring path."""
    if is_exporting():
        from distseq.kernels import exportable

        return exportable.best_paths(*chain, layout)
    if not can_compile(*chain):
        return reference_paths(chain, layout)
    from distseq.kernels.crf_loops import viterbi

    path = np.empty(layout.steps, np.int64)
    viterbi(**_job(chain, layout), path=path)
    return torch.from_numpy(path)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, tags: Tensor, is_grad_enabled: bool, *chain: Tensor) -> Tensor:
        with_gradients = is_grad_enabled and any(ctx.needs_input_grad)
        total, gradients = _forward_backward(Chain(*chain), layout, tags.contiguous(), with_gradients)
        ctx.layout = layout
        ctx.save_for_backward(tags, *chain, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        tags, *saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, None, *(d_total * gradient for gradient in saved[4:])
        gradients = through_reference(
            lambda *chain: reference_loss(Chain(*chain), ctx.layout, tags), saved[:4], d_total
        )
        return None, None, None, *gradients


def _job(chain: Chain, layout: Layout) -> dict[str, Any]:
    arrays = {
        name: np.maximum(part.detach().numpy(), IMPOSSIBLE, dtype=np.float64, order="C")
        for name, part in chain._asdict().items()
    }
    size = chain.emissions.size(1)
    if (shapes := [array.shape for array in arrays.values()]) != [(layout.steps, size), (size, size), (size,), (size,)]:
        raise ValueError(f"emissions, transitions, start and end must agree on the number of tags, got shapes {shapes}")
    scores = np.empty((layout.max_length, size))
    return {**arrays, "rows": len(layout.lengths), "offsets": layout.offsets, "size": size, "scores": scores}


def _forward_backward(
    chain: Chain, layout: Layout, tags: Tensor | None, with_gradients: bool
) -> tuple[Tensor, list[Tensor]]:
    from distseq.kernels.crf_loops import forward_backward

    job, total = _job(chain, layout), np.zeros(())
    gradients: dict[str, Any] = {
        f"d_{name}": np.zeros_like(job[name]) if with_gradients else None for name in Chain._fields
    }
    shifts = job["transitions"].max(0)
    forward_backward(
        **job,
        **gradients,
        tags=tags,
        shifts=shifts,
        factors=np.exp(job["transitions"] - shifts),
        scaled=np.empty_like(job["scores"]),
        sums=np.empty_like(job["scores"]),
        shares=np.empty_like(shifts),
        total=total,
    )
    results = [
        torch.from_numpy(array).to(chain.start.dtype) for array in (total, *gradients.values()) if array is not None
    ]
    return results[0], results[1:]


def reference_loss(chain: Chain, layout: Layout, tags: Tensor) -> Tensor:
    is_other = (tags[:, None] >= 0) & (tags[:, None] != torch.arange(chain.start.size(0), device=tags.device))
    both = torch.stack([chain.emissions, chain.emissions.masked_fill(is_other, IMPOSSIBLE)], 1)
    every_path, given_paths = _log_partitions(chain._replace(emissions=both), layout).unbind(1)
    return (every_path - given_paths).sum().to(chain.emissions.dtype)


def reference_marginals(chain: Chain, layout: Layout) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        chain = Chain(*(part.detach().clone() for part in chain))
        emissions = chain.emissions.requires_grad_()
        return torch.autograd.grad(_log_partitions(chain, layout).sum(), emissions)[0]


def _log_partitions(chain: Chain, layout: Layout) -> Tensor:
    """From emissions [steps, ..., tags] to [filled rows, ...], in no particular order of rows."""
    # The loss is a small difference of two large sums. Apple's GPUs have no float64.
    dtype = torch.float32 if chain.emissions.is_mps else torch.float64
    emissions, transitions, start, end = (part.to(dtype).clamp(min=IMPOSSIBLE) for part in chain)
    packing = Packing.of(layout)
    first, *rest = packing.pack(emissions).split(packing.batch_sizes.tolist() or 1)
    scores, finished = start + first, []
    for step in rest:
        if len(step) < len(scores):
            finished.append(scores[len(step) :])
            scores = scores[: len(step)]
        scores = (scores[..., None] + transitions).logsumexp(-2) + step
    return (torch.cat([scores, *finished]) + end).logsumexp(-1) + 0 * transitions.sum()


@torch.no_grad()
def reference_paths(chain: Chain, layout: Layout) -> Tensor:
    packing = Packing.of(layout)
    sizes = packing.batch_sizes.tolist() or [0]
    first, *rest = packing.pack(chain.emissions).split(sizes)
    scores, pointers = chain.start + first, []
    for step in rest:
        best, previous = (scores[: len(step), :, None] + chain.transitions).max(1)
        scores[: len(step)] = best + step - best.amax(1, keepdim=True)  # near zero, where floats are finest
        pointers.append(previous)
    tags, path = (scores + chain.end).argmax(1), []
    for previous in reversed(pointers):
        path.append(tags[: len(previous)].clone())
        tags[: len(previous)] = previous.gather(1, path[-1][:, None])[:, 0]
    return packing.unpack(torch.cat([tags, *reversed(path)]))
