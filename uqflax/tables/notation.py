"""How cells spell numbers, labels and missing values, and how text is kept from being a formula."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from uqflax.tables.names import tidy

# Among labels only these exact spellings mean missing: "None" is a treatment, "Na" is sodium.
MISSING_LABELS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "?"})
MISSING_NUMBERS = frozenset(map(str.lower, MISSING_LABELS)) | {"", "none", "-", "--", "."}
BITS = {"false": "0", "true": "1"}
NUMBER = r"(?i)^[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# Spaces and apostrophes are no decimal marks, so 1 234,5 and 1'234.5 are not ambiguous.
GAP = "[ \u00a0\u2009\u202f'’]"
SPACED = rf"^[-+]?[1-9]\d{{0,2}}({GAP}\d{{3}})+(\.\d*)?$"
BRACKETED = r"^\(([.,]?\d[^()]*)\)$"  # a negative, as accountants write it
# What a person would take for a number, though it may not be readable: 1,234.5, <0.1, 12 kg.
NUMBER_LIKE = re.compile(
    r"[<>≤≥~$€£(]? ?[-+−]?(\d{1,3}([.,\s'’]\d{3})+([.,]\d+)?|\d+([.,]\d*)?|[.,]\d+)"
    r"([eEdD][-+]?\d+)?( ?[-%€°)]| [^\d\s]{1,5})?|[-+]?(?i:inf|infinity)"
)
# How a cell starts that a spreadsheet would run. Text that looks escaped is escaped once more.
FORMULA = r"(?s)'*([=@\t\r]|[-+].*[^-+])"


class Numbers(NamedTuple):
    values: np.ndarray  # (rows,) float64; NaN where missing or stray
    stray: np.ndarray  # (rows,) bool; cells that are neither a number nor missing


class Labels(NamedTuple):
    levels: list[str]  # distinct, in order of appearance
    codes: np.ndarray  # (rows,) into levels; -1 where blank or declared missing


@dataclasses.dataclass(frozen=True)
class Notation:
    """How a table writes numbers and missing values."""

    decimal: str = "."
    grouped: bool = False  # 1,234 is ambiguous, so it is read only once the user names the mark
    missing: tuple[str, ...] = ()

    @property
    def sentinels(self) -> list[float]:
        """The declared missing values that are numbers."""
        markers = [marker.replace(",", ".") for marker in self.missing]
        return [float(marker) for marker in markers if re.match(NUMBER, marker)]

    def numbers(self, column: pd.Series) -> Numbers:
        """Read a column as numbers."""
        if column.dtype.kind in "biuf":
            values = column.to_numpy(np.float64, na_value=np.nan)
            stray = np.zeros(len(column), bool)
        else:
            values, stray = self._parse(pc.utf8_trim_whitespace(as_text(column)))
        if sentinels := self.sentinels:
            if column.dtype.kind == "f" and column.dtype.itemsize == 4:  # -999.9 was rounded
                sentinels = np.array(sentinels, np.float32).tolist()
            values = np.where(np.isin(values, sentinels), np.nan, values)
        return Numbers(values, stray)

    def labels(self, column: pd.Series) -> Labels:
        """Read a column as labels. Equal numbers, such as 1 and 1.0, are one label."""
        spelling_index, spellings = pd.factorize(as_text(column).to_pandas())
        labels = pd.Series([self._label(spelling) for spelling in spellings.tolist()], dtype=object)
        index, levels = pd.factorize(labels)
        return Labels(levels.tolist(), index[spelling_index])

    def _label(self, cell: str) -> str | None:
        label = tidy(cell)
        plain = label.replace(self.decimal, ".")
        if not label or label in self.missing:
            return None
        if not re.match(NUMBER, plain):
            return label
        number = float(plain)
        if number in self.sentinels:
            return None
        if "." not in plain:  # 007 and 19-digit codes would not survive a float
            return label
        return str(int(number)) if number.is_integer() else repr(number)

    def _parse(self, text: pa.Array) -> Numbers:
        plain = self._with_decimal_point(_brackets_as_minus(text))
        try:
            return Numbers(np.asarray(plain.cast(pa.float64())), np.zeros(len(text), bool))
        except pa.ArrowInvalid:  # Not every cell is a plain number, so look at each.
            plain = pc.replace_substring(plain, "−", "-")
            plain = pc.replace_substring_regex(plain, r"[dD]([-+]\d+)$", r"e\1")  # Fortran
            if pc.any(is_spaced := pc.match_substring_regex(plain, SPACED)).as_py():
                plain = pc.if_else(is_spaced, pc.replace_substring_regex(plain, GAP, ""), plain)
            is_number = pc.match_substring_regex(plain, NUMBER)
            values = pc.if_else(is_number, plain, None).cast(pa.float64())
            markers = [*MISSING_NUMBERS, *map(str.lower, self.missing)]
            is_missing = pc.is_in(pc.utf8_lower(text), pa.array(markers, text.type))
            return Numbers(np.asarray(values), ~np.asarray(pc.or_(is_number, is_missing)))

    def _with_decimal_point(self, text: pa.Array) -> pa.Array:
        if self.grouped:
            mark = "," if self.decimal == "." else "."
            groups = rf"^[-+−]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{self.decimal}]\d*)?$"
            is_grouped = pc.match_substring_regex(text, groups)
            text = pc.if_else(is_grouped, pc.replace_substring(text, mark, ""), text)
        if self.decimal == ",":  # A point must then spoil its cell: 1.234 may be a thousand.
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        return text


def as_text(column: pd.Series) -> pa.Array:
    """Any column as Arrow strings, which are empty where it is null."""
    if column.dtype == pd.ArrowDtype(pa.float32()):  # Its 0.1 would be 0.10000000149011612.
        column = column.astype("Float32")
    return pc.fill_null(pa.array(column.astype("string[pyarrow]")), "")


def escaped(frame: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each name or text cell that would be taken for a formula."""

    def escape(cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "biufmM":
            return cells
        text = cells.astype("string").fillna("")
        return text.mask(_is_formula(text), "'" + text)

    columns = {number: escape(cells) for number, (_, cells) in enumerate(frame.items())}
    return pd.DataFrame(columns).set_axis(escape(frame.columns.to_series()), axis=1)


def unescaped(cells: pd.Series) -> pd.Series:
    """Text cells without the apostrophe that `escaped` adds."""
    is_quoted = cells.str.startswith("'", na=False)
    if not is_quoted.any():
        return cells
    return cells.mask(is_quoted & _is_formula(cells), cells.str.slice(1))


def _brackets_as_minus(text: pa.Array) -> pa.Array:
    """(1.5) is -1.5, unless the column has minus signs too: brackets then mean something else."""
    if not pc.any(pc.starts_with(text, "(")).as_py():
        return text
    has_signs = pc.any(pc.match_substring_regex(text, r"^[-−][.,]?\d")).as_py()
    return text if has_signs else pc.replace_substring_regex(text, BRACKETED, r"-\1")


def _is_formula(text: pd.Series) -> pd.Series:
    is_number = text.str.lstrip("'").str.strip().str.match(NUMBER, na=False)
    return text.str.match(FORMULA, na=False) & ~is_number
