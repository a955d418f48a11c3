"""Part-of-speech tagging on the English Web Treebank: words and their spellings, a BiLSTM and a CRF.

--data is a folder with the en_ewt-ud-*.conllu files of github.com/UniversalDependencies/UD_English-EWT.
"""

from torch.nn import Embedding, Linear, Sequential

import distseq
from distseq import nn


def task(data: distseq.Columns, *, hidden: int = 256, dropout: float = 0.3) -> distseq.Task:
    words, letters, tags = data.tokens("form", min_count=2), data.characters("form"), data.labels("upos")

    meaning = Embedding(len(words), 100)
    # Each word of each sentence is itself a sequence; MapReduce reads them all at once.
    spelling = nn.MapReduce(
        Sequential(Embedding(len(letters), 32), nn.LSTM(32, 64, bidirectional=True), nn.FinalStates())
    )
    join, context, scores = nn.JoinTable(-1), nn.LSTM(228, hidden, bidirectional=True), Linear(2 * hidden, len(tags))

    model = nn.DAG()
    model.connect(meaning, join)
    model.connect(spelling, join, nn.Dropout(dropout), context, nn.Dropout(dropout), scores)
    model.set_input([meaning, spelling]).set_output(scores)

    return distseq.Task(
        model=model,
        criterion=nn.CRF(len(tags)),
        inputs=[words, letters],
        targets=tags,
        schedule=distseq.linear_decay,
        defaults={"epochs": 10, "batch_tokens": 1056},
    )


if __name__ == "__main__":
    distseq.main(
        task, {"train": "en_ewt-ud-train.conllu", "valid": "en_ewt-ud-dev.conllu", "test": "en_ewt-ud-test.conllu"}
    )
