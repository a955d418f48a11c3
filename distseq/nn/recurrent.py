"""LSTM and GRU layers on ragged batches."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from distseq.kernels.recurrent import recurrent_layer
from distseq.nn.carry import is_carried, recall, remember
from distseq.nn.dropout import Dropout
from distseq.ragged import Ragged
from distseq.tracing import is_exporting

Batch = TypeVar("Batch", Ragged, Tensor)


class _Recurrent(nn.Module):
    _gates: ClassVar[int]
    _state_parts: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        for name, size in {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}.items():
            if size < 1:
                raise ValueError(f"{name} must be 1 or more, got {size}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bidirectional, self.bias, self.dropout = bidirectional, bias, dropout
        self.dropouts = nn.ModuleList(Dropout(dropout) for _ in range(num_layers - 1)) if dropout else None
        self._shapes = [self._weight_shapes(layer) for layer in range(num_layers)]
        for layer in self._shapes:
            for own in layer:
                for name, shape in own.items():
                    self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    @property
    def output_size(self) -> int:
        return self.hidden_size * (1 + self.bidirectional)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _weight_shapes(self, layer: int) -> list[dict[str, tuple[int, ...]]]:
        """By torch's names, for each direction."""
        width, inputs = self._gates * self.hidden_size, self.output_size if layer else self.input_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (width, inputs), "weight_hh": (width, self.hidden_size)}
        if self.bias:
            shapes |= {"bias_ih": (width,), "bias_hh": (width,)}
        sides = ("", "_reverse")[: 1 + self.bidirectional]
        return [{f"{kind}_l{layer}{side}": shape for kind, shape in shapes.items()} for side in sides]

    def _weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        weight: Tensor = getattr(self, name)
        if weight.shape != shape:  # the compiled loops trust it
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(weight.shape)}")
        return weight

    def forward(self, x: Batch) -> Batch:
        """From [rows, steps, input_size] to [rows, steps, output_size]. A nested Ragged runs on its innermost rows.

        Inside `carried` a one-way layer goes on from its last state; a bidirectional one always starts from zeros.
        """
        if self.bidirectional or is_exporting() or not is_carried(self):
            return self._layers(x, None, keep_state=False)[0]
        before = recall(self)
        output, state = self.run(x, before and [part.transpose(0, 1) for part in before])
        remember(self, [part.transpose(0, 1) for part in state])
        return output

    def run(self, x: Batch, state: Sequence[Tensor] | None = None) -> tuple[Batch, tuple[Tensor, ...]]:
        """The output and each row's last state, starting from `state` or zeros. An empty row keeps its state.

        A state is (h, c) for an LSTM and (h,) for a GRU, each [num_layers * directions, rows, hidden_size].
        """
        output, last_states = self._layers(x, [state] if isinstance(state, Tensor) else state, keep_state=True)
        return output, tuple(torch.cat(parts) for parts in zip(*last_states, strict=True))

    def _layers(
        self, x: Batch, state: Sequence[Tensor] | None, keep_state: bool
    ) -> tuple[Batch, list[Sequence[Tensor]]]:
        if not isinstance(x, Ragged | Tensor):
            raise TypeError(f"{type(self).__name__} takes a Ragged or a tensor, got {type(x).__name__}")
        if (x.flat.shape[1:] if isinstance(x, Ragged) else x.shape[2:]) != (self.input_size,):
            raise ValueError(f"{type(self).__name__} takes [rows, steps, {self.input_size}], got {list(x.shape)}")
        batch = x if isinstance(x, Ragged) else Ragged(x.flatten(0, 1), torch.full((x.size(0),), x.size(1)))
        layout, directions = batch.layouts[-1], 1 + self.bidirectional
        shape = (self.num_layers * directions, layout.lengths.size(0), self.hidden_size)
        if state is not None and (given := [tuple(part.shape) for part in state]) != [shape] * self._state_parts:
            raise ValueError(f"state must have shapes {[shape] * self._state_parts}, got {given}")
        last_states = []
        for layer in range(self.num_layers):
            if layer and self.dropouts:
                batch = self.dropouts[layer - 1](batch)
            weights = [[self._weight(*entry) for entry in own.items()] for own in self._shapes[layer]]
            first = state and [part[layer * directions : (layer + 1) * directions] for part in state]
            output, last = recurrent_layer(batch.flat, layout, weights, first, keep_state)
            batch = batch.with_flat(output)
            last_states.append(last)
        return batch if isinstance(x, Ragged) else batch.flat.view(*x.shape[:2], self.output_size), last_states

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bidirectional": False, "bias": True}
        changed = [f"{name}={getattr(self, name)}" for name, value in defaults.items() if getattr(self, name) != value]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class LSTM(_Recurrent):
    """torch.nn.LSTM on a Ragged or a dense [rows, steps, features] tensor, with the same `state_dict`."""

    _gates, _state_parts = 4, 2


class GRU(_Recurrent):
    """torch.nn.GRU on a Ragged or a dense [rows, steps, features] tensor, with the same `state_dict`."""

    _gates, _state_parts = 3, 1
