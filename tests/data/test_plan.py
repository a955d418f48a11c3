import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distseq.data.plan import WINDOW_BYTES, plan_batches, plan_windows, split_by_cost

row_sizes = st.lists(st.integers(0, 30), min_size=1, max_size=60).map(np.array)
seeds = st.integers(0, 2**40)


@given(row_sizes, st.integers(1, 50), seeds)
def test_batches_hold_every_row_once_and_only_a_lone_row_exceeds_the_budget(sizes, budget, seed):
    batches = plan_batches(sizes, budget, seed=seed, epoch=0)
    assert sorted(np.concatenate(batches)) == list(range(len(sizes)))
    costs = [np.maximum(sizes[batch], 1).sum() for batch in batches]
    assert all(0 < cost <= budget or len(batch) == 1 for cost, batch in zip(costs, batches, strict=True))
    assert len(batches) <= 2 * sum(costs) / budget + 1


def test_the_order_follows_from_seed_epoch_and_window():
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
    orders = [plan_batches(np.ones(30, int), 99, seed=s, epoch=e, window=w)[0].tolist() for s, e, w in keys]
    assert orders[0] == orders[-1] and len(set(map(tuple, orders))) == 4


def test_the_last_batch_is_not_left_tiny():
    assert [len(batch) for batch in plan_batches(np.ones(21, int), 10, seed=0, epoch=0)] == [10, 6, 5]


@given(row_sizes, st.integers(1, 8))
def test_ranks_get_every_row_once_and_loads_within_one_row(costs, ranks):
    shares = split_by_cost(costs, ranks)
    assert len(shares) == ranks and sorted(np.concatenate(shares)) == list(range(len(costs)))
    loads = [np.maximum(costs[share], 1).sum() for share in shares]
    assert max(loads) - min(loads) <= max(costs.max(), 1)


@given(st.lists(st.integers(1, WINDOW_BYTES // 4), min_size=1, max_size=200), seeds, st.integers(0, 9))
def test_windows_hold_every_shard_once_and_one_from_each_stretch(sizes, seed, epoch):
    windows = plan_windows(sizes, seed=seed, epoch=epoch)
    assert sorted(shard for window in windows for shard in window) == list(range(len(sizes)))
    assert sum(sizes) / len(windows) <= WINDOW_BYTES
    assert all(window and [shard // len(windows) for shard in window] == list(range(len(window))) for window in windows)


def test_a_split_is_evened_out_where_dealing_alone_leaves_it_uneven():
    costs = np.array([3, 3, 2, 2, 2])  # dealt in turn, they give 7 and 5
    assert [costs[share].sum() for share in split_by_cost(costs, 2)] == [6, 6]
