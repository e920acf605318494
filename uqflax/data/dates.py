"""A column of dates as seconds, by which rows can be put in order."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from uqflax.data.cells import as_text
from uqflax.data.columns import MONTHS, holds_dates, holds_day_numbers
from uqflax.data.table import Table

DAY = 86_400
SPREADSHEET_1970 = 25_569  # a spreadsheet's number for 1970-01-01
EPOCH = np.datetime64(0, "s")
# A cell is cut at its first colon. Each side has few distinct values, even where all cells differ.
UP_TO_HOUR = r"(?i)^(?P<a>\w+)[-/. ]+(?P<b>\w+)[-/., ]+(?P<c>\d+)(?:[ T,]+(?P<hour>\d\d?)$)?"
FROM_MINUTE = (
    r"(?i)^(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)


def dates_of(table: Table, name: str) -> np.ndarray | None:
    """(rows,) float64 seconds since 1970, with NaN where a cell holds no date.

    None if the column is not one of dates, or if it may have either the day or the month first.
    """
    column = table.frame[name]
    if column.dtype.kind in "mM":
        return _seconds(pa.array(column))
    if holds_dates(table, name):
        return _from_text(pc.utf8_trim_whitespace(as_text(column)))
    return _from_numbers(table.numbers(name).values) if holds_day_numbers(table, name) else None


def _seconds(times: pa.Array) -> np.ndarray:
    array = times.to_numpy(zero_copy_only=False)
    return (array - EPOCH if array.dtype.kind == "M" else array) / np.timedelta64(1, "s")


def _from_numbers(values: np.ndarray) -> np.ndarray:
    low, high = np.nanmin(values), np.nanmax(values)
    if high < 1e7:
        return (values - SPREADSHEET_1970) * DAY
    if low >= 1e7 and high < 3e7:  # 20240131
        return _midnight(values // 10_000, values // 100 % 100, values % 100)
    return values  # They count seconds already.


def _from_text(text: pa.Array) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601, which Arrow reads far faster
        pc.filter(text[:100], pc.not_equal(text[:100], "")).cast(pa.timestamp("us"))  # Fail soon.
        return _seconds(pc.if_else(pc.equal(text, ""), None, text).cast(pa.timestamp("us")))
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    colon, empty = pa.scalar(":", text.type), pa.scalar("", text.type)
    sides = pc.split_pattern(pc.binary_join_element_wise(text, empty, colon), ":", max_splits=1)
    date, date_index = _parts(pc.list_element(sides, 0), UP_TO_HOUR)
    time, time_index = _parts(pc.list_element(sides, 1), FROM_MINUTE)
    clock = _clock(_number(date["hour"], 0)[date_index], time, time_index)
    a, b, c = (_number(date[part]) for part in "abc")
    year = np.where(c < 100, 1969 + (c - 69) % 100, c)
    day_first, month_first = _midnight(year, b, a), _midnight(year, a, b)
    # A year of four digits, or the name of a month, settles a cell by itself.
    for is_settled, midnight in (
        (a > 999, _midnight(a, b, c)),
        (_is_word(date["a"]), month_first),
        (_is_word(date["b"]) & (a < 32), day_first),
    ):
        day_first, month_first = (
            np.where(is_settled, midnight, r) for r in (day_first, month_first)
        )
    return _settle(day_first[date_index] + clock, month_first[date_index] + clock)


def _settle(*readings: np.ndarray) -> np.ndarray | None:
    """The reading that makes dates of the most cells, or else the one that is in order."""
    if np.array_equal(readings[0], readings[1], equal_nan=True):
        return None if np.isnan(readings[0]).all() else readings[0]
    gaps = [np.isnan(seconds).sum() for seconds in readings]
    fitting = [seconds for seconds, count in zip(readings, gaps, strict=True) if count == min(gaps)]
    if len(fitting) > 1:
        fitting = list(filter(_is_in_order, fitting))
    return fitting[0] if len(fitting) == 1 else None


def _is_in_order(seconds: np.ndarray) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _parts(text: pa.Array, pattern: str) -> tuple[pd.DataFrame, np.ndarray]:
    """A pattern's groups in each distinct cell, and (rows,) each cell's place among those."""
    distinct = text.dictionary_encode()
    groups = pc.extract_regex(distinct.dictionary, pattern)
    columns = {field.name: part for field, part in zip(groups.type, groups.flatten(), strict=True)}
    return pa.table(columns).to_pandas().fillna(""), np.asarray(distinct.indices)


def _is_word(cells: pd.Series) -> np.ndarray:
    return cells.str.isalpha().to_numpy(bool)


def _number(cells: pd.Series, default: float = np.nan) -> np.ndarray:
    """Digits, or the name of a month."""
    index, distinct = pd.factorize(cells)
    months = distinct.str[:3].str.lower().map({name: i for i, name in enumerate(MONTHS, 1)})
    numbers = np.fmax(pd.to_numeric(distinct, errors="coerce").astype(float), months.astype(float))
    return np.nan_to_num(np.asarray(numbers), nan=default)[index]


def _clock(hour: np.ndarray, time: pd.DataFrame, index: np.ndarray) -> np.ndarray:
    """(rows,) seconds after midnight in UTC."""
    minute, second, zone_hour, zone_minute = (
        _number(time[part], 0) for part in ("minute", "second", "zone_hour", "zone_minute")
    )
    zone = np.where(time["sign"] == "-", -60, 60) * (60 * zone_hour + zone_minute)
    half = time["half"].str.lower()
    hour = np.where((half != "").to_numpy()[index], hour % 12, hour)
    return 3600 * hour + (60 * minute + second - zone + (half == "pm").to_numpy() * DAY / 2)[index]


def _midnight(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Seconds since 1970; NaN where there is no such day."""
    is_valid = (year < 10_000) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, 12 * (year - 1970) + month - 1, 0).astype("int64")
    start, end = ((months + k).astype("M8[M]").astype("M8[D]").astype(float) for k in (0, 1))
    return np.where(is_valid & (day <= end - start), (start + day - 1) * DAY, np.nan)
