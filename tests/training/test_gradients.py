"""Summing gradients: in shared memory and over Gloo, in buckets, and by touched rows."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
import toy
from ranks import make_job, on_ranks
from torch.utils.checkpoint import checkpoint

import distseq
from distseq.group import PeerLost
from distseq.training import buckets, neighbours, touched_rows
from distseq.training.gradients import Gradients
from distseq.training.loop import train_loop

TRANSPORTS = ["memory", "gloo"]


def on(transport, size, function):
    """With limits so low that a toy model has many buckets, and a large embedding."""

    def arranged(worker):
        neighbours.SHARED_MEMORY /= "missing" * (transport == "gloo")
        buckets.LEAST_BUCKET_BYTES = touched_rows.LEAST_WEIGHTS = 1
        return function(worker)

    results = [result for result, _ in on_ranks(size, arranged)]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


class Awkward(torch.nn.Module):
    """Reads its table directly on some ranks, and adds to one gradient twice in a backward pass."""

    def __init__(self, words):
        super().__init__()
        self.embed = torch.nn.Embedding(words, 3, padding_idx=2)
        self.twice = torch.nn.Linear(3, 3)

    def forward(self, words):
        x = self.embed(words.flat)
        if (hit := words.flat == 3).any():
            x = x + hit[:, None] * self.embed.weight.mean(0)
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True)
        return words.with_flat(x)


def awkward(data):
    task = toy.task(data, criterion="plain")
    return distseq.Task(**vars(task) | {"model": Awkward(len(task.inputs))})


class FailsOnce(torch.nn.Module):
    """Runs out of memory at the very end of its first backward pass, when buckets have already left."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.has_failed = inner, False

    def forward(self, words):
        x = self.inner[0](words)
        if x.flat.requires_grad and dist.is_initialized() and dist.get_rank() == 1:
            x.flat.register_hook(self.fail)
        return self.inner[1:](x)

    def fail(self, _):
        if not self.has_failed:
            self.has_failed = True
            raise torch.OutOfMemoryError


def short_of_memory(data):
    task = toy.task(data)
    return distseq.Task(**vars(task) | {"model": FailsOnce(task.model)})


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("task", "options"),
    [
        (toy.task, {"optimizer": "decaying", "trap": "branch", "micro_batch_tokens": 9}),
        (toy.task, {"optimizer": "sgd", "sparse": True}),
        (awkward, {}),
        (short_of_memory, {}),
    ],
)
def test_three_ranks_give_the_run_of_one(tmp_path, transport, task, options):
    arguments = {"train": [*toy.sentences(30), toy.sentence(["trap"])], **options}
    distseq.train(task, run=tmp_path / "one", **arguments)
    on(transport, 3, partial(train_loop, make_job(task, run=tmp_path / "many", **arguments)))
    toy.assert_same_run(tmp_path / "one", tmp_path / "many")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_compressed_gradients_are_close_but_not_equal(tmp_path, transport):
    arguments = {"train": toy.sentences(30), "precision": "float32", "optimizer": "sgd", "max_steps": 3}
    distseq.train(toy.task, run=tmp_path / "one", **arguments)
    on(
        transport,
        2,
        partial(train_loop, make_job(toy.task, run=tmp_path / "two", compress_gradients=True, **arguments)),
    )
    toy.assert_same_run(tmp_path / "one", tmp_path / "two", 2e-2)
    with pytest.raises(AssertionError):
        toy.assert_same_run(tmp_path / "one", tmp_path / "two", 1e-5)


def test_buckets_leave_during_the_backward_pass_and_a_table_sends_only_touched_rows():
    def sizes_sent(worker):
        model = torch.nn.Sequential(torch.nn.Embedding(1000, 4), torch.nn.Linear(4, 50))
        gradients, sent, all_reduce = Gradients(model, worker.group, ExitStack()), [], dist.all_reduce

        def counted(tensor, **options):
            sent.extend([tensor.numel()] * (tensor.dtype == torch.float32))
            return all_reduce(tensor, **options)

        dist.all_reduce = counted
        with gradients.collecting(is_last=True):
            model(torch.tensor([7, 7, worker.group.rank])).sum().backward()
        early = list(sent)
        gradients.sum(torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64))
        return early, sent

    assert on("gloo", 2, sizes_sent) == [([50, 200], [50, 200, 3 * 4])] * 2


def test_a_neighbour_that_leaves_is_noticed():
    def meet(worker):
        with ExitStack() as cleanup:
            group = neighbours.Neighbours.meet(worker.group, 64, cleanup)
            assert group.gather(group.rank) == [0, 1, 2]
            if group.rank != 2:
                with pytest.raises(PeerLost):
                    group.barrier()

    on("memory", 3, meet)
