"""A label for each step."""

import torch

import distseq
from distseq import nn


def tagger(
    data: distseq.Columns, *, input: str | None = None, target: str | None = None, hidden: int = 128
) -> distseq.Task:
    words = data.tokens(input or data.usual[0] or "tokens", min_count=2)
    tags = data.labels(target or data.usual[1] or "tags")
    model = torch.nn.Sequential(
        torch.nn.Embedding(len(words), hidden),
        nn.Dropout(0.3),
        nn.LSTM(hidden, hidden, bidirectional=True),
        torch.nn.Linear(2 * hidden, len(tags)),
    )
    return distseq.Task(model=model, criterion=nn.CRF(len(tags)), inputs=words, targets=tags)
