"""Open a file or a container as a `Table`. Text too large for memory is refused first."""

import csv
import gzip
import io
import math
import os
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Literal

import charset_normalizer
import numpy as np
import pyarrow as pa
from etils import epath
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from uqflax.errors import InputError
from uqflax.files import is_local
from uqflax.options import Options, option
from uqflax.tables.cache import as_path, in_bucket, local_copy, size_of
from uqflax.tables.delimited import read_delimited
from uqflax.tables.memory import is_large, mapped, memory_limit, scratch_file
from uqflax.tables.names import listing, match, suggest, tidy
from uqflax.tables.notation import Notation
from uqflax.tables.parquet import read_parquet
from uqflax.tables.shares import ALL, Share, SharedArray
from uqflax.tables.table import Table

OTHER_FORMATS = ".xls .ods .json .jsonl .npy .h5 .hdf5 .fits .zip".split()  # noqa: SIM905
WORKBOOK = re.compile(r"(?P<path>.*\.xls[xm])(:(?P<sheet>[^/\\]+))?", re.IGNORECASE)
UNREADABLE = OSError, EOFError, zlib.error, zipfile.BadZipFile
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_LINE = 4_000_000  # bytes: 200 for each of the most columns that a table may have
BLOCK = 1 << 26  # bytes that are read at once
TEXT_COPIES = 4  # Reading text takes at least this many times its size in memory.
CELL_BYTES = 64  # for a sheet's grid and Python's lists, even where a cell is empty


def _decimal_mark(given: Any) -> str:
    if given not in (".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {given!r}.")
    return given


def _missing_markers(given: Any) -> tuple[str, ...]:
    values = given if isinstance(given, tuple | list) else [given]
    return tuple(str(value).strip() for value in values)


class Reading(Options):
    """How a table is written down. Whatever is None is guessed, and the guess is reported."""

    delimiter: str | None = option(None, "What separates cells: one character, tab or space.")
    decimal: str | None = option(
        None, "The decimal mark, . or , (the other one groups thousands).", convert=_decimal_mark
    )
    encoding: str | None = option(None, "The text encoding, such as utf-8 or cp1252.")
    header_row: int | None = option(
        None, "The line that names the columns, from 1; 0 for none.", at_least=0
    )
    missing: tuple[str, ...] = option(
        (), "Further values that mean missing, such as -200.", convert=_missing_markers
    )


GUESS = Reading()


def as_table(data: Any, reading: Reading = GUESS, prefix: Literal["x", "y"] = "x") -> Table:
    """A table, the path of one, or anything that `Table.from_container` takes."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data, reading)
    return Table.from_container(data, _notation(reading), prefix)


def read_table(path: str | os.PathLike[str], reading: Reading = GUESS) -> Table:
    """Read Parquet, NPZ, a sheet of a workbook, or delimited text, which may be gzipped.

    The path may be in a bucket, and may be a directory of Parquet files.
    """
    workbook = WORKBOOK.fullmatch(os.fspath(path))
    source = as_path(workbook["path"] if workbook else path)
    suffix = source.suffix.lower()
    try:
        with in_bucket(source):
            is_directory = source.is_dir()
        if suffix in (".parquet", ".pq") or is_directory:
            frame, is_on_disk = read_parquet(source)
            return Table.from_frame(frame, _notation(reading)).replace(is_on_disk=is_on_disk)
        if suffix in OTHER_FORMATS:
            raise InputError(f"{suffix} files are not read. Save it as CSV, XLSX, Parquet or NPZ.")
        if workbook:
            return _read_sheet(local_copy(source), workbook["sheet"], reading)
        if suffix == ".npz":
            return as_table(_read_npz(source), reading)
        text, encoding = _decode(_read_bytes(local_copy(source)), reading.encoding)
        table = read_delimited(text, _notation(reading), reading.delimiter, reading.header_row)
        return table.replace(encoding=encoding)
    except InputError as error:
        if not is_local(source) and str(source) in str(error):
            raise
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer rows or columns.") from None
    except (*UNREADABLE, pa.ArrowException) as error:
        cause = tidy(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from None


def arrays_in(path: str | os.PathLike[str]) -> dict[str, np.ndarray] | None:
    """The arrays of an NPZ file; None for a broken file or one of another kind."""
    try:
        arrays = _read_npz(as_path(path))
    except (*UNREADABLE, InputError):
        return None
    are_arrays = all(isinstance(array, np.ndarray | SharedArray) for array in arrays.values())
    return arrays if are_arrays else None


def _notation(reading: Reading) -> Notation:
    return Notation(reading.decimal or ".", reading.decimal is not None, reading.missing)


def _read_bytes(path: Path) -> bytearray:
    """The bytes of a text file, unpacked if its name ends in .gz."""
    raw, size, start = bytearray(), path.stat().st_size, 0
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        while block := source.read(BLOCK):
            raw += block
            while len(raw) - start > MAX_LINE:
                start = _past_last_line(raw, start)
            if len(block) == BLOCK:  # The rest will unpack much as this has. A pipe has no size.
                _require_memory(TEXT_COPIES * len(raw) * (size / file.tell() if size else 1))
    return raw


def _past_last_line(raw: bytearray, start: int) -> int:
    """Where the last line begins that does so within `MAX_LINE` bytes of `start`."""
    end = max(raw.rfind(mark, start, start + MAX_LINE + 1) for mark in (b"\n", b"\r"))
    if end < 0:
        line = raw.count(b"\n", 0, start)
        raise InputError(
            f"Line {line + 1} is longer than the limit of {MAX_LINE:,} bytes. "
            "Give one row of the table on each line."
        )
    return end + 1


def _decode(raw: bytes | bytearray, encoding: str | None) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    if encoding is not None:
        try:
            return raw.decode(encoding), encoding
        except (LookupError, UnicodeError) as error:
            raise InputError(f"Cannot read it as {encoding} ({error}). Check --encoding.") from None
    # A table is no prose, so these settings leave only the test of whether all bytes are valid.
    best = charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if best is None:
        raise InputError(
            "This is not text in a common encoding. Save it as UTF-8 CSV, or pass --encoding."
        )
    return str(best), best.encoding.replace("_", "-")


def _read_sheet(path: Path, name: str | None, reading: Reading) -> Table:
    """A sheet becomes CSV text, so that titles, units and totals are treated alike in both."""
    with zipfile.ZipFile(path) as archive:
        _require_memory(sum(member.file_size for member in archive.infolist()))
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet, notes = _choose_sheet(book, name)
            _require_memory(CELL_BYTES * (sheet.total_height + 1) * (sheet.total_width + 1))
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise InputError(f"Cannot read the workbook ({error}). Save it as CSV.") from None
    assert sheet.start is not None
    text, notation, left = io.StringIO(), _notation(reading), sheet.start[1]
    cells = ([_cell_text(cell, notation.decimal) for cell in row[left:]] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    table = read_delimited(text.getvalue(), notation, ",", reading.header_row)
    return table.replace(notes=(*notes, *table.notes), delimiter=None)


def _choose_sheet(book: CalamineWorkbook, name: str | None) -> tuple[CalamineSheet, list[str]]:
    """The named sheet, or else the first visible one that holds a table; and a note on it."""
    names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if name is not None:
        if (found := match(name, book.sheet_names)) is None:
            raise InputError(f"There is no sheet {name!r}. {suggest(name, book.sheet_names)}")
        names = [found]
    sheets = []
    for title in names:
        sheet = book.get_sheet_by_name(title, load_merged_cells=False)
        sheets += [sheet] if sheet.start is not None else []
        if min(sheet.height, sheet.width) > 1:  # Any sheet before it holds only a title or notes.
            sheets = [sheet]
            break
    if not sheets:
        raise InputError("The sheet is empty. Name another as FILE.xlsx:SHEET.")
    others = listing([title for title in names if title != sheets[0].name], 3)
    note = f"Read the sheet {sheets[0].name!r}, not {others}. Name another as FILE.xlsx:SHEET."
    return sheets[0], [note] if others else []


def _cell_text(cell: Any, decimal: str) -> str:
    """A cell's whole value, however the sheet rounds it for display."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return cell.value if isinstance(cell, CellError) else " ".join(str(cell).splitlines())


