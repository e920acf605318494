"""A Parquet file, or a directory of them, as one frame. A large one has its columns on disk."""

import functools
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from etils import epath

from uqflax.errors import InputError
from uqflax.files import is_local
from uqflax.tables.cache import files_in, in_bucket, local_copy, size_of
from uqflax.tables.memory import is_large, mapped, memory_limit, scratch_file
from uqflax.tables.names import listing
from uqflax.tables.shares import Share

UNNAMED_INDEX = r"__index_level_\d+__"
READ_SHARE = 1 / 64  # of the memory, for the columns that are read at once


def read_parquet(source: epath.Path) -> tuple[pd.DataFrame, bool]:
    """The frame, with any named index as columns, and whether it is on disk.

    Each host fetches and unpacks its share of the row groups, and sends the others the result.
    """
    files = _files_in(source) if (is_directory := source.is_dir()) else [source]
    share = Share.of(sum(packed := list(map(size_of, files))))
    picks = dict(share.files(packed))
    root = share.keep(lambda: local_copy(source, [files[i] for i in picks]))
    paths = [root / file.relative_to(source) for file in files]  # Only its own are there.

    def of_each_file(function: Callable[[Path], Any]) -> list:
        found = ChainMap(*share.each(lambda: {i: function(paths[i]) for i in picks}))
        return [found[i] for i in range(len(paths))]

    schemas, sizes = zip(*of_each_file(lambda file: _described(file, is_directory)), strict=True)
    stays = any(share.each(lambda: is_large(sum(sizes))))
    if not (is_directory or stays or share.hosts > 1):
        # Nullable types keep long integers exact in a column with gaps.
        frame = pd.read_parquet(root, dtype_backend="numpy_nullable")
        return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True), False

    dataset = _dataset(root, dict(zip(paths, schemas, strict=True)), picks)
    if stays:
        table = _on_disk(dataset, sum(sizes), share)
    else:
        table = pa.concat_tables(share.each(dataset.to_table))
    if name := next(filter(None, map(_named_range, schemas)), {}).get("name"):
        index = of_each_file(lambda file: pd.read_parquet(file, columns=[]).index)
        table = table.drop_columns([n for n in table.column_names if n == name])
        table = table.add_column(0, str(name), pa.array(np.concatenate(index)))
    return table.to_pandas(types_mapper=_dtype), stays


def _described(file: Path, is_one_of_many: bool) -> tuple[pa.Schema, int]:
    """Its schema, and its bytes once unpacked."""
    try:
        claimed = pyarrow.parquet.read_metadata(file)
    except pa.ArrowInvalid:
        if not is_one_of_many:
            raise
        raise InputError(f"{file.name} is no whole Parquet file. Mend or move it.") from None
    groups = map(claimed.row_group, range(claimed.num_row_groups))
    unpacked = sum(group.total_byte_size for group in groups)
    cells = claimed.num_rows * claimed.num_columns
    return claimed.schema.to_arrow_schema(), max(unpacked, 8 * cells)


def _named_range(schema: pa.Schema) -> dict[str, Any]:
    """pandas stores an index of evenly spaced integers as no column, but as a note like this."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    return next((index for index in indexes if isinstance(index, dict) and index["name"]), {})


def _columns(schema: pa.Schema) -> pa.Schema:
    """Less an index that has no name."""
    return pa.schema(field for field in schema if not re.fullmatch(UNNAMED_INDEX, field.name))


def _files_in(directory: epath.Path) -> list[epath.Path]:
    """In the order of their names, with part-2 before part-10."""

    def order(file: epath.Path) -> list:
        return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", str(file)))]

    if not (files := list(_walk(directory))):
        raise InputError("The directory holds neither Parquet files nor .npy files.")
    return sorted(files, key=lambda file: (order(file), file))


def _walk(folder: epath.Path) -> Iterator[epath.Path]:
    """Writers hide their own files with _. A link to a folder, such as latest, may repeat rows."""
    for path in (path for path in files_in(folder) if path.name[0] not in "._"):
        is_link = is_local(path) and Path(path).is_symlink()
        if is_link and not path.exists():
            raise InputError(f"{path.name} is a link to a missing file. Mend or move it.")
        with in_bucket(path):
            is_folder = path.is_dir()
        if not (is_folder and is_link):
            yield from _walk(path) if is_folder else [path]


def _dataset(path: Path, schemas: dict[Path, pa.Schema], picks: dict[int, Callable]) -> Any:
    """The row groups that are picked, by the index of each file, with the columns of all files.

    Arrow alone would keep to the first file's columns. A folder such as year=2020 adds one.
    """
    from pyarrow import dataset, fs  # slow to import

    names_of = {f: {*_columns(s).names, _named_range(s).get("name")} for f, s in schemas.items()}
    first = next(iter(schemas))
    for file in schemas:
        if odd := sorted(map(str, (names_of[first] ^ names_of[file]) - {None})):
            raise InputError(
                f"Only one of {first.name} and {file.name} has {listing(odd)}. "
                "Give all files the same columns."
            )
    folders = dataset.FileSystemFactoryOptions(
        str((path if path.is_dir() else path.parent).absolute()),
        dataset.HivePartitioning.discover(),
    )
    kind, names = dataset.ParquetFileFormat(), [str(file.absolute()) for file in schemas]
    factory = dataset.FileSystemDatasetFactory(fs.LocalFileSystem(), names, kind, folders)
    try:
        found = [*map(_columns, schemas.values()), factory.inspect(fragments=0)]
        schema = pa.unify_schemas(found, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The files differ in a column's type ({error}). Make it one.") from None
    files = list(factory.finish(schema).get_fragments())
    own = [
        files[i].subset(row_group_ids=pick(files[i].num_row_groups)) for i, pick in picks.items()
    ]
    return dataset.FileSystemDataset(own, schema, kind)


def _on_disk(dataset: Any, size: int, share: Share) -> pa.Table:
    """Unpack a few columns at a time, so that each lies in one piece of a mapped file."""
    names = dataset.schema.names
    count = max(1, int(len(names) * READ_SHARE * min(share.each(memory_limit)) / size))
    groups = [names[start : start + count] for start in range(0, len(names), count)]
    with scratch_file() as file:
        for group in groups:
            read = functools.partial(dataset.to_table, columns=group, use_threads=False)
            table = pa.concat_tables(share.each(read)).combine_chunks()
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        source = pa.BufferReader(pa.py_buffer(mapped(file)))
    del table
    pa.default_memory_pool().release_unused()
    columns = [column for _ in groups for column in pa.ipc.open_stream(source).read_all().columns]
    return pa.Table.from_arrays(columns, schema=dataset.schema)


def _dtype(kind: pa.DataType) -> Any:
    """Numbers, text and times stay in Arrow's buffers. The rest become what they do in one file."""
    kinds = pa.types
    if kinds.is_boolean(kind):
        return pd.BooleanDtype()
    tests = kinds.is_integer, kinds.is_floating, kinds.is_string, kinds.is_large_string
    is_kept = any(test(kind) for test in tests) or kinds.is_timestamp(kind) or kinds.is_date(kind)
    return pd.ArrowDtype(kind) if is_kept else None
