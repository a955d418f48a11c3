"""Users' data, in files or in memory, as a stream of Arrow tables with one schema."""

from distseq.data.sources.opening import open_source
from distseq.data.sources.source import Piece, Source
from distseq.read_options import ReadOptions

__all__ = ["Piece", "ReadOptions", "Source", "open_source"]
