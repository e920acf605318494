"""Classification sets of TensorFlow Datasets, read without TensorFlow and cached as arrays."""

import hashlib
import io
import itertools
import os
import re
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.names import listing
from uqflax.tables.reader import arrays_in

if TYPE_CHECKING:  # TFDS takes seconds to import.
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo
    from tensorflow_datasets.core.utils.shard_utils import FileInstruction

ADDRESS = re.compile(r"(?P<name>[a-zA-Z]\w*(/[\w.-]+)?(:\d+\.[\d*]+\.[\d*]+)?)(:(?P<split>.+))?")
CACHE_FORMAT = 1  # Raise it whenever the same files would decode to other arrays.
RECORDS_AT_ONCE = 1024
PIL_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by channels

Arrays = tuple[np.ndarray, np.ndarray]  # (rows, ...) inputs and (rows,) class indices


def read_tfds(
    address: str, data_dir: str = "", image_size: int | None = None
) -> tuple[str, np.ndarray, pd.Series]:
    """Read "name[/config][:version][:split]" from a directory where it has been prepared.

    Gives the name of the inputs, the (rows, ...) inputs, and their (rows,) labels, which keep
    the set's order of classes, and are missing where the set withholds them.
    """
    if not (parts := ADDRESS.fullmatch(address)):
        raise InputError(
            f"Cannot read tfds:{address}. Write tfds:NAME or tfds:NAME:SPLIT, as in "
            "tfds:fashion_mnist:train[:10%]."
        )
    builder, split = _find_builder(parts["name"], data_dir), parts["split"] or "train"
    x_key, y_key = _supervised_keys(builder.info)
    _check_split(builder.info, split)
    path = _cache_path(Path(builder.data_dir), split, image_size)
    x, codes = _cached(path, lambda: _decode(builder, split, image_size))
    labels = pd.Categorical.from_codes(codes, builder.info.features[y_key].names, ordered=True)
    return x_key, x, pd.Series(labels, name=y_key)


def resize_square(image: np.ndarray, size: int) -> np.ndarray:
    """(height, width, channels) -> (size, size, channels): the central square, resampled."""
    if image.ndim != 3:
        raise InputError(f"--image_size needs (height, width, channels), not {image.shape}.")
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), -1, 0)
    fitted = [
        ImageOps.fit(Image.fromarray(plane), (size, size), Image.Resampling.BILINEAR)
        for plane in planes
    ]
    return np.stack([np.asarray(plane) for plane in fitted], axis=-1)


def _tfds() -> ModuleType:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # No public switch covers reading.
    return tfds


def _find_builder(name: str, data_dir: str) -> "DatasetBuilder":
    """A builder made from local files alone, which therefore cannot download."""
    tfds = _tfds()
    given = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    directory = str(Path(given).expanduser().resolve())
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=directory)
    except tfds.core.DatasetNotFoundError:
        builder = f"tfds.builder({name!r}, data_dir={directory!r})"
        raise InputError(
            f"{name} has not been prepared in {directory}. Check the name and --data_dir, or "
            "prepare it once, which needs TensorFlow: pip install tensorflow && python -c "
            f'"import tensorflow_datasets as tfds; {builder}.download_and_prepare()"'
        ) from None


def _supervised_keys(info: "DatasetInfo") -> tuple[str, str]:
    kinds, keys = _tfds().features, info.supervised_keys
    if keys and len(keys) == 2 and all(isinstance(k, str) and k in info.features for k in keys):
        x, y = (info.features[key] for key in keys)
        is_array = isinstance(x, kinds.Image) or type(x) in (kinds.Tensor, kinds.Scalar)
        if is_array and np.dtype(x.np_dtype).kind in "biuf" and isinstance(y, kinds.ClassLabel):
            return keys
    raise InputError(
        f"The supervised keys of {info.name}, {keys or 'none'}, are not an image or a tensor of "
        "numbers and a class label. Save the arrays that you need as an NPZ file."
    )