def _read_npz(path: epath.Path) -> dict[str, np.ndarray]:
    share = Share.of(size_of(path))
    source = local_copy(path) if share == ALL else path  # A host reads only its part of a bucket's.
    with source.open("rb") as file, np.lib.npyio.NpzFile(file) as npz:
        assert npz.zip
        members = npz.zip.infolist()
        try:
            if share == ALL and not is_large(sum(member.file_size for member in members)):
                return dict(npz)
            arrays = {}
            for member in members:
                with npz.zip.open(member) as stream:  # This leaves the file at the member's bytes.
                    # To seek in the stream would read all that it skips.
                    can_seek = share != ALL and member.compress_type == zipfile.ZIP_STORED
                    array = unpacked(file if can_seek else stream, share)
                arrays[member.filename.removesuffix(".npy")] = array
            return arrays
        except InputError:
            raise
        except (ValueError, MemoryError, OverflowError) as error:
            if "allow_pickle" in str(error) or "OBJECT" in str(error):
                raise InputError(
                    "It holds Python objects. Save arrays of numbers or text."
                ) from None
            raise InputError("An array claims more than the file holds. Save it again.") from None


def unpacked(member: IO[bytes], share: Share) -> np.ndarray:
    """A .npy file within an archive or a bucket, as a read-only array on disk."""
    npy = np.lib.format
    is_short = npy.read_magic(member) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(member)
    if shape[:1] < (share.hosts,) or is_fortran:  # Its rows are too few, or not in one piece.
        share = ALL
    row_bytes = dtype.itemsize * math.prod(shape[1:])
    rows = range(math.prod(shape[:1]))[share.rows(math.prod(shape[:1]))]

    def copied() -> np.ndarray:
        member.seek(rows.start * row_bytes, os.SEEK_CUR)
        with scratch_file() as file:
            while block := member.read(min(BLOCK // 16, len(rows) * row_bytes - file.tell())):
                file.write(block)
            values = np.frombuffer(mapped(file) if file.tell() else b"", dtype)
        return values.reshape(shape and (len(rows), *shape[1:]), order="F" if is_fortran else "C")

    return share.joined(share.keep(copied))


def _require_memory(size: float) -> None:
    """Refuse a file that needs this many bytes, if the process may use fewer."""
    if size > (memory := memory_limit()):
        raise InputError(
            f"Reading it would take {size / 1e9:,.1f} GB, and memory holds {memory / 1e9:,.1f} GB. "
            "Use fewer rows or columns, or Parquet, NPZ or .npy files, which stay on disk."
        )
