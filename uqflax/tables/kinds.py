"""Guess what a column holds: numbers, categories, dates, or nothing that should be a feature."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from uqflax.errors import InputError
from uqflax.tables.names import fold, words_of
from uqflax.tables.notation import BITS, MISSING_LABELS, MISSING_NUMBERS, NUMBER_LIKE, as_text
from uqflax.tables.table import Table

MAX_CATEGORIES = 1000
MAX_UNASKED_CATEGORIES = 100
SAMPLE_ROWS = 2000

# Why a column is left out unasked. Schemas store these words, so they must not change.
NAMELESS_ROW_NUMBERS = "no name (row numbers)"
NAMELESS = "no name"
DATES = "dates"
EMPTY = "empty"
CONSTANT = "constant"
IDENTIFIER = "identifier"
ROW_NUMBERS = "row numbers"
FREE_TEXT = "free text"
SELDOM_REPEATS = "identifier or free text (its values seldom repeat)"
MANY_CATEGORIES = f"more than {MAX_UNASKED_CATEGORIES} categories"

_THING = (
    "(sample|run|row|case|record|serial|sim|simulation|obs|observation|trial|subject|job"
    "|patient|participant|customer|specimen|object|catalog|catalogue|accession|invoice)"
)
_ORDINAL = "(number|num|no|nr|index|idx|id|#)"
IDENTIFIER_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|identifier|barcode|seed)|id .*|{_THING} ?{_ORDINAL}"
)
COUNTER_NAME = re.compile(rf"{_THING}|{_ORDINAL}|rownames|level 0")
# These may be a measurement's too, so the values must agree: source_id_dr3, KIC; and kepid.
CATALOGUE_NAME = re.compile(r"(.* )?(id\d+|kic|epic)|.* id .*")
GLUED_ID = re.compile(r".*\wid\d*")
WORD_IN_ID = re.compile(
    r"(acid|lipid|fluid|liquid|solid|grid|[a-z]{2}oid|paid|\bb?aid|\b[bmt]id|humid|pyramid|valid"
    r"|rapid|hybrid|covid|resid|turbid|oxid|chlorid|sulfid|cepheid)\d*$"
)
CODE = re.compile(r"0\d+|\d{16,19}")  # zero-padded, or a 64-bit catalogue number
FREE_TEXT_NAME = re.compile(r"(.* )?(comment|note|remark|description)s?")
SENTENCE = re.compile(r"(\S+ ){2,}\S+[.!?]|(\S+ ){9,}\S+")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4}|\d\d?\.\d\d?\.\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ T].*)?",
    re.IGNORECASE,
)
# A cell is cut at its first colon. Each side has few distinct values, even where all cells differ.
# The time of day is not left to pandas, which refuses the 24:00 that ends a day of readings.
UP_TO_HOUR = r"^(?P<day>\w+[-/. ]+\w+[-/., ]+\d+)(?:[ Tt,]+(?P<hour>\d\d?)$)?"
FROM_MINUTE = (
    r"(?i)^(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
# A year in front, or the name of a month, leaves only one way to read a day.
CLEAR_FORMATS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y")
DAY_FIRST, MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
SPREADSHEET_1970 = 25_569  # a spreadsheet's number for 1970-01-01


def why_left_out(table: Table, name: str) -> str | None:
    """Why a column should not be a feature unless the user asks for it; None if it should."""
    words = words_of(name)
    if re.fullmatch(r"unnamed: \d+", words):
        return NAMELESS_ROW_NUMBERS if name == table.names[0] else NAMELESS
    if holds_dates(table, name):
        return DATES
    if holds_numbers(table, name):
        return _why_not_numbers(table, name, words)
    return _why_not_categories(table, name, words)


def holds_numbers(table: Table, name: str) -> bool:
    """Whether a column is meant as numbers, even if some of its cells cannot be read."""
    column = table.frame[name]
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b":
        return False
    if column.dtype.kind in "iufc":
        return True
    if _all_numbers(table, name):
        return True
    cells = [cell for cell in _sample(table, name) if cell.lower() not in MISSING_NUMBERS]
    if not cells:  # The column is too sparse for a sample.
        values, stray = table.numbers(name)
        return bool(np.isfinite(values).sum() >= stray.sum())
    if all(cell[0] in "<>≤≥" for cell in cells if NUMBER_LIKE.fullmatch(cell)):
        return False  # Bounds with no measurement beside them are bands: <100, 100-500, >500.
    # Distinct values count too, so that a column full of "n.d." is still one of measurements.
    return any(_mostly(NUMBER_LIKE, group) for group in (cells, list(set(cells))))


def holds_dates(table: Table, name: str) -> bool:
    if table.frame[name].dtype.kind in "mM":
        return True
    return not _all_numbers(table, name) and _mostly(DATE, _sample(table, name))


def seldom_repeats(table: Table, name: str) -> bool:
    """Whether a column has too many different labels for its length to hold categories."""
    sample = _sample(table, name)
    return len(set(sample)) > max(len(sample) / 2, 5) or len(set(sample)) == len(table) > 2


def counts_rows(table: Table, name: str) -> bool:
    """Whether a numeric column is just 0, 1, 2, ... or 1, 2, 3, ..., for too long to be chance."""
    values = table.numbers(name).values
    return len(values) >= 20 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def categories_of(table: Table, name: str, *, verbatim: bool) -> tuple[str, ...]:
    """A column's sorted labels. Unless `verbatim`, NA is missing and near twins are refused."""
    levels, index = table.labels(name)
    if len(levels) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(levels)} different labels, over the limit of "
            f"{MAX_CATEGORIES}. Group them, or leave the column out."
        )
    if verbatim and not holds_numbers(table, name):
        return tuple(sorted(levels, key=lambda label: (fold(label), label)))
    # Merging would confuse the genotypes Aa and AA; not merging would split Male from male.
    by_key: dict[str, str] = {}
    for position, label in enumerate(levels):
        if label in MISSING_LABELS:
            continue
        key = fold(label).rstrip(".")
        twin = by_key.setdefault(BITS.get(key, key), label)
        if twin != label:
            raise table.cell_error(
                name,
                index == position,
                f"{table.where(int(np.argmax(index == levels.index(twin))))} has {twin!r}. "
                "Spell them alike, or name the column in --categorical to keep them apart.",
            )
    return tuple(sorted(by_key.values(), key=fold))


