"""A `Table` keeps its cells as they came, and reads a column as numbers or labels on demand.

A cell that could be read in two ways is refused, with its line.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from uqflax.errors import InputError
from uqflax.tables.containers import (
    MAX_COLUMNS,
    as_pandas,
    as_plain_array,
    decode_bytes,
    names_columns,
    require_same_rows,
    require_table_shape,
    row_labels,
)
from uqflax.tables.memory import concatenate, is_large
from uqflax.tables.names import fold, listing, match, suggest, tidy
from uqflax.tables.notation import BITS, MISSING_LABELS, NUMBER_LIKE, Labels, Notation, Numbers
from uqflax.tables.shares import ALL, Share, is_on_disk

MAX_NAME = 1000  # characters in the name of a column
PART_CELLS = 1 << 21  # of a table on disk, that are in memory at once
NAME_THE_MARK = "Write all numbers alike, and name the decimal mark: --decimal=. or --decimal=,"


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Cells as they came, and what is needed to read them and to point at one of them.

    The cells of a text file stay text, and sentinels stay in place, so writing `frame` back
    loses nothing. `numbers` and `labels` give a column's meaning.
    """

    frame: pd.DataFrame
    lines: np.ndarray  # (rows,) each row's line in a text file, or else its number; from 1
    notes: tuple[str, ...] = ()  # anything skipped or reinterpreted
    notation: Notation = dataclasses.field(default_factory=Notation)
    delimiter: str | None = None  # of a text file
    encoding: str | None = None  # of a text file
    unnamed: tuple[str, ...] = ()  # columns that had no names, so were given x0, x1, ... or y
    index: pd.Index | None = None  # of the pandas object that the table was made from
    written: tuple[str, ...] = ()  # columns from a text file or a sheet, which have no type
    is_on_disk: bool = False  # Its columns are mapped files, and too large to copy all at once.
    _parsed: dict[str, Numbers] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_container(cls, data: Any, notation: Notation, prefix: Literal["x", "y"]) -> Self:
        """From a container with names, or from a (rows,) or (rows, columns) array.

        Columns without names are called x0, x1, ...; with `prefix="y"`, y0, y1, ... or just y.
        """
        cells = as_pandas(data, prefix)
        if cells is None:
            cells = require_table_shape(as_plain_array(data, prefix), prefix)
        frame = pd.DataFrame(cells, copy=False)
        unnamed: tuple[str, ...] = ()
        if list(frame.columns) == list(range(frame.shape[1])):
            unnamed = tuple(f"{prefix}{i}" for i in frame.columns)
            unnamed = ("y",) if unnamed == ("y0",) else unnamed
            frame = frame.set_axis(unnamed, axis=1)
        arrays = data.values() if isinstance(data, dict) else [data]
        stays = is_large(sum(8 * array.size for array in arrays if is_on_disk(array)))
        table = cls.from_frame(frame, notation)
        return table.replace(unnamed=unnamed, index=row_labels(data), is_on_disk=stays)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, notation: Notation) -> Self:
        """Check a frame's size and names, and decode any bytes in it."""
        names = _checked_names(frame)
        frame = frame.set_axis(names, axis=1).reset_index(drop=True)
        for name, dtype in zip(names, frame.dtypes, strict=True):
            if dtype.kind in "OS" and isinstance(dtype, np.dtype | pd.CategoricalDtype):
                frame[name] = decode_bytes(frame[name])
        return cls(frame, np.arange(1, len(frame) + 1), notation=notation)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_missing(self, markers: tuple[str, ...]) -> Self:
        """The same cells, of which those that hold one of these values count as missing."""
        return self.replace(notation=dataclasses.replace(self.notation, missing=markers))

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.frame.columns)

    @property
    def share(self) -> Share:
        """This host's part in a pass over the cells."""
        share = Share.of(8 * self.frame.size)
        return share if all(share.each(lambda: self.is_on_disk)) else ALL

    @property
    def part_rows(self) -> int:
        """How many of its rows fit in memory at once."""
        return PART_CELLS // self.frame.shape[1] if self.is_on_disk else len(self)

    def take(self, rows: slice) -> Self:
        return self.replace(
            frame=self.frame.iloc[rows].reset_index(drop=True),
            lines=self.lines[rows],
            index=None if self.index is None else self.index[rows],
        )

    def encoded(self, encode: Callable[[Self], np.ndarray]) -> np.ndarray:
        """`encode(self)`, for a function that treats each row alone. It stays on disk if we do."""
        share = self.share
        if not self.is_on_disk:
            return encode(self)
        starts = range(0, len(self), size := self.part_rows)
        share = share if len(starts) >= share.hosts else ALL
        parts = (encode(self.take(slice(i, i + size))) for i in starts[share.rows(len(starts))])
        return share.joined(share.keep(lambda: concatenate(parts, size=np.inf)))

    def numbers(self, name: str) -> Numbers:
        """A column read as numbers."""
        if self.is_on_disk:
            return self.notation.numbers(self.frame[name])
        if name not in self._parsed:
            self._parsed[name] = self.notation.numbers(self.frame[name])
        return self._parsed[name]

    def labels(self, name: str) -> Labels:
        """A column read as labels."""
        return self.notation.labels(self.frame[name])

    def where(self, row: int) -> str:
        """A row's place for a message, such as "line 12"."""
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def cell_error(self, name: str, rows: np.ndarray, problem: str) -> InputError:
        """An error about the first of the cells that the (rows,) mask selects in a column."""
        row, others = int(rows.argmax()), int(rows.sum()) - 1
        more = f" (and {others} more like it)" if others else ""
        value = str(self.frame[name].iloc[row])[:60]
        return InputError(f"Column {name!r}, {self.where(row)}, has {value!r}{more}: {problem}")


