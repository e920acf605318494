"""What `--data` can name."""

import re
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from uqflax.data.images import read_images, square
from uqflax.data.reading import Reading
from uqflax.data.table import as_table, read_table
from uqflax.data.tfds import read_tfds
from uqflax.errors import InputError
from uqflax.options import Options, option

EXAMPLES = resources.files("uqflax.data") / "examples"
NPZ = re.compile(r"(?P<path>.*\.npz)(:(?P<split>\w+))?", re.IGNORECASE)


class Source(Options):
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

    def open(self, reading: Reading) -> tuple[Any, Any]:
        """`(x, y)` as `fit` takes them. For a table that holds its targets, y is None."""
        if self.data.startswith("tfds:"):
            return self._open_tfds(reading)
        npz = NPZ.fullmatch(self.data)
        if npz and (found := read_images(npz["path"], npz["split"])):
            x, y = found
            return self._resized(x), y
        if self.image_size:
            raise InputError(f"--image_size is for images, and {self.data} holds none. Drop it.")
        if Path(self.data).expanduser().is_dir():
            return _mapped(Path(self.data).expanduser())
        if self.data.startswith("example:"):
            return read_table(example_path(self.data.removeprefix("example:")), reading), None
        return read_table(self.data, reading), None

    def _open_tfds(self, reading: Reading) -> tuple[Any, Any]:
        name, x, y = read_tfds(self.data.removeprefix("tfds:"), self.data_dir, self.image_size)
        return x if x.ndim > 2 else as_table({name: x}, reading), y

    def _resized(self, x: np.ndarray) -> np.ndarray:
        size = self.image_size
        return np.stack([square(np.atleast_3d(image), size) for image in x]) if size else x


def load_images(data: str, data_dir: str = "", image_size: int | None = None) -> tuple[Any, Any]:
    """`(x, y)` for `fit`, from a TFDS set or an NPZ file that is named as for `--data`."""
    return Source(data=data, data_dir=data_dir, image_size=image_size).open(Reading())


def _mapped(directory: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """x stays on disk, so it may be larger than memory."""
    try:
        y = np.load(directory / "y.npy") if (directory / "y.npy").exists() else None
        return np.load(directory / "x.npy", mmap_mode="r"), y
    except (OSError, ValueError, EOFError):
        raise InputError(
            f"{directory} is a directory, so it must hold x.npy and y.npy, as np.save writes them."
        ) from None


def example_path(name: str) -> str:
    """The path of a table that comes with uqflax, such as "nbody"."""
    paths = {file.name.removesuffix(".csv"): str(file) for file in EXAMPLES.iterdir()}
    if name not in paths:
        raise InputError(f"There is no example {name!r}. Choose from {', '.join(paths)}.")
    return paths[name]
