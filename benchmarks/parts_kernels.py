"""The recurrent layers, the CRF and the output layer, forward and backward, against the usual PyTorch ways."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from timing import DEVICE, Comparison
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchcrf import CRF as PaddedCRF

from distseq.nn import CRF, GRU, LSTM, LinearCrossEntropy
from distseq.ragged import Ragged

# Rows, mean length and width: each at both ends of its range, with the others small enough to finish.
SIZES = [
    (1, 5, 32),
    (1, 5, 1024),
    (1, 2000, 32),
    (1, 100, 1024),
    (8, 500, 128),
    (32, 20, 1024),
    (512, 5, 32),
    (512, 20, 128),
]


def skewed_lengths(rows: int, mean: int) -> Tensor:
    """Log-normal, like the lengths of sentences."""
    draws = (0.7 * torch.randn(rows, generator=torch.Generator().manual_seed(0))).exp()
    return (draws * mean / draws.mean()).round().long().clamp(min=1)


def training_step(module: torch.nn.Module, x: Tensor, run: Callable[[], Tensor]) -> Callable[[], object]:
    wanted = [x.requires_grad_(), *module.parameters()]
    return lambda: torch.autograd.grad(run().sum(), wanted, allow_unused=True)


def recurrent(kind: type[LSTM | GRU], rows: int, length: int, width: int, *, is_dense: bool) -> Comparison:
    ours = kind(width, width, bidirectional=True).to(DEVICE)
    theirs = getattr(torch.nn, kind.__name__)(width, width, bidirectional=True, batch_first=True, device=DEVICE)
    lengths = torch.full((rows,), length) if is_dense else skewed_lengths(rows, length)
    flat = torch.randn(int(lengths.sum()), width, device=DEVICE)
    padded = Ragged(flat, lengths).to_padded()

    def packed() -> Tensor:
        output = theirs(pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False))[0]
        return pad_packed_sequence(output, batch_first=True)[0]

    return Comparison(
        f"{kind.__name__}, {rows} rows of {'' if is_dense else 'about '}{length}, width {width}",
        "torch's, dense" if is_dense else "torch's, packed",
        training_step(ours, flat, lambda: ours(Ragged(flat, lengths)).values),
        training_step(theirs, padded, (lambda: theirs(padded)[0]) if is_dense else packed),
        0.9 if is_dense else 3,
    )


def crf(rows: int, length: int, size: int) -> Iterator[Comparison]:
    ours, theirs, lengths = (
        CRF(size).to(DEVICE),
        PaddedCRF(size, batch_first=True).to(DEVICE),
        skewed_lengths(rows, length),
    )
    flat = torch.randn(int(lengths.sum()), size, device=DEVICE)
    tags = torch.randint(size, (len(flat),), device=DEVICE)
    padded, padded_tags = Ragged(flat, lengths).to_padded(), Ragged(tags, lengths).to_padded(0)
    mask = (torch.arange(padded.size(1)) < lengths[:, None]).to(DEVICE)
    sizes = f"{rows} rows of about {length}, {size} tags"
    yield Comparison(
        f"CRF loss, {sizes}",
        "pytorch-crf",
        training_step(ours, flat, lambda: ours(emissions := Ragged(flat, lengths), emissions.with_values(tags))),
        training_step(theirs, padded, lambda: theirs(padded, padded_tags, mask)),
        10,
    )
    yield Comparison(
        f"CRF decoding, {sizes}",
        "pytorch-crf",
        torch.no_grad()(lambda: ours.decode(Ragged(flat, lengths))),
        torch.no_grad()(lambda: theirs.decode(padded, mask)),
        10,
    )


def output_layer(tokens: int, width: int, classes: int = 10_000) -> Comparison:
    layer, x = LinearCrossEntropy(width, classes).to(DEVICE), torch.randn(tokens, width, device=DEVICE)
    labels = torch.randint(classes, (tokens,), device=DEVICE)
    return Comparison(
        f"Output layer and loss, {tokens} tokens, width {width}, {classes} classes",
        "linear, then cross-entropy",
        training_step(layer, x, lambda: layer(x, labels)),
        training_step(layer, x, lambda: F.cross_entropy(F.linear(x, layer.weight, layer.bias), labels)),
        2,
    )


def comparisons() -> Iterator[Comparison]:
    for kind, is_dense in itertools.product((LSTM, GRU), (False, True)):
        yield recurrent(kind, 64, 20, 128, is_dense=is_dense)
    yield from crf(32, 16, 17)
    yield output_layer(2048, 200)


def width_comparisons() -> Iterator[Comparison]:
    for kind, sizes in itertools.product((LSTM, GRU), SIZES):
        yield recurrent(kind, *sizes, is_dense=True)  # where torch is at its best
    for sizes in (1, 5, 5), (1, 2000, 32), (512, 5, 32), (8, 20, 256):
        yield from crf(*sizes)
    for tokens, width in itertools.product((5, 200, 1024), (32, 1024)):
        yield output_layer(tokens, width)
