"""Times each module, forward and backward, beside the plain PyTorch way, and prints how many times faster it is."""

import argparse

import parts_kernels
import parts_modules
import torch
from timing import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--widths", action="store_true", help="sweep over batch sizes, lengths and widths")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print("| Part | Against | Ratio |\n|---|---|---|")
    for parts in (parts_kernels, parts_modules):
        for comparison in parts.width_comparisons() if options.widths else parts.comparisons():
            print(f"| {comparison.name} | {comparison.against} | {measure(comparison):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