def dates_of(table: Table, name: str) -> np.ndarray | None:
    """(rows,) float64 seconds since 1970, with NaN where a cell holds no date.

    None if the column is not one of dates, or if it may have either the day or the month first.
    """
    column = table.frame[name]
    if column.dtype.kind in "mM":
        return _seconds(pa.array(column))
    if holds_dates(table, name):
        return _parse_dates(pc.utf8_trim_whitespace(as_text(column)))
    if not _holds_day_numbers(table, name):
        return None
    values = table.numbers(name).values
    if np.nanmax(values) < 1e7:
        return (values - SPREADSHEET_1970) * 86_400
    if np.nanmin(values) >= 1e7 and np.nanmax(values) < 3e7:  # 20240131
        index, days = pd.factorize(np.nan_to_num(values).astype(int))
        return _parse(pd.Index(days).astype(str), ["%Y%m%d"])[index]
    return values  # They count seconds already.


def _why_not_numbers(table: Table, name: str, words: str) -> str | None:
    values, stray = table.numbers(name)
    present = values[~np.isnan(values)]
    if not present.size and not stray.any():
        return EMPTY
    if present.size == len(values) and present.min() == present.max():
        return CONSTANT
    if not present.size or (present != present.round()).any():
        return None
    if _holds_day_numbers(table, name):
        return DATES
    if IDENTIFIER_NAME.fullmatch(words):
        return IDENTIFIER
    distinct = len(pd.unique(present))
    if GLUED_ID.fullmatch(words) and not WORD_IN_ID.search(words) and _are_serial(present):
        return IDENTIFIER
    is_catalogue = CATALOGUE_NAME.fullmatch(words)
    # Several rows may share a long number, as a star's planets do. Short ones must all differ.
    if is_catalogue and (np.median(present) >= 10_000 or distinct == len(present) >= 20):
        return IDENTIFIER
    if distinct < len(present):
        return None
    if COUNTER_NAME.fullmatch(words):
        return ROW_NUMBERS
    return IDENTIFIER if _mostly(CODE, _sample(table, name)) else None


def _are_serial(integers: np.ndarray) -> bool:
    """Whether they seldom repeat, and either count up or are long, alike and seldom round."""
    distinct = np.unique(integers)
    if len(distinct) < 0.7 * len(integers):
        return False
    if len(distinct) == len(integers) >= 20 and np.ptp(distinct) < 2 * len(distinct):
        return True
    low, high = np.quantile(distinct, [0.1, 0.9])
    return bool(low >= 100_000 and high < 15 * low and np.mean(distinct % 10 == 0) < 0.5)


def _why_not_categories(table: Table, name: str, words: str) -> str | None:
    if IDENTIFIER_NAME.fullmatch(words):
        return IDENTIFIER
    if FREE_TEXT_NAME.fullmatch(words) or _mostly(SENTENCE, _sample(table, name)):
        return FREE_TEXT
    if seldom_repeats(table, name):
        return SELDOM_REPEATS
    levels, index = table.labels(name)
    if MISSING_LABELS.issuperset(levels):
        return EMPTY
    if len(levels) > MAX_UNASKED_CATEGORIES:
        return MANY_CATEGORIES
    return CONSTANT if len(levels) == 1 and index.min() == 0 else None


