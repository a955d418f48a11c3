import warnings

import pytest

import distseq


@pytest.mark.parametrize(
    ("times", "options", "warns"),
    [
        (["2024-01-02", "2024-01-01", "2024-01-03"], {}, True),
        ([2, 1, 3], {}, True),
        ([2, 1, 3], {"order_by": "Time"}, False),
        ([2, 2, 1], {}, False),
        (["31.01.2024", "01.02.2024", "01.01.2024"], {}, False),
        (["noon", "dawn", "dusk"], {}, False),
        ([None, 1, None], {}, False),
    ],
)
def test_groups_out_of_time_order_are_warned_of(times, options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        distseq.inspect({"user": [1, 1, 2], "Time": times}, group_by="user", **options)
    assert any("--order-by Time" in str(one.message) for one in caught) == warns


def test_an_event_log_that_is_not_grouped_is_warned_of():
    log = [{"user": row % 3, "timestamp": row, "event": ["view", "buy"][row % 2]} for row in range(20)]
    with pytest.warns(UserWarning, match="--group-by"):
        distseq.prepare("lm", train=log)
    with warnings.catch_warnings(action="error", category=UserWarning):
        distseq.prepare("lm", train=log, split="characters")
        distseq.prepare("lm", train=[row | {"event": f"post number {row['timestamp']}"} for row in log])


def test_the_folder_above_a_best_run_points_to_it_and_epochs_show_their_loss(tmp_path, capsys):
    distseq.train("lm", train=[{"text": "a b c"}] * 4, run=tmp_path / "best", hidden=4, epochs=1, workers=0)
    assert ": loss " in capsys.readouterr().err
    with pytest.raises(distseq.InputError, match=r"pass .*best"):
        distseq.load(tmp_path)
