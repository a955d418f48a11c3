from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from source_files import rows_of

from distseq.data.sources import limits, open_source
from distseq.data.staging import stage
from distseq.storage import Location

SCHEMA = pa.schema(
    {
        "words": pa.list_(pa.string()),
        "pair": pa.struct({"flag": pa.bool_(), "number": pa.int32()}),
        "extra": pa.map_(pa.string(), pa.int8()),
    }
)
row = st.fixed_dictionaries(
    {
        "words": st.none() | st.lists(st.none() | st.text("ab", max_size=2), max_size=2),
        "pair": st.none() | st.fixed_dictionaries({"flag": st.booleans(), "number": st.none() | st.integers(0, 2)}),
        "extra": st.sampled_from([None, [], [("k", 1)], [("k", 2)]]),
    }
)


@given(st.lists(row, min_size=1, max_size=12), row, st.lists(st.integers(0, 12), max_size=3))
def test_staged_rows_depend_on_their_values_and_not_on_their_partitions(tmp_path_factory, rows, other, cuts):
    def staged(rows, cuts):
        folder = Location.of(tmp_path_factory.mktemp("staged"))
        for number, (start, stop) in enumerate(pairwise([0, *sorted(cuts), len(rows)])):
            pq.write_table(pa.Table.from_pylist(rows[start:stop], SCHEMA), f"{folder}/{number}.parquet")
        source = stage("the frame", open_source(folder), folder, folder, map)
        assert rows_of(source) == rows
        assert source.pieces[-1].locate(source.pieces[-1].rows - 1) == f"the frame, index {len(rows) - 1}"
        return [(piece.digest(), [len(table) for table in piece.tables()]) for piece in source.pieces]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "PIECE_BYTES", 150)
        patch.setattr(limits, "TABLE_BYTES", 70)
        whole = staged(rows, [])
        assert staged(rows, cuts) == whole
        assert (staged([*rows[:-1], other], []) == whole) == (other == rows[-1])