def _holds_day_numbers(table: Table, name: str) -> bool:
    """Whether a column called a date has a spreadsheet's day numbers, or those like 20240131."""
    if "date" not in words_of(name).split() or not holds_numbers(table, name):
        return False
    values = table.numbers(name).values
    present = values[~np.isnan(values)]
    return bool(present.size and present.min() > 20_000 and (present == present.round()).all())


def _all_numbers(table: Table, name: str) -> bool:
    """A quick answer for the usual column, which one look at a column of text rules out."""
    first = str(table.frame[name].iloc[0]).strip()
    return bool(NUMBER_LIKE.fullmatch(first)) and not table.numbers(name).stray.any()


def _sample(table: Table, name: str) -> list[str]:
    """The labels of some rows from all over the table, without the missing ones."""
    rows = np.random.default_rng(0).choice(len(table), min(len(table), SAMPLE_ROWS), replace=False)
    levels, index = table.notation.labels(table.frame[name].iloc[rows])
    return [levels[i] for i in index if i >= 0 and levels[i] not in MISSING_LABELS]


def _mostly(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells) / 2


def _parse_dates(text: pa.Array) -> np.ndarray | None:
    filled = pc.if_else(pc.equal(text, ""), None, text)
    for iso in (pa.timestamp("us"), pa.timestamp("us", "UTC")):  # Arrow reads ISO 8601 far faster.
        with contextlib.suppress(pa.ArrowInvalid):
            filled[:100].cast(iso)  # Fail soon.
            return _seconds(filled.cast(iso))
    colon, empty = pa.scalar(":", text.type), pa.scalar("", text.type)
    sides = pc.split_pattern(pc.binary_join_element_wise(text, empty, colon), ":", max_splits=1)
    date, date_index = _extract(pc.list_element(sides, 0), UP_TO_HOUR)
    clock = _clock(
        _number(date["hour"])[date_index], *_extract(pc.list_element(sides, 1), FROM_MINUTE)
    )
    day_index, days = pd.factorize(date["day"])
    # Single spaces between the parts, and three letters for a month.
    days = days.str.replace(r"([A-Za-z]{3})?[A-Za-z]*[-/., ]+", r"\1 ", regex=True)
    clear = _parse(days, CLEAR_FORMATS)
    day_first, month_first = (np.fmax(clear, _parse(days, f)) for f in (DAY_FIRST, MONTH_FIRST))
    index = day_index[date_index]
    return _likelier(day_first[index] + clock, month_first[index] + clock)


def _extract(text: pa.Array, pattern: str) -> tuple[pd.DataFrame, np.ndarray]:
    """A pattern's groups in each distinct cell, and (rows,) each cell's place among those."""
    index, distinct = pd.factorize(pd.arrays.ArrowExtensionArray(text))
    return pd.Series(distinct).str.extract(pattern).fillna("").astype("string[pyarrow]"), index


def _clock(hour: np.ndarray, time: pd.DataFrame, index: np.ndarray) -> np.ndarray:
    """(rows,) seconds after midnight in UTC; 0 where there is no time of day."""
    minute, second, zone_hour, zone_minute = (
        _number(time[part]) for part in ("minute", "second", "zone_hour", "zone_minute")
    )
    zone = np.where(time["sign"] == "-", -60, 60) * (60 * zone_hour + zone_minute)
    half = time["half"].str.lower().to_numpy()
    hour = np.where((half != "")[index], hour % 12, hour)
    return 3600 * hour + (60 * minute + second - zone + 43_200 * (half == "pm"))[index]


def _number(digits: pd.Series) -> np.ndarray:
    return np.asarray(pa.array("0" + digits).cast(pa.float64()))


def _parse(text: pd.Index, formats: Sequence[str]) -> np.ndarray:
    """Seconds since 1970, by the first format that fits each text; NaN if none does."""
    seconds = np.full(len(text), np.nan)
    for spelling in formats:
        unread = np.isnan(seconds)
        times = pd.to_datetime(text[unread], format=spelling, errors="coerce", utc=True)
        seconds[unread] = _seconds(pa.array(times))
    return seconds


def _likelier(*readings: np.ndarray) -> np.ndarray | None:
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


def _seconds(times: pa.Array) -> np.ndarray:
    array = times.to_numpy(zero_copy_only=False)
    return (array - np.datetime64(0, "s") if array.dtype.kind == "M" else array) / np.timedelta64(
        1, "s"
    )
