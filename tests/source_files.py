"""Helpers for the tests of readers and writers."""

from distseq.data.sources import ReadOptions, open_source


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(source):
    """The source's rows, after checking what every source promises about its tables."""
    rows = []
    for table in source.tables():
        table.validate(full=True)
        assert table.schema == source.schema
        assert table.num_rows and all(column.num_chunks == 1 for column in table.columns)
        rows += table.to_pylist()
    assert len(rows) == source.rows
    return rows


def read(data, **options):
    return rows_of(open_source(data, ReadOptions(**options)))


def column(data, name, **options):
    return [row[name] for row in read(data, **options)]
