"""Sums and maxima over the tag paths of a linear chain: the choice of path, and the plain reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from distseq.kernels.packing import Packing
from distseq.ragged import Layout

# Stands for minus infinity, whose gradients are not numbers.
IMPOSSIBLE = -1e30


class Chain(NamedTuple):
    emissions: Tensor  # [steps, tags]
    transitions: Tensor  # [from, to]
    start: Tensor  # [tags]
    end: Tensor  # [tags]


def negative_log_likelihood(chain: Chain, layout: Layout, tags: Tensor) -> Tensor:
    """Summed over rows. `tags` is [steps]; a negative one is unknown, and summed over."""
    return reference_loss(chain, layout, tags)


def marginals(chain: Chain, layout: Layout) -> Tensor:
    """[steps, tags], without a gradient."""
    return reference_marginals(chain, layout)


def best_paths(chain: Chain, layout: Layout) -> Tensor:
    """[steps]: the tags of each row's highest-scoring path."""
    return reference_paths(chain, layout)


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
