"""What is known about a module, to decide whether calls may be merged. An unknown type gets the plain path."""

from typing import TypeVar

from torch import nn
from torch.nn.modules import module as hooks

from distseq.nn.dropout import Dropout
from distseq.nn.recurrent import GRU, LSTM

M = TypeVar("M", bound=type[nn.Module])

# Exact types: a subclass may do anything.
_STEPWISE: set[type[nn.Module]] = {
    *(nn.Sequential, nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Tanh, nn.Sigmoid),
}
_ROWWISE = {*_STEPWISE, nn.ModuleList, LSTM, GRU}


def rowwise(kind: M) -> M:
    """Declares that a class's result for a row depends on that row alone, provided its children's do."""
    _ROWWISE.add(kind)
    return kind


def is_rowwise(module: nn.Module) -> bool:
    """Whether equal rows give equal results, whatever else is in the batch, and nobody is watching."""
    return _is_known(module, _ROWWISE)


def is_stepwise(module: nn.Module) -> bool:
    """As is_rowwise, but for every axis except the last."""
    return _is_known(module, _STEPWISE)


def _is_known(module: nn.Module, kinds: set[type[nn.Module]]) -> bool:
    settings = vars(module)
    return (
        type(module) in kinds
        and not has_hooks(module)
        and not (module.training and (settings.get("p") or settings.get("dropout")))
        and not any(map(settings.get, ("forward", "inplace", "max_norm", "scale_grad_by_freq", "_mixes_rows")))
        and len(settings.get("normalized_shape", ())) <= 1
        and all(child is None or _is_known(child, kinds) for child in module._modules.values())
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )
