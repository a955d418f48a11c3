"""CoNLL and CoNLL-U: a word a line, and a blank line after each sentence."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import limits
from distseq.data.sources.files import File
from distseq.data.sources.lines import Numbered, TextFile, concatenated, is_blank, matches, sample_of
from distseq.data.sources.types import list_lengths, lists_of
from distseq.errors import InputError
from distseq.read_options import ReadOptions

CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_COMMENTS = ("sent_id", "text")
OTHER_LINES = "other_lines"  # other comments, multiword tokens and empty nodes, kept so that they can be written back


@dataclass(frozen=True)
class Sentences:
    words: Numbered  # each a list of fields
    lengths: np.ndarray
    others: pa.Array  # the lines that are no words
    other_rows: np.ndarray  # the sentence of each

    def first_lines(self) -> np.ndarray:
        return self.words.numbers[np.cumsum(self.lengths) - self.lengths]

    def field(self, index: int) -> pa.Array:
        return lists_of(self.words.items.values.take(np.asarray(self.words.items.offsets)[:-1] + index), self.lengths)


class SentenceFile(TextFile):
    width: int

    @abstractmethod
    def is_word(self, lines: Numbered, sentence_ids: np.ndarray) -> np.ndarray: ...

    def split(self, lines: pa.Array) -> pa.Array:
        return pc.split_pattern(lines, "\t")

    def row_lines(self) -> Iterator[np.ndarray]:
        return (block.first_lines() for block in self.sentences())

    def sentences(self) -> Iterator[Sentences]:
        for block in self._whole_sentences():
            blank = is_blank(block.items)
            lines, ids = block[~blank], np.cumsum(blank)[~blank]
            is_word = self.is_word(lines, ids)
            if not is_word.any():
                continue
            words = Numbered(self.split(lines[is_word].items), lines.numbers[is_word])
            widths = list_lengths(words.items)
            for index in np.flatnonzero(widths != self.width)[:1]:
                raise InputError(
                    f"{self.at_line(words.numbers[index])}: expected {self.width} columns, found {widths[index]} "
                    f"in {lines[is_word].items[index].as_py()[:60]!r}"
                )
            kept, lengths = np.unique(ids[is_word], return_counts=True)
            other_rows = np.minimum(np.searchsorted(kept, ids[~is_word]), len(kept) - 1)
            yield Sentences(words, lengths, lines[~is_word].items, other_rows)

    def _whole_sentences(self) -> Iterator[Numbered]:
        """Blocks of lines that end where a sentence does."""
        held: list[Numbered] = []
        for block in self.lines():
            if len(blanks := np.flatnonzero(is_blank(block.items))):
                yield concatenated([*held, block[: blanks[-1]]])
                held, block = [], block[blanks[-1] :]
            held.append(block)
            if sum(lines.items.nbytes for lines in held) > limits.MAX_ROW_BYTES:
                raise limits.too_long(self.at_line(held[0].numbers[0]))
        if held:
            yield concatenated(held)


class ConllU(SentenceFile):
    width = len(CONLLU_FIELDS)
    usual_columns = ("form", "upos")
    schema = pa.schema(
        [(name, pa.string()) for name in CONLLU_COMMENTS]
        + [(name, pa.list_(pa.int64() if name == "id" else pa.string())) for name in CONLLU_FIELDS]
        + [(OTHER_LINES, pa.string())]
    )

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.rows = 0
        for block in self.sentences():
            ids = block.field(0).values
            due = np.arange(1, len(ids) + 1) - np.repeat(np.cumsum(block.lengths) - block.lengths, block.lengths)
            for index in np.flatnonzero(np.asarray(pc.not_equal(ids, pa.array(due).cast(pa.string()))))[:1]:
                raise InputError(
                    f"{self.at_line(block.words.numbers[index])}: expected word {due[index]} of the sentence, found id "
                    f"{ids[index].as_py()[:20]!r}; is a word or a blank line missing, or a blank line too many?"
                )
            self.rows += len(block.lengths)

    def is_word(self, lines: Numbered, sentence_ids: np.ndarray) -> np.ndarray:
        return ~matches(lines.items, r"^(#|\d+[-.]\d+\t)")

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        for block in self.sentences():
            columns = {name: block.field(index) for index, name in enumerate(CONLLU_FIELDS) if name in wanted.names}
            yield pa.table(columns if len(columns) == len(wanted) else columns | _comments(block))


class Conll(SentenceFile):
    """Columns parted by tabs or spaces: the first holds tokens and the last tags."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.schema, self.rows = pa.schema([]), 0
        if (sample := sample_of(self.filled_lines())) is None:
            return
        uncommented = sample[~matches(sample.items, "^(# |-DOCSTART-)")]
        lines = (uncommented if len(uncommented) else sample).items
        self.has_tabs = bool(matches(lines, r"\S\t+\S").mean() >= 0.5)
        self.width = int(np.bincount(list_lengths(self.split(lines))).argmax())
        middle = [f"column_{number}" for number in range(2, self.width)]
        names = options.columns or ["tokens", *middle, "tags"][: self.width]
        if len(names) != self.width:
            raise InputError(f"{self.name} has {self.width} columns, but --columns names {len(names)}")
        self.schema = pa.schema((name, pa.list_(pa.string())) for name in names)
        self.usual_columns = (names[0], names[-1] if self.width > 1 else None)
        self.rows = sum(map(len, self.row_lines()))

    def split(self, lines: pa.Array) -> pa.Array:
        if self.has_tabs:
            return super().split(pc.ascii_rtrim_whitespace(lines))
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))

    def is_word(self, lines: Numbered, sentence_ids: np.ndarray) -> np.ndarray:
        """`#` is a token too, so a comment is a `# ` line that stands before the words and is not shaped like one."""
        hashed = np.array(pc.starts_with(lines.items, "# "))
        candidates = lines.items.filter(hashed)
        hashed[hashed] = (list_lengths(self.split(candidates)) != self.width) | matches(candidates, r"^# \S+ = ")
        words_before = np.cumsum(~hashed) - ~hashed
        is_comment = hashed & (words_before == words_before[np.searchsorted(sentence_ids, sentence_ids)])
        return ~is_comment & ~np.asarray(pc.starts_with(lines.items, "-DOCSTART-"))

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        for block in self.sentences():
            yield pa.table({name: block.field(self.schema.get_field_index(name)) for name in wanted.names})


def _comments(block: Sentences) -> dict[str, pa.Array]:
    rows = len(block.lengths)
    columns = {}
    unused = np.ones(len(block.others), bool)
    for name in CONLLU_COMMENTS:
        values = pc.extract_regex(block.others, rf"^#\s*{name}\s*= ?(?P<value>.*)").flatten()[0]
        found = np.asarray(values.is_valid())
        unused &= ~found
        places = np.full(rows, -1)
        places[block.other_rows[found]] = np.flatnonzero(found)
        columns[name] = values.take(pa.array(places, mask=places < 0))
    counts = np.bincount(block.other_rows[unused], minlength=rows)
    others = lists_of(block.others.filter(unused), counts, pa.array(counts == 0))
    return columns | {OTHER_LINES: pc.binary_join(others, "\n")}
