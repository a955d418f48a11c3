"""Sentiment of long documents: a frozen, pretrained MiniLM reads each chunk, and attention pools the chunks.

It needs the extra distseq[transformers], and downloads the model once. --data is the folder of reviews_classifier.py.
"""

from typing import Any

import pyarrow.parquet as pq
from torch.nn import CrossEntropyLoss, LayerNorm, Linear, Sequential
from transformers import AutoModel, AutoTokenizer

import distseq
from distseq import nn

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_TOKENS = 64


def chunked(folder: str) -> dict[str, Any]:
    """Each review as a list of chunks of the pretrained tokeniser's ids."""
    tokeniser, step = AutoTokenizer.from_pretrained(PRETRAINED), CHUNK_TOKENS - 2

    def row(review: dict[str, Any]) -> dict[str, Any]:
        text = " ".join(word for sentence in review["tokens"] for word in sentence)
        ids = tokeniser.encode(text, add_special_tokens=False, verbose=False)
        pieces = (ids[start : start + step] for start in range(0, len(ids), step))
        chunks = [[tokeniser.cls_token_id, *piece, tokeniser.sep_token_id] for piece in pieces]
        return {"chunks": chunks, "label": review["label"]}

    return {name: list(map(row, pq.read_table(f"{folder}/{name}.parquet").to_pylist())) for name in ("train", "valid")}


def task(data: distseq.Columns) -> distseq.Task:
    encoder = AutoModel.from_pretrained(PRETRAINED, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    encoder.requires_grad_(False)
    width = encoder.config.hidden_size
    chunks, labels = data.ids("chunks", size=encoder.config.vocab_size), data.labels("label")

    chunk = Sequential(nn.Padded(encoder, mask="attention_mask"), nn.Reduce("mean"), LayerNorm(width))
    return distseq.Task(
        model=Sequential(nn.MapReduce(chunk, nn.Attention(width, 64)), Linear(width, len(labels))),
        criterion=CrossEntropyLoss(),
        inputs=chunks,
        targets=labels,
        schedule=distseq.linear_decay,
        defaults={"epochs": 1, "batch_tokens": 8192, "learning_rate": 0.003},
    )


if __name__ == "__main__":
    distseq.main(task, chunked)
