"""Observed targets and their errors, in any form that a user may give them."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.data.schema import Schema, are_names
from uqflax.errors import InputError
from uqflax.model.misfit import Observed
from uqflax.tables.containers import as_pandas
from uqflax.tables.names import find_columns, fold, in_order_of, listing, with_patterns
from uqflax.tables.reader import as_table
from uqflax.tables.roles import read_errors
from uqflax.tables.table import Table, as_row, encode_numbers

ENDINGS = "_err", "_error", "_sd", "_std", "_sigma", " sd"  # of a column of a target's errors


class Observations(NamedTuple):
    y: np.ndarray  # (observations, targets), NaN where not measured
    errors: np.ndarray  # likewise
    relative_error: float
    known: dict[str, np.ndarray]  # (observations,) codes, by feature
    labels: pd.Index | None  # of the rows

    def as_observed(self, y: np.ndarray, like: Any = slice(None)) -> Observed:
        """These values, with the errors and the gaps of some of the observations."""
        is_missing = np.isnan(self.y[like])
        errors = np.where(is_missing, np.inf, self.errors[like])
        return Observed(np.where(is_missing, 0, y), errors, np.full(y.shape, self.relative_error))


def read_observations(
    schema: Schema, observed: Any, errors: Any, relative: float | None, known: str | Sequence[str]
) -> Observations:
    """See `infer`."""
    is_array = not isinstance(observed, Table | str | os.PathLike | dict)
    if is_array and as_pandas(observed, "observed") is None and np.ndim(observed) < 2:
        observed = np.reshape(observed, (-1, 1) if len(schema.targets) == 1 else (1, -1))
    table = as_row(as_table(observed, schema.reading, "y"), schema.targets)
    y = schema.target_values(table)
    if (is_empty := np.isnan(y).all(axis=1)).any():
        raise InputError(f"No target has a value in {table.where(is_empty.argmax())}. Remove it.")
    if relative is not None and not (isinstance(relative, numbers.Real) and 0 <= relative < np.inf):
        raise InputError(f"relative_error must be a number of 0 or more, not {relative!r}.")
    sds = _errors(schema, table, errors, is_needed=relative is None)
    sds = sds[:, None] if sds.shape == (len(y),) and y.shape[1] == 1 else sds
    if sds.shape not in ((), y.shape[1:], (1, y.shape[1]), y.shape):
        raise InputError(f"errors has shape {sds.shape}, but the observations have {y.shape}.")
    sds = np.broadcast_to(sds, y.shape)
    for row, target in np.argwhere(~((sds >= 0) & (sds < np.inf) | np.isnan(y)))[:1]:
        raise InputError(
            f"The error of {schema.targets[target]!r} is {sds[row, target]} in {table.where(row)}. "
            "Make it 0 or more, or leave the value empty."
        )
    names = find_columns(
        [known] if isinstance(known, str) else known, [f.name for f in schema.features]
    )
    some = schema.replace(features=tuple(f for f in schema.features if f.name in names), unnamed=())
    codes = zip(some.features, some.codes(table).T if names else (), strict=True)
    return Observations(y, sds, relative or 0.0, {f.name: c for f, c in codes}, table.index)


def _errors(schema: Schema, table: Table, errors: Any, is_needed: bool) -> np.ndarray:
    if errors is not None and not are_names(errors):
        return read_errors(errors, table.index, schema.targets, schema.errors)
    if errors:
        given = [errors] if isinstance(errors, str) else errors
        names = with_patterns(given, table.names)
        names = in_order_of(schema.targets, names) if len(names) > len(given) else names
        if len(names) not in (1, len(schema.targets)):
            raise InputError(f"Name a column of errors for each of {listing(schema.targets)}.")
        sds = encode_numbers(table, find_columns(names, table.frame.columns))
        return np.broadcast_to(sds, (len(table), len(schema.targets)))
    columns = {fold(name): name for name in table.names}
    usual = ([target + ending for target in schema.targets] for ending in ENDINGS)
    for wanted in filter(None, (schema.errors, *usual)):
        if all(fold(name) in columns for name in wanted):
            return encode_numbers(table, [columns[fold(name)] for name in wanted])
    if is_needed:
        raise InputError(
            f"The observations need errors. Add columns like {schema.targets[0] + ENDINGS[0]!r}, "
            "or give errors or a relative_error. Errors of 0 make them exact."
        )
    return np.zeros(())
