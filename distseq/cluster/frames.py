"""Spark DataFrames and Ray Datasets, as data to read and as the result of `predict`.

Neither library is imported until a frame of its kind is at hand.
"""

from __future__ import annotations

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from distseq.data.corpus import Mapper
from distseq.data.sources import Source, open_source
from distseq.data.sources.memory import is_instance
from distseq.data.staging import stage
from distseq.errors import InputError
from distseq.options import Resources
from distseq.storage import Location

# From the columns of a batch to the columns to append to it.
Annotator = Callable[[Mapping[str, Any]], pa.Table]
_RAY_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Frame(ABC):
    data: Any
    name: ClassVar[str]

    @staticmethod
    def of(data: Any) -> Frame | None:
        if is_instance(data, "pyspark.sql", "DataFrame"):
            return SparkFrame(data)
        return RayFrame(data) if is_instance(data, "ray.data", "Dataset") else None

    def staged(self, folder: Location, mapper: Mapper) -> Source:
        """The frame's own cluster writes its rows to `folder`, so they are never collected in one process."""
        drafts = folder / f"draft-{uuid.uuid4().hex}"
        drafts.make_folder()
        try:
            files, rows = self._write(drafts)
            if not rows:
                raise InputError(f"{self.name} has no rows")
            if not files or (written := open_source(files)).rows != rows:
                raise InputError(
                    f"some rows of {self.name} did not reach {folder}. Give cache= a folder that is mounted at the "
                    "same path on every node, or an s3:// or gs:// URI"
                )
            return stage(self.name, written, drafts, folder, mapper)
        finally:
            drafts.delete()

    @property
    @abstractmethod
    def columns(self) -> list[str] | None:
        """The names, if they are known without computing anything."""

    @abstractmethod
    def annotated(self, annotator: Annotator, added: pa.Schema, resources: Resources) -> Any:
        """A lazy frame with the columns `added`, which `annotator` computes on the frame's own workers."""

    @abstractmethod
    def read(self, file: Location) -> Any:
        """A Parquet file as a frame of this kind."""

    @abstractmethod
    def _write(self, folder: Location) -> tuple[list[Location], int]:
        """The Parquet files that this process can see, in order, and the number of rows that were written."""


class SparkFrame(Frame):
    name = "the DataFrame"

    @property
    def columns(self) -> list[str]:
        return list(self.data.columns)

    def annotated(self, annotator: Annotator, added: pa.Schema, resources: Resources) -> Any:
        from pyspark.sql.pandas.types import from_arrow_schema
        from pyspark.sql.types import StructType

        schema = StructType(self.data.schema.fields + from_arrow_schema(added).fields)
        return self.data.mapInArrow(partial(_annotate_partition, annotator), schema)

    def read(self, file: Location) -> Any:
        return self.data.sparkSession.read.parquet(_hadoop_path(file))

    def _write(self, folder: Location) -> tuple[list[Location], int]:
        from pyspark.sql import Observation, functions

        counter = Observation()
        counted = self.data.observe(counter, functions.count(functions.lit(1)).alias("rows"))
        counted.write.mode("append").parquet(_hadoop_path(folder))
        files = [file for file in folder.children() if file.name.startswith("part-")]
        # By number, since part-100000 follows part-99999.
        files.sort(key=lambda file: [int(number) for number in re.findall(r"\d+", file.name)])
        return files, counter.get["rows"]


class RayFrame(Frame):
    name = "the Dataset"

    @property
    def columns(self) -> list[str] | None:
        names: list[str] | None = self.data.columns(fetch_if_missing=False)
        return names

    def annotated(self, annotator: Annotator, added: pa.Schema, resources: Resources) -> Any:
        import ray.data

        from distseq.cluster.capacity import Request

        request = Request.of(resources, embedded=False)
        return in_order(self.data).map_batches(
            _BlockAnnotator,
            fn_constructor_args=[[ray.put(annotator)]],  # in a list, so that it stays a reference
            batch_format="pyarrow",
            batch_size=_RAY_BATCH_ROWS,
            udf_modifying_row_count=False,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=max(request.most, 1)),
            num_cpus=request.cpus,
            num_gpus=int(request.use_gpu),
        )

    def read(self, file: Location) -> Any:
        import ray.data

        return in_order(ray.data.read_parquet(file.path, filesystem=file.filesystem))

    def _write(self, folder: Location) -> tuple[list[Location], int]:
        # Not write_parquet, whose files do not tell the order of their rows.
        receipts = in_order(self.data).map_batches(partial(_write_block, folder), batch_format="pyarrow").take_all()
        visible = {file.name for file in folder.children()}
        files = [folder / receipt["file"] for receipt in receipts if receipt["file"] in visible]
        return files, sum(receipt["rows"] for receipt in receipts)


def in_order(dataset: Any) -> Any:
    """A copy of a Ray Dataset that keeps its order. By default, blocks overtake each other."""
    ordered = type(dataset).copy(dataset, _deep_copy=True)  # or the setting would reach the caller's dataset
    ordered.context.execution_options.preserve_order = True
    return ordered


def _hadoop_path(location: Location) -> str:
    return {"": "file://", "s3://": "s3a://"}.get(location.scheme, location.scheme) + location.path


def _annotate_partition(annotator: Annotator, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        yield from _annotated(annotator, pa.Table.from_batches([batch])).to_batches()


class _BlockAnnotator:
    def __init__(self, annotator: list[Any]) -> None:
        import ray

        self._annotator = ray.get(annotator[0])

    def __call__(self, block: pa.Table) -> pa.Table:
        return _annotated(self._annotator, block) if len(block) else block


def _annotated(annotator: Annotator, table: pa.Table) -> pa.Table:
    added = annotator(_columns_of(table))
    return pa.table(table.columns + added.columns, schema=pa.schema([*table.schema, *added.schema]))


def _write_block(folder: Location, block: pa.Table) -> Iterator[dict[str, list[Any]]]:
    if len(block):
        source, file = open_source(_columns_of(block)), folder / f"{uuid.uuid4().hex}.parquet"
        folder.make_folder()
        with pq.ParquetWriter(file.path, source.schema, file.filesystem) as writer:
            for table in source.tables():
                writer.write_table(table)
        yield {"file": [file.name], "rows": [len(block)]}


def _columns_of(table: pa.Table) -> dict[str, Any]:
    """Ray's tensor and object columns become arrays and objects, which any source in memory may hold."""
    return {
        name: [value for chunk in column.chunks for value in chunk.to_numpy(zero_copy_only=False)]
        if getattr(column.type, "extension_name", "").startswith("ray.data.")
        else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
