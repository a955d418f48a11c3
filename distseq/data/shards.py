"""Encoded data as small Arrow files, cached by content so that runs and trials share them."""

from __future__ import annotations

import zlib
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import fs

from distseq.data.cache import cache_key, recall, remember
from distseq.data.corpus import Corpus, check_unchanged, over_tables, renamed
from distseq.data.encoding import Encoder
from distseq.data.nested import offsets
from distseq.data.sources import Piece
from distseq.data.sources.limits import recut
from distseq.errors import InputError
from distseq.storage import Location

SHARD_BYTES = 1 << 19
INDEX = "index.json"


@dataclass(frozen=True)
class Shard:
    path: str
    rows: int
    tokens: int
    bytes: int
    checksum: int


@dataclass(frozen=True)
class Shards:
    """A whole data set, in the order of its files. A row's id is its place in that order."""

    folder: Location
    shards: list[Shard]
    piece_rows: list[int]

    @property
    def rows(self) -> int:
        return sum(self.piece_rows)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    def read(self, index: int) -> bytes:
        shard = self.shards[index]
        file = self.folder / shard.path
        try:
            content = file.read()
        except FileNotFoundError:
            raise InputError(f"the cached file {file} is gone; run the command again") from None
        if zlib.crc32(content) != shard.checksum:
            file.delete()
            raise InputError(f"the cached file {file} was damaged and has been removed; run the command again")
        return content

    def locate(self, row: int, pieces: list[Piece]) -> str:
        starts = offsets(np.array(self.piece_rows))
        piece = int(np.searchsorted(starts, row, side="right")) - 1
        return pieces[piece].locate(row - int(starts[piece]))


def parse_shard(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def encode_shards(corpus: Corpus, encoder: Encoder) -> Shards:
    folder, names = corpus.cache / "shards", corpus.real_names(encoder.columns)
    fields = [[type(field).__name__, field.attributes] for field in encoder.inputs + encoder.targets]
    in_step = [[encoder.inputs.index(field) for field in group] for group in encoder.in_step]
    settings = cache_key(fields, len(encoder.inputs), encoder.aligned, encoder.lockstep, SHARD_BYTES, *in_step)
    work = [
        (piece, digest, cache_key(digest, settings))
        for piece, digest in zip(corpus.source.pieces, corpus.digests, strict=True)
    ]
    by_piece = [_cached(folder, key) for _, _, key in work]
    missing = [place for place, shards in enumerate(by_piece) if shards is None]
    encoded = corpus.map(partial(_encode_piece, encoder, names, folder), [work[place] for place in missing])
    for place, shards in zip(missing, encoded, strict=True):
        by_piece[place] = shards
    piece_rows = [sum(shard.rows for shard in shards or ()) for shards in by_piece]
    return Shards(folder, [shard for shards in by_piece for shard in shards or ()], piece_rows)


def _cached(folder: Location, key: str) -> list[Shard] | None:
    if (index := recall(folder / key / INDEX)) is None:
        return None
    listing = folder.filesystem.get_file_info(fs.FileSelector((folder / key).path, allow_not_found=True))
    sizes = {f"{key}/{file.base_name}": file.size for file in listing}
    shards = [Shard(**entry) for entry in index]
    return shards if all(sizes.get(shard.path) == shard.bytes for shard in shards) else None


def _encode_piece(
    encoder: Encoder, names: dict[str, str], folder: Location, work: tuple[Piece, str, str]
) -> list[Shard]:
    piece, digest, key = work
    shards: list[Shard] = []
    encoded = over_tables(lambda table: encoder(renamed(table, names)), piece, names.values())
    for table in recut(encoded, _encoded_bytes, SHARD_BYTES):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            # A copy, as a slice would be padded with its neighbours' bytes.
            writer.write_batch(
                pa.record_batch([pa.concat_arrays(one.chunks) for one in table.columns], table.column_names)
            )
        content, path = sink.getvalue(), f"{key}/{len(shards):06}.arrow"
        (folder / path).write(content, durable=False)
        shards.append(Shard(path, len(table), int(table["size"].to_numpy().sum()), len(content), zlib.crc32(content)))
    check_unchanged(piece, digest)
    remember(folder / key / INDEX, [asdict(shard) for shard in shards])
    return shards


def _encoded_bytes(table: pa.Table) -> np.ndarray:
    return np.sum([_row_bytes(column.combine_chunks()) for column in table.columns], axis=0)


def _row_bytes(array: pa.Array) -> np.ndarray:
    if pa.types.is_large_list(array.type):
        return 8 + np.diff(offsets(_row_bytes(array.values))[np.asarray(array.offsets)])
    return np.full(len(array), 4 * getattr(array.type, "list_size", 1))
