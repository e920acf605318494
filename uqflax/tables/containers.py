"""Any container as an array or a pandas object, keeping its names and its mask.

Whatever names its columns, rows or dimensions is read by those names, or refused. No library of
containers is imported for this: each is known by what it offers.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from uqflax.errors import InputError
from uqflax.tables.names import find_columns, listing, match, tidy

MAX_COLUMNS = 20_000


def as_floats(values: Any, name: str, columns: Sequence[str] | None = None) -> np.ndarray:
    """Any container as float64, with NaN where it is masked or null. `name` is for messages.

    If it names its columns, `columns` picks and orders them, along the last axis.
    """
    array = as_array(values, name, columns)
    try:
        if array.dtype.kind in "cmM":
            raise TypeError
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold real numbers. Convert or remove the rest.") from None


def as_array(values: Any, name: str, columns: Sequence[str] | None = None) -> np.ndarray:
    """As `as_floats`, but of the container's own type. `pd.isna` finds what is missing."""
    named = as_pandas(values, name)
    if named is None:
        return _unmasked(values, name)
    given = () if columns is None else column_names(named, name)
    if numbers := _column_numbers(named):
        named = named.sort_index(axis=1)
        given = numbers if columns is not None and set(map(str, columns)) == set(numbers) else given
    if columns is None or not given:
        by_column = isinstance(named, pd.Series) and columns and names_columns(named.index, columns)
        return as_array(named.to_frame().T, name, columns)[0] if by_column else named.to_numpy()
    try:
        order = [given.index(column) for column in find_columns(map(str, columns), given)]
    except InputError as error:
        raise InputError(f"{name} is read by its columns' names. {error}") from None
    return named.iloc[:, order].to_numpy()


def as_pandas(values: Any, name: str) -> pd.DataFrame | pd.Series | None:
    """A container that has names, as a frame or a series. None for a plain array or list."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values
    if _is_xarray(values) and not isinstance(values, Mapping):
        return _from_data_array(values, name)
    if (columns := _fields(values)) is not None:
        return _from_columns(columns)
    if isinstance(values, list | tuple):
        return _from_records(values, name) if values and _is_record(values[0]) else None
    if hasattr(values, "to_pandas"):  # Arrow, Polars, Astropy
        named = values.to_pandas()
        return named.rename(named.name or None) if isinstance(named, pd.Series) else named
    if hasattr(values, "__arrow_c_stream__"):
        return pa.table(values).to_pandas()
    if hasattr(type(values), "columns"):
        raise InputError(f"{name} is a {type(values).__name__}. Collect it into a data frame.")
    return None


def as_plain_array(values: Any, name: str) -> np.ndarray:
    """A container without names, as an array of a type that pandas can hold."""
    array = _unmasked(values, name)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array


def column_names(values: Any, name: str = "The table") -> tuple[str, ...]:
    """The names of a container's columns, in the order that `as_array` gives them.

    Labels 0, 1, 2, ... in that order are only positions, so give none.
    """
    frame = as_pandas(values, name)
    if not isinstance(frame, pd.DataFrame) or list(frame.columns) == list(range(frame.shape[1])):
        return ()
    names = _column_numbers(frame) or tuple(tidy(str(column)) for column in frame.columns)
    if len(set(names)) < len(names):
        raise InputError(f"{name} repeats a name among {listing(names)}. Rename its columns.")
    return names


def names_columns(index: pd.Index, columns: Sequence[str]) -> bool:
    """Whether an index holds all these columns' names, as that of one row of a frame does."""
    is_possible = 0 < len(columns) <= len(index) <= MAX_COLUMNS
    if not is_possible or index.inferred_type not in ("string", "categorical"):
        return False
    labels = dict.fromkeys(map(str, index))
    return all(match(str(column), labels) for column in columns)


def row_labels(values: Any) -> pd.Index | None:
    """The index of a pandas or xarray object, or of a dict of them. Others have none."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.index
    if _is_xarray(values):
        return values.indexes.get(next(iter(values.dims), None))
    if (columns := _fields(values)) is not None:
        labelled = (_dict_as_series(column) for column in columns.values())
        return next((rows for rows in map(row_labels, labelled) if rows is not None), None)
    return None


def require_same_rows(**given: Any) -> pd.Index | None:
    """Refuse arguments with a value for each row whose indexes differ. Gives their index, if any.

    An argument may be the `pd.Index` that something else was made from.
    """
    labels = {k: v if isinstance(v, pd.Index) else row_labels(v) for k, v in given.items()}
    indexes = [(name, index) for name, index in labels.items() if index is not None]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            first = indexes[0][0]
            raise InputError(
                f"{first} and {name} have different pandas indexes, so their rows may not "
                f"correspond. Align them with {name}.loc[{first}.index], or pass "
                f"{name}.to_numpy() to pair them by position."
            )
    return indexes[0][1] if indexes else None


def require_table_shape(array: Any, name: str) -> Any:
    """The same array, if it is (rows,) or (rows, columns)."""
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has shape {array.shape}. Make it (rows,) or (rows, columns).")
    return array


def decode_bytes(column: pd.Series) -> pd.Series:
    """The column itself, or its text if it holds bytes."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = column.cat.categories.to_series(name=column.name)
        text = decode_bytes(labels)
        return column if text is labels else column.cat.rename_categories(text.tolist())
    if column.dtype.kind not in "OS" or pd.api.types.infer_dtype(column) != "bytes":
        return column
    try:
        return column.astype(object).str.decode("utf-8")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{column.name!r} holds bytes that are not UTF-8, such as {error.object[:60]!r}. "
            "Decode them first, as with np.char.decode(labels, 'latin-1')."
        ) from None


