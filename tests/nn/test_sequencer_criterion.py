import pytest
import torch
import torch.nn.functional as F
from torch.nn import CrossEntropyLoss, KLDivLoss, MSELoss, MultiMarginLoss, NLLLoss
from torch.testing import assert_close

from distseq import Ragged, nn

LOG_PROBABILITIES = torch.tensor(
    [
        [-1.0262627674932, -1.2412600935171, -1.0423174168648],
        [-0.90330565804228, -1.3686840144413, -1.0778380454479],
        [-0.99131220658219, -1.0559142847536, -1.2692712660404],
    ]
)


def as_ragged(time_first):
    return Ragged.from_dense(time_first.transpose(0, 1))


FORMS = {"tensor": lambda x: x, "list": list, "ragged": as_ragged}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("reduction", "size_average", "expected", "slope"),
    [
        ("mean", True, 1.2214060159916, -1 / 6),
        ("mean", False, 2.4428120319832, -1 / 3),
        ("sum", True, 3.6642180479749, -1 / 2),
        ("sum", False, 7.3284360959496, -1),
    ],
)
def test_reference_values(form, reduction, size_average, expected, slope):
    output, target = LOG_PROBABILITIES.repeat(2, 1, 1).requires_grad_(), torch.arange(3).repeat(2, 1)
    loss = nn.SequencerCriterion(NLLLoss(reduction=reduction), size_average)(form(output), form(target))
    assert_close(loss, torch.tensor(expected), atol=1e-6, rtol=0)
    assert_close(torch.autograd.grad(loss, output)[0], slope * torch.eye(3).repeat(2, 1, 1), atol=1e-6, rtol=0)


def test_reference_value_on_ragged_rows():
    target = Ragged(torch.tensor([0, 1, 1, 2]), [1, 2, 1])
    output = LOG_PROBABILITIES[target.values].requires_grad_()
    loss = nn.SequencerCriterion(NLLLoss(), size_average=True)(target.with_values(output), target)
    assert_close(loss, torch.tensor(1.25822551560405), atol=1e-6, rtol=0)
    assert_close(torch.autograd.grad(loss, output)[0], -F.one_hot(target.values) / 4)


@pytest.mark.parametrize("size_average", [False, True])
@pytest.mark.parametrize(
    ("inner", "is_soft", "forms"),
    [
        (CrossEntropyLoss(torch.tensor([1.0, 2, 5]), ignore_index=2, label_smoothing=0.1), False, ["tensor", "list"]),
        (CrossEntropyLoss(), True, FORMS),
        (MSELoss(), True, FORMS),
        (KLDivLoss(reduction="batchmean"), True, FORMS),
        (MultiMarginLoss(), False, FORMS),
        (lambda output, target: (output * target).mean(), True, FORMS),
    ],
)
def test_equals_a_loop_over_steps(inner, is_soft, forms, size_average):
    output = torch.randn(2, 4, 3)
    target = torch.rand(2, 4, 3) if is_soft else torch.tensor([[0, 2, 2, 2], [1, 0, 2, 1]])
    expected = sum(map(inner, output, target)) / (2 if size_average else 1)
    for form in map(FORMS.get, forms):
        assert_close(nn.SequencerCriterion(inner, size_average)(form(output), form(target)), expected)


def test_steps_of_different_sizes_and_steps_that_are_all_ignored():
    output, target = [torch.randn(3, 2), torch.randn(1, 2)], [torch.tensor([0, -100, 1]), torch.tensor([-100])]
    criterion, expected = nn.SequencerCriterion(CrossEntropyLoss()), F.cross_entropy(output[0], target[0])
    assert_close(criterion(output, target), expected)
    assert_close(criterion([output[0]] * 2, [target[0], torch.full((3,), -100)]), expected)


def test_ignored_ragged_targets_count_nowhere():
    target = Ragged.from_list([[0, -100, 1], [1]])
    output = target.with_values(torch.randn(4, 2))
    total = F.cross_entropy(output.values, target.values, reduction="sum")
    assert_close(nn.SequencerCriterion(CrossEntropyLoss())(output, target), total / 2)
    assert_close(nn.SequencerCriterion(CrossEntropyLoss(), True)(output, target), total / 3)


def test_unequal_step_counts_are_refused():
    with pytest.raises(ValueError, match="target has 3 steps and the output has 2"):
        nn.SequencerCriterion(MSELoss())(torch.ones(2, 3), torch.ones(3, 2))


@pytest.mark.parametrize("size_average", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_repeater_criterion_holds_the_target(size_average, reduction):
    inner, target = CrossEntropyLoss(reduction=reduction), torch.tensor([1, 0])
    criterion, output = nn.RepeaterCriterion(inner, size_average), torch.randn(3, 2, 2)
    for form in FORMS.values():
        assert_close(
            criterion(form(output), target), sum(inner(x, target) for x in output) / (3 if size_average else 1)
        )
    rows = [output[:, 0], output[:1, 1]]
    losses = [
        F.cross_entropy(row, label.expand(len(row)), reduction="mean" if size_average else "sum")
        for row, label in zip(rows, target, strict=True)
    ]
    assert_close(criterion(Ragged.from_list(rows), target), sum(losses) / (2 if reduction == "mean" else 1))
