import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distseq.kernels.dropout import keyed_dropout, keyed_dropout_reference


def random_keys(rows):
    return np.random.default_rng(0).integers(2**64, size=rows, dtype=np.uint64)


@given(st.integers(0, 9), st.integers(0, 70), st.sampled_from([0.1, 0.5, 0.999, 1.0]))
def test_compiled_equals_reference(rows, width, p):
    x, keys, upstream = torch.randn(width, rows).t().requires_grad_(), random_keys(rows), torch.randn(rows, width)
    results = [function(x, keys, p) for function in (keyed_dropout, keyed_dropout_reference)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(result, x, upstream)[0] for result in results))


def test_mask_is_the_documented_hash():
    """Saved runs replay only while this holds."""

    def stays(key, column):
        bits = (key + column * 0x9E3779B9) % 2**32
        bits = ((bits ^ bits >> 16) * 0x7FEB352D % 2**32) ^ key >> 32
        return (bits ^ bits >> 15) * 0x846CA68B % 2**32 >= 2**31

    keys = random_keys(3)
    expected = [[2.0 * stays(int(key), column) for column in range(40)] for key in keys]
    assert keyed_dropout(torch.ones(3, 40), keys, 0.5).tolist() == expected


@pytest.mark.cuda
def test_cuda_draws_the_same_mask():
    x, keys = torch.ones(50, 300), random_keys(50)
    assert torch.equal(keyed_dropout(x.cuda(), keys, 0.5).cpu(), keyed_dropout(x, keys, 0.5))


def test_keys_must_match_the_rows():
    with pytest.raises(ValueError, match=r"keys must be uint64 of shape \(3,\)"):
        keyed_dropout(torch.ones(3, 2), random_keys(2), 0.5)
