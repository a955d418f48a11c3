"""State that outlives a forward pass, for truncated backpropagation through time and for generation."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class _Carrier:
    names: dict[nn.Module, str]
    states: Mapping[str, Tensor]
    next_states: dict[str, Tensor] = field(default_factory=dict)
    calls: Counter[nn.Module] = field(default_factory=Counter)

    def key(self, module: nn.Module, index: int) -> str:
        """A module that runs twice in one pass has a state for each call."""
        return f"{self.names[module]}:{self.calls[module]}:{index}"


_carrier: ContextVar[_Carrier | None] = ContextVar("carrier", default=None)


@contextmanager
def carried(model: nn.Module, states: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Around one forward pass: the recurrent modules of `model` start from `states` and fill the yielded dict.

    States are detached and have rows first. A module with no entry starts from zeros.
    """
    carrier = _Carrier({module: name for name, module in model.named_modules()}, states)
    token = _carrier.set(carrier)
    try:
        yield carrier.next_states
    finally:
        _carrier.reset(token)


def is_carried(module: nn.Module) -> bool:
    carrier = _carrier.get()
    return carrier is not None and module in carrier.names


def recall(module: nn.Module) -> list[Tensor] | None:
    """What `module` remembered in the pass before, if anything."""
    tensors: list[Tensor] = []
    if (carrier := _carrier.get()) and module in carrier.names:
        while (key := carrier.key(module, len(tensors))) in carrier.states:
            tensors.append(carrier.states[key])
    return tensors or None


def remember(module: nn.Module, tensors: Sequence[Tensor]) -> None:
    """Keeps `tensors` [rows, ...] for the next pass. Outside `carried` it does nothing."""
    if (carrier := _carrier.get()) and module in carrier.names:
        carrier.next_states |= {carrier.key(module, index): tensor.detach() for index, tensor in enumerate(tensors)}
        carrier.calls[module] += 1
