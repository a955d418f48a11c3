"""The containers and the Transformer against the plain PyTorch way, forward and backward, on skewed lengths."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from timing import DEVICE, Comparison
from torch import Tensor
from torch.nn import CrossEntropyLoss, Linear, Module, ModuleList, Sequential, Tanh
from torch.nn.utils.rnn import pad_sequence

from distseq import Ragged, nn


def skewed_lengths(rows: int, longest: int) -> Tensor:
    """Log-normal, as sentence lengths are, and scaled to reach `longest`."""
    lengths = (0.8 * torch.randn(rows, generator=torch.Generator().manual_seed(0))).exp()
    return (lengths / lengths.max() * longest).round().clamp(min=1).long()


def with_backward(module: Module, forward: Callable[[], Tensor], *inputs: Tensor) -> Callable[[], object]:
    leaves = [*inputs, *module.to(DEVICE).parameters()]
    return lambda: torch.autograd.grad(forward().sum(), leaves)


def both_forms(rows: int, longest: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Flat values, the same values padded, and the lengths. Each side builds its own masks and indices, timed."""
    lengths = skewed_lengths(rows, longest)
    values = torch.randn(int(lengths.sum()), width, device=DEVICE)
    padded = Ragged(values, lengths).to_padded()
    return values.requires_grad_(), padded.requires_grad_(), lengths


def sequencer_criterion(rows: int = 32, longest: int = 100, width: int = 32) -> Comparison:
    values, padded, lengths = both_forms(rows, longest, width)
    labels = Ragged(torch.randint(width, (len(values),), device=DEVICE), lengths)
    steps = padded.detach().transpose(0, 1).contiguous().requires_grad_()
    step_labels = labels.to_padded(-100).t().contiguous()
    ours, inner = nn.SequencerCriterion(CrossEntropyLoss()), CrossEntropyLoss(reduction="sum")

    def loop() -> Tensor:
        return sum(inner(*step) for step in zip(steps.unbind(), step_labels, strict=True)) / rows

    return Comparison(
        "SequencerCriterion",
        "a loop over steps",
        with_backward(ours, lambda: ours(labels.with_values(values), labels), values),
        with_backward(inner, loop, steps),
        8,
    )


def map_table(rows: int = 64, longest: int = 16, width: int = 32) -> Comparison:
    lengths = skewed_lengths(rows, longest).tolist()
    table = [torch.randn(length, width, requires_grad=True, device=DEVICE) for length in lengths]
    module = Sequential(Linear(width, width), Tanh())
    ours = nn.MapTable(module)
    return Comparison(
        f"MapTable, {rows} elements",
        "a loop",
        with_backward(module, lambda: torch.cat(ours(table)), *table),
        with_backward(module, lambda: torch.cat([module(entry) for entry in table]), *table),
        3,
    )


def map_reduce(rows: int = 64, longest: int = 200, width: int = 128) -> Comparison:
    lengths = skewed_lengths(rows, longest)
    values = torch.randn(int(lengths.sum()), width, device=DEVICE)
    mapper = Sequential(Linear(width, width), Tanh())
    ours = nn.MapReduce(mapper, "mean")

    def masked() -> Tensor:
        padded = pad_sequence(values.split(lengths.tolist()), batch_first=True)
        counts = lengths.to(DEVICE)[:, None]
        return (mapper(padded) * (torch.arange(longest, device=DEVICE) < counts)[..., None]).sum(1) / counts

    return Comparison(
        "MapReduce",
        "pad, map, mask, reduce",
        with_backward(mapper, lambda: ours(Ragged(values, lengths))),
        with_backward(mapper, masked),
        3,
    )


def transformer(rows: int = 32, longest: int = 100, width: int = 128) -> Comparison:
    values, padded, lengths = both_forms(rows, longest, width)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    theirs = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    ours = nn.TransformerEncoder(width, 4, 2, dropout=0.0)
    ours.load_state_dict(theirs.state_dict())

    def masked() -> Tensor:
        return theirs(padded, src_key_padding_mask=(torch.arange(longest) >= lengths[:, None]).to(DEVICE))

    return Comparison(
        "TransformerEncoder",
        "torch's, padded and masked",
        with_backward(ours, lambda: ours(Ragged(values, lengths)).values, values),
        with_backward(theirs, masked, padded),
        2,
    )


def dag(rows: int = 32, longest: int = 1, width: int = 32) -> Comparison:
    x = torch.randn(int(skewed_lengths(rows, longest).sum()), width, requires_grad=True, device=DEVICE)
    layers = ModuleList(layer for _ in range(25) for layer in (Linear(width, width), Tanh()))
    graph = nn.DAG().connect(*layers).set_input(layers[0]).set_output(layers[-1])

    def by_hand() -> Tensor:
        y = x
        for layer in layers:
            y = layer(y)
        return y

    return Comparison(
        "DAG of 50 small layers",
        "the same forward by hand",
        with_backward(layers, lambda: graph(x), x),
        with_backward(layers, by_hand, x),
        0.95,
    )


# The most padded values that each part is given, so that the slower side takes seconds at most.
PARTS = {sequencer_criterion: 2**25, map_table: 2**22, map_reduce: 2**23, transformer: 2**18, dag: 2**18}


def comparisons() -> list[Comparison]:
    return [part() for part in PARTS]


def width_comparisons() -> Iterator[Comparison]:
    """Lazy, so that only one case is in memory at a time."""
    for (part, most), rows, longest, width in product(PARTS.items(), (1, 16, 512), (5, 100, 2000), (32, 1024)):
        if rows * longest * width <= most:
            case = part(rows, longest, width)
            name = f"{case.name.split(',')[0]}, batch {rows}, length {longest}, width {width}"
            yield Comparison(name, case.against, case.ours, case.theirs)
