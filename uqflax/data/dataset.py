"""Inputs and targets, however they were given, as arrays with their schema."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from uqflax.data.inputs import (
    ArraySpec,
    Inputs,
    abstract_row,
    as_inputs,
    describe_raw,
    first_matrix,
    is_tensor,
    num_rows,
    raw_row_labels,
    read_raw,
    read_tensor,
    take_rows,
)
from uqflax.data.outliers import Outliers, find_outliers, mark_real_outliers
from uqflax.data.repeats import hash_rows
from uqflax.data.schema import Schema, are_names, named_errors
from uqflax.data.targets import (
    ARGUMENT,
    EVERY,
    OutputShape,
    Targets,
    at_one_position,
    draw_labels,
    find_positions,
)
from uqflax.errors import InputError
from uqflax.tables.containers import as_pandas, require_same_rows, row_labels
from uqflax.tables.kinds import holds_numbers
from uqflax.tables.names import few, find_columns, listing, match
from uqflax.tables.reader import Reading, as_table
from uqflax.tables.roles import ASKED, GROUPED, Columns, mark_sentinels, read_errors
from uqflax.tables.shares import all_gather, is_shared, require_same, together
from uqflax.tables.table import Table, as_row, join, overlay, pair_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Every row that was given, in order, even those with no target."""

    schema: Schema
    table: Table  # the cells of the targets, and of the inputs if they are a table
    x: Inputs  # unscaled. For a table, (rows, inputs) float64 with NaN for gaps.
    # (rows, *positions, targets) float64, or one class index; NaN where missing or masked
    y: np.ndarray
    errors: np.ndarray | None  # (rows, targets) known measurement sds
    soft_labels: np.ndarray | None = None  # (rows, *positions, classes), from which y was drawn

    @staticmethod
    @together()
    def read(
        x: Any,
        y: Any = None,
        *,
        task: str | None = None,
        errors: Any = None,
        columns: Columns | None = None,
        reading: Reading | None = None,
        groups: Any = None,
        standardise: bool = True,
        own_network: bool = False,
        mask: Any = None,
        has_classes: bool | None = None,
        output_shape: OutputShape | None = None,
    ) -> "Dataset":
        """Read data to fit, and infer their schema. A `Dataset` is given back as it is.

        Args:
            y, errors, groups: Each a value for each row, or the names of columns of `x`.
            standardise: Without it, a single array of integers or booleans is raw.
            own_network: With it, a dict that has an array of two axes or more is raw.
            mask: (rows, *positions) True where a position counts.
            has_classes: Whether the likelihood is one of classes, if one was chosen.
            output_shape: That of the user's own network, which tells positions from targets.
        """
        if isinstance(x, Dataset):
            return x
        columns, reading = columns or Columns(), reading or Reading()
        columns = columns.replace(task=task or columns.task)
        standardise = standardise and not (output_shape and _are_tagged_ids(x, y, output_shape))
        raw = _raw_specs(x, y, columns, reading, standardise, own_network)
        arrays = read_raw(x, raw) if raw else read_tensor(x) if is_tensor(x) else None
        shape = getattr(arrays, "shape", ())[1:]
        if columns.task:
            has_classes = columns.task == "classification"
        if output_shape and arrays is not None:
            schema = Schema((), columns.target, shape=shape, raw=raw)
            if positions := find_positions(y, schema.input_spec, output_shape):
                given = Targets.read(y, positions, mask, arrays)
                schema = _with_targets(schema, given, has_classes, output_shape)
                return _encode_positions(schema, arrays, raw_row_labels(x), given, errors)
        _refuse_positions(y, mask)
        if arrays is None:
            table, columns = _add_targets(as_table(x, reading), y, groups, columns, reading)
        else:
            table = _targets_for(arrays, raw_row_labels(x), y, reading)
            columns = columns.replace(target=columns.target or _target_names(table, groups))
        table, columns = _add_errors(table, errors, columns)

        is_soft = has_classes and _are_numbers(table, columns.target)
        columns = columns.replace(task="regression") if is_soft else columns
        schema, table = _infer_schema(table, columns, reading, groups, has_features=arrays is None)
        is_flat = len(schema.targets) == 1 and (are_names(y) or np.ndim(y) < 2)
        schema = schema.with_soft_labels(table) if is_soft else schema
        return _encode(schema.replace(shape=shape, raw=raw, is_flat=is_flat), table, arrays)

    @staticmethod
    def read_like(
        schema: Schema, x: Any, y: Any = None, errors: Any = None, mask: Any = None
    ) -> "Dataset":
        """Read further data as a fit read its own. Without `y`, the targets are columns of `x`."""
        if isinstance(x, Dataset):
            return x
        if schema.positions:
            inputs, _ = schema.read_inputs(x)
            if mask is None and ARGUMENT in schema.masks and not np.ma.isMaskedArray(y):
                raise InputError(
                    "The fit was given a mask, and these rows have none. Pass mask=, or y as a "
                    "masked array. mask=True counts every position."
                )
            if mask is None and {ARGUMENT, EVERY} & set(schema.masks):
                mask = True  # The fit used no mask among the inputs.
            given = Targets.read(y, schema.positions, mask, inputs)
            return _encode_positions(schema, inputs, schema.row_index(x), given, errors)
        _refuse_positions(y, mask)
        if not schema.is_table:
            inputs, _ = schema.read_inputs(x)
            table = _targets_for(inputs, schema.row_index(x), y, schema.reading, schema.targets)
        else:
            inputs, _ = schema.read_inputs(table := schema.read_table(x))
            names_of_y = set(schema.targets), set(schema.classes or schema.targets)  # if soft
            if not are_names(y, len(table)):
                table = overlay(table, as_row(as_table(y, schema.reading, "y"), schema.targets))
            elif y is not None and set(np.atleast_1d(y)) not in names_of_y:
                raise InputError(f"y must name {listing(schema.targets)}, or hold the values.")
        if errors is not None:
            errors = named_errors(errors, table)
            table = overlay(table, _error_table(errors, table.index, schema.targets, schema.errors))
        return _encode(schema, table, inputs)

    def reread(self, schema: Schema) -> "Dataset":
        """The same cells under another schema, such as the one with which a saved run began."""
        table = self.table
        if not schema.is_table:
            return _encode(schema, table, schema.read_inputs(self.x)[0])
        if not self.schema.is_table:  # Formats 1 and 2 made tables of arrays that are raw today.
            table = join(as_table(self.x, schema.reading), table)
        return _encode(schema, table.with_missing(schema.reading.missing), None)

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def y_by_row(self) -> np.ndarray:
        """(rows, targets) `y`. Where rows have positions, one that counts stands for each row."""
        return at_one_position(self.y) if self.schema.positions else self.y

    @cached_property
    def usable(self) -> np.ndarray:
        """The indices of the rows that have all their targets, at one position or more."""
        return np.flatnonzero(~np.isnan(self.y_by_row).any(axis=1))

    @cached_property
    def varies(self) -> np.ndarray:
        """(targets,) False for one that is the same in all usable rows."""
        return np.ptp(self.y_by_row[self.usable], axis=0) > 0

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed, and which rows were left out."""
        lost = np.delete(self.table.lines, self.usable)
        if not len(lost):
            return self.table.notes
        places = f"{'line' if self.table.delimiter else 'row'} {few(lost)}"
        why = "no target" if len(self.schema.targets) == 1 else "a missing target"
        return (*self.table.notes, f"Left out {len(lost):,} row(s) with {why}: {places}.")

    @property
    def warnings(self) -> tuple[str, ...]:
        """The notes, and the columns that were left out unasked, of which a fit should warn."""
        unasked = ((name, why) for name, why in self.schema.left_out.items() if why not in ASKED)
        return (*self.notes, *(f"Left out {name!r}: {why}." for name, why in unasked))

    def inputs_of(self, rows: np.ndarray) -> Inputs:
        return take_rows(self.x, rows)

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """The targets of these rows as a `Predictive` takes them: numbers, or labels."""
        return self.schema.truth(self.y[rows])

    def sample_positions(self, rows: np.ndarray, most: int) -> tuple[np.ndarray | None, np.ndarray]:
        """Up to `most` of these rows' unmasked positions, at random.

        Gives their sorted places among all the rows' positions, and their (places, targets) `y`;
        or None and the rows' `y`, if rows have no positions.
        """
        if not self.schema.positions:
            return None, self.y[rows]
        y = self.y[rows].reshape(-1, self.y.shape[-1])
        places = np.flatnonzero(~np.isnan(y[:, 0]))
        if len(places) > most:
            places = np.sort(np.random.default_rng(0).choice(places, most, replace=False))
        return places, y[places]

    def sum_by_row(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(..., all positions of these rows) -> (..., rows) sums over those that are unmasked."""
        counts = ~np.isnan(self.y[rows, ..., 0]).reshape(len(rows), -1)
        return values.reshape(*values.shape[:-1], *counts.shape).sum(axis=-1, where=counts)

    def log_prob(self, p: Any, rows: np.ndarray) -> np.ndarray:
        """(rows,) that of all of each row's targets, under a `Predictive` for these rows."""
        return self.sum_by_row(p.joint_log_prob(self.truth(rows)).ravel(), rows)

    def errors_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.errors is None else self.errors[rows]

    @cached_property
    def outliers(self) -> Outliers | None:
        """The few cells of `x` that lie far from all the others in their column.

        Raw inputs have none, since a token id is no magnitude and nothing scales it.
        """
        found = None if self.schema.is_raw else find_outliers(self.x)
        return found and mark_real_outliers(found, self.x, self.y_by_row, bool(self.schema.classes))

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """(rows,) uint64, equal for rows with equal inputs."""
        hashes, *others = map(hash_rows, jax.tree.leaves(self.x))
        for other in others:  # Hashed again, so that two arrays cannot swap or cancel.
            hashes = pd.util.hash_array(hashes) + other
        return hashes

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """(rows,) uint64, equal for rows with equal inputs and targets."""
        y = self.y if self.soft_labels is None else self.soft_labels
        return self.input_hashes ^ hash_rows(y) * np.uint64(3)

    @property
    def fingerprint(self) -> str:
        """A digest of every value, in order."""
        errors = b"" if self.errors is None else self.errors.tobytes()
        return hashlib.sha256(self.row_hashes.tobytes() + errors).hexdigest()


