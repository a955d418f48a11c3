import pytest
import torch
from torch.testing import assert_close

from distseq.kernels import matmul as module


@pytest.mark.parametrize("library", ["torch", "compiled", "onednn"][: 2 + torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(300, 400, 20), (20, 400, 300), (259, 263, 277), (3, 4, 5)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_every_library_and_layout_gives_the_product(monkeypatch, library, rows, depth, columns, transposed):
    monkeypatch.setattr(module, "best_library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    a = torch.randn(depth, rows).t() if "a" in transposed else torch.randn(rows, depth)
    b = torch.randn(columns, depth).t() if "b" in transposed else torch.randn(depth, columns)
    with torch.autocast("cpu"):
        product = module.matmul(a, b)
        doubled = module.matmul(a, b, add_to=product.clone())
    assert product.is_contiguous()
    assert_close([product, doubled], [a @ b, 2 * a @ b], atol=1e-3, rtol=0)
