"""What a model takes and predicts, and how any later data become the same arrays."""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from uqflax.data.inputs import (
    ArraySpec,
    Inputs,
    abstract_row,
    raw_row_labels,
    read_raw,
    read_tensor,
)
from uqflax.data.scaling import Array
from uqflax.errors import InputError
from uqflax.tables.containers import names_columns, row_labels
from uqflax.tables.names import find_columns, fold, listing, match
from uqflax.tables.reader import GUESS, Reading, as_table
from uqflax.tables.roles import (
    Columns,
    Feature,
    choose_features,
    describe_features,
    find_classes,
    has_ordered_classes,
    read_errors,
    resolve_columns,
)
from uqflax.tables.table import Table, as_row, encode_labels, encode_numbers


class _Input(NamedTuple):
    """One column of what the network gets from a table."""

    name: str
    feature: int  # the index of the feature that it comes from
    category: int = -1  # the category that it indicates, if any
    is_gap: bool = False  # whether it indicates a missing value


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a fit learned about its inputs and targets.

    The inputs are a table, which has `features`; one array of images or sequences, which has a
    `shape`; or `raw` arrays, which are not scaled.
    """

    features: tuple[Feature, ...]  # in the user's order
    targets: tuple[str, ...]
    classes: tuple | None = None  # in the order of the outputs; None for regression
    errors: tuple[str, ...] = ()  # the columns of known measurement sds
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # column -> why
    unnamed: tuple[str, ...] = ()  # the input columns, if they came without names
    shape: tuple[int, ...] = ()  # of one row, if the inputs are one array and no table
    numbered: bool = False  # The classes came with their order, so 0, 1, 2, ... also name them.
    raw: tuple[ArraySpec, ...] = ()
    positions: tuple[int, ...] = ()  # as (steps,) or (height, width), if each has its own targets
    masks: tuple[str, ...] = ()  # what kept some of those from counting, such as "x['mask']"
    reading: Reading = GUESS  # with any sentinels that the fit found
    is_flat: bool = False  # y was (rows,), so predictions are too.

    @classmethod
    def infer(cls, table: Table, columns: Columns, has_features: bool = True) -> Self:
        """Choose the features of a table, if it has any, and learn its categories and classes."""
        columns = resolve_columns(columns, table)
        names, left_out = choose_features(table, columns, required=has_features)
        features = describe_features(table, names, columns.categorical) if has_features else ()
        classes = find_classes(table, columns)
        numbered = classes is not None and has_ordered_classes(table, columns.target[0])
        unnamed = _unnamed(table, "x")
        return cls(
            features, columns.target, classes, columns.errors, left_out, unnamed, numbered=numbered
        )

    @classmethod
    def from_json(
        cls, saved: dict[str, Any], reading: Reading = GUESS, is_flat: bool = False
    ) -> Self:
        parts = {
            "features": [Feature(**_with_tuples(feature)) for feature in saved["features"]],
            "raw": [ArraySpec(**_with_tuples(spec)) for spec in saved.get("raw", ())],
        }
        return cls(**_with_tuples(saved | parts), reading=reading, is_flat=is_flat)

    def to_json(self) -> dict[str, Any]:
        """All but `reading` and `is_flat`, which do not tell one run from another."""
        saved = dataclasses.asdict(self)
        # Formats 1 and 2 lack these keys, and their runs resume only if this is equal.
        unused = [name for name in ("numbered", "raw", "positions", "masks") if not saved[name]]
        return {k: v for k, v in saved.items() if k not in ("reading", "is_flat", *unused)}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def is_table(self) -> bool:
        return bool(self.features)

    @property
    def is_raw(self) -> bool:
        """Whether the inputs reach the network unscaled, with their dtypes."""
        return bool(self.raw)

    @property
    def is_image(self) -> bool:
        """Whether a row is one array of (height, width, channels)."""
        return len(self.shape) == 3

    @property
    def input_spec(self) -> Inputs:
        """A `jax.ShapeDtypeStruct` for each array of one row, as the network gets it."""
        if self.is_raw:
            return abstract_row(self.raw)
        return jax.ShapeDtypeStruct(self.shape or (len(self.input_names),), np.float32)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each of a table's inputs, such as "mass", "sex=male" or "sex missing"."""
        return tuple(item.name for item in self._inputs())

    @property
    def column_names(self) -> tuple[str, ...]:
        """A name for each column that is scaled: an input of a table, or a channel of an array."""
        if not self.shape:
            return self.input_names
        kind = "channel" if len(self.shape) > 1 else "column"
        return tuple(f"{kind} {i}" for i in range(self.shape[-1]))

    @property
    def numeric_names(self) -> list[str]:
        """The features and targets that hold numbers."""
        names = [feature.name for feature in self.features if feature.categories is None]
        return names if self.classes else [*names, *self.targets]

    @property
    def indicators(self) -> np.ndarray:
        """(inputs,) True for each of a table's inputs that is 0 or 1."""
        return np.array([item.category >= 0 or item.is_gap for item in self._inputs()])

    @property
    def input_features(self) -> np.ndarray:
        """(inputs,) the index of the feature that each of a table's inputs comes from."""
        return np.array([item.feature for item in self._inputs()])

    def refuse_positions(self, what: str) -> None:
        if self.positions:
            raise InputError(
                f"{what} takes one prediction for each row, and these have positions "
                f"{self.positions}."
            )

    def read_inputs(self, x: Any, errors: Any = None) -> tuple[Inputs, np.ndarray | None]:
        """`x` in any form as the network's unscaled inputs, and the known sds that go with it.

        `errors` are the sds themselves, or the names of their columns in a table.
        """
        if self.is_table:
            x = self.read_table(x)
            inputs, errors = (
                x.encoded(lambda part: self.expand(self.codes(part))),
                named_errors(errors, x),
            )
        else:
            inputs = read_raw(x, self.raw) if self.is_raw else read_tensor(x, self.shape)
        if errors is None:
            return inputs, None
        return inputs, read_errors(errors, self.row_index(x), self.targets, self.errors)

    def read_table(self, x: Any) -> Table:
        """`x` as a table, which has one row if `x` is a series whose index names the features."""
        return as_row(as_table(x, self.reading), self._feature_names)

    def row_index(self, x: Any) -> pd.Index | None:
        """The labels of the rows of `x`, if it has any."""
        if self.is_raw:
            return raw_row_labels(x)
        index = x.index if isinstance(x, Table) else row_labels(x)
        is_one_row = index is not None and names_columns(index, self._feature_names)
        return None if is_one_row else index

    def codes(self, table: Table) -> np.ndarray:
        """(rows, features) float64: numbers, or a category's index; NaN where missing.

        The result may be a read-only view of the table.
        """
        names = self._feature_columns(table := self.read_table(table))
        if all(feature.categories is None for feature in self.features):
            codes = encode_numbers(table, names)
        else:
            pairs = zip(names, self.features, strict=True)
            codes = np.column_stack([_encode(table, name, f.categories) for name, f in pairs])
        if (missing := np.isnan(codes)).any():
            for name, feature, rows in zip(names, self.features, missing.T, strict=True):
                if not feature.has_missing and rows.any():
                    problem = "the fit saw no missing value here. Fill it in, or remove the row."
                    raise table.cell_error(name, rows, problem)
        return codes

    def expand(self, codes: Array, xp: ModuleType = np) -> Array:
        """(..., features) codes -> (..., inputs): numbers and one-hot categories, then a 0/1
        indicator for each feature that has missing values. Traceable with `xp=jax.numpy`."""
        if codes.shape[-1:] != (len(self.features),):
            raise InputError(
                f"Inputs have shape {codes.shape}. Make it (..., {len(self.features)})."
            )
        if self.input_names == self._feature_names:
            return codes
        _, feature, category, is_gap = map(np.array, zip(*self._inputs(), strict=True))
        inputs = xp.take(codes, feature, axis=-1)
        if not self.indicators.any():
            return inputs
        return xp.where(
            self.indicators, xp.where(is_gap, xp.isnan(inputs), inputs == category), inputs
        )

    def contract(self, inputs: np.ndarray) -> np.ndarray:
        """The inverse of `expand`, for (rows, inputs)."""
        codes = np.full((len(inputs), len(self.features)), np.nan)
        for item, values in zip(self._inputs(), inputs.T, strict=True):
            if item.is_gap or item.category >= 0:
                codes[values > 0.5, item.feature] = np.nan if item.is_gap else item.category
            else:
                codes[:, item.feature] = values
        return codes

    def frame(self, inputs: np.ndarray) -> pd.DataFrame:
        """(rows, inputs) back as the features: numbers and labels, with NaN for gaps."""
        places: list[list[int]] = [[] for _ in self.features]
        for place, item in enumerate(self._inputs()):
            places[item.feature] += [] if item.is_gap else [place]
        columns = {}
        for feature, indices in zip(self.features, places, strict=True):
            values = inputs[:, indices[0] : indices[-1] + 1]
            columns[feature.name] = values[:, 0]
            if feature.categories:
                index = np.where(values.any(axis=1), values.argmax(axis=1), -1)
                columns[feature.name] = np.array([*feature.categories, np.nan], object)[index]
        return pd.DataFrame(columns, copy=False)

    def truth(self, y: np.ndarray) -> np.ndarray:
        """`Dataset.y` as a `Predictive` takes it: numbers, or labels with no last axis."""
        if self.classes is None:
            return y
        if y.ndim == 2:
            return np.asarray(self.classes)[y[:, 0].astype(int)]
        labels = np.asarray(self.classes)[np.nan_to_num(y[..., 0]).astype(int)]
        return np.ma.masked_array(labels, np.isnan(y[..., 0]))

    def with_soft_labels(self, table: Table) -> Self:
        """This schema with its targets, which are columns of that table, as classes."""
        classes = range(len(self.targets)) if _unnamed(table, "y") else self.targets
        name = "label"
        while match(name, table.names):
            name += "_"
        return self.replace(targets=(name,), classes=tuple(classes), numbered=True)

    def soft_labels(self, table: Table) -> np.ndarray | None:
        """(rows, classes) if the table has no labels, but a column for each class."""
        if self.classes is None:
            return None
        if unnamed := _unnamed(table, "y"):
            return encode_numbers(table, unnamed) if len(unnamed) == len(self.classes) else None
        names = tuple(map(str, self.classes))
        if match(self.targets[0], table.names) or not all(match(n, table.names) for n in names):
            return None
        return encode_numbers(table, self._by_name(table, names))

    def target_values(self, table: Table) -> np.ndarray:
        """(rows, targets) float64: numbers, or a class's index; NaN where missing."""
        if unnamed := _unnamed(table, "y"):
            names = _by_position(table, unnamed, self.targets, "y")
        else:
            names = self._by_name(table, self.targets)
        if self.classes is None:
            return encode_numbers(table, names)
        labels = [str(label) for label in self.classes]
        return encode_labels(table, names[0], labels, self.numbered)[:, None]

    def error_values(self, table: Table) -> np.ndarray | None:
        """(rows, targets) known sds, NaN only where the target is too; None if the fit had none."""
        if not self.errors:
            return None
        return self._errors(table, needed=~np.isnan(self.target_values(table)))

    def errors_if_given(self, table: Table) -> np.ndarray | None:
        """(rows, targets) known sds, or None if the table has none of their columns."""
        if not any(match(name, table.names) for name in self.errors):
            return None
        return self._errors(table, needed=True)

    def _errors(self, table: Table, needed: np.ndarray | bool) -> np.ndarray:
        names = self._by_name(table, self.errors)
        sds = encode_numbers(table, names)
        for name, rows in zip(names, (~(sds >= 0) & needed).T, strict=True):
            if rows.any():
                problem = "a measurement sd must be 0 or more. Correct it, or remove the row."
                raise table.cell_error(name, rows, problem)
        return sds

    @property
    def _feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    def _inputs(self) -> list[_Input]:
        features = list(enumerate(self.features))
        # Sorted, so that neither a file's column order nor its case changes a fit. An array keeps
        # its order, on which the user's own network may rely.
        if not self.unnamed:
            features.sort(key=lambda item: (fold(item[1].name), item[1].name))
        inputs = []
        for i, feature in features:
            if feature.categories is None:
                inputs.append(_Input(feature.name, i))
            for k, label in enumerate(feature.categories or ()):
                inputs.append(_Input(f"{feature.name}={label}", i, category=k))
        gaps = [_Input(f"{f.name} missing", i, is_gap=True) for i, f in features if f.has_missing]
        return inputs + gaps

    def _feature_columns(self, table: Table) -> tuple[str, ...]:
        names, unnamed = self._feature_names, _unnamed(table, "x")
        if unnamed and unnamed != self.unnamed:
            return _by_position(table, unnamed, names, "x")
        return self._by_name(table, names)

    def _by_name(self, table: Table, names: tuple[str, ...]) -> tuple[str, ...]:
        # If the fit knew both T and t, neither may stand in for the other.
        known = {*self._feature_names, *self.targets, *self.errors, *self.left_out}
        return find_columns(names, table.frame.columns, taken=known)


