"""Prepared sets of TensorFlow Datasets, read without TensorFlow and cached as arrays."""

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
from flax import traverse_util

from uqflax.data.records import (
    CACHE_FORMAT,
    RECORDS_AT_ONCE,
    cached,
    decoded,
    pixels,
    resize_square,
    stacked,
)
from uqflax.errors import InputError
from uqflax.files import resolve
from uqflax.tables.cache import entry_for, local_copy
from uqflax.tables.names import listing

if TYPE_CHECKING:  # TFDS takes seconds to import.
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo
    from tensorflow_datasets.core.utils.shard_utils import FileInstruction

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
        entry = entry_for(
            self.builder.data_dir, CACHE_FORMAT, self.split, inputs, others, image_size
        )
        arrays = cached(entry, lambda: self._decode(inputs, others, image_size))
        for name in others:
            if isinstance(label := self._feature(name), _tfds().features.ClassLabel):
                arrays[name] = pd.Categorical.from_codes(arrays[name], label.names, ordered=True)
        return arrays

    def _feature(self, name: str) -> Any:
        return _at(self.info.features, name)

    def _decode(
        self, inputs: Sequence[str], others: Sequence[str], image_size: int | None
    ) -> np.ndarray:
        """(rows,) records, with a field for each feature."""
        tfds, info = _tfds(), self.info
        # For an input, TFDS would return a palette's indices, or one channel for a grey file.
        pictures = [
            name
            for name in inputs
            if type(feature := self._feature(name)) is tfds.features.Image
            and feature.np_dtype == np.uint8
        ]
        skipped = {name: tfds.decode.SkipDecoding() for name in pictures}
        decoders = traverse_util.unflatten_dict(skipped, sep="/") or None

        def decode(record: bytes) -> dict[str, np.ndarray]:
            example = info.features.deserialize_example_np(record, decoders=decoders)
            row = {name: _at(example, name) for name in (*inputs, *others)}
            row |= {name: pixels(row[name], self.shapes[name][-1]) for name in pictures}
            row |= {n: resize_square(np.asarray(row[n]), image_size) for n in inputs if image_size}
            return {name: np.asarray(value) for name, value in row.items()}

        batches = _batches(
            tfds.builder_from_directory(local_copy(self.builder.data_dir)), self.split, decode
        )
        return stacked(batches, info.splits[self.split].num_examples, info.name)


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


def _batches(builder: "DatasetBuilder", split: str, decode: Callable) -> Iterator[list]:
    """The decoded examples of a split, in TFDS's order."""
    tfds = _tfds()
    if builder.info.file_format in (tfds.core.FileFormat.TFRECORD, None):
        for part in builder.info.splits[split].file_instructions:
            records = itertools.islice(_tfrecords(part), part.skip, part.skip + part.take)
            while batch := list(map(decode, itertools.islice(records, RECORDS_AT_ONCE))):
                yield batch
        return

    source = builder.as_data_source(
        split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
    )
    yield from decoded(source, decode)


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
