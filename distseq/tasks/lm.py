"""The next token, at each step."""

import warnings
from typing import Annotated

import torch
from torch.nn import Embedding, Sequential

import distseq
from distseq import AtLeast, nn
from distseq.tasks.choosing import Split, choose_inputs, choose_split, is_event_log
from distseq.tasks.defaults import run_defaults
from distseq.tasks.encoders import EncoderName, sequence_encoder
from distseq.tasks.features import MOST_TOKENS

_TINY, _SMALL, _LARGE = 1_000, 200_000, 5_000_000  # training tokens
_CHUNK_STEPS = 32  # of each stream in a batch of the default size


def lm(
    data: distseq.Columns,
    *,
    input: Annotated[str | None, "The column of text or of token lists. Unset: the obvious one."] = None,
    split: Annotated[Split | None, "What to cut strings into. Unset: words, if they hold several."] = None,
    encoder: Annotated[EncoderName, "What reads the sequence."] = "lstm",
    hidden: Annotated[int | None, "The model's width. Unset: 128 to 512, by the data's size.", AtLeast(1)] = None,
    layers: Annotated[int | None, "Layers of the encoder. Unset: 1 to 4, by the data's size.", AtLeast(1)] = None,
    dropout: Annotated[float | None, "The share of features dropped. Unset: by the data's size.", AtLeast(0)] = None,
    streams: Annotated[
        int | None,
        "Join the rows into so many streams, with state carried along each; 0 keeps the rows independent. "
        "Unset: streams for prose in a text file, and for rows longer than a batch.",
        AtLeast(0),
    ] = None,
    window: Annotated[int, "How many steps back a Transformer layer attends.", AtLeast(1)] = 128,
    min_count: Annotated[
        int | None, "Rarer tokens become <unk>. Unset: 2, or 1 for characters and tiny data.", AtLeast(1)
    ] = None,
    vocabulary: Annotated[int, "The most tokens to tell apart.", AtLeast(3)] = MOST_TOKENS,
) -> distseq.Task:
    """Predict the next word, character or event, and so generate text."""
    column = input or choose_inputs(data)[0]
    if data.kind(column) not in ("text", "integer", "boolean") or data.depth(column) > (0 if split else 1):
        raise distseq.InputError(f"column {column!r} must hold a string or, with no --split, a list of tokens a row")
    is_string = data.kind(column) == "text" and not data.depth(column)
    if not is_string and not data.depth(column):
        raise distseq.InputError(f"column {column!r} has one value a row; for a long table, pass --group-by")
    if is_string and not split and is_event_log(data, column):
        warnings.warn(
            f"each value of {column!r} is read as a text of its own; if a row is one event, pass --group-by and "
            "--order-by, and if not, --split",
            stacklevel=2,
        )
    natural_split = choose_split(data, column, is_alone=True) if is_string else None
    split = split or natural_split
    size = data.tokens(column, split=split, max_size=1).tokens
    # Tokens seen once stand in for those never seen, which gives <unk> a fair probability.
    min_count = min_count or (1 if split == "characters" or size < _TINY else 2)
    tokens = data.tokens(column, split=split, min_count=min_count, max_size=vocabulary, end=True)
    rows = tokens.tokens - size  # one <eos> each

    defaults = run_defaults(tokens.tokens)
    if streams is None:
        is_prose = data.usual == ("text", None) and natural_split == "words"
        streams = max(defaults["batch_tokens"] // _CHUNK_STEPS, 1) * (
            is_prose or size > rows * defaults["batch_tokens"]
        )
    hidden = hidden or (128 if size < _SMALL else 256 if size < _LARGE else 512)
    layers = layers or (1 + (size >= _LARGE)) * (1 + (encoder == "transformer"))
    has_many_classes = len(tokens) > 2 * hidden
    if dropout is None:
        dropout = 0.1 if size >= _LARGE or (size >= _SMALL and not has_many_classes) else 0.3

    reader, _ = sequence_encoder(encoder, hidden, hidden, layers=layers, dropout=dropout, causal=True, window=window)
    embedding, output = Embedding(len(tokens), hidden), nn.LinearCrossEntropy(hidden, len(tokens))
    if has_many_classes:  # then these two hold most of the weights, and sharing them curbs overfitting
        output.weight = embedding.weight = torch.nn.Parameter(torch.randn(len(tokens), hidden) * hidden**-0.5)
    return distseq.Task(
        model=Sequential(embedding, nn.Dropout(dropout), reader, nn.Dropout(dropout)),
        criterion=output,
        inputs=tokens.shifted(),
        targets=tokens,
        metrics={"perplexity": distseq.Perplexity()},
        streams=streams or None,
        schedule=distseq.linear_decay,
        defaults={**defaults, "learning_rate": (0.25 if encoder == "transformer" else 0.75) / max(hidden, 128)},
    )
