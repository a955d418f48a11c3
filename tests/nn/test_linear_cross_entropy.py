import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from distseq.errors import InputError
from distseq.kernels import cross_entropy as kernels
from distseq.nn.linear_cross_entropy import LinearCrossEntropy
from distseq.ragged import Ragged


@pytest.fixture(autouse=True, scope="module")
def small_inputs_take_the_chunked_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_FEW_SCORES", 0)
        patch.setattr(kernels, "_FEW_TOKENS", 0)
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(tokens=st.integers(0, 40), classes=st.sampled_from([1, 7, 16, 1100]), scale=st.sampled_from([1, 100]))
def test_equals_linear_then_cross_entropy(dtype, tokens, classes, scale):
    layer, x = LinearCrossEntropy(5, classes).to(dtype), (scale * torch.randn(tokens, 5, dtype=dtype)).requires_grad_()
    labels = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_CPU_SCORES", 0)
        patch.setattr(kernels, "_MIN_TOKENS", 4)
        total, best = layer.total(x, labels), layer.decode(x)
    expected, wanted = F.cross_entropy(layer.logits(x), labels, reduction="sum"), [x, *layer.parameters()]
    tolerance = {"atol": 1e-5 * scale, "rtol": 1e-4} if dtype == torch.float32 else {}
    assert_close(total, expected, **tolerance)
    for factor in 1, 0.5:  # the second pass finds the gradients again
        gradients = (torch.autograd.grad(factor * loss, wanted, retain_graph=True) for loss in (total, expected))
        assert_close(*gradients, **tolerance)
    assert torch.equal(best, layer.logits(x).argmax(1))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("frozen", ["nothing", "x", "weight", "bias"])
def test_many_blocks_masked_classes_and_frozen_parts(threads, frozen):
    layer, x, labels = LinearCrossEntropy(70, 500), torch.randn(300, 70), torch.randint(200, 500, (300,))
    layer.bias.data[:200] = -torch.inf
    parts = {"x": x, **dict(layer.named_parameters())}
    wanted = [part for name, part in parts.items() if part.requires_grad_(name != frozen).requires_grad]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        losses = layer(x, labels), F.cross_entropy(layer.logits(x), labels)
        with torch.no_grad():
            assert layer(x, labels) == losses[0]
    finally:
        torch.set_num_threads(before)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, wanted) for loss in losses), atol=1e-6, rtol=1e-4)


def test_the_portable_softmax_ignores_labels_itself():
    scores, bias, labels = torch.randn(3, 4, requires_grad=True), torch.randn(4), torch.tensor([2, -100, 0])
    expected, gradient = F.cross_entropy(scores + bias, labels, reduction="none"), scores.detach().clone()
    assert_close(kernels.softmax_in_place(gradient, bias, labels, True), expected)
    assert_close(gradient, torch.autograd.grad(expected.sum(), scores)[0])


def test_ragged_mean_with_a_tied_weight():
    words, layer = torch.nn.Embedding(6, 4), LinearCrossEntropy(4, 6)
    layer.weight = words.weight
    ids, target = Ragged.from_list([[1, 2], [], [3]]), Ragged.from_list([[2, -100], [], [5]])
    losses = layer(words(ids), target), F.cross_entropy(layer.logits(words(ids)).values, target.values)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, words.weight) for loss in losses))
    assert layer.count(target) == 2 and layer.decode(words(ids)).layout == ids.layout
    assert layer(words(ids), target.with_values(torch.full((3,), -100))) == 0


def test_autocast_keeps_float32_sums():
    layer, x, labels = LinearCrossEntropy(8, 50), torch.randn(2, 9, 8), torch.randint(50, (2, 9))
    with torch.autocast("cpu"):
        loss = layer(x.bfloat16().requires_grad_(), labels)
    losses = loss, layer(x, labels)
    assert_close(*losses, atol=0.02, rtol=0)
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in losses), atol=0.01, rtol=0)


def test_nan_is_not_hidden_and_second_derivatives_exist():
    layer, labels = LinearCrossEntropy(2, 3), torch.tensor([0, 2])
    assert layer(torch.tensor([[0, torch.nan], [1, 1]]), labels).isnan()
    assert torch.autograd.gradgradcheck(
        lambda x: layer.double()(x, labels), torch.randn(2, 2).double().requires_grad_()
    )


def test_the_largest_tensor_does_not_grow_with_the_tokens():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    layer, x = LinearCrossEntropy(2, 10_000), torch.randn(4000, 2, requires_grad=True)
    with Largest() as largest:
        layer(x, torch.zeros(4000).long()).backward()
        layer.decode(x)
    assert 10_000 < largest.elements <= 2**22


def test_wrong_labels_are_named():
    with pytest.raises(InputError, match="target must be from 0 to 2, or -100; got -1"):
        LinearCrossEntropy(2, 3)(torch.randn(1, 2), torch.tensor([-1]))
    with pytest.raises(ValueError, match="one label for each step"):
        LinearCrossEntropy(2, 3)(Ragged(torch.randn(2, 2), [2, 0]), Ragged.from_list([[0], [1]]))


@pytest.mark.cuda
def test_cuda_equals_cpu():
    layer, x, labels = LinearCrossEntropy(8, 50), torch.randn(3, 8, requires_grad=True), torch.tensor([4, -100, 9])
    expected = torch.autograd.grad(layer(x, labels), x)
    assert_close(torch.autograd.grad(layer.cuda()(x.cuda(), labels.cuda()), x), expected)
