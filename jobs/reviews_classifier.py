"""Sentiment of whole movie reviews: a BiGRU with attention reads each sentence, and another reads the sentences.

--data is a folder with train.parquet (folds 0 to 8) and valid.parquet (fold 9) of Pang and Lee's polarity data v2.0,
from cs.cornell.edu/people/pabo/movie-review-data. Their columns are `tokens`, sentences of words, and `label`.
"""

from torch.nn import CrossEntropyLoss, Embedding, Linear, Sequential

import distseq
from distseq import nn


def task(data: distseq.Columns, *, hidden: int = 64) -> distseq.Task:
    words, labels = data.tokens("tokens", min_count=5), data.labels("label")

    def reader(inputs: int) -> Sequential:
        return Sequential(nn.GRU(inputs, hidden, bidirectional=True), nn.Attention(2 * hidden, 2 * hidden))

    sentence = nn.MapReduce(Embedding(len(words), 100), reader(100))
    document = nn.MapReduce(sentence, reader(2 * hidden))

    return distseq.Task(
        model=Sequential(document, Linear(2 * hidden, len(labels))),
        criterion=CrossEntropyLoss(),
        inputs=words,
        targets=labels,
        schedule=distseq.linear_decay,
        defaults={"epochs": 6, "batch_tokens": 11_900},
    )


if __name__ == "__main__":
    distseq.main(task, {"train": "train.parquet", "valid": "valid.parquet"})
