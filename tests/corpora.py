"""Helpers for the tests of fields, shards and loaders."""

import os

from distseq.data.columns import Columns
from distseq.data.corpus import Corpus
from distseq.data.encoding import Encoder
from distseq.data.shards import encode_shards
from distseq.data.sources import ReadOptions, open_source
from distseq.storage import Location


def corpus_of(data, cache=None, mapper=map, **options):
    return Corpus(open_source(data, ReadOptions(**options)), Location.of(cache or os.environ["DISTSEQ_CACHE"]), mapper)


def columns_of(data):
    return Columns(corpus_of(data))


def tagging_shards(corpus, **options):
    """The fields of the columns tokens and tags, and their shards."""
    columns = Columns(corpus)
    fields = columns.tokens("tokens", **options), columns.labels("tags")
    return fields, encode_shards(corpus, Encoder(fields[:1], fields[1:]))
