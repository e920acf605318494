"""Files of serialised examples, which Grain decodes once into arrays in the cache."""

import io
import itertools
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.cache import entry_for, filling
from uqflax.tables.memory import available_cores, concatenate, is_large
from uqflax.tables.names import listing

CACHE_FORMAT = 2  # Raise it whenever the same files would decode to other arrays.
RECORDS_AT_ONCE, MOST_THREADS = 128, 8
PIL_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by channels
ARRAY_RECORD = re.compile(r"[^.].*\.array_?record(-\d+-of-\d+)?", re.I)
PICTURES = b"\x89PNG", b"\xff\xd8\xff"  # how PNG and JPEG files begin
NUMBERS = {"int64_list": np.int64, "float_list": np.float32}

Row: TypeAlias = dict[str, np.ndarray]


def array_record_files(path: Path) -> list[Path]:
    """This file, or those in this directory, if they are named as ArrayRecord files."""
    files = sorted(path.glob("*")) if path.is_dir() else [path] if path.exists() else []
    return [file for file in files if ARRAY_RECORD.fullmatch(file.name)]


def read_examples(files: list[Path], image_size: int | None) -> dict[str, np.ndarray]:
    """Each feature of ArrayRecord files of `tf.train.Example`s, as a (rows, ...) array."""

    def decode_all() -> np.ndarray:
        import grain  # slow to import

        for file in files:
            _check_readable(file)
        source = grain.sources.ArrayRecordDataSource(list(map(str, files)))
        if not len(source):
            raise InputError("It holds no records.")
        batches = decoded(source, lambda record: _example(record, image_size))
        return stacked(batches, len(source), files[0].name)

    names = [file.name for file in files]
    whole = files[0].parent if len(files) > 1 else files[0]
    arrays = cached(entry_for(whole, CACHE_FORMAT, names, image_size), decode_all)
    if text := [name for name, array in arrays.items() if array.shape[1:] == (0,)]:
        message = f"Left out {listing(text)}: only numbers and PNG or JPEG images are read."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return {name: array for name, array in arrays.items() if name not in text}


def decoded(source: Any, decode: Callable[[bytes], Row]) -> Iterator[list[Row]]:
    """All the records of one of Grain's sources, in order, in batches."""
    import grain  # slow to import

    def read(start: int) -> list[Row]:
        rows = range(len(source))[start : start + RECORDS_AT_ONCE]
        return list(map(decode, source.__getitems__(list(rows))))

    threads = min(available_cores(), MOST_THREADS)
    batches = grain.MapDataset.range(0, len(source), RECORDS_AT_ONCE).map(read)
    yield from batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))


def stacked(batches: Iterator[list[Row]], count: int, origin: str) -> np.ndarray:
    """(count,) records, with a field for each feature."""
    first = next(batches)
    dtype = np.dtype([(n, a.dtype, a.shape) for n, a in first[0].items()], align=True)

    def as_records(rows: list[Row]) -> np.ndarray:
        if absent := {name for row in rows for name in row.keys() ^ first[0].keys()}:
            raise InputError(f"Only some records of {origin} have {listing(sorted(absent))}.")
        records = np.zeros(len(rows), dtype)
        for name, array in first[0].items():
            if odd := {row[name].shape for row in rows} - {array.shape}:
                raise InputError(
                    f"The values of {name!r} in {origin} vary in shape, from {array.shape} "
                    f"to {odd.pop()}. Bring images to one size, as with --image_size=64, and "
                    "pad sequences when you prepare them."
                )
            if types := {row[name].dtype for row in rows} - {array.dtype}:
                raise InputError(
                    f"The values of {name!r} in {origin} are both {array.dtype} and "
                    f"{types.pop()}. Write them all alike."
                )
            records[name] = [row[name] for row in rows]
        return records

    return concatenate(map(as_records, itertools.chain([first], batches)), count * dtype.itemsize)


def cached(entry: Path, decode: Callable[[], np.ndarray]) -> dict[str, Any]:
    """The fields of the records that `decode` gives, which stay on disk if they are large."""
    records = _load_or_decode(entry, decode)
    hold = np.asarray if is_large(records.nbytes) else np.array
    return {name: hold(records[name]) for name in records.dtype.names or ()}


def pixels(encoded: bytes, channels: int | None) -> np.ndarray:
    """(height, width, channels) uint8, by default RGB."""
    with Image.open(io.BytesIO(encoded)) as image:
        return np.atleast_3d(np.asarray(image.convert(PIL_MODES[channels or 3])))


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


def _check_readable(file: Path) -> None:
    """Grain would take a damaged file for one with no records."""
    from array_record.python.array_record_module import ArrayRecordReader

    if not (reader := ArrayRecordReader(str(file))).ok():
        raise InputError(f"{file.name} is cut short, or is no ArrayRecord file. Write it again.")
    reader.close()


def _example(record: bytes, image_size: int | None) -> Row:
    """A list of one number gives a scalar, and text gives an empty array."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example  # slow to import

    try:
        features = Example.FromString(record).features.feature
    except DecodeError:
        features = {}
    if not features:
        raise InputError("Its records are not serialised tf.train.Examples.")
    row: Row = {}
    for name in sorted(features):
        kind = features[name].WhichOneof("kind") or "bytes_list"
        values = getattr(features[name], kind).value
        if kind in NUMBERS:
            row[name] = np.array(values, NUMBERS[kind]).squeeze()
        elif len(values) == 1 and values[0].startswith(PICTURES):
            try:
                image = pixels(values[0], None)
            except OSError as error:
                raise InputError(f"An image in {name!r} is damaged: {error}.") from None
            row[name] = resize_square(image, image_size) if image_size else image
        else:
            row[name] = np.empty(0)
    return row


def _load_or_decode(entry: Path, decode: Callable[[], np.ndarray]) -> np.ndarray:
    """The entry holds one file, which is named by its checksum."""
    for file in entry.glob("*.npy"):
        if file.stat().st_size and _checksum(np.memmap(file, mode="r")) == file.stem:
            return np.load(file, mmap_mode="r")
    shutil.rmtree(entry, ignore_errors=True)
    records = decode()
    try:
        with filling(entry) as directory:
            np.save(file := directory / "records.npy", records)
            file.rename(file.with_stem(_checksum(np.memmap(file, mode="r"))))
    except OSError as error:
        message = f"Cannot cache in {entry.parent}: {error.strerror}. Set XDG_CACHE_HOME."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return records


def _checksum(content: Any) -> str:
    return f"{zlib.crc32(content):08x}"