def _raw_specs(
    x: Any, y: Any, columns: Columns, reading: Reading, standardise: bool, own_network: bool
) -> tuple[ArraySpec, ...]:
    """The arrays of `x` if it is raw. If any argument names its columns, it is a table."""
    if own_network and (matrix := first_matrix(x)) is not None:
        return () if are_names(y, len(matrix)) else describe_raw(x)
    if standardise or isinstance(x, Table | str | os.PathLike) or as_pandas(x, "x") is not None:
        return ()
    array = as_inputs(x, "x")
    if array.dtype.kind not in "biu" or not array.ndim:
        return ()
    has_roles = columns.features or columns.drop or columns.categorical or reading.missing
    is_table = not is_tensor(x) and (has_roles or are_names(y, len(array)))
    return () if is_table else describe_raw(array)


def _are_tagged_ids(x: Any, y: Any, output_shape: OutputShape) -> bool:
    """Whether a matrix of integers is no table, since the network predicts a target for each."""
    is_integer = getattr(getattr(x, "dtype", None), "kind", "") in ("i", "u")
    if not (is_integer and x.ndim == 2 and getattr(y, "shape", ())[:2] == x.shape):
        return False
    return bool(find_positions(y, abstract_row(describe_raw(x)), output_shape))


def _add_targets(
    table: Table, y: Any, groups: Any, columns: Columns, reading: Reading
) -> tuple[Table, Columns]:
    if are_names(y, len(table)):
        return table, columns.replace(target=y or columns.target)
    targets = as_table(y, reading, prefix="y")
    names = columns.target or _target_names(targets, groups)
    return join(table, targets), columns.replace(target=names)


