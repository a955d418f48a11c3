"""From one worker to two at a fixed batch a worker, and what bfloat16 gains and costs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from end_to_end import WORKLOADS
from timing import Row

TOKENS_A_WORKER = {"tagger": 1056, "documents": 11_900}


def rows(data: Path) -> Iterator[Row]:
    for name, tokens in TOKENS_A_WORKER.items():
        workload = replace(WORKLOADS[name], epochs=3)
        one, two = (workload.train(data, "--batch-tokens", n * tokens, workers=n)["tokens_per_second"] for n in (1, 2))
        name = f"`jobs/{workload.script}`, 2 workers of {tokens:,} tokens"
        yield Row(name, f"1 worker: {one:,.0f} tokens/s", two / one, 1.8, f"{two:,.0f} tokens/s")


def bfloat16_rows(data: Path) -> Iterator[Row]:
    workload = replace(WORKLOADS["tagger"], epochs=3)

    def train(*flags: str) -> tuple[float, str]:
        result = workload.train(data, *flags)
        speed = result["tokens_per_second"]
        return speed, f"{speed:,.0f} tokens/s, accuracy {result['valid']['accuracy']:.4f}"

    usual, against = train()
    for flag in ("--precision=bfloat16", "--compress-gradients"):
        speed, detail = train(flag)
        yield Row(f"`jobs/{workload.script} {flag}`", f"float32: {against}", speed / usual, detail=detail)
