import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distseq.kernels import matmul as module


def operands(rows, depth, columns, transposed):
    a = torch.randn(depth, rows).t() if "a" in transposed else torch.randn(rows, depth)
    return a, torch.randn(columns, depth).t() if "b" in transposed else torch.randn(depth, columns)


@pytest.mark.parametrize("scope", ["none", "tall", "all"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(300, 400, 20), (20, 400, 300), (259, 263, 277), (3, 4, 5)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_every_choice_and_layout_gives_the_product(monkeypatch, scope, rows, depth, columns, transposed):
    monkeypatch.setattr(module, "compiled_scope", lambda: scope)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    a, b = operands(rows, depth, columns, transposed)
    with torch.autocast("cpu"):
        product = module.matmul(a, b)
        doubled = module.matmul(a, b, add_to=product.clone())
    assert product.is_contiguous()
    assert_close([product, doubled], [a @ b, 2 * a @ b], atol=1e-3, rtol=0)


@given(st.tuples(*[st.sampled_from([1, 2, 31, 33, 256, 257, 600])] * 3), st.sampled_from(["", "a", "b", "ab"]))
def test_the_compiled_product_is_the_same_on_any_number_of_threads(sizes, transposed):
    a, b = operands(*sizes, transposed)
    products = []
    for threads in (1, 3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            products.append(module._compiled(a, b, None))
    assert torch.equal(*products)
    assert_close(products[0], a @ b, atol=1e-3, rtol=0)
