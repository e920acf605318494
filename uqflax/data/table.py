"""One `Table` from a file, a data frame or an array, with its cells kept as they came."""

import dataclasses
import gzip
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from uqflax.data.cells import Labels, Notation, Numbers
from uqflax.data.delimited import read_delimited
from uqflax.data.names import tidy
from uqflax.data.npz import UNREADABLE, read_npz
from uqflax.data.reading import Reading
from uqflax.data.totals import count_summary_rows, ends_with_sums
from uqflax.errors import InputError

MAX_COLUMNS = 20_000
OTHER_FORMATS = ".xlsx .xls .ods .json .jsonl .npy .h5 .hdf5 .fits .zip".split()  # noqa: SIM905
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
    """Read Parquet, NPZ, or delimited text, which may be gzipped."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        if suffix in OTHER_FORMATS:
            raise InputError(f"{suffix} files are not read. Save it as CSV, Parquet or NPZ.")
        if suffix in (".parquet", ".pq"):
            return _from_frame(_read_parquet(path), reading)
        if suffix == ".npz":
            return _from_frame(_frame_of_columns(read_npz(path)), reading)
        raw = path.read_bytes()
        return _from_text(gzip.decompress(raw) if suffix == ".gz" else raw, reading)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (*UNREADABLE, pa.ArrowException) as error:
        cause = tidy(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from None


def as_table(data: Any, reading: Reading = GUESS, prefix: Literal["x", "y"] = "x") -> Table:
    """Make a table of a frame, a series, a dict of columns, or a (rows,) or (rows, columns) array.

    Columns without names are called x0, x1, ...; with `prefix="y"`, y0, y1, ... or just y.
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data, reading)
    if isinstance(data, Mapping):
        return _from_frame(_frame_of_columns(data), reading)
    is_pandas = isinstance(data, pd.DataFrame | pd.Series)
    frame = pd.DataFrame(data if is_pandas else _as_array(data, prefix), copy=False)
    unnamed: tuple[str, ...] = ()
    if list(frame.columns) == list(range(frame.shape[1])):
        unnamed = tuple(f"{prefix}{i}" for i in frame.columns)
        unnamed = ("y",) if unnamed == ("y0",) else unnamed
        frame = frame.set_axis(unnamed, axis=1)
    index = data.index if is_pandas else None
    return dataclasses.replace(_from_frame(frame, reading), unnamed=unnamed, index=index)


def join(x: Table, y: Table) -> Table:
    """Put inputs and targets side by side, row by row."""
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows but y has {len(y)}. Give one target per row.")
    if x.index is not None and y.index is not None and not x.index.equals(y.index):
        raise InputError(
            "x and y have different pandas indexes, so their rows may not correspond. "
            "Align them with y.loc[x.index], or pass y.to_numpy() to pair them by position."
        )
    if shared := [name for name in y.names if name in x.frame]:
        raise InputError(f"Both x and y have a column {shared[0]!r}. Drop it from x, or rename it.")
    if y.notation not in (x.notation, Notation()):
        raise InputError("x and y write numbers or missing values differently. Read them alike.")
    frame = pd.concat([x.frame, y.frame], axis=1)
    return dataclasses.replace(
        x, frame=frame, notes=x.notes + y.notes, unnamed=x.unnamed + y.unnamed
    )


def _from_frame(frame: pd.DataFrame, reading: Reading) -> Table:
    names = [tidy(str(name)) or f"Unnamed: {i}" for i, name in enumerate(frame.columns)]
    if frame.empty:
        raise InputError(f"The table has {len(frame)} rows and {len(names)} columns. Add data.")
    if len(names) > MAX_COLUMNS:
        raise InputError(
            f"{len(names)} columns are over the limit of {MAX_COLUMNS}. Give one row per example."
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} columns are called {name!r}. Rename them, or check --header_row."
        )
    notation = Notation(reading.decimal or ".", reading.decimal is not None, reading.missing)
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    return Table(frame, np.arange(1, len(frame) + 1), notation=notation)


def _from_text(raw: bytes, reading: Reading) -> Table:
    frame, lines, notes, delimiter, decimal, encoding = read_delimited(raw, reading)
    # A delimiter at the end of each line leaves a column with no name and no values.
    frame = frame.loc[
        :, [bool(name) or any(map(str.strip, cells)) for name, cells in frame.items()]
    ]
    table = _from_frame(frame, reading)
    rows = len(frame) - count_summary_rows(table.frame)
    notes += [f"Skipped line {line}, which sums up the rows above it." for line in lines[rows:]]
    notation = dataclasses.replace(table.notation, decimal=decimal)
    if ends_with_sums(table.frame[:rows], notation):
        raise InputError(f"Line {lines[rows - 1]} holds the totals of the rows above. Delete it.")
    return Table(table.frame[:rows], lines[:rows], tuple(notes), notation, delimiter, encoding)


def _read_parquet(path: Path) -> pd.DataFrame:
    # Nullable types keep long integers exact in a column with gaps.
    frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)


def _frame_of_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """A (rows,) array is a column; a (rows, k) array `x` is the columns x_0, x_1, ..."""
    indexes = [values.index for values in columns.values() if isinstance(values, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise InputError("The columns have different pandas indexes. Align them in one frame.")
    parts: dict[str, pd.DataFrame] = {}
    for name, values in columns.items():
        array = values if isinstance(values, pd.Series) else _as_array(values, name)
        names = [name] if array.ndim == 1 else [f"{name}_{i}" for i in range(array.shape[1])]
        parts[name] = pd.DataFrame(array).set_axis(names, axis=1).reset_index(drop=True)
    if len({len(part) for part in parts.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(part)}" for name, part in parts.items())
        raise InputError(f"The arrays differ in length ({lengths}). Give each one value per row.")
    return pd.concat(parts.values(), axis=1) if parts else pd.DataFrame()


def _as_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asanyarray(values)  # Unlike asarray, keeps a mask, which pandas makes NaN.
    except ValueError:
        raise InputError(
            f"The rows of {name} differ in length. Give each the same columns."
        ) from None
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has shape {array.shape}. Make it (rows,) or (rows, columns).")
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8", "replace")
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array