def encode_numbers(table: Table, names: Sequence[str]) -> np.ndarray:
    """Columns as a (rows, columns) array, NaN where missing. It may be a view of the table."""
    columns = table.frame[list(names)]
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in columns.dtypes)
    if is_plain and not table.notation.missing:
        values = columns.to_numpy(np.float64)
    else:
        values = np.stack([_checked_numbers(table, name) for name in names]).T
    if (infinite := np.isinf(values)).any():
        column = infinite.any(axis=0).argmax()
        marker = values[infinite[:, column].argmax(), column]
        problem = f"it is infinite. Correct it, or pass --missing={marker}."
        raise table.cell_error(names[column], infinite[:, column], problem)
    return values


def encode_labels(
    table: Table, name: str, categories: Sequence[str], numbered: bool = False
) -> np.ndarray:
    """A column as (rows,) positions in `categories`, NaN where missing.

    If the categories are `numbered`, a column may hold those positions in place of labels.
    """
    levels, index = table.labels(name)
    positions = {category: i for i, category in enumerate(categories)}
    if unknown := set(levels) - positions.keys() - MISSING_LABELS:
        ids = {str(i): i for i in range(len(categories))} if numbered else {}
        are_ids = unknown <= ids.keys() and positions.keys().isdisjoint(levels)
        positions = ids if are_ids else _boolean_synonyms(positions) | positions
    codes = np.full(len(levels) + 1, np.nan)  # The last entry serves the index -1.
    for level, label in enumerate(levels):
        if label in MISSING_LABELS and label not in positions:
            continue
        if (category := match(label, positions)) is None:
            problem = f"the fit saw no such category. {suggest(label, categories)}"
            raise table.cell_error(name, index == level, problem)
        codes[level] = positions[category]
    return codes[index]


def join(x: Table, y: Table) -> Table:
    """Put inputs and targets side by side, row by row."""
    index = pair_rows(len(x), x.index, y)
    if shared := [name for name in y.names if name in x.frame]:
        raise InputError(f"Both x and y have a column {shared[0]!r}. Drop it from x, or rename it.")
    if y.notation not in (x.notation, Notation()):
        raise InputError("x and y write numbers or missing values differently. Read them alike.")
    frame = pd.concat([x.frame, y.frame], axis=1)
    both = {part: getattr(x, part) + getattr(y, part) for part in ("notes", "unnamed", "written")}
    return x.replace(frame=frame, index=index, **both)


