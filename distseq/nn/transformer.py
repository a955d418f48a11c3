"""A Transformer encoder that computes on real steps only."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import LayerNorm, Linear, Module, ModuleList

from distseq.nn.carry import is_carried
from distseq.nn.dropout import Dropout
from distseq.nn.fusion import rowwise
from distseq.nn.layer import SequenceLayer, check_features, check_positive
from distseq.nn.self_attention import SelfAttention, waves
from distseq.ragged import Ragged


@rowwise
class TransformerEncoder(SequenceLayer):
    """torch.nn.TransformerEncoder on [rows, steps, d_model], with the same `state_dict`.

    `dim_feedforward` defaults to 4 * d_model, and `final_norm` to `norm_first`. `positions` is None, "sinusoidal"
    (added to the input) or "rotary". With `window`, a step attends only to those fewer than `window` steps away;
    inside `carried`, a causal layer with a window goes on from the pass before.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        num_layers: int = 1,
        dim_feedforward: int | None = None,
        *,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: str = "relu",
        norm_first: bool = False,
        final_norm: bool | None = None,
        causal: bool = False,
        positions: str | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead, self.num_layers = d_model, nhead, num_layers
        self.dim_feedforward = 4 * d_model if dim_feedforward is None else dim_feedforward
        self.dropout, self.attention_dropout, self.activation = dropout, attention_dropout, activation
        self.norm_first, self.final_norm = norm_first, norm_first if final_norm is None else final_norm
        self.causal, self.positions, self.window = causal, positions, window
        self._check()
        self.layers = ModuleList(_Layer(self) for _ in range(num_layers))
        self.norm = LayerNorm(d_model) if self.final_norm else None

    def _check(self) -> None:
        check_positive(d_model=self.d_model, nhead=self.nhead, num_layers=self.num_layers)
        check_positive(dim_feedforward=self.dim_feedforward, window=1 if self.window is None else self.window)
        if self.activation not in ("relu", "gelu"):
            raise ValueError(f"activation must be 'relu' or 'gelu', got {self.activation!r}")
        if self.positions not in (None, "sinusoidal", "rotary"):
            raise ValueError(f"positions must be None, 'sinusoidal' or 'rotary', got {self.positions!r}")
        if self.d_model % (unit := self.nhead * (2 if self.positions == "rotary" else 1)):
            raise ValueError(f"d_model must be a multiple of {unit} for {self.nhead} heads, got {self.d_model}")

    def along(self, x: Ragged) -> Ragged:
        check_features(self, x, self.d_model)
        if self.positions == "sinusoidal":
            if self.causal and self.window and is_carried(self):
                raise ValueError("sinusoidal positions start again in each pass; to carry state, use 'rotary'")
            signal = torch.stack(waves(x.layouts[-1], (self.d_model + 1) // 2, x.flat), -1).flatten(1)
            x = x.with_flat(x.flat + signal[:, : self.d_model])
        for layer in self.layers:
            x = layer(x)
        return x if self.norm is None else x.with_flat(self.norm(x.flat))


@rowwise
class _Layer(Module):
    def __init__(self, encoder: TransformerEncoder) -> None:
        super().__init__()
        width, rotary = encoder.d_model, encoder.positions == "rotary"
        self.norm_first, self.activation = encoder.norm_first, encoder.activation
        self.self_attn = SelfAttention(
            width, encoder.nhead, encoder.attention_dropout, encoder.causal, encoder.window, rotary
        )
        self.linear1, self.linear2 = Linear(width, encoder.dim_feedforward), Linear(encoder.dim_feedforward, width)
        self.norm1, self.norm2, self.drop = LayerNorm(width), LayerNorm(width), Dropout(encoder.dropout)

    def forward(self, x: Ragged) -> Ragged:
        def drop(flat: Tensor) -> Tensor:
            return self.drop(x.with_flat(flat)).flat

        def attend(flat: Tensor) -> Tensor:
            return drop(self.self_attn(x.with_flat(flat)))

        def feed_forward(flat: Tensor) -> Tensor:
            return drop(self.linear2(drop(getattr(F, self.activation)(self.linear1(flat)))))

        flat = x.flat
        for norm, block in ((self.norm1, attend), (self.norm2, feed_forward)):
            flat = flat + block(norm(flat)) if self.norm_first else norm(flat + block(flat))
        return x.with_flat(flat)