def _targets_for(
    x: Inputs, index: pd.Index | None, y: Any, reading: Reading, names: Sequence[str] = ()
) -> Table:
    """`y` as a table, for inputs that are none. `index` labels the rows of those."""
    if y is None or isinstance(y, str):
        raise InputError("Give the targets as y.")
    table = as_row(as_table(y, reading, prefix="y"), names)
    return table.replace(index=pair_rows(num_rows(x), index, table))


def _target_names(targets: Table, groups: Any) -> tuple[str, ...]:
    grouping = match(groups, targets.names) if isinstance(groups, str) else None
    return tuple(name for name in targets.names if name != grouping)


def _add_errors(table: Table, errors: Any, columns: Columns) -> tuple[Table, Columns]:
    if are_names(errors, len(table)):
        return table, columns.replace(errors=errors or columns.errors)
    names = tuple(f"{name} sd" for name in columns.target)
    sds = _error_table(errors, table.index, columns.target, names)
    return join(table, sds), columns.replace(errors=names)


def _error_table(
    errors: Any, index: pd.Index | None, targets: Sequence[str], names: Sequence[str]
) -> Table:
    """`errors` as a table with the columns `names`, one for each target."""
    sds = read_errors(errors, index, targets, names)
    if sds.ndim not in (1, 2) or sds[:1].size != len(names):
        raise InputError(
            f"errors has shape {sds.shape}, but the fit takes {len(names)} for each row."
        )
    return as_table(dict(zip(names, sds.reshape(len(sds), -1).T, strict=True)))