def named_errors(errors: Any, table: Table) -> Any:
    """`errors` itself, or the columns of the table that it names, one for each target in turn."""
    if not are_names(errors) or not errors:
        return errors
    names = [errors] if isinstance(errors, str) else errors
    return encode_numbers(table, find_columns(names, table.names))


def are_names(given: Any, rows: int | None = None) -> bool:
    """Whether this is None, a name or a list of names. A list with one for each row is labels."""
    if type(given) in (list, tuple) and len(given) != rows:
        return all(isinstance(item, str) for item in given)
    return given is None or isinstance(given, str)


def _unnamed(table: Table, prefix: str) -> tuple[str, ...]:
    return tuple(name for name in table.unnamed if name.startswith(prefix))


def _by_position(
    table: Table, given: tuple[str, ...], wanted: tuple[str, ...], what: str
) -> tuple[str, ...]:
    # A frame's columns 0, 1, 2, ... are names after all, if the fit had columns such as 2 and 0.
    labels = {str(i): name for i, name in enumerate(given)}
    if table.index is not None and len(given) > 1 and not labels.keys().isdisjoint(wanted):
        return tuple(labels[label] for label in find_columns(wanted, labels))
    if len(given) != len(wanted):
        raise InputError(
            f"{what} has {len(given)} column(s) but the model has {len(wanted)}. "
            f"Pass shape (rows, {len(wanted)}), in the order {listing(wanted)}."
        )
    return given


def _encode(table: Table, name: str, categories: tuple[str, ...] | None) -> np.ndarray:
    if categories is None:
        return encode_numbers(table, [name])[:, 0]
    return encode_labels(table, name, categories)


def _with_tuples(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in saved.items()}
