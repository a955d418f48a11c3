"""Prints one table of side-by-side ratios. The exit status is 1 if a floor is missed. See docs/performance.md.

DIR holds the folders ud_english_ewt, movie_reviews and ptb; docs/results.md says where to get them.
"""

import argparse
import platform
import re
import sys
from pathlib import Path

import end_to_end
import parts
import scaling
import scoring
import sweeps
import torch
import waiting
from timing import DEVICE

SUITES = {
    "jobs": end_to_end.rows,
    "parts": lambda _: parts.rows(),
    "scoring": scoring.rows,
    "widths": lambda _: parts.width_rows(),
    "waiting": waiting.rows,
    "scaling": scaling.rows,
    "bfloat16": scaling.bfloat16_rows,
    "sweeps": sweeps.rows,
}
WITHOUT_DATA = ["parts", "widths"]


def machine() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} with {torch.backends.cpu.get_cpu_capability()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; unset: the first three, or parts alone")
    parser.add_argument("--data", type=Path, metavar="DIR")
    options = parser.parse_args()
    suites = options.suites or (list(SUITES)[:3] if options.data else ["parts"])
    for name in suites:
        if name not in (SUITES if options.data else WITHOUT_DATA):
            parser.error(f"{name} needs --data" if name in SUITES else f"there is no suite {name!r}")
    print(f"{machine()}, torch {torch.__version__}\n")
    print("| What | Against | Ratio | Floor | distseq |\n|---|---|---|---|---|")
    is_missed = False
    for name in suites:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        for row in SUITES[name](options.data and options.data.absolute()):
            print(row, flush=True)
            is_missed |= row.is_missed
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
