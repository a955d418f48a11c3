import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distseq.errors import InputError
from distseq.kernels import crf as kernels
from distseq.nn.crf import CRF
from distseq.ragged import Ragged


@pytest.fixture(params=["tuned", "reference"], scope="module", autouse=True)
def path(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setattr(kernels, "can_compile", lambda *tensors: False)
        yield


def every_path(crf, emissions):
    """[paths, steps] and their scores."""
    paths = torch.tensor(list(itertools.product(range(crf.num_tags), repeat=len(emissions))))
    inside = emissions.t().gather(0, paths).sum(1) + crf.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, crf.start[paths[:, 0]] + inside + crf.end[paths[:, -1]]


def brute_force_loss(crf, emissions, tags):
    paths, scores = every_path(crf, emissions)
    return scores.logsumexp(0) - scores[((paths == tags) | (tags == -100)).all(1)].logsumexp(0)


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    size, scale = draw(st.integers(1, 4)), draw(st.sampled_from([1, 30, 3000]))
    rows = draw(st.lists(st.lists(st.sampled_from([*range(size), -100]), max_size=4), max_size=4).filter(any))
    crf, tags = CRF(size).double(), Ragged.from_list(rows)
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter, std=scale)
    return crf, tags.with_values((scale * torch.randn(len(tags.values), size).double()).requires_grad_()), tags


@given(problems())
def test_loss_and_gradients_equal_brute_force(problem):
    crf, emissions, tags = problem
    loss = crf(emissions, tags)
    expected = sum(brute_force_loss(crf, *row) for row in zip(emissions, tags, strict=True) if len(row[0]))
    assert_close(loss, expected)
    wanted = [emissions.values, *crf.parameters()]
    assert_close(torch.autograd.grad(3 * loss, wanted), torch.autograd.grad(3 * expected, wanted))


@given(problems(), st.booleans())
def test_decode_and_marginals_equal_brute_force(problem, is_constrained):
    free, emissions, _ = problem
    allowed = torch.rand(free.num_tags + 1, free.num_tags + 1) < (0.6 if is_constrained else 2)
    allowed[0, 0] = allowed[-1, 0] = allowed[0, -1] = True
    crf = CRF(free.num_tags, allowed if is_constrained else None).double()
    crf.load_state_dict(free.state_dict())
    with torch.inference_mode():
        found = crf.decode(emissions), crf.marginals(emissions)
    for row, best, marginals in zip(emissions, *found, strict=True):
        if len(row):
            paths, scores = every_path(crf, row)
            bounded = torch.nn.functional.pad(paths, (1, 1), value=-1)
            scores = scores.masked_fill(~allowed[bounded[:, :-1], bounded[:, 1:]].all(1), -torch.inf)
            assert torch.equal(best, paths[scores.argmax()])
            assert_close(
                marginals, torch.einsum("p,pst->st", scores.softmax(0), torch.eye(crf.num_tags).double()[paths])
            )


def test_unknown_tags_are_summed_over_and_not_counted():
    crf, emissions, tags = CRF(3), Ragged(torch.randn(4, 3), [4]), Ragged.from_list([[-100, 2, 1, -100]])
    assert_close(crf.total(emissions, tags), brute_force_loss(crf, emissions[0], tags[0]))
    assert crf.count(tags) == 2


@pytest.mark.parametrize("lengths", [[0, 0], []])
def test_no_steps(lengths):
    crf, emissions = CRF(3), Ragged(torch.zeros(0, 3), lengths)
    loss = crf(emissions, emissions.with_values(torch.zeros(0).long()))
    loss.backward()
    assert loss == 0 and all(not parameter.grad.any() for parameter in crf.parameters())
    assert crf.decode(emissions).values.shape == (0,) and crf.marginals(emissions).values.shape == (0, 3)


def test_masked_emissions_are_safe_and_nan_is_not_hidden():
    crf, values, tags = CRF(3), torch.randn(3, 3), Ragged.from_list([[0, 1, 0]])
    values[1, 2] = -torch.inf
    loss = crf(tags.with_values(values.requires_grad_()), tags)
    assert_close(loss, brute_force_loss(crf, values, tags[0]))
    assert torch.autograd.grad(loss, values)[0].isfinite().all()
    assert crf(tags.with_values(values.nan_to_num(neginf=torch.nan)), tags).isnan()


def test_second_derivatives():
    crf, tags = CRF(2).double(), Ragged.from_list([[0, -100, 1], [1]])
    values = torch.randn(4, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda values: crf(tags.with_values(values), tags), values)


@pytest.mark.parametrize(
    ("names", "favoured", "expected"),
    [
        ("O B-X I-X B-Y I-Y", "I-X I-X O I-Y", "B-X I-X O B-Y"),
        ("O B-X I-X B-Y I-Y", "B-X I-Y I-Y", "B-X B-Y I-Y"),
        ("O B-X I-X E-X S-X", "B-X I-X I-X", "B-X I-X E-X"),
        ("O B-X I-X L-X U-X", "O B-X O", "O U-X O"),
        ("O I-X", "I-X O I-X", "I-X O I-X"),
        ("INTJ SYM B-X", "INTJ B-X SYM", "INTJ B-X SYM"),
    ],
)
def test_bio_decodes_whole_spans_and_trains_on_broken_ones(names, favoured, expected):
    names = names.split()
    tags, near = (Ragged.from_list([[names.index(name) for name in row.split()]]) for row in (favoured, expected))
    one_hot = torch.eye(len(names))
    crf, emissions = CRF.bio(names), tags.with_values(20 * one_hot[tags.values] + 2 * one_hot[near.values])
    assert torch.equal(crf.decode(emissions).values, near.values)
    assert crf(emissions, tags) < 1e-3
    assert CRF(crf.num_tags, crf.allowed).forbidden.equal(crf.forbidden)


def test_exported_decoding_takes_any_rows_and_lengths():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.crf = CRF.bio(["O", "B-X", "I-X"])

        def forward(self, values, lengths):
            return self.crf.decode(Ragged(values, lengths)).values

    model, dynamic, file = Model().eval(), {0: torch.export.Dim.DYNAMIC}, io.BytesIO()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    example = torch.randn(9, 3), torch.tensor([2, 3, 0, 4])
    torch.export.save(torch.export.export(model, example, dynamic_shapes=(dynamic, dynamic)), file)
    program = torch.export.load(file).module()
    for lengths in [7, 0, 1, 30, 2], [1], [0, 0]:
        inputs = torch.randn(sum(lengths), 3), torch.tensor(lengths)
        assert torch.equal(program(*inputs), model(*inputs))


def test_wrong_tags_are_named():
    emissions = Ragged(torch.randn(2, 3), [2])
    with pytest.raises(InputError, match="tags must be from 0 to 2, or -100; got 3"):
        CRF(3)(emissions, Ragged.from_list([[0, 3]]))
    with pytest.raises(ValueError, match="one tag for each step"):
        CRF(3)(emissions, Ragged.from_list([[0], [1]]))
    with pytest.raises(ValueError, match=r"shape \[rows, steps, 4\]"):
        CRF(4).decode(emissions)


@pytest.mark.cuda
def test_cuda_equals_cpu():
    crf, tags = CRF.bio(["O", "B-X", "I-X"]), Ragged.from_list([[0, 1, -100], [], [2]])
    emissions = tags.with_values(torch.randn(4, 3))
    expected = crf(emissions, tags).detach(), crf.decode(emissions).values
    crf, emissions = crf.cuda(), emissions.to("cuda")
    assert_close((crf(emissions, tags.to("cuda")).cpu(), crf.decode(emissions).values.cpu()), expected)