def _column_numbers(frame: Any) -> tuple[str, ...]:
    """A frame's labels as sorted text, if they are 0, 1, 2, ... in whatever order."""
    if not isinstance(frame, pd.DataFrame) or frame.columns.inferred_type != "integer":
        return ()
    places = range(frame.shape[1])
    return tuple(map(str, places)) if sorted(frame.columns) == list(places) else ()


def _is_xarray(values: Any) -> bool:
    return hasattr(type(values), "dims") and hasattr(type(values), "coords")


def _from_data_array(array: Any, name: str) -> pd.DataFrame | pd.Series | None:
    """Its dimensions may come in any order, which only the names of columns would reveal."""
    if array.ndim < 2:
        return array.to_series() if array.ndim else None
    columns = array.indexes.get(array.dims[-1])
    if array.ndim > 2 or columns is None or columns.inferred_type != "string":
        raise InputError(
            f"{name} has the dimensions {listing(array.dims)}, which are not rows and then named "
            f"columns. Put them in order yourself, with {name}.transpose(...).to_numpy()."
        )
    return array.to_pandas()


def _fields(values: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, a named tuple, a dataclass or a structured array, by name."""
    if isinstance(values, Mapping):
        return None if hasattr(values, "toarray") else values  # SciPy has a sparse dict.
    if isinstance(values, tuple) and hasattr(values, "_fields"):
        return dict(zip(values._fields, values, strict=True))
    if isinstance(values, np.ndarray | np.void):
        return {name: values[name] for name in values.dtype.names} if values.dtype.names else None
    if dataclasses.is_dataclass(values) and not isinstance(values, type):
        return {field.name: getattr(values, field.name) for field in dataclasses.fields(values)}
    return None


def _dict_as_series(column: Any) -> Any:
    """`frame.to_dict()` keeps each column as a dict from the index."""
    return pd.Series(column) if isinstance(column, dict) else column


def _from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """A (rows,) array is a column, a (rows, k) array `x` is x_0, x_1, ..., and scalars a row."""
    if _is_xarray(columns) and len(columns.sizes) > 1:  # type: ignore[attr-defined]
        raise InputError("The Dataset has several dimensions. Pass .to_dataframe().reset_index().")
    given = {str(key): _dict_as_series(values) for key, values in columns.items()}
    index = require_same_rows(**given)
    parts: dict[Any, Any] = {}
    for key, values in zip(columns, given.values(), strict=True):
        named = as_pandas(values, key)
        parts[key] = as_plain_array(values, key) if named is None else named
    if all(part.ndim == 0 for part in parts.values()):
        parts = {key: part[None] for key, part in parts.items()}
    frames = []
    for key, part in parts.items():
        part = part.sort_index(axis=1) if _column_numbers(part) else part
        labels = column_names(part, key) or range(require_table_shape(part, key).shape[-1])
        names = [key] if part.ndim == 1 else [f"{key}_{label}" for label in labels]
        frame = pd.DataFrame(part, copy=False)
        frames.append(frame.set_axis(names, axis=1).reset_index(drop=True))
    if len({len(frame) for frame in frames}) > 1:
        lengths = ", ".join(f"{key} has {len(part)}" for key, part in parts.items())
        raise InputError(f"The arrays differ in length ({lengths}). Give each one value per row.")
    frame = pd.concat(frames, axis=1) if frames else pd.DataFrame()
    return frame if index is None else frame.set_axis(index)


def _is_record(row: Any) -> bool:
    return isinstance(row, pd.Series) or _is_xarray(row) or _fields(row) is not None


def _from_records(rows: Sequence[Any], name: str) -> pd.DataFrame | None:
    if _is_xarray(rows[0]) and not isinstance(rows[0], Mapping):
        rows = [as_pandas(row, name) for row in rows]
    records = [row.to_dict() if isinstance(row, pd.Series) else _fields(row) for row in rows]
    named = [record for record in records if record is not None]
    if not named:
        return None
    if len(named) < len(records):
        raise InputError(f"Only some rows of {name} name their values. Give them all alike.")
    return pd.DataFrame(
        [{k: None if v is np.ma.masked else v for k, v in r.items()} for r in named]
    )


def _unmasked(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    is_list = isinstance(values, list | tuple)
    try:
        if is_list and any(map(np.ma.isMaskedArray, values)):
            values = np.ma.stack(values)
        array = np.asanyarray(values)
    except ValueError:
        raise InputError(
            f"The rows of {name} differ in length. Give each the same columns."
        ) from None
    if not np.ma.is_masked(array):
        return np.asarray(array)
    gap = {"m": np.timedelta64("NaT"), "M": np.datetime64("NaT")}.get(array.dtype.kind, np.nan)
    data = np.ma.getdata(array)
    return np.where(
        np.ma.getmask(array), gap, data if data.dtype.kind in "iufmM" else data.astype("O")
    )
