"""Which columns a model uses, and how any later table becomes the same arrays."""

import dataclasses
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.columns import (
    MAX_CATEGORIES,
    categories_of,
    holds_dates,
    holds_numbers,
    seldom_repeats,
)
from uqflax.data.encoding import encode_labels, encode_numbers
from uqflax.data.names import find_columns, fold, listing, match
from uqflax.data.roles import Columns, choose_features, resolve
from uqflax.data.table import Table, as_row
from uqflax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    categories: tuple[str, ...] | None = None  # None for numbers
    has_missing: bool = False


class _Input(NamedTuple):
    name: str
    feature: int  # which code it comes from
    category: int = -1  # the category that it indicates, if any
    is_gap: bool = False  # whether it indicates a missing value


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a fit learned about its table's columns."""

    features: tuple[Feature, ...]  # in the user's order
    targets: tuple[str, ...]
    classes: tuple | None = None  # in the order of the outputs; None for regression
    errors: tuple[str, ...] = ()
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # column -> why
    unnamed: tuple[str, ...] = ()  # the input columns, if they came without names
    shape: tuple[int, ...] = ()  # of an input that is an image or a sequence, and has no features
    numbered: bool = False  # The classes came with their order, so 0, 1, 2, ... also name them.

    @classmethod
    def infer(cls, table: Table, columns: Columns) -> Self:
        """Choose the features of a table, and learn its categories and classes."""
        columns = resolve(columns, table)
        names, left_out = choose_features(table, columns)
        features = _describe(table, names, columns.categorical)
        classes = _classes(table, columns)
        unnamed = _unnamed(table, "x")
        numbered = classes is not None and _is_ordered(table, columns.target[0])
        return cls(
            features, columns.target, classes, columns.errors, left_out, unnamed, (), numbered
        )

    def rows_of(self, table: Table) -> Table:
        """The table itself, or one row if it is a series whose index names the features."""
        return as_row(table, [feature.name for feature in self.features])

    def codes(self, table: Table) -> np.ndarray:
        """(rows, features) float64: numbers, or a category's index; NaN where missing.

        The result may be a read-only view of the table.
        """
        names = self._feature_columns(table := self.rows_of(table))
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

    def expand(self, codes: Any, xp: ModuleType = np) -> Any:
        """(..., features) codes -> (..., inputs): numbers and one-hot categories, then a 0/1
        indicator for each feature that has missing values. Traceable with `xp=jax.numpy`."""
        if codes.shape[-1:] != (len(self.features),):
            raise InputError(
                f"Inputs have shape {codes.shape}. Make it (..., {len(self.features)})."
            )
        if self.input_names == tuple(feature.name for feature in self.features):
            return codes
        _, feature, category, is_gap = map(np.array, zip(*self._inputs(), strict=True))
        inputs = xp.take(codes, feature, axis=-1)
        if not self.indicators.any():
            return inputs
        return xp.where(
            self.indicators, xp.where(is_gap, xp.isnan(inputs), inputs == category), inputs
        )

    def frame(self, inputs: np.ndarray) -> pd.DataFrame:
        """(rows, inputs) back as the features: numbers and labels, with NaN for gaps."""
        places: list[list[int]] = [[] for _ in self.features]
        for place, item in enumerate(self._inputs()):
            places[item.feature] += [] if item.is_gap else [place]
        columns: dict[str, Any] = {}
        for feature, own in zip(self.features, places, strict=True):
            columns[feature.name] = inputs[:, own[0]]
            if feature.categories:
                index = np.where(inputs[:, own].any(axis=1), inputs[:, own].argmax(axis=1), -1)
                columns[feature.name] = np.array([*feature.categories, np.nan], object)[index]
        return pd.DataFrame(columns)

    def truth(self, y: np.ndarray) -> np.ndarray:
        """(rows, targets) values as a `Predictive` takes them: numbers, or (rows,) labels."""
        return y if self.classes is None else np.asarray(self.classes)[y[:, 0].astype(int)]

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each expanded input, such as "mass", "sex=male" or "sex missing"."""
        return tuple(item.name for item in self._inputs())

    @property
    def indicators(self) -> np.ndarray:
        """(inputs,) True for each expanded input that is 0 or 1."""
        return np.array([item.category >= 0 or item.is_gap for item in self._inputs()])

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

    def error_values(self, table: Table) -> np.ndarray:
        """(rows, targets) known sds: 0 if there are none, NaN only where the target is too."""
        if not self.errors:
            return np.zeros((len(table), len(self.targets)))
        return self._errors(table, needed=~np.isnan(self.target_values(table)))

    def errors_if_given(self, table: Table) -> np.ndarray | None:
        """(rows, targets) known sds, or None if the table has none of their columns."""
        if not any(match(name, table.names) for name in self.errors):
            return None
        return self._errors(table, needed=True)

    def _errors(self, table: Table, needed: Any) -> np.ndarray:
        names = self._by_name(table, self.errors)
        sds = encode_numbers(table, names)
        for name, rows in zip(names, (~(sds >= 0) & needed).T, strict=True):
            if rows.any():
                problem = "a measurement sd must be 0 or more. Correct it, or remove the row."
                raise table.cell_error(name, rows, problem)
        return sds

    def to_json(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        if not self.numbered:  # This tells runs apart, and those of format 1 lack the key.
            del saved["numbered"]
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        features = tuple(Feature(**_with_tuples(feature)) for feature in saved["features"])
        return cls(**_with_tuples(saved | {"features": features}))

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
        names = tuple(feature.name for feature in self.features)
        unnamed = _unnamed(table, "x")
        if unnamed and unnamed != self.unnamed:
            return _by_position(table, unnamed, names, "x")
        return self._by_name(table, names)

    def _by_name(self, table: Table, names: tuple[str, ...]) -> tuple[str, ...]:
        # If the fit knew both T and t, neither may stand in for the other.
        known = {*(f.name for f in self.features), *self.targets, *self.errors, *self.left_out}
        return find_columns(names, table.frame.columns, taken=known)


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


def _describe(table: Table, names: list[str], categorical: tuple[str, ...]) -> tuple[Feature, ...]:
    categories = {}
    for name in names:
        if name in table.unnamed and table.frame[name].dtype.kind in "biuf":
            is_numeric = True
        elif name not in categorical and holds_dates(table, name):
            raise InputError(
                f"Column {name!r} holds dates or times. Convert them to numbers, such as days."
            )
        else:
            is_numeric = holds_numbers(table, name)
        if name in categorical or not is_numeric:
            categories[name] = categories_of(table, name, verbatim=name in categorical)
    gaps = {n: np.isnan(encode_labels(table, n, labels)).sum() for n, labels in categories.items()}
    if numeric := [name for name in names if name not in categories]:
        gaps |= zip(numeric, np.isnan(encode_numbers(table, numeric)).sum(axis=0), strict=True)
    if empty := [name for name in names if gaps[name] == len(table)]:
        raise InputError(f"Column {empty[0]!r} has no values. Leave it out of the features.")
    return tuple(Feature(name, categories.get(name), bool(gaps[name])) for name in names)


def _classes(table: Table, columns: Columns) -> tuple | None:
    """The target's labels, sorted unless they have their own order; None for regression."""
    labelled = [
        n for n in columns.target if n in columns.categorical or not holds_numbers(table, n)
    ]
    if columns.task == "regression" or (columns.task is None and not labelled):
        is_empty = np.isnan(encode_numbers(table, columns.target)).all(axis=0)
        if is_empty.any():
            raise InputError(
                f"The target {columns.target[is_empty.argmax()]!r} has no values. Check --target."
            )
        return None
    name = (labelled or columns.target)[0]
    if len(columns.target) > 1:
        raise InputError(f"{name!r} holds classes, so it must be the only --target.")
    if columns.errors:
        raise InputError(f"{name!r} holds classes, which have no sd. Leave out --errors.")
    if _is_ordered(table, name):
        return _own_classes(table, name)
    if name not in columns.categorical and seldom_repeats(table, name):
        if columns.task is None:
            problem = "it is neither a number nor a class that repeats. Correct it, or pass --task."
            raise table.cell_error(name, table.labels(name).codes >= 0, problem)
        if not labelled and (encode_numbers(table, [name]) % 1 > 0).any():
            raise InputError(
                f"{name!r} looks like a measurement, and nearly every value would be a class of "
                "its own. Use --task=regression, or name it in --categorical."
            )
    labels = categories_of(table, name, verbatim=name in columns.categorical)
    if len(labels) < 2:
        raise InputError(
            f"The target {name!r} needs two classes or more, but has {len(labels)}. Check --target."
        )
    if pd.api.types.infer_dtype(table.frame[name]) == "boolean":
        return (False, True)
    return tuple(sorted(_as_integers(labels)))


def _is_ordered(table: Table, name: str) -> bool:
    dtype = table.frame[name].dtype
    return isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)


def _own_classes(table: Table, name: str) -> tuple:
    """All the categories, even those with no row here, since a network's outputs follow them."""
    declared = pd.Series(table.frame[name].dtype.categories)
    labels = table.notation.labels(declared).levels
    if not 2 <= len(labels) <= MAX_CATEGORIES:
        raise InputError(
            f"The target {name!r} needs from 2 to {MAX_CATEGORIES} classes, but has {len(labels)}."
        )
    return _as_integers(labels)


def _as_integers(labels: Sequence[str]) -> tuple:
    """The labels as integers, if they all are."""
    are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", label) for label in labels)
    return tuple(map(int, labels)) if are_whole else tuple(labels)
