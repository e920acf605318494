"""One `Table` from a file, a data frame or an array, with its cells kept as they came."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from uqflax.data.arrays import (
    as_pandas,
    decoded,
    names_columns,
    plain,
    require_same_rows,
    row_labels,
    table_shaped,
)
from uqflax.data.cells import Labels, Notation, Numbers
from uqflax.data.delimited import decode, read_delimited
from uqflax.data.formulas import unescaped
from uqflax.data.limits import MAX_COLUMNS, MAX_NAME, read_lines, require_memory
from uqflax.data.names import listing, tidy
from uqflax.data.npz import UNREADABLE, read_npz
from uqflax.data.reading import Reading
from uqflax.data.sheets import read_sheet
from uqflax.data.totals import count_summary_rows, ends_with_sums
from uqflax.errors import InputError

OTHER_FORMATS = ".xls .ods .json .jsonl .npy .h5 .hdf5 .fits .zip".split()  # noqa: SIM905
WORKBOOK = re.compile(r"(?P<path>.*\.xls[xm])(:(?P<sheet>[^/\\]+))?", re.IGNORECASE)
GUESS = Reading()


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
    encoding: str | None = None
    unnamed: tuple[str, ...] = ()  # columns that had no names, so were given x0, x1, ... or y
    index: pd.Index | None = None  # of the pandas object that the table was made from
    written: tuple[str, ...] = ()  # columns from a text file or a sheet, which have no type
    _parsed: dict[str, Numbers] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.frame.columns)

    def numbers(self, name: str) -> Numbers:
        """A column read as numbers."""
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


def read_table(path: str | os.PathLike[str], reading: Reading = GUESS) -> Table:
    """Read Parquet, NPZ, a sheet of a workbook, or delimited text, which may be gzipped."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        if suffix in OTHER_FORMATS:
            raise InputError(f"{suffix} files are not read. Save it as CSV, XLSX, Parquet or NPZ.")
        if workbook := WORKBOOK.fullmatch(str(path)):
            return _from_sheet(Path(workbook["path"]), workbook["sheet"], reading)
        if suffix in (".parquet", ".pq"):
            return _from_frame(_read_parquet(path), reading)
        if suffix == ".npz":
            return as_table(read_npz(path), reading)
        text, encoding = decode(read_lines(path), reading.encoding)
        return dataclasses.replace(_from_text(text, reading), encoding=encoding)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer rows or columns.") from None
    except (*UNREADABLE, pa.ArrowException) as error:
        cause = tidy(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from None


def as_table(data: Any, reading: Reading = GUESS, prefix: Literal["x", "y"] = "x") -> Table:
    """Make a table of a container with names, or of a (rows,) or (rows, columns) array.

    Columns without names are called x0, x1, ...; with `prefix="y"`, y0, y1, ... or just y.
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data, reading)
    named = as_pandas(data, prefix)
    cells = table_shaped(plain(data, prefix), prefix) if named is None else named
    frame = pd.DataFrame(cells, copy=False)
    unnamed: tuple[str, ...] = ()
    if list(frame.columns) == list(range(frame.shape[1])):
        unnamed = tuple(f"{prefix}{i}" for i in frame.columns)
        unnamed = ("y",) if unnamed == ("y0",) else unnamed
        frame = frame.set_axis(unnamed, axis=1)
    table = _from_frame(frame, reading)
    return dataclasses.replace(table, unnamed=unnamed, index=row_labels(data))


def as_row(table: Table, names: Sequence[str]) -> Table:
    """A series whose index holds these names, as one row. Any other table is given back."""
    if table.index is None or not names_columns(table.index, names):
        return table
    if all(name in table.frame and name not in table.unnamed for name in names):
        return table
    if table.frame.shape[1] > 1:
        raise InputError(f"{listing(names, 3)} name its rows, not its columns. Transpose it.")
    row = pd.DataFrame([table.frame.iloc[:, 0].tolist()], columns=table.index)
    return dataclasses.replace(_from_frame(row, GUESS), notation=table.notation)


def join(x: Table, y: Table) -> Table:
    """Put inputs and targets side by side, row by row."""
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows but y has {len(y)}. Give one target per row.")
    index = require_same_rows(x=x.index, y=y.index)
    if shared := [name for name in y.names if name in x.frame]:
        raise InputError(f"Both x and y have a column {shared[0]!r}. Drop it from x, or rename it.")
    if y.notation not in (x.notation, Notation()):
        raise InputError("x and y write numbers or missing values differently. Read them alike.")
    frame = pd.concat([x.frame, y.frame], axis=1)
    both = {part: getattr(x, part) + getattr(y, part) for part in ("notes", "unnamed", "written")}
    return dataclasses.replace(x, frame=frame, index=index, **both)


def _from_frame(frame: pd.DataFrame, reading: Reading) -> Table:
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
    notation = Notation(reading.decimal or ".", reading.decimal is not None, reading.missing)
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    for name, dtype in zip(names, frame.dtypes, strict=True):
        if dtype.kind in "OS" and isinstance(dtype, np.dtype | pd.CategoricalDtype):
            frame[name] = decoded(frame[name])
    return Table(frame, np.arange(1, len(frame) + 1), notation=notation)


def _from_sheet(path: Path, sheet: str | None, reading: Reading) -> Table:
    text, notes = read_sheet(path, sheet, reading.decimal or ".")
    table = _from_text(text, reading.replace(delimiter=","))
    return dataclasses.replace(table, notes=(*notes, *table.notes), delimiter=None)


def _from_text(text: str, reading: Reading) -> Table:
    frame, lines, notes, delimiter, decimal = read_delimited(text, reading)
    # A delimiter at the end of each line leaves a column with no name and no values.
    frame = frame.loc[
        :, [bool(name) or any(map(str.strip, cells)) for name, cells in frame.items()]
    ]
    if re.search("'[-+=@\t\n]", text):  # as `predict` keeps a spreadsheet from running text
        names = unescaped(pd.Series(frame.columns, dtype="string"))
        frame = frame.set_axis(range(len(names)), axis=1).apply(unescaped).set_axis(names, axis=1)
    table = _from_frame(frame, reading)
    rows = len(frame) - count_summary_rows(table.frame)
    notes += [f"Skipped line {line}, which sums up the rows above it." for line in lines[rows:]]
    notation = dataclasses.replace(table.notation, decimal=decimal)
    if ends_with_sums(table.frame[:rows], notation):
        raise InputError(f"Line {lines[rows - 1]} holds the totals of the rows above. Delete it.")
    frame, lines = table.frame[:rows], lines[:rows]
    return Table(frame, lines, tuple(notes), notation, delimiter, written=table.names)


def _read_parquet(path: Path) -> pd.DataFrame:
    if path.is_file():
        claimed = pyarrow.parquet.read_metadata(path)
        groups = map(claimed.row_group, range(claimed.num_row_groups))
        unpacked = sum(group.total_byte_size for group in groups)
        require_memory(max(unpacked, 8 * claimed.num_rows * claimed.num_columns))
    # Nullable types keep long integers exact in a column with gaps.
    frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
