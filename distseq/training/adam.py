"""The default optimiser."""

from collections.abc import Iterable
from inspect import unwrap

import torch


class Adam(torch.optim.Adam):
    """torch's, without the wrappers for torch.compile, whose import takes as long as that of torch itself."""

    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    load_state_dict = unwrap(torch.optim.Adam.load_state_dict)
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))


def adam(parameters: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
    return Adam(parameters, lr=2e-3, fused=True)
