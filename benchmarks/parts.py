"""Each module, forward and backward, beside the plain PyTorch way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

import parts_kernels
import parts_modules
import torch
from timing import DEVICE, Row

LEAST_RATIO = 0.9


def rows() -> Iterator[Row]:
    for comparison in (*parts_kernels.comparisons(), *parts_modules.comparisons()):
        yield (comparison if DEVICE.type == "cpu" else replace(comparison, floor=None)).measure(seconds=4)
    layer = parts_kernels.output_layer(2048, 200)
    ours, theirs = peak_bytes(layer.ours), peak_bytes(layer.theirs)
    yield Row("The output layer's peak memory", layer.against, theirs / ours, 4, f"{ours / 2**20:.0f} MiB")


def width_rows() -> Iterator[Row]:
    for threads in (1, 2) if DEVICE.type == "cpu" else (1,):
        torch.set_num_threads(threads)
        for parts in (parts_kernels, parts_modules):
            for comparison in parts.width_comparisons():
                name = f"{comparison.name}, {threads} thread{'s' * (threads > 1)}"
                yield replace(comparison, name=name, floor=LEAST_RATIO).measure(seconds=0.5)


def peak_bytes(function: Callable[[], object]) -> int:
    """The most that torch's allocator holds at once during a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
