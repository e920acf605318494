"""NPZ files, which are never unpickled."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from uqflax.data.limits import require_memory_for_zip
from uqflax.errors import InputError

UNREADABLE = OSError, EOFError, zlib.error, zipfile.BadZipFile


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with Path(path).expanduser().open("rb") as file:
        require_memory_for_zip(file)
        try:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except (ValueError, MemoryError, OverflowError) as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    "It holds Python objects. Save arrays of numbers or text."
                ) from None
            raise InputError("An array claims more than the file holds. Save it again.") from None


def arrays_in(path: str | os.PathLike[str]) -> dict[str, np.ndarray] | None:
    """As `read_npz`, but None for a broken file or one of another kind, such as a spreadsheet."""
    try:
        arrays = read_npz(path)
    except (*UNREADABLE, InputError):
        return None
    return arrays if all(isinstance(array, np.ndarray) for array in arrays.values()) else None
