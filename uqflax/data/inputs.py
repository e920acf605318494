"""A network's inputs: one array, or nested dicts of arrays, with a leading axis of rows.

Raw inputs, such as token ids and their mask, reach the network unscaled and with their dtypes.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import traverse_util

from uqflax.data.scaling import extremes, row_chunks
from uqflax.errors import InputError
from uqflax.tables.containers import as_array, column_names, require_same_rows, row_labels
from uqflax.tables.memory import concatenate, is_large, is_mapped
from uqflax.tables.names import few
from uqflax.tables.shares import ALL, Share, SharedArray, is_on_disk, map_shares, shared, together
from uqflax.tables.table import Table

MAX_DEPTH = 8  # of dicts within dicts
PART_ROWS, PART_VALUES = 1 << 16, 1 << 23  # the most of inputs on disk that are predicted at once

Inputs = Any  # a pytree, for which Python has no type
Keys = tuple[str, ...]  # the way to an array through the dicts; empty for a single array


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of raw inputs, as the fit was given it."""

    keys: Keys
    shape: tuple[int, ...]  # of one row
    dtype: str


def num_rows(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def take_rows(x: Inputs, rows: Any) -> Inputs:
    """`array[rows]` of each array. Many rows of a mapped array stay on disk."""

    def take(array: np.ndarray) -> np.ndarray:
        if not is_mapped(array) or np.ndim(rows) != 1:
            return array[rows]
        chosen = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else rows
        if not is_large(size := len(chosen) * array[:1].nbytes):
            return array[rows]
        return concatenate((array[chosen[p]] for p in row_chunks(len(chosen), array[0].size)), size)

    return jax.tree.map(take, x)


def map_parts(function: Callable, x: Table | Inputs, is_divided: bool = True) -> Iterator[Any]:
    """`function` of the rows of a table or of arrays, in parts that fit in memory: one, if all do.

    Hosts take the parts in turn if it `is_divided`, and each gets all the results.
    """
    if isinstance(x, Table):
        rows, size, values, take = len(x), x.part_rows, x.frame.size, x.take
    else:
        rows, take = num_rows(x), functools.partial(take_rows, x)
        values, size = sum(array.size for array in jax.tree.leaves(x)), rows
        if any(map(is_on_disk, jax.tree.leaves(x))):
            size = int(np.clip(PART_VALUES * rows // values, 1, PART_ROWS))
    with together():
        share = Share.of(8 * values) if is_divided else ALL
    size = min(share.each(lambda: size))
    for start in range(0, rows, size * share.hosts):
        first = start + size * share.host
        part = take(slice(first, first + size))
        work = functools.partial(function, part) if first < rows else lambda: None
        yield from share.each(work)[: -((start - rows) // size)]


def as_matrix(x: Inputs) -> np.ndarray:
    """(rows, values) all of each row's values side by side. One array is not copied."""
    flat = [array.reshape(len(array), -1) for array in jax.tree.leaves(x)]
    return flat[0] if len(flat) == 1 else np.hstack(flat)


def as_inputs(values: Any, name: str) -> Any:
    """`as_array`, which would have every host hold all of a shared array."""
    return values if isinstance(values, SharedArray) else as_array(values, name)


def is_tensor(x: Any) -> bool:
    """Images, sequences and memory-mapped rows never become a table."""
    return getattr(x, "ndim", 0) >= (2 if isinstance(x, np.memmap | SharedArray) else 3)


def first_matrix(x: Any) -> Any:
    """If `x` is a dict, its first array that has two axes or more and no column names, or None."""

    def is_matrix(values: Any) -> bool:
        if isinstance(values, list | tuple) and values:
            return isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0
        return getattr(values, "ndim", 0) > 1 and not hasattr(values, "to_numpy")

    return next((values for keys, values in _leaves(x) if keys and is_matrix(values)), None)


def read_tensor(x: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Images, sequences or mapped rows, of the row `shape` if one is given. Nothing is copied."""
    if shape is not None:
        _refuse_table(x, "x", shape)
    tensor = shared(as_inputs(x, "x"))
    is_numeric = tensor.dtype.kind in "biuf" and tensor.ndim > 0 and tensor.size > 0
    if not is_numeric or (tensor.dtype.kind == "f" and not np.isfinite(_range(tensor)).all()):
        raise InputError(
            "Images, sequences and mapped arrays must hold finite numbers, with no gaps."
        )
    tensor = tensor[..., None] if _is_grey_image(tensor) else tensor
    if shape is not None and tensor.shape[1:] != shape:
        raise InputError(f"x has shape {np.shape(x)}, but the model takes {_shape_text(shape)}.")
    return tensor


def describe_raw(x: Any) -> tuple[ArraySpec, ...]:
    """The keys, row shapes and dtypes of raw inputs, sorted by key as JAX sorts a dict."""
    specs = []
    for keys, values in _leaves(x):
        if not all(isinstance(key, str) for key in keys):
            raise InputError(f"{_name(keys)} has a key that is not a string. Give it a name.")
        array = _read_array(values, keys)
        # A single array has the same shape whether or not it is raw.
        lacks_axis = not keys and (array.ndim == 1 or _is_grey_image(array))
        shape = (*array.shape[1:], 1) if lacks_axis else array.shape[1:]
        specs.append(ArraySpec(tuple(map(str, keys)), shape, array.dtype.name))
    return tuple(sorted(specs, key=lambda spec: spec.keys))


def read_raw(x: Any, specs: Sequence[ArraySpec]) -> Inputs:
    """`x` as NumPy arrays that match the specs. An array is copied only to change its dtype."""
    given, wanted = dict(_leaves(x)), [spec.keys for spec in specs]
    takes = f"The model takes {few(wanted, text=_name)}."
    if (() in given) != (() in wanted):
        raise InputError(f"x {'is not' if () in given else 'cannot be'} a dict of arrays. {takes}")
    if missing := [keys for keys in wanted if keys not in given]:
        raise InputError(f"{_name(missing[0])} is missing. {takes}")
    if extra := [keys for keys in given if keys not in wanted]:
        raise InputError(f"{_name(extra[0])} was not given to the fit. {takes}")
    raw_row_labels(x)
    arrays = {spec.keys: _conform(given[spec.keys], spec) for spec in specs}
    for keys, array in arrays.items():
        if len(array) != (rows := len(arrays[wanted[0]])):
            raise InputError(
                f"{_name(keys)} has {len(array)} rows, but {_name(wanted[0])} has {rows}. "
                "Give each array one row per example."
            )
    return _nest(arrays)


def raw_row_labels(x: Any) -> pd.Index | None:
    """The index of any pandas series among raw inputs. They must all have the same."""
    return require_same_rows(**{_name(keys): row_labels(values) for keys, values in _leaves(x)})


def abstract_row(specs: Sequence[ArraySpec]) -> Inputs:
    """The shapes and dtypes of one row in JAX, which narrows 64-bit types unless told not to."""
    return _nest({s.keys: jax.ShapeDtypeStruct(s.shape, _jax_dtype(s.dtype)) for s in specs})


def _conform(values: Any, spec: ArraySpec) -> np.ndarray:
    name, dtype = _name(spec.keys), np.dtype(spec.dtype)
    _refuse_table(values, name, spec.shape)
    array = shared(_read_array(values, spec.keys))
    if not spec.keys and (*array.shape[1:], 1) == spec.shape:
        array = array[..., None]
    if array.shape[1:] != spec.shape:
        raise InputError(
            f"{name} has shape {array.shape}, but the model takes {_shape_text(spec.shape)}."
        )
    low, high = _range(array)
    if not np.isfinite([low, high]).all():
        axes = tuple(range(1, array.ndim))
        is_whole = map_shares(lambda a: np.isfinite(a.min(axes)) & np.isfinite(a.max(axes)), array)
        row = np.asarray(is_whole).argmin()
        raise InputError(f"{name} has a missing or infinite value in row {row + 1}. Fill it in.")
    if _is_float(array.dtype) and not _is_float(dtype):
        raise InputError(
            f"{name} holds {array.dtype}, but the model takes {dtype}. Convert it yourself."
        )
    # JAX would narrow an int64 that is too large without a word.
    narrowest = _jax_dtype(spec.dtype)
    least, greatest = _limits(narrowest)
    if low < least or high > greatest:
        raise InputError(
            f"{name} holds {low if low < least else high}, but the network gets it as {narrowest}, "
            f"which ranges from {least} to {greatest}. Renumber or rescale it."
        )
    return array if array.dtype == dtype else map_shares(lambda share: _cast(share, dtype), array)


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not is_mapped(array):
        return array.astype(dtype)
    chunks = (array[part].astype(dtype) for part in row_chunks(len(array), array[0].size))
    return concatenate(chunks, array.size * dtype.itemsize)


def _read_array(values: Any, keys: Keys) -> np.ndarray:
    array = as_inputs(values, name := _name(keys))
    if not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}. Give it a value or more for each row.")
    if array.dtype.kind not in "biu" and not _is_float(array.dtype):
        raise InputError(f"{name} must hold real numbers or booleans, with no gaps. Convert it.")
    return array


def _refuse_table(values: Any, name: str, shape: tuple[int, ...]) -> None:
    """A table's columns have names, which an array would lose."""
    if isinstance(values, Table) or column_names(values, name):
        raise InputError(
            f"{name} is a table, but the model takes an array of shape {_shape_text(shape)}."
        )


def _leaves(x: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """As `jax.tree.leaves_with_path`, but lists are arrays, and any mapping is a dict."""
    if not _is_dict(x) or not x:
        yield keys, x
    elif len(keys) == MAX_DEPTH:
        raise InputError(
            f"{_name(keys)} is nested past the limit of {MAX_DEPTH} dicts. Flatten it."
        )
    else:
        for key, values in x.items():
            yield from _leaves(values, (*keys, key))


def _nest(leaves: dict[Keys, Any]) -> Inputs:
    return leaves[()] if () in leaves else traverse_util.unflatten_dict(leaves)


def _is_dict(x: Any) -> bool:
    """xarray's data sets and SciPy's sparse matrices are mappings too."""
    return isinstance(x, Mapping) and not hasattr(x, "data_vars") and not hasattr(x, "toarray")


def _is_grey_image(array: np.ndarray) -> bool:
    return array.ndim == 3 and array.dtype == np.uint8


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)  # NumPy does not count bfloat16.


def _jax_dtype(name: str) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(name)))


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if _is_float(dtype):
        return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _range(array: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, or NaN if any is. It needs no memory for a mapped array."""
    with np.errstate(invalid="ignore"):
        low, high = extremes(array, (np.minimum, np.maximum), axis=None)
    return low.item(), high.item()


def _name(keys: Keys) -> str:
    return "x" + "".join(f"[{key!r}]" for key in keys)


def _shape_text(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['rows', *map(str, shape)])})" if shape else "(rows,)"


def padded(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """Repeat the last row up to `size` rows."""
    return array if array.shape[axis] == size else array.take(np.arange(size), axis, mode="clip")
