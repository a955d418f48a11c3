"""The layers that read along a sequence, which every built-in task offers a choice of."""

from typing import Literal

from torch.nn import Linear, Module, Sequential

import distseq
from distseq import nn

EncoderName = Literal["lstm", "gru", "transformer"]
HEADS = 4


def sequence_encoder(
    name: EncoderName,
    inputs: int,
    hidden: int,
    *,
    layers: int = 1,
    dropout: float = 0.0,
    causal: bool = False,
    window: int | None = None,
) -> tuple[Module, int]:
    """A module from [rows, steps, inputs] to [rows, steps, outputs], and `outputs`.

    A recurrent encoder has `hidden` units in each direction, and `dropout` between its layers. A Transformer is
    `hidden` wide, attends within `window` steps, and has half the dropout, since it applies it at three places a layer.
    """
    if not 0 <= dropout < 1:
        raise distseq.InputError(f"dropout must be at least 0 and below 1, got {dropout}")
    if name != "transformer":
        recurrent = nn.LSTM if name == "lstm" else nn.GRU
        module = recurrent(inputs, hidden, layers, bidirectional=not causal, dropout=dropout if layers > 1 else 0.0)
        return module, hidden if causal else 2 * hidden
    if hidden % (2 * HEADS):
        raise distseq.InputError(f"a Transformer's hidden must be a multiple of {2 * HEADS}, got {hidden}")
    blocks = nn.TransformerEncoder(
        hidden, HEADS, layers, dropout=dropout / 2, norm_first=True, causal=causal, positions="rotary", window=window
    )
    # Attention is slow to learn who a step's neighbours are from little data; a convolution starts out knowing.
    entry = Linear(inputs, hidden) if causal else nn.Conv1d(inputs, hidden, 3)
    return Sequential(entry, blocks), hidden