def pair_rows(rows: int, index: pd.Index | None, y: Table) -> pd.Index | None:
    """Refuse a `y` that does not match the count and index of x's rows. Gives either's index."""
    if rows != len(y):
        raise InputError(f"x has {rows} rows but y has {len(y)}. Give one target per row.")
    return require_same_rows(x=index, y=y.index)


def overlay(x: Table, y: Table) -> Table:
    """As `join`, with the columns of `y` in place of any that `x` also has."""
    return join(x.replace(frame=x.frame.drop(columns=list(y.names), errors="ignore")), y)


def as_row(table: Table, names: Sequence[str]) -> Table:
    """A series whose index holds these names, as one row. Any other table is given back."""
    if table.index is None or not names_columns(table.index, names):
        return table
    if all(name in table.frame and name not in table.unnamed for name in names):
        return table
    if table.frame.shape[1] > 1:
        raise InputError(f"{listing(names, 3)} name its rows, not its columns. Transpose it.")
    row = pd.DataFrame([table.frame.iloc[:, 0].tolist()], columns=table.index)
    return Table.from_frame(row, table.notation)


def _checked_names(frame: pd.DataFrame) -> list[str]:
    names = [tidy(str(name)) or f"Unnamed: {i}" for i, name in enumerate(frame.columns)]
    if frame.empty:
        raise InputError(f"The table has {len(frame)} rows and {len(names)} columns. Add data.")
    if len(names) > MAX_COLUMNS:
        raise InputError(
            f"{len(names)} columns are over the limit of {MAX_COLUMNS}. Give one row per example."
        )
    if len(longest := max(names, key=len)) > MAX_NAME:
        raise InputError(
            f"The name {longest[:40]!r}... is over the limit of {MAX_NAME:,} characters. "
            "Shorten it, or check --delimiter."
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} columns are called {name!r}. Rename them, or check --header_row."
        )
    return names


def _boolean_synonyms(positions: dict[str, int]) -> dict[str, int]:
    """0 and 1 for the categories False and True, and the other way round."""
    others = BITS | {bit: word for word, bit in BITS.items()}
    if not all(fold(category) in others for category in positions):
        return {}
    known = set(map(fold, positions))
    return {o: i for label, i in positions.items() if (o := others[fold(label)]) not in known}


def _checked_numbers(table: Table, name: str) -> np.ndarray:
    values, stray = table.numbers(name)
    if stray.any():
        cell = str(table.frame[name].iloc[int(stray.argmax())]).strip()[:60]
        raise table.cell_error(name, stray, f"it cannot be read as a number. {_remedy(cell)}")
    if table.delimiter and not table.notation.grouped:
        _refuse_thousands(table, name)
    return values


def _remedy(cell: str) -> str:
    if re.fullmatch(r"[-+−]?[0-9.,]*[.,][0-9]+([eE][-+]?\d+)?", cell):
        return NAME_THE_MARK
    if NUMBER_LIKE.fullmatch(cell):
        return "Write plain numbers, with no units, spaces or brackets, or fit with --categorical."
    return f"Correct it, pass --missing={cell!r}, or fit with --categorical or --drop."


def _refuse_thousands(table: Table, name: str) -> None:
    """955, 1.046, 987, 1.174 reads without a fault, but the marks must group thousands."""
    cells = [cell.strip() for cell in table.frame[name].iloc[:200].tolist()]
    marked = [cell for cell in cells if re.search(r"\d[.,]\d", cell)]
    if len(marked) < 2 or not all(re.fullmatch(r"-?[1-9]\d?[.,]\d{3}", cell) for cell in marked):
        return
    whole = {cell for cell in cells if re.fullmatch(r"-?\d+", cell)}
    if sum(100 <= abs(float(cell)) < 1000 for cell in whole) > max(len(whole) / 2, 1):
        rows = np.arange(len(cells)) == cells.index(marked[0])
        raise table.cell_error(name, rows, f"it may be a decimal or thousands. {NAME_THE_MARK}")
