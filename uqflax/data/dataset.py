"""Inputs and targets, however they were given, as arrays with their schema."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from uqflax.data.arrays import as_array, column_names, names_columns, require_same_rows, row_labels
from uqflax.data.encoding import encode_numbers
from uqflax.data.measurement import sd_table, sds_of
from uqflax.data.names import few, find_columns, listing, match
from uqflax.data.reading import Reading
from uqflax.data.regimes import with_regimes
from uqflax.data.roles import ASKED, GROUPED, Columns
from uqflax.data.scaling import row_chunks
from uqflax.data.schema import Schema
from uqflax.data.sentinels import find_sentinels
from uqflax.data.table import Table, as_row, as_table, join
from uqflax.data.wild import Wild
from uqflax.errors import InputError, warn


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Every row that was given, in order, even those with no target."""

    schema: Schema
    reading: Reading  # with any sentinels that were found
    table: Table
    x: np.ndarray  # (rows, inputs) float64 with NaN for gaps, or (rows, *schema.shape)
    y: np.ndarray  # (rows, targets) float64, or (rows, 1) class indices; NaN where missing
    errors: np.ndarray | None  # (rows, targets)
    is_flat: bool  # y was (rows,)

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        task: str | None,
        errors: Any,
        columns: Columns | None,
        reading: Reading | None,
        groups: Any = None,
    ) -> "Dataset":
        """`infer` for `fit` and the studies, which warns of what it leaves out unasked.

        A `Dataset` passes as it is, since whoever read it has said all that.
        """
        if isinstance(x, Dataset):
            return x
        columns = columns or Columns()
        columns = columns.replace(task=task or columns.task)
        data = cls.infer(x, y, columns, reading or Reading(), errors, groups)
        unasked = [pair for pair in data.schema.left_out.items() if pair[1] not in ASKED]
        warn([*data.notes, *(f"Left out {name!r}: {why}." for name, why in unasked)], stacklevel=3)
        return data

    @classmethod
    def infer(
        cls,
        x: Any,
        y: Any,
        columns: Columns,
        reading: Reading,
        errors: Any = None,
        groups: Any = None,
    ) -> Self:
        """Read data to fit. `y`, `errors` and `groups` are arrays, or names of columns of `x`."""
        table, tensor, columns = _gather(x, y, errors, groups, columns, reading)
        if is_column := isinstance(groups, str):
            (groups,) = find_columns([groups], table.names)
            if groups not in find_columns(columns.drop, table.names):
                columns = columns.replace(drop=(*columns.drop, groups))
        else:
            require_same_rows(x=table.index, groups=row_labels(groups))
        schema = Schema.infer(table, columns)
        if not reading.missing and (found := find_sentinels(table, _written(schema, table))):
            reading = reading.replace(missing=tuple(found))
            notes = tuple(
                f"Took {value} to mean missing, as in {listing(names, 3)}. "
                "If it is a real value, pass --missing=NA."
                for value, names in found.items()
            )
            notation = dataclasses.replace(table.notation, missing=reading.missing)
            table = dataclasses.replace(table, notation=notation, notes=table.notes + notes)
            schema = Schema.infer(table, columns)
        if is_column and groups in schema.left_out:
            schema.left_out[groups] = GROUPED
        if tensor is not None:
            schema = dataclasses.replace(schema, features=(), unnamed=(), shape=tensor.shape[1:])
        is_flat = len(schema.targets) == 1 and (_are_names(y) or np.ndim(y) < 2)
        return cls._encode(schema, reading, table, table if tensor is None else tensor, is_flat)

    @classmethod
    def following(
        cls, schema: Schema, reading: Reading, x: Any, y: Any = None, errors: Any = None
    ) -> "Dataset":
        """Read further data as a fit read its own. Without `y`, the targets are columns of `x`."""
        if isinstance(x, Dataset):
            return x
        if schema.shape and y is None:
            raise InputError("Give the targets as y.")
        x = x if schema.shape else schema.rows_of(as_table(x, reading))
        if y is not None and not schema.shape and _are_names(y, x):
            if set(np.atleast_1d(y)) != set(schema.targets):
                raise InputError(f"y must name {listing(schema.targets)}, or hold the values.")
            y = None
        table = x if y is None else as_row(as_table(y, reading, prefix="y"), schema.targets)
        if len(x) != len(table):
            raise InputError(
                f"x has {len(x)} rows but y has {len(table)}. Give one target per row."
            )
        if y is not None and not schema.shape:
            table = _overlay(x, table)
        if errors is not None:
            errors = _named_errors(errors, table)
            table = _overlay(table, sd_table(errors, table.index, schema.targets, schema.errors))
        return cls._encode(schema, reading, table, x, len(schema.targets) == 1)

    def in_order_of(self, classes: Sequence[Any]) -> Self:
        """The same data with the same classes in another order, as a saved run may have them."""
        schema = dataclasses.replace(self.schema, classes=tuple(classes), numbered=False)
        return dataclasses.replace(self, schema=schema, y=schema.target_values(self.table))

    @classmethod
    def _encode(cls, schema: Schema, reading: Reading, table: Table, x: Any, flat: bool) -> Self:
        errors = schema.error_values(table) if schema.errors else None
        data = cls(
            schema, reading, table, inputs(schema, x), schema.target_values(table), errors, flat
        )
        if not len(data.usable):
            raise InputError(f"No row has a value for all of {listing(schema.targets)}.")
        return data

    @cached_property
    def usable(self) -> np.ndarray:
        """The indices of the rows that have all their targets."""
        return np.flatnonzero(~np.isnan(self.y).any(axis=1))

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed, and which rows were left out."""
        lost = np.delete(self.table.lines, self.usable)
        if not len(lost):
            return self.table.notes
        places = f"{'line' if self.table.delimiter else 'row'} {few(lost)}"
        return (*self.table.notes, f"Left out {len(lost):,} row(s) with no target: {places}.")

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """The targets of these rows as a `Predictive` takes them: numbers, or labels."""
        return self.schema.truth(self.y[rows])

    def errors_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.errors is None else self.errors[rows]

    @cached_property
    def wild(self) -> Wild | None:
        """The few cells of `x` that lie far from all the others in their column."""
        wild = Wild.find(self.x)
        return wild and with_regimes(wild, self.x, self.y, bool(self.schema.classes))

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """(rows,) uint64, equal for rows with equal inputs."""
        return hash_rows(self.x)

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """(rows,) uint64, equal for rows with equal inputs and targets."""
        return self.input_hashes ^ hash_rows(self.y) * np.uint64(3)

    @property
    def fingerprint(self) -> str:
        """A digest of every value, in order."""
        errors = b"" if self.errors is None else self.errors.tobytes()
        return hashlib.sha256(self.row_hashes.tobytes() + errors).hexdigest()


def inputs(schema: Schema, x: Any) -> np.ndarray:
    """A `Table`, or an array of images or sequences, as the network's unscaled inputs."""
    if not schema.shape:
        return schema.expand(schema.codes(x))
    wanted = ", ".join(map(str, schema.shape))
    if isinstance(x, Table) or column_names(x, "x"):
        raise InputError(f"x is a table, but the model takes an array of shape (rows, {wanted}).")
    tensor = _as_tensor(as_array(x, "x"))
    if tensor.shape[1:] != schema.shape:
        raise InputError(f"x has shape {np.shape(x)}, but the model takes (rows, {wanted}).")
    return tensor


