from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn as stock
from torch.testing import assert_close

from distseq import Ragged, nn

LENGTHS = [1, 0, 6, 2]
WEIGHT = torch.tensor([0.5, 2.0, 1.25], dtype=torch.float64)
TARGETS = {
    "labels": lambda: torch.tensor([2, 0, 1, 1, 2, 0, 2, 1, 1]),
    "ignored": lambda: torch.tensor([-100, 0, 1, -100, 2, 0, 2, 1, -100]),
    "shares": lambda: torch.rand(9, 3).double().softmax(1),
    "signs": lambda: torch.randn(9, 3).double().sign(),
    "sets": lambda: torch.tensor([[2, 0, -1]] * 9),
}
CASES = [
    (stock.CrossEntropyLoss(), "ignored"),
    (stock.CrossEntropyLoss(WEIGHT, label_smoothing=0.2), "ignored"),
    (stock.CrossEntropyLoss(WEIGHT, ignore_index=2), "labels"),
    (stock.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), "shares"),
    (stock.NLLLoss(WEIGHT), "ignored"),
    (F.cross_entropy, "ignored"),
    (partial(F.nll_loss, weight=WEIGHT, ignore_index=1), "labels"),
    (lambda output, target: F.cross_entropy(output, target), "ignored"),
    (stock.BCEWithLogitsLoss(WEIGHT.flip(0), pos_weight=WEIGHT), "shares"),
    (partial(F.binary_cross_entropy_with_logits, pos_weight=WEIGHT), "shares"),
    (stock.KLDivLoss(reduction="batchmean"), "shares"),
    *((kind(), "shares") for kind in (stock.BCELoss, stock.L1Loss, stock.MSELoss, stock.SmoothL1Loss)),
    *((kind(), "shares") for kind in (stock.HuberLoss, stock.PoissonNLLLoss, stock.MultiLabelSoftMarginLoss)),
    (stock.SoftMarginLoss(), "signs"),
    (stock.HingeEmbeddingLoss(), "signs"),
    (stock.MultiMarginLoss(weight=WEIGHT), "labels"),
    (stock.MultiLabelMarginLoss(), "sets"),
    (lambda output, target: (output - target).abs().amax(1).mean(), "shares"),
]


def combined(criterion, output, target, parts):
    total = sum(nn.loss_total(criterion, output[part], target[part]) for part in parts)
    return (total / sum(nn.loss_count(criterion, target[part]) for part in parts)).sum()


@pytest.mark.parametrize(("criterion", "kind"), CASES)
@pytest.mark.parametrize("ragged", [False, True])
def test_parts_add_up_to_torchs_mean(criterion, kind, ragged):
    output, target = torch.rand(9, 3, dtype=torch.float64, requires_grad=True), TARGETS[kind]()
    pair = (Ragged(output, LENGTHS), Ragged(target, LENGTHS)) if ragged else (output, target)
    actual, expected = combined(criterion, *pair, [slice(1), slice(1, 2), slice(2, None)]), criterion(output, target)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, output) for loss in (actual, expected)))


def test_extra_axes_of_class_scores():
    output, criterion = torch.randn(2, 3, 5, dtype=torch.float64), stock.CrossEntropyLoss(WEIGHT)
    for target in torch.randint(3, (2, 5)), output.exp().softmax(1):
        assert_close(combined(criterion, output, target, [slice(1), slice(1, 2)]), criterion(output, target))


@pytest.mark.parametrize("criterion", [stock.NLLLoss(reduction="sum"), stock.MultiMarginLoss(reduction="sum")])
def test_sums_count_rows(criterion):
    output, target = Ragged(torch.randn(9, 3), LENGTHS), Ragged(TARGETS["labels"](), LENGTHS)
    assert_close(nn.loss_total(criterion, output, target)[0], criterion(output.flat, target.flat))
    assert_close(nn.loss_count(criterion, target), torch.tensor([4.0], dtype=torch.float64))


@pytest.mark.parametrize("criterion", [criterion for criterion, kind in CASES if kind == "ignored"])
def test_all_ignored_gives_zero_of_zero(criterion):
    output, target = torch.randn(2, 3, dtype=torch.float64, requires_grad=True), torch.tensor([-100, -100])
    total = nn.loss_total(criterion, output, target)
    assert (total.item(), nn.loss_count(criterion, target).item()) == (0, 0)
    assert not torch.autograd.grad(total, output)[0].any()


def test_whole_number_targets_suit_a_binary_loss():
    output, target = torch.randn(3), torch.tensor([0, 1, 1])
    assert_close(
        combined(stock.BCEWithLogitsLoss(), output, target, [slice(3)]).float(),
        F.softplus(output * (1 - 2 * target)).mean(),
    )


@pytest.mark.parametrize(
    ("criterion", "output", "target", "message"),
    [
        (F.mse_loss, torch.ones(3, 1), torch.ones(3), r"shape \(3, 1\), but the target \(3,\)"),
        (F.mse_loss, Ragged(torch.ones(3), [1, 2]), Ragged(torch.ones(3), [2, 1]), "same number of steps"),
        (F.mse_loss, Ragged(torch.ones(2), [0, 2]), torch.ones(2), r"shape \(2, None\), but the target \(2,\)"),
        (stock.MSELoss(reduction="none"), torch.ones(3), torch.ones(3), "reduction is 'none'"),
        (lambda output, target: output - target, torch.ones(3), torch.ones(3), r"one number, got shape \(3,\)"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(criterion, output, target, message):
    with pytest.raises(ValueError, match=message):
        nn.loss_total(criterion, output, target)


def test_parallel_terms_keep_their_own_counts():
    crf, tags = nn.CRF(3), Ragged(TARGETS["ignored"](), LENGTHS)
    criterion = nn.ParallelCriterion({"tags": crf, "score": F.mse_loss}, {"score": 0.5, "tags": 2})
    output, target = (
        {"tags": tags.with_values(torch.randn(9, 3)), "score": torch.randn(4)},
        {"score": torch.ones(4), "tags": tags},
    )
    assert nn.loss_count(criterion, target).tolist() == [6, 4]
    expected = 2 * crf(output["tags"], tags) / 6 + 0.5 * F.mse_loss(output["score"], target["score"])
    assert_close(criterion(output, target), expected)
    assert set(criterion.parameters()) == set(crf.parameters())
    assert torch.equal(criterion.decode(output)["tags"].values, crf.decode(output["tags"]).values)


@pytest.mark.parametrize("criterion", [torch.nn.MSELoss(), lambda output, target: ((output - target) ** 2).mean()])
def test_a_column_of_targets_is_not_broadcast_against_a_flat_output(criterion):
    output, target = torch.tensor([1.0, 5.0]), torch.tensor([[1.0], [3.0]])
    assert nn.loss_total(criterion, output, target) / nn.loss_count(criterion, target) == 2
