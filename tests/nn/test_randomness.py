import itertools

import pytest
import torch
from torch.nn import Linear, Sequential
from torch.utils.checkpoint import checkpoint

from distseq import Ragged, nn


def keyed(model, rows, seed=0, step=0):
    return nn.keyed(model, seed=seed, step=step, rows=torch.as_tensor(rows))


def test_masks_are_independent_across_everything_in_the_key():
    model, x, masks = Sequential(nn.Dropout(0.3), nn.Dropout(0.3)), Ragged(torch.ones(100, 100), [50, 50]), []
    for seed, step in (0, 0), (0, 1), (1, 0):
        with keyed(model, [0, 1], seed, step):
            masks += [row > 0 for layer in (0, 0, 1) for row in model[layer](x)]
    masks += [masks[0].roll(1, 0), masks[0].roll(1, 1)]
    for first, second in itertools.combinations(masks, 2):
        assert (first & second).float().mean() == pytest.approx(0.49, abs=0.03)


@pytest.mark.parametrize("kind", [nn.Dropout, torch.nn.Dropout])
def test_a_mask_follows_its_row_whatever_the_padding(kind):
    dropout = kind(0.5)
    with keyed(dropout, [7]):
        alone = dropout(torch.ones(1, 2, 3, 4))
    with keyed(dropout, [5, 7]):
        padded = dropout(torch.ones(2, 6, 8, 9))
    assert torch.equal(padded[1:, :2, :3, :4], alone)
    assert alone.unique().tolist() == [0, 2]
    assert "forward" not in vars(dropout)


def test_outside_keyed_it_follows_torchs_generator():
    dropout, x = nn.Dropout(0.5), torch.ones(200)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert not torch.equal(first, second)
    assert dropout.eval()(x) is x


def test_unknown_rows_are_refused():
    model = Sequential(nn.Dropout(0.5))
    with keyed(model, [0, 1]), pytest.raises(ValueError, match=r"layer '0' got shape \(5, 3\) in a batch of 2 rows"):
        model(torch.ones(5, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_never_gives_a_wrong_gradient(reentrant):
    ours, torchs, x = nn.Dropout(0.5), torch.nn.Dropout(0.5), torch.ones(2, 50, requires_grad=True)
    with keyed(ours, [0, 1]), pytest.raises(ValueError, match="checkpoint"):
        checkpoint(ours, x, use_reentrant=reentrant)
    with keyed(torchs, [0, 1]), pytest.warns(UserWarning, match="depends on how batches are split"):
        output = checkpoint(torchs, x, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_layers_without_dropout_need_no_rows():
    model = nn.MapReduce(Linear(3, 2), "sum")
    with keyed(model, [0, 1]):
        assert model(torch.ones(5, 4, 3)).shape == (5, 2)


def test_torch_compile_keeps_the_masks():
    model, x = Sequential(Linear(3, 20), nn.Dropout(0.5)), torch.ones(2, 3)
    with keyed(model, [3, 4]):
        expected = model(x)
    with keyed(model, [3, 4]):
        assert torch.equal(torch.compile(model, backend="eager")(x), expected)
