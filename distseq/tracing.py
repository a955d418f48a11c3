"""Whether torch.export is tracing the code."""

import torch


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under torch.compile."""
    return torch.compiler._is_exporting_flag