def _check_split(info: "DatasetInfo", split: str) -> None:
    try:
        rows = info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        raise InputError(
            f"{info.name} has no split {split!r}. Choose from {listing(list(info.splits))}, "
            "or take a part of one, as in train[:10%]."
        ) from None
    if not rows:
        raise InputError(f"The split {split!r} of {info.name} has no rows. Take a larger part.")


def _decode(builder: "DatasetBuilder", split: str, image_size: int | None) -> Arrays:
    tfds, info = _tfds(), builder.info
    x_key, y_key = info.supervised_keys
    feature = info.features[x_key]
    is_picture = isinstance(feature, tfds.features.Image) and feature.np_dtype == np.uint8
    # TFDS would return a palette's indices, or one channel for a grey file among colour ones.
    decoders = {x_key: tfds.decode.SkipDecoding()} if is_picture else None
    inputs: list[np.ndarray] = []
    codes = []
    for record in _records(builder, split):
        example = info.features.deserialize_example_np(record, decoders=decoders)
        x = _pixels(example[x_key], feature.shape[-1]) if is_picture else np.asarray(example[x_key])
        inputs.append(resize_square(x, image_size) if image_size else x)
        codes.append(example[y_key])
        if inputs[-1].shape != inputs[0].shape:
            raise InputError(
                f"The inputs of {info.name} vary in shape, from {inputs[0].shape} to {x.shape}. "
                "Bring images to one size, as with --image_size=64."
            )
    return np.stack(inputs), np.array(codes, np.int64)


def _pixels(encoded: bytes, channels: int | None) -> np.ndarray:
    with Image.open(io.BytesIO(encoded)) as image:
        return np.atleast_3d(np.asarray(image.convert(PIL_MODES[channels or 3])))


def _records(builder: "DatasetBuilder", split: str) -> Iterator[bytes]:
    """The serialised examples of a split, in TFDS's order."""
    tfds = _tfds()
    if builder.info.file_format in (tfds.core.FileFormat.TFRECORD, None):
        for part in builder.info.splits[split].file_instructions:
            yield from itertools.islice(_tfrecords(part), part.skip, part.skip + part.take)
        return
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    source = builder.as_data_source(split, deserialize_method=raw)
    for start in range(0, len(source), RECORDS_AT_ONCE):
        yield from source.__getitems__(list(range(len(source))[start : start + RECORDS_AT_ONCE]))


def _tfrecords(part: "FileInstruction") -> Iterator[bytes]:
    """TFDS's default format, which it reads only with TensorFlow.

    Each record is a length and a checksum, then that many bytes and another checksum.
    """
    with Path(part.filename).open("rb") as file:

        def read(size: int) -> bytes:
            if len(data := file.read(size)) < size:
                raise InputError(f"{part.filename} is cut short. Prepare the data set again.")
            return data

        for _ in range(part.examples_in_shard):
            length, _ = struct.unpack("<QI", read(12))
            yield read(length + 4)[:length]


def _cache_path(prepared: Path, split: str, image_size: int | None) -> Path:
    """Named by all that decides the arrays, so a set that is prepared again is read again."""
    files = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(prepared.iterdir())]
    key = repr((CACHE_FORMAT, str(prepared), files, split, image_size))
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "uqflax" / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"


def _cached(path: Path, compute: Callable[[], Arrays]) -> Arrays:
    if (saved := arrays_in(path) or {}).keys() == {"x", "codes"}:
        return saved["x"], saved["codes"]
    x, codes = compute()  # It is absent, or fails its checksum.
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # as the compile cache needs it
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as directory:
            np.savez(temporary := Path(directory, path.name), x=x, codes=codes)
            temporary.replace(path)
    except OSError as error:
        message = f"Cannot cache in {path.parent}: {error.strerror}. Set XDG_CACHE_HOME."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return x, codes
