"""Prepared sets of TensorFlow Datasets, read without TensorFlow and cached as arrays."""

import functools
import itertools
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet
from flax import traverse_util

from uqflax.data.records import (
    RECORDS_AT_ONCE,
    Row,
    Shard,
    array_records,
    pixels,
    read_shards,
    resize_square,
)
from uqflax.errors import InputError
from uqflax.files import resolve
from uqflax.tables.cache import as_path
from uqflax.tables.names import listing

if TYPE_CHECKING:  # TFDS takes seconds to import.
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

ADDRESS = re.compile(r"(?P<name>[a-zA-Z]\w*(/[\w.-]+)?(:\d+\.[\d*]+\.[\d*]+)?)(:(?P<split>.+))?")


class PreparedSplit:
    """The split that NAME[/CONFIG][:VERSION][:SPLIT] names, in a directory of prepared sets.

    A nested feature is named by its path, as in "tokens/ids".
    """

    def __init__(self, address: str, data_dir: str = ""):
        if not (parts := ADDRESS.fullmatch(address)):
            raise InputError(
                f"Cannot read tfds:{address}. Write tfds:NAME or tfds:NAME:SPLIT, as in "
                "tfds:fashion_mnist:train[:10%]."
            )
        self.builder = _find_builder(parts["name"], data_dir)
        self.info, self.split = self.builder.info, parts["split"] or "train"
        _check_split(self.info, self.split)
        tensors = traverse_util.flatten_dict(self.info.features.get_tensor_info(), sep="/")
        # Each feature that holds numbers, and the shape of one row.
        self.shapes = {
            n: t.shape for n, t in tensors.items() if np.dtype(t.np_dtype).kind in "biuf"
        }

    @property
    def supervised(self) -> tuple[list[str], list[str]]:
        """The names that the set gives for its inputs and its targets, if any."""
        inputs, targets, *_ = self.info.supervised_keys or ((), ())
        return jax.tree.leaves(inputs), jax.tree.leaves(targets)

    def read(
        self, inputs: Sequence[str], others: Sequence[str], image_size: int | None
    ) -> dict[str, Any]:
        """These features as (rows, ...) arrays, which stay on disk if they are large.

        A class label among the `others` is a `pd.Categorical` that keeps the set's order of
        classes, and is missing where the set withholds it.
        """
        kind = getattr(self.info.file_format, "value", "tfrecord")
        if kind not in READERS:
            raise InputError(f"{self.info.name} is in {kind} files. Prepare it as array_record.")
        shards = [
            Shard(as_path(p.filename), range(p.skip, p.skip + p.take), p.take / p.examples_in_shard)
            for p in self.info.splits[self.split].file_instructions
        ]
        source, options = as_path(self.builder.data_dir), (tuple(inputs), tuple(others), image_size)
        try:
            arrays = read_shards(source, shards, READERS[kind], self._decode, *options)
        except (InputError, FileNotFoundError) as error:
            raise InputError(f"{self.info.name}: {error}") from None
        for name in others:
            if isinstance(label := self._feature(name), _tfds().features.ClassLabel):
                arrays[name] = pd.Categorical.from_codes(arrays[name], label.names, ordered=True)
        return arrays

    def _feature(self, name: str) -> Any:
        return _at(self.info.features, name)

    @functools.cached_property
    def _pictures(self) -> list[str]:
        """TFDS would give a palette's indices for these, or one channel for a grey file."""
        images = [n for n in self.shapes if type(self._feature(n)) is _tfds().features.Image]
        return [name for name in images if self._feature(name).np_dtype == np.uint8]

    def _decode(
        self, record: bytes, inputs: Sequence[str], others: Sequence[str], image_size: int | None
    ) -> Row:
        pictures = [name for name in inputs if name in self._pictures]
        skipped = {name: _tfds().decode.SkipDecoding() for name in pictures}
        decoders = traverse_util.unflatten_dict(skipped, sep="/") or None
        example = self.info.features.deserialize_example_np(record, decoders=decoders)
        row = {name: _at(example, name) for name in (*inputs, *others)}
        row |= {name: pixels(row[name], self.shapes[name][-1], name) for name in pictures}
        row |= {n: resize_square(np.asarray(row[n]), image_size) for n in inputs if image_size}
        return {name: np.asarray(value) for name, value in row.items()}


@functools.cache
def _tfds() -> ModuleType:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # No public switch covers reading.
    return tfds


def _find_builder(name: str, data_dir: str) -> "DatasetBuilder":
    """A builder made from local files alone, which therefore cannot download."""
    tfds = _tfds()
    given = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    directory = str(resolve(given))
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=directory)
    except tfds.core.DatasetNotFoundError:
        builder = f"tfds.builder({name!r}, data_dir={directory!r})"
        raise InputError(
            f"{name} has not been prepared in {directory}. Check the name and --data_dir, or "
            "prepare it once, which needs TensorFlow: pip install tensorflow && python -c "
            f'"import tensorflow_datasets as tfds; {builder}.download_and_prepare()"'
        ) from None


def _at(nested: Any, name: str) -> Any:
    for key in name.split("/"):
        nested = nested[key]
    return nested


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


def _tfrecords(path: Path, records: range, decode: Callable) -> Iterator[list[Row]]:
    """TFDS's default format, which it reads only with TensorFlow.

    Each record is a length and a checksum, then that many bytes and another checksum.
    """
    with path.open("rb") as file:

        def read(size: int) -> bytes:
            if len(data := file.read(size)) < size:
                raise InputError(f"{path.name} is cut short. Prepare the data set again.")
            return data

        def length() -> int:
            return struct.unpack("<QI", read(12))[0] + 4

        for _ in range(records.start):
            file.seek(length(), os.SEEK_CUR)
        rows = (decode(read(length())[:-4]) for _ in records)
        while batch := list(itertools.islice(rows, RECORDS_AT_ONCE)):
            yield batch


def _parquet_records(path: Path, records: range, decode: Callable) -> Iterator[list[Row]]:
    column = pyarrow.parquet.read_table(path).column(0)[records.start : records.stop]
    for start in range(0, len(column), RECORDS_AT_ONCE):
        yield list(map(decode, column[start : start + RECORDS_AT_ONCE].to_pylist()))


READERS = {"array_record": array_records, "tfrecord": _tfrecords, "parquet": _parquet_records}
