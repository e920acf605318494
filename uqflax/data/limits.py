"""What is too large to read, told before any time or memory goes into it."""

import gzip
import zipfile
from pathlib import Path
from typing import BinaryIO

import psutil

from uqflax.errors import InputError

MAX_COLUMNS = 20_000
MAX_LINE = 4_000_000  # bytes: 200 for each of the most columns that a table may have
MAX_NAME = 1000  # characters in the name of a column
TEXT_COPIES = 4  # Reading text takes at least this many times its size in memory.
BLOCK = 1 << 26


def require_memory(size: float) -> None:
    """Refuse a file that needs this many bytes, if the machine has fewer."""
    if size > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"Reading it would take {size / 1e9:,.1f} GB, and memory holds {memory / 1e9:,.1f} GB. "
            "Use fewer rows or columns, or a directory with x.npy and y.npy, which stays on disk."
        )


def require_memory_for_zip(file: Path | BinaryIO) -> None:
    """The same for the sizes that an archive claims for its members."""
    with zipfile.ZipFile(file) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()))


def read_lines(path: Path) -> bytearray:
    """The bytes of a text file, unpacked if its name ends in .gz."""
    raw, size, start = bytearray(), path.stat().st_size, 0
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        while block := source.read(BLOCK):
            raw += block
            while len(raw) - start > MAX_LINE:
                start = _past_last_line(raw, start)
            if len(block) == BLOCK:  # The rest will unpack much as this has. A pipe has no size.
                require_memory(TEXT_COPIES * len(raw) * (size / file.tell() if size else 1))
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
