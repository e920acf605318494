"""A Parquet file, or a directory of them, as one frame. A large one has its columns on disk."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from uqflax.errors import InputError
from uqflax.tables.memory import is_large, mapped, memory_limit, scratch_file
from uqflax.tables.names import listing

READ_SHARE = 1 / 64  # of the memory, for the columns that are read at once


def read_parquet(path: Path) -> tuple[pd.DataFrame, bool]:
    """The frame, with any named index as columns, and whether it is on disk."""
    files = _files_in(path) if path.is_dir() else [path]
    schemas, size = {}, 0
    for file in files:
        try:
            claimed = pyarrow.parquet.read_metadata(file)
        except pa.ArrowInvalid:
            if file == path:
                raise
            raise InputError(f"{file.name} is no whole Parquet file. Mend or move it.") from None
        schemas[file] = claimed.schema.to_arrow_schema()
        groups = map(claimed.row_group, range(claimed.num_row_groups))
        unpacked = sum(group.total_byte_size for group in groups)
        size += max(unpacked, 8 * claimed.num_rows * claimed.num_columns)
    if is_large(size):
        frame = _on_disk(_dataset(path, schemas), size).to_pandas(types_mapper=_dtype)
    elif path.is_dir():
        frame = _dataset(path, schemas).to_table().to_pandas(types_mapper=_dtype)
    else:  # Nullable types keep long integers exact in a column with gaps.
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True), is_large(size)


def _files_in(directory: Path) -> list[Path]:
    """In the order of their names, with part-2 before part-10. Writers hide their own with _."""

    def order(file: Path) -> list:
        return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", str(file)))]

    files = [
        file
        for file in directory.rglob("*")
        if file.is_file() and not any(p[0] in "._" for p in file.relative_to(directory).parts)
    ]
    if not files:
        raise InputError("The directory holds neither Parquet files nor .npy files.")
    return sorted(files, key=lambda file: (order(file), file))


def _dataset(path: Path, schemas: dict[Path, pa.Schema]) -> Any:
    """Arrow alone would keep to the first file's columns. A folder such as year=2020 adds one."""
    from pyarrow.dataset import dataset  # slow to import

    (first, schema), *_ = schemas.items()
    for file, other in schemas.items():
        if odd := sorted(set(schema.names) ^ set(other.names)):
            raise InputError(
                f"Only one of {first.name} and {file.name} has {listing(odd)}. "
                "Give all files the same columns."
            )
    options: dict[str, Any] = {
        "partitioning": "hive",
        "partition_base_dir": str(path if path.is_dir() else path.parent),
    }
    names = list(map(str, schemas))
    found = dataset(names, **options).schema
    try:
        schema = pa.unify_schemas([found, *schemas.values()], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The files differ in a column's type ({error}). Make it one.") from None
    return dataset(names, schema=schema, **options)


def _on_disk(dataset: Any, size: int) -> pa.Table:
    """Unpack a few columns at a time, so that each lies in one piece of a mapped file."""
    names = dataset.schema.names
    count = max(1, int(len(names) * READ_SHARE * memory_limit() / size))
    groups = [names[start : start + count] for start in range(0, len(names), count)]
    with scratch_file() as file:
        for group in groups:
            table = dataset.to_table(columns=group, use_threads=False).combine_chunks()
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
