from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from corpora import corpus_of
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks

from distseq import Columns, InputError
from distseq.data import plan, shards
from distseq.data.encoding import Encoder
from distseq.data.loader import Position, RowLoader
from distseq.data.streams import StreamLoader
from distseq.group import Group

WINDOW_BYTES = 4000
row_lengths = st.lists(st.integers(0, 12), min_size=1, max_size=70).filter(any)


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 200)
        patch.setattr(plan, "WINDOW_BYTES", WINDOW_BYTES)
        yield


@dataclass(frozen=True)
class CountedShards(shards.Shards):
    reads: list

    def read(self, index):
        self.reads.append(index)
        return super().read(index)


def numbered(lengths):
    """Rows whose tokens count up through the whole data set, and their shards."""
    rows = [row.tolist() for row in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]
    corpus = corpus_of({"ids": rows})
    return rows, CountedShards(**vars(shards.encode_shards(corpus, Encoder((Columns(corpus).ids("ids"),)))), reads=[])


def contents(batch):
    return dict(zip(batch.rows.tolist(), batch.values[0].to_arrow().to_pylist(), strict=True))


def listed(steps):
    return [(step.rows.tolist(), step.tokens, step.next, contents(step.share)) for step in steps]


@given(row_lengths, st.integers(1, 40))
def test_an_epoch_and_a_sweep_give_every_row_once_within_the_budget(lengths, budget):
    rows, data = numbered(lengths)
    loader = RowLoader(data, Group(), batch_tokens=budget, seed=1)
    steps = list(loader.epoch(0))
    for batches in ([step.share for step in steps], list(loader.sweep())):
        assert sorted(item for batch in batches for item in contents(batch).items()) == list(enumerate(rows))
        assert all(batch.sizes.sum() <= budget or len(batch) == 1 for batch in batches)
    assert sum(step.tokens for step in steps) == sum(lengths)
    assert [step.ends_epoch for step in steps] == [False] * (len(steps) - 1) + [True]


@pytest.mark.parametrize("make", [partial(RowLoader, seed=3), partial(StreamLoader, streams=3)])
def test_a_new_loader_goes_on_from_any_position(make):
    _, data = numbered([length % 9 for length in range(120)])
    assert len(plan.plan_windows([shard.bytes for shard in data.shards], seed=3, epoch=1)) > 2
    steps = listed(make(data, Group(), batch_tokens=25).epoch(1))
    assert steps[-1][2] == Position(2)
    for done, (_, _, position, _) in enumerate(steps[:-1], 1):
        assert listed(make(data, Group(), batch_tokens=25).epoch(*position)) == steps[done:]


def test_data_that_fits_one_window_is_read_once_and_shuffled_as_a_whole():
    _, data = numbered([3, 0, 5, 2, 7, 1, 4, 6])
    loader = RowLoader(data, Group(), batch_tokens=10, seed=0)
    epochs = [[step.rows.tolist() for step in loader.epoch(epoch)] for epoch in range(2)]
    assert epochs == [
        [[7, 6], [4, 5, 3], [1, 0, 2]],
        [[2, 1], [4], [7, 6], [0, 3, 5]],
    ]  # stored runs resume only while these hold
    assert loader.steps_per_epoch == len(epochs[0])
    assert sorted(data.reads) == list(range(len(data.shards)))


def test_rows_sorted_by_label_are_mixed_from_the_first_step(monkeypatch):
    monkeypatch.setattr(plan, "WINDOW_BYTES", 20_000)
    _, data = numbered([2] * 2400)
    loader = RowLoader(data, Group(), batch_tokens=100, seed=0)
    steps = list(loader.epoch(0))
    assert max(step.next.window for step in steps) > 4
    assert loader.steps_per_epoch == pytest.approx(len(steps), rel=0.2)
    counts = np.array([np.bincount(step.rows // 600, minlength=4) for step in steps])
    expected = counts.sum(1, keepdims=True) / 4
    assert ((counts - expected) ** 2 / expected).sum(1).mean() < 4  # a perfect shuffle gives 3, none gives 150
    windows = [plan.plan_windows([shard.bytes for shard in data.shards], seed=0, epoch=epoch) for epoch in range(2)]
    assert not set(map(tuple, windows[0])) & set(map(tuple, windows[1]))


def test_three_ranks_take_the_steps_of_one_and_read_each_shard_once():
    _, data = numbered([length % 9 for length in range(120)] + [40])

    def run(worker):
        plan.WINDOW_BYTES = WINDOW_BYTES
        loader = RowLoader(data, worker.group, batch_tokens=20, seed=5)
        steps, reads = listed(loader.epoch(0)), list(data.reads)
        return steps, reads, [row for batch in loader.sweep() for row in batch.rows]

    steps, reads, swept = zip(*(result for result, _ in on_ranks(3, run)), strict=True)
    assert sorted(index for own in reads for index in own) == list(range(len(data.shards)))
    assert sorted(row for own in swept for row in own) == list(range(data.rows))
    assert_shared(listed(RowLoader(data, Group(), batch_tokens=20, seed=5).epoch(0)), steps)


def assert_shared(alone, by_rank):
    for whole, *shares in zip(alone, *by_rank, strict=True):
        assert all(share[:3] == whole[:3] for share in shares)
        assert sorted(item for share in shares for item in share[3].items()) == sorted(whole[3].items())


@given(row_lengths, st.integers(1, 6), st.integers(1, 9), st.integers(2, 4))
def test_streams_run_through_all_tokens_in_order_on_any_number_of_ranks(lengths, streams, chunk, ranks):
    _, data = numbered(lengths)
    make = partial(StreamLoader, data, batch_tokens=streams * chunk, streams=streams)
    steps = listed(make(Group()).epoch(0))
    assert len(data.reads) < len(data.shards) + streams
    joined = [[token for step in steps for token in step[3].get(stream, [])] for stream in range(streams)]
    assert [token for stream in joined for token in stream] == list(range(sum(lengths)))
    assert np.ptp([len(stream) for stream in joined]) <= 1
    assert len(steps) == make(Group()).steps_per_epoch and all(step[1] <= streams * chunk for step in steps)
    assert_shared(steps, [listed(make(Group(rank, ranks)).epoch(0)) for rank in range(ranks)])


def test_every_stream_needs_a_token_a_step():
    with pytest.raises(InputError, match="at least the number of streams, 4, got 3"):
        StreamLoader(numbered([5])[1], Group(), batch_tokens=3, streams=4)