def inputs_with_errors(
    schema: Schema, reading: Reading, x: Any, errors: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """`x` in any form as the network's unscaled inputs, and the known sds that go with it."""
    table = None if schema.shape else schema.rows_of(as_table(x, reading))
    if errors is not None:
        index = None if table is None else table.index
        errors = sds_of(_named_errors(errors, table), index, schema.targets, schema.errors)
    return inputs(schema, x if table is None else table), errors


def index_of(schema: Schema, x: Any) -> pd.Index | None:
    """The labels of the rows of `x`, if it has any. Those of one row are its features' names."""
    index = x.index if isinstance(x, Table) else row_labels(x)
    is_row = index is not None and names_columns(index, [f.name for f in schema.features])
    return None if is_row else index


def _named_errors(errors: Any, table: Table | None) -> Any:
    """`errors` itself, or the columns of the table that it names, one for each target in turn."""
    if table is None or not _are_names(errors) or not errors:
        return errors
    names = [errors] if isinstance(errors, str) else errors
    return encode_numbers(table, find_columns(names, table.names))


def _overlay(x: Table, y: Table) -> Table:
    """Side by side, with the columns of `y` in place of any that `x` also has."""
    others = x.frame.drop(columns=list(y.names), errors="ignore")
    return join(dataclasses.replace(x, frame=others), y)


def _is_tensor(x: Any) -> bool:
    """Images, sequences and memory-mapped rows are used as they are, and never become a table."""
    return getattr(x, "ndim", 0) >= (2 if isinstance(x, np.memmap) else 3)


def _as_tensor(x: np.ndarray) -> np.ndarray:
    """Grey uint8 images gain a channel axis."""
    is_usable = x.dtype.kind in "biuf" and x.ndim > 0 and x.size > 0
    if is_usable and x.dtype.kind == "f":
        is_usable = all(np.isfinite(x[part]).all() for part in row_chunks(len(x), x[0].size))
    if not is_usable:
        raise InputError(
            "Images, sequences and mapped arrays must hold finite numbers, with no gaps."
        )
    return x[..., None] if x.ndim == 3 and x.dtype == np.uint8 else x


def _gather(x: Any, y: Any, errors: Any, groups: Any, columns: Columns, reading: Reading) -> tuple:
    """One table with all the columns; x apart, if it is a tensor; and the columns' roles."""
    tensor = _as_tensor(as_array(x, "x")) if _is_tensor(x) else None
    table = as_table(x if tensor is None else np.zeros(len(tensor)), reading)
    if _are_names(y, table):
        columns = columns.replace(target=y or columns.target)
    else:
        targets = as_table(y, reading, prefix="y")
        grouping = match(groups, targets.names) if isinstance(groups, str) else None
        names = tuple(name for name in targets.names if name != grouping)
        table, columns = join(table, targets), columns.replace(target=columns.target or names)
    if not _are_names(errors, table):
        names = tuple(f"{name} sd" for name in columns.target)
        table, errors = join(table, sd_table(errors, table.index, columns.target, names)), names
    return table, tensor, columns.replace(errors=errors or columns.errors)


def _are_names(given: Any, table: Table | None = None) -> bool:
    """Whether this is None, a name or a list of names; a list with one for each row is labels."""
    if type(given) in (list, tuple) and (table is None or len(given) != len(table)):
        return all(isinstance(item, str) for item in given)
    return given is None or isinstance(given, str)


def _written(schema: Schema, table: Table) -> list[str]:
    """The numeric columns that were text. Typed data can say NaN, and is taken as it is."""
    names = [feature.name for feature in schema.features if feature.categories is None]
    names += schema.targets if schema.classes is None else ()
    written = set(table.written)
    return [name for name in names if name in written]


def hash_rows(values: np.ndarray) -> np.ndarray:
    """(rows,) uint64, equal for equal rows."""
    width = values[0].size
    odd = np.cumprod(np.full(width, 0x9E3779B97F4A7C15, np.uint64))
    hashes = np.empty(len(values), np.uint64)
    for part in row_chunks(len(values), width):
        plain = np.nan_to_num(values[part].reshape(-1, width).astype(float), nan=np.inf) + 0.0
        bits = plain.view(np.uint64)
        mixed = (bits ^ (bits >> 32)) * odd
        hashes[part] = ((mixed ^ (mixed >> 29)) * odd).sum(axis=1)
    return hashes
