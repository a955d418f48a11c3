"""How to read data. Each field is a flag of the commands that read it, and is stored in the run."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from distseq.errors import InputError, suggestion

Format = Literal["parquet", "arrow", "jsonl", "csv", "tsv", "conllu", "conll", "text"]
Header = Literal["auto", "yes", "no"]
Decimal = Literal["auto", "point", "comma"]
DateOrder = Literal["auto", "dmy", "mdy", "ymd"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: Annotated[Format | None, "Format of the files, where their extension does not say."] = None
    encoding: Annotated[str, "Encoding of text files, such as cp1252 or utf-16."] = "utf-8"
    group_by: Annotated[str | None, "Id column of a long table: the rows that share an id become one sequence."] = None
    order_by: Annotated[str | None, "Time column that orders the rows of each group. Default: file order."] = None
    date_order: Annotated[DateOrder, "Order of day, month and year in dates such as 01/02/2024."] = "auto"
    header: Annotated[Header, "Whether the first row of a CSV or TSV file holds column names."] = "auto"
    columns: Annotated[
        tuple[str, ...], "Names for the columns of a CSV, TSV or CoNLL file. NAME:N gathers N numbers into one list."
    ] = ()
    text_columns: Annotated[tuple[str, ...], "CSV or TSV columns to keep exactly as written, even numbers."] = ()
    decimal: Annotated[Decimal, "Decimal mark of the numbers in a CSV or TSV file."] = "auto"

    def __post_init__(self) -> None:
        for name in ("columns", "text_columns"):  # JSON gives lists, and a command line may give "a,b"
            given = getattr(self, name)
            items = [given] if isinstance(given, str) else given
            object.__setattr__(self, name, tuple(part.strip() for item in items for part in item.split(",")))
        for name, choices in (("format", Format), ("header", Header), ("decimal", Decimal), ("date_order", DateOrder)):
            value = getattr(self, name)
            if value is not None and value not in get_args(choices):
                raise InputError(f"unknown {name} {value!r}; {suggestion(str(value), get_args(choices))}")
        if self.order_by and not self.group_by:
            raise InputError("--order-by orders the rows of each group, so it needs --group-by")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f"unknown encoding {self.encoding!r}; try utf-8, utf-16 or cp1252") from None
