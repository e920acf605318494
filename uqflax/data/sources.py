"""What `--data` can name: a table, images in an NPZ file, a directory of arrays, or a TFDS set."""

import re
from importlib import resources
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from uqflax.data.schema import Schema
from uqflax.data.tfds import read_tfds, resize_square
from uqflax.errors import InputError
from uqflax.options import Options, option
from uqflax.tables.containers import decode_bytes
from uqflax.tables.names import listing
from uqflax.tables.reader import Reading, arrays_in, as_table, read_table
from uqflax.tables.table import Table

EXAMPLES = resources.files("uqflax.data") / "examples"
NPZ = re.compile(r"(?P<path>.*\.npz)(:(?P<split>\w+))?", re.IGNORECASE)
SPLITS = "train|test|val|valid|validation"
CLASS_NAMES = "class_names"

Targets: TypeAlias = pd.DataFrame | pd.Series | np.ndarray | None


class Source(Options):
    """Where the data are."""

    data: str = option(
        "",
        "A CSV, TSV, XLSX, Parquet or NPZ file; a directory with x.npy and y.npy; example:nbody; "
        "or tfds:NAME or tfds:NAME:SPLIT.",
    )
    data_dir: str = option(
        "", "Where TFDS keeps its data. Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets."
    )
    image_size: int | None = option(
        None, "Resize the central square of each image to this side.", at_least=1, at_most=4096
    )

    def open(
        self, reading: Reading, like: Schema | None = None
    ) -> tuple[Table | np.ndarray, Targets]:
        """`(x, y)` as `fit` takes them. For a table that holds its targets, y is None."""
        data, size = self.data, self.image_size
        if data.startswith("tfds:"):
            name, x, labels = read_tfds(data.removeprefix("tfds:"), self.data_dir, size)
            return x if x.ndim > 2 else as_table({name: x}, reading), labels
        npz = NPZ.fullmatch(data)
        if npz and (found := _read_images(npz["path"], npz["split"])):
            x, y = found
            return np.stack([resize_square(np.atleast_3d(i), size) for i in x]) if size else x, y
        if size:
            raise InputError(f"--image_size is for images, and {data} holds none. Drop it.")
        if (directory := Path(data).expanduser()).is_dir():
            return _memory_mapped(directory)
        if data.startswith("example:"):
            data = example_path(data.removeprefix("example:"))
        return read_table(data, reading), None


def load_images(
    data: str, data_dir: str = "", image_size: int | None = None
) -> tuple[Table | np.ndarray, Targets]:
    """`(x, y)` for `fit`, from a TFDS set or an NPZ file that is named as for `--data`."""
    return Source(data=data, data_dir=data_dir, image_size=image_size).open(Reading())


def example_path(name: str) -> str:
    """The path of a table that comes with uqflax, such as "nbody"."""
    paths = {file.name.removesuffix(".csv"): str(file) for file in EXAMPLES.iterdir()}
    if name not in paths:
        raise InputError(f"There is no example {name!r}. Choose from {', '.join(paths)}.")
    return paths[name]


def _memory_mapped(directory: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """x stays on disk, so it may be larger than memory."""
    try:
        y = np.load(directory / "y.npy") if (directory / "y.npy").exists() else None
        return np.load(directory / "x.npy", mmap_mode="r"), y
    except (OSError, ValueError, EOFError):
        raise InputError(
            f"{directory} is a directory, so it must hold x.npy and y.npy, as np.save writes them."
        ) from None


def _read_images(path: str, split: str | None) -> tuple[np.ndarray, pd.DataFrame | None] | None:
    """The one array with three axes or more, and the other arrays as columns, if there are any.

    Gives None for any other file, even a broken one, which is left to `read_table` to explain.
    """
    arrays = arrays_in(path) or {}
    if all(array.ndim < 3 for array in arrays.values()):
        return None
    try:
        class_names = arrays.pop(CLASS_NAMES, None)
        images, columns = _separate(_select_split(arrays, split))
        return images, _as_frame(columns, class_names) if columns else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _select_split(arrays: dict[str, np.ndarray], split: str | None) -> dict[str, np.ndarray]:
    """Of arrays named like train_image or x_test, those of one split, less its name."""
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        if found := re.search(rf"^({SPLITS})_|_({SPLITS})$", name):
            rest = name[: found.start()] + name[found.end() :]
            splits.setdefault(found[1] or found[2], {})[rest] = array
    if not splits and not split:
        return arrays
    if (split := split or "train") not in splits:
        raise InputError(f"It has no split {split!r}. Its arrays are {listing(list(arrays))}.")
    return splits[split]


def _separate(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The inputs, and (rows,) columns. A (rows, k) array `y` is the columns y_0, y_1, ..."""
    tensors = [name for name, array in arrays.items() if np.ndim(array) >= 3]
    if len(tensors) != 1:
        raise InputError(f"Just one of {listing(list(arrays))} must have three axes or more.")
    images, columns = arrays.pop(tensors[0]), {}
    for name, array in arrays.items():
        if np.shape(array)[:1] != images.shape[:1]:
            raise InputError(
                f"{tensors[0]!r} has {len(images)} rows, but {name!r} has shape {np.shape(array)}. "
                "Give it a value for each row, or leave it out."
            )
        if array.ndim == 1 or array.shape[1] == 1:
            columns[name] = array.ravel()
        else:
            columns |= {f"{name}_{i}": column for i, column in enumerate(array.T)}
    return images, columns


def _as_frame(columns: dict[str, np.ndarray], class_names: np.ndarray | None) -> pd.DataFrame:
    """Whole numbers beside images are nearly always classes, so they become categories."""
    frame = pd.DataFrame(
        {n: decode_bytes(pd.Series(column, name=n)) for n, column in columns.items()}
    )
    whole = [name for name, column in columns.items() if column.dtype.kind in "iu"]
    frame = frame.astype(dict.fromkeys(whole, "category"))
    if class_names is None:
        return frame
    if len(whole) != 1 or class_names.ndim != 1:
        raise InputError(f"{CLASS_NAMES} must be a list that goes with one array of whole numbers.")
    codes = columns[whole[0]]
    if not np.isin(codes, np.arange(len(class_names))).all():
        raise InputError(
            f"{whole[0]!r} must count through {CLASS_NAMES}, from 0 to {len(class_names) - 1}."
        )
    names = decode_bytes(pd.Series(class_names, name=CLASS_NAMES))
    if (repeats := names.duplicated()).any():
        raise InputError(f"{CLASS_NAMES} repeats {names[repeats].iloc[0]!r}. Name each apart.")
    return frame.assign(**{whole[0]: pd.Categorical.from_codes(codes, names, ordered=True)})
