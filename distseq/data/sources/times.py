"""Sort keys for a time column that holds text: numbers, or dates and times as people write them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources.lines import matches
from distseq.errors import InputError

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_ORDINAL = "(?:st|nd|rd|th)?"
_DATE = (
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<a>\d{{1,4}}|{_MONTH}){_ORDINAL}[-/. ]+"
    rf"(?P<b>\d{{1,2}}|{_MONTH}){_ORDINAL}(?:[-/., ]+(?P<c>\d{{1,4}}))?"
)
_TIME = (
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)? ?(?P<half>am|pm)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_MOMENT = rf"^(?:{_DATE})?(?:(?:^|[t:, ]+){_TIME})?$"
_READINGS = {  # which of the three fields are the year, month and day
    "ymd": (0, 1, 2),
    "dmy": (2, 1, 0),
    "mdy": (2, 0, 1),
}


class TextTimes:
    """Sees every value first, to learn which readings fit them all; then gives keys under the one that is left."""

    def __init__(self, column: str, date_order: str) -> None:
        self.column = column
        self.readings = ["number", *(_READINGS if date_order == "auto" else [date_order])]
        self.disputes: dict[tuple[str, str], tuple[Callable[[int], str], int, str]] = {}

    def see(self, texts: pa.Array, locate: Callable[[int], str]) -> None:
        distinct = pc.dictionary_encode(texts)
        keys = _keys(distinct.dictionary, self.readings)

        def first(flags: np.ndarray) -> tuple[int, str]:
            row = int(flags[np.asarray(distinct.indices)].argmax())
            return row, texts[row].as_py()[:40]

        self.readings = [reading for reading, (_, valid) in keys.items() if valid.all()]
        if not self.readings:
            row, text = max(first(~valid) for _, valid in keys.values())
            raise InputError(
                f"{locate(row)}, column {self.column!r}: cannot read {text!r} as a number or a time like the others; "
                "write times as 2024-01-31 13:45:00"
            )
        for index, one in enumerate(self.readings):
            for other in self.readings[index + 1 :]:
                if (one, other) not in self.disputes and (differs := (keys[one][0] != keys[other][0]).any(0)).any():
                    self.disputes[one, other] = locate, *first(differs)

    def settle(self) -> None:
        if self.readings[0] == "number":
            return
        for (one, other), (locate, row, text) in self.disputes.items():
            if one in self.readings and other in self.readings:
                raise InputError(
                    f"{locate(row)}, column {self.column!r}: {text!r} can be read in two ways; "
                    f"pass --date-order {one} or --date-order {other}"
                )

    def keys(self, texts: pa.Array) -> list[np.ndarray]:
        """Columns to sort by, the most significant first."""
        distinct = pc.dictionary_encode(texts)
        keys, _ = _keys(distinct.dictionary, self.readings[:1])[self.readings[0]]
        return list(keys[:, np.asarray(distinct.indices)])


def _keys(texts: pa.Array, readings: list[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each reading, [2, texts] whole seconds and nanoseconds, and whether each text can be read so."""
    for zone in (None, "UTC"):  # ISO times read one way only, and Arrow is much quicker at them
        with suppress(pa.ArrowInvalid):
            moments = np.asarray(texts.cast(pa.timestamp("ns", zone)).cast(pa.int64()))
            iso = np.stack(np.divmod(moments, 10**9))
            return {reading: (iso, np.full(len(texts), reading != "number")) for reading in readings}
    texts = pc.ascii_lower(pc.ascii_trim_whitespace(texts))
    keys = {"number": _number_keys(texts)} if "number" in readings else {}
    if readings == ["number"]:
        return keys
    parsed = pc.extract_regex(texts, _MOMENT)
    fields = {field.name: array.fill_null("") for field, array in zip(parsed.type, parsed.flatten(), strict=True)}
    seconds, valid = _time_of_day(fields)
    valid &= np.asarray(parsed.is_valid()) & np.asarray(pc.not_equal(texts, ""))
    nanoseconds = _integers(pc.ascii_rpad(fields["fraction"], 9, "0"))
    for reading in readings:
        if reading != "number":
            days, exists = _days([fields["a"], fields["b"], fields["c"]], reading)
            keys[reading] = np.stack([days * 86400 + seconds, nanoseconds]), valid & exists
    return keys


def _number_keys(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    is_whole = matches(texts, r"^-?(\d{1,18}|[0-8]\d{18})$")  # exact, where a float would round nanoseconds
    is_fraction = matches(texts, r"^-?\d{1,15}\.\d*$")
    fractions = np.asarray(pc.if_else(is_fraction, texts, "0").cast(pa.float64()))
    whole = _integers(pc.if_else(is_whole, texts, "0")) + np.floor(fractions).astype(np.int64)
    return np.stack([whole, (fractions % 1 * 1e18).astype(np.int64)]), is_whole | is_fraction


def _integers(digits: pa.Array) -> np.ndarray:
    return np.asarray(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))


def _time_of_day(fields: dict[str, pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    hour, minute, second = (_integers(fields[name]) for name in ("hour", "minute", "second"))
    is_am, is_pm = (np.asarray(pc.equal(fields["half"], half)) for half in ("am", "pm"))
    valid = (hour <= np.where(is_am | is_pm, 12, 24)) & (minute < 60) & (second <= 60)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    zone = _integers(fields["zone_hour"]) * 60 + _integers(fields["zone_minute"])
    zone = np.where(np.asarray(pc.equal(fields["sign"], "-")), -zone, zone)
    return (hour * 60 + minute - zone) * 60 + second, valid


def _days(fields: list[pa.Array], reading: str) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970. A four-digit year or a month's name shows its own place, whatever the reading."""
    named = np.stack(
        [pc.index_in(pc.utf8_slice_codeunits(one, 0, 3), pa.array(_MONTHS)).fill_null(-1) for one in fields]
    )
    digits = np.where(named < 0, np.stack([pc.binary_length(one) for one in fields]), 2)
    values = np.stack([_integers(pc.if_else(pc.ascii_is_decimal(one), one, "")) for one in fields]) + named + 1
    places = np.tile(np.array(_READINGS[reading])[:, None], len(digits[0]))
    for applies, fixed in [
        ((named[1] >= 0) & ((digits[2] == 4) | (reading != "ymd")), "dmy"),
        (named[0] >= 0, "mdy"),
        (digits[0] == 4, "ymd"),
    ]:
        places[:, applies] = np.array(_READINGS[fixed])[:, None]
    (year, month, day), (year_digits, _, day_digits) = (np.take_along_axis(one, places, 0) for one in (values, digits))
    year = year + (year_digits == 2) * np.where(year < 69, 2000, 1900)
    day = day + ((day_digits == 0) & (year_digits == 4))  # 2024-01
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    start, stop = (one.astype("datetime64[D]").astype(np.int64) for one in (months, months + 1))
    exists = np.isin(year_digits, (2, 4)) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= stop - start)
    has_date = digits[0] > 0
    return np.where(has_date, start + day - 1, 0), exists | ~has_date
