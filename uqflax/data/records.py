"""Files of serialised examples, which Grain decodes once into arrays in the cache."""

import contextlib
import io
import itertools
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.cache import entry_for, filling, local_files, size_of
from uqflax.tables.memory import available_cores, concatenate, is_large
from uqflax.tables.names import listing
from uqflax.tables.shares import Share

CACHE_FORMAT = 3  # Raise it whenever the same files would decode to other arrays.
RECORDS_AT_ONCE, MOST_THREADS = 128, 8
PIL_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by channels
ARRAY_RECORD = re.compile(r"[^.].*\.array_?record(-\d+-of-\d+)?", re.I)
PICTURES = b"\x89PNG", b"\xff\xd8\xff"  # how PNG and JPEG files begin
NUMBERS = {"int64_list": np.int64, "float_list": np.float32}

Row: TypeAlias = dict[str, np.ndarray]
Layout: TypeAlias = list[tuple[str, np.dtype, tuple[int, ...]]]  # the name, type and shape of each


class Shard(NamedTuple):
    """A file, and which of its records are wanted."""

    file: epath.Path
    records: range | None = None  # by default, all those of an ArrayRecord file
    part: float = 1  # of the file, that those are


def array_record_files(files: list[epath.Path]) -> list[epath.Path]:
    return [file for file in files if ARRAY_RECORD.fullmatch(file.name) and file.exists()]


def read_examples(
    source: epath.Path, files: list[epath.Path], image_size: int | None
) -> dict[str, np.ndarray]:
    """Each feature of ArrayRecord files of `tf.train.Example`s, as a (rows, ...) array."""
    shards = list(map(Shard, files))
    arrays = read_shards(source, shards, array_records, _example, image_size)
    if text := [name for name, array in arrays.items() if array.shape[1:] == (0,)]:
        message = f"Left out {listing(text)}: only numbers and PNG or JPEG images are read."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return {name: array for name, array in arrays.items() if name not in text}


def read_shards(
    source: epath.Path,
    shards: Sequence[Shard],
    read: Callable[[Path, range, Callable], Iterator[list[Row]]],
    decode: Callable[..., Row],
    *options: object,
) -> dict[str, Any]:
    """Each feature as a (rows, ...) array, which stays on disk if they are large.

    Each host fetches, decodes and caches its own share of the records.

    Args:
        source: The directory of the shards, or the only one.
        read: Gives batches of some records of a local file, each passed through a function.
        decode: Takes a record and the `options`, which are part of the cache's key.
    """
    sizes = [round(size_of(shard.file) * shard.part) for shard in shards]
    share = Share.of(sum(sizes))

    def decode_own() -> np.ndarray:
        picks = [(shards[index], pick) for index, pick in share.files(sizes)]
        files, wanted = local_files(source, [shard.file for shard, _ in picks]), []
        for file, (shard, pick) in zip(files, picks, strict=True):
            records = range(_count(file)) if shard.records is None else shard.records
            own = pick(len(records))
            wanted += [(file, records[own.start : own.stop])] if own else []
        batches = (read(*each, lambda record: decode(record, *options)) for each in wanted)
        return _stacked(itertools.chain.from_iterable(batches), sum(len(r) for _, r in wanted))

    key = CACHE_FORMAT, [shard.records for shard in shards], share, options
    entry = entry_for([shard.file for shard in shards], *key)
    records = share.keep(lambda: _load_or_decode(entry, decode_own))
    dtypes = [dtype for dtype in share.each(lambda: records.dtype) if dtype.names]
    if not dtypes:
        raise InputError("It holds no records.")
    layouts = [[(n, d[n].base, d[n].shape) for n in d.names or ()] for d in dtypes]
    for layout in layouts:
        _require_alike(layouts[0], layout)
    own = records if len(records) else np.empty(0, dtypes[0])
    hold = np.asarray if is_large(own.nbytes * share.hosts) else np.array
    return {name: share.joined(hold(own[name])) for name in dtypes[0].names or ()}


def array_records(file: Path, records: range, decode: Callable) -> Iterator[list[Row]]:
    import grain  # slow to import

    source = grain.sources.ArrayRecordDataSource(f"{file}[{records.start}:{records.stop}]")

    def read(start: int) -> list[Row]:
        try:
            found = source.__getitems__(list(range(len(source))[start : start + RECORDS_AT_ONCE]))
        except (RuntimeError, IndexError):
            raise _damaged(file) from None
        return list(map(decode, found))

    threads = min(available_cores(), MOST_THREADS)
    batches = grain.MapDataset.range(0, len(source), RECORDS_AT_ONCE).map(read)
    yield from batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))


def pixels(encoded: bytes, channels: int | None, name: str) -> np.ndarray:
    """(height, width, channels) uint8, by default RGB. `name` is the feature's."""
    try:
        with Image.open(io.BytesIO(encoded)) as image:
            if not image.mode.startswith("I"):  # Converting would clip those at 255.
                return np.atleast_3d(np.asarray(image.convert(PIL_MODES[channels or 3])))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = re.sub(" <.*>", "", str(error)).rstrip(".")
        raise InputError(f"An image in {name!r} is damaged or too large: {cause}.") from None
    raise InputError(f"An image in {name!r} has 16-bit pixels. Save them in 8 bits, or as numbers.")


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


def _count(file: Path) -> int:
    """Grain would take a damaged file for one with no records."""
    from array_record.python.array_record_module import ArrayRecordReader

    if not (reader := ArrayRecordReader(str(file))).ok():
        raise _damaged(file)
    with contextlib.closing(reader):
        return reader.num_records()


def _damaged(file: Path) -> InputError:
    return InputError(f"{file.name} is cut short, damaged or no ArrayRecord file. Write it again.")


def _stacked(batches: Iterator[list[Row]], count: int) -> np.ndarray:
    """(count,) records, with a field for each feature."""

    def layout(row: Row) -> Layout:
        return [(name, array.dtype, array.shape) for name, array in row.items()]

    if not count:
        return np.empty(0)
    first = next(batches)
    dtype = np.dtype(usual := layout(first[0]), align=True)

    def as_records(rows: list[Row]) -> np.ndarray:
        for row in rows:
            _require_alike(usual, layout(row))
        records = np.zeros(len(rows), dtype)
        for name in first[0]:
            records[name] = [row[name] for row in rows]
        return records

    return concatenate(map(as_records, itertools.chain([first], batches)), count * dtype.itemsize)


def _require_alike(first: Layout, other: Layout) -> None:
    """The message is the same whichever comes first, since a host begins where its share does."""
    if first == other:
        return
    if absent := {name for name, *_ in first} ^ {name for name, *_ in other}:
        raise InputError(f"Only some records have {listing(sorted(absent))}.")
    name, dtype, shape, _, other_dtype, other_shape = next(
        a + b for a, b in zip(first, other, strict=True) if a != b
    )
    if shape != other_shape:
        raise InputError(
            f"The values of {name!r} vary in shape, from {min(shape, other_shape)} to "
            f"{max(shape, other_shape)}. Bring images to one size, as with --image_size=64, and "
            "pad sequences when you prepare them."
        )
    types = " and ".join(sorted([dtype.name, other_dtype.name]))
    raise InputError(f"The values of {name!r} are both {types}. Write them all alike.")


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
            image = pixels(values[0], None, name)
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
