import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distseq.errors import InputError
from distseq.nn.ctc import CTC
from distseq.ragged import Ragged


def alignment_scores(frames, labels):
    """Of every path that spells `labels`; the blank is class 2."""
    return [
        frames.log_softmax(1)[range(len(path)), list(path)].sum()
        for path in itertools.product(range(3), repeat=len(frames))
        if [label for label, _ in itertools.groupby(path) if label != 2] == [label for label in labels if label >= 0]
    ]


@given(st.lists(st.tuples(st.integers(0, 4), st.lists(st.sampled_from([0, 1, -100]), max_size=3)), max_size=3))
def test_equals_brute_force(rows):
    lengths, target = [row[0] for row in rows], Ragged.from_list([row[1] for row in rows])
    output = Ragged(torch.randn(sum(lengths), 3).double().requires_grad_(), lengths)
    scores = [alignment_scores(frames, row[1]) for frames, row in zip(output, rows, strict=True)]
    expected = 0 * output.values.sum() - sum(torch.stack(own).logsumexp(0) for own in scores if own)
    with warnings.catch_warnings(action="ignore"):
        loss = CTC()(output, target)
    assert CTC().infeasible(output, target).tolist() == [not own for own in scores]
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, output.values) for value in (loss, expected)))


def test_too_few_frames_are_reported_and_an_empty_target_costs_its_blanks():
    ctc, output, target = CTC(), Ragged(torch.randn(5, 3), [2, 3]), Ragged.from_list([[0, 0], []])
    with pytest.warns(UserWarning, match="left out 1 of 2 rows.*has 2 and needs 3"):
        loss = ctc.total(output, target)
    assert_close(loss, -output[1].log_softmax(1)[:, 2].sum())
    assert ctc.infeasible_rows == 1 and ctc.count(target) == 2
    with pytest.warns(UserWarning) as caught:
        for _ in range(9):
            ctc(output, target)
    assert len(caught) == 3 and caught[-1].message.args[0].count("8 rows so far") and ctc.infeasible_rows == 10


@pytest.mark.parametrize(("blank", "expected"), [(-1, [[0, 0, 1], [], [1], []]), (0, [[2, 1], [], [1], [2]])])
def test_decoding_merges_repeats_within_a_row_only(blank, expected):
    best = Ragged.from_list([[0, 0, 2, 0, 1], [], [1, 1], [2]])
    decoded = CTC(blank).decode(best.with_values(torch.eye(3)[best.values]))
    assert [row.tolist() for row in decoded] == expected


def test_a_blank_in_the_target_is_refused():
    with pytest.raises(InputError, match="holds the blank, class 2"):
        CTC()(Ragged(torch.randn(4, 3), [4]), Ragged.from_list([[2]]))