def _infer_schema(
    table: Table, columns: Columns, reading: Reading, groups: Any, has_features: bool
) -> tuple[Schema, Table]:
    """The schema, and the table with any sentinels that were found in it marked as missing."""
    grouping = None
    if isinstance(groups, str):
        (grouping,) = find_columns([groups], table.names)
        if grouping not in find_columns(columns.drop, table.names):
            columns = columns.replace(drop=(*columns.drop, grouping))
    else:
        require_same_rows(x=table.index, groups=row_labels(groups))
    schema = Schema.infer(table, columns, has_features)
    if not reading.missing and (marked := mark_sentinels(table, schema.numeric_names)) is not table:
        table, reading = marked, reading.replace(missing=marked.notation.missing)
        schema = Schema.infer(table, columns, has_features)
    left_out = {name: GROUPED if name == grouping else why for name, why in schema.left_out.items()}
    return schema.replace(left_out=left_out, reading=reading), table


def _encode(schema: Schema, table: Table, x: Inputs | None) -> Dataset:
    """Read the targets from the table, and the inputs too if `x` is None."""
    errors = schema.error_values(table)
    x = schema.read_inputs(table)[0] if x is None else x
    soft = schema.soft_labels(table)
    y, soft = (schema.target_values(table), None) if soft is None else draw_labels(soft)
    return _with_some_target(Dataset(schema, table, x, y, errors, soft))


def _are_numbers(table: Table, targets: Sequence[str]) -> bool:
    """Whether there are several targets, and all hold numbers."""
    names = find_columns(targets, table.names)
    return len(names) > 1 and all(holds_numbers(table, name) for name in names)


def _refuse_positions(y: Any, mask: Any) -> None:
    if mask is not None or getattr(y, "ndim", 0) > 2:
        given = f"y of shape {y.shape}" if mask is None else "mask"
        raise InputError(
            f"A {given} is for a target at each token or pixel. That takes x as images, sequences "
            "or a dict of arrays, and a network of your own that returns (rows, *positions, "
            "outputs). Otherwise make y (rows,) or (rows, targets), with NaN for a missing value."
        )


def _with_targets(
    schema: Schema, given: Targets, has_classes: bool | None, output_shape: OutputShape
) -> Schema:
    """The schema of some inputs, with what their positions' targets turn out to be."""
    classes, columns = None, given.values.shape[-1]
    if given.look_like_classes() if has_classes is None else has_classes:
        first, second = (output_shape(schema.input_spec, count)[-1] for count in (2, 3))
        classes = given.without_ignored_labels().find_classes(first if first == second else None)
    (name, *_), is_single = schema.targets or ("y",), classes or columns == 1
    names = (name,) if is_single else tuple(f"{name}{t}" for t in range(columns))
    return schema.replace(
        targets=schema.targets if len(schema.targets) == len(names) else names,
        classes=classes,
        positions=given.counts.shape[1:],
        is_flat=bool(is_single) and not given.has_last_axis,
    )


def _encode_positions(
    schema: Schema, x: Inputs, index: pd.Index | None, given: Targets, errors: Any
) -> Dataset:
    if errors is not None:
        raise InputError("Known errors go with one target for each row, not with positions.")
    given, soft = given.without_ignored_labels(schema.classes) if schema.classes else given, None
    if not schema.classes:
        y = given.numbers(len(schema.targets))
    elif given.values.shape[-1] == 1:
        y = given.indices(schema.classes)
    else:
        y, soft = draw_labels(given.numbers(len(schema.classes)))
    table = _targets_for(x, index, np.zeros(len(y)), schema.reading)  # It only numbers the rows.
    table = table.replace(notes=tuple(given.notes(x)))
    return _with_some_target(Dataset(schema.replace(masks=given.masks), table, x, y, None, soft))


def _with_some_target(data: Dataset) -> Dataset:
    if is_shared(data.x):
        require_same(all_gather(zlib.crc32(data.y.tobytes())))
    if not len(data.usable):
        raise InputError(f"No row has a value for all of {listing(data.schema.targets)}.")
    return data
