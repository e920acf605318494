"""Predictions beside the truth, row by row: what scores, the verdict and the pictures all read."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import aligned, class_indices
from uqflax.data.targets import ROUNDING
from uqflax.errors import InputError
from uqflax.tables.containers import (
    as_array,
    as_floats,
    as_pandas,
    column_names,
    decode_bytes,
    require_same_rows,
)

Columns = dict[str, np.ndarray]
LEAST_TAIL = 2.0**-53  # the gap between 1 and the float below it
MAX_Z = float(-special.ndtri(LEAST_TAIL))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evidence:
    """Rows that the predictions never learned from, in the order of the user's file.

    Every array has a leading axis of rows. What is None or empty is not known.
    """

    names: tuple[str, ...]  # of the targets
    lines: np.ndarray  # each row's line in the user's file, or its number
    joint_log_prob: np.ndarray
    inputs: Columns = dataclasses.field(default_factory=dict)  # numeric; NaN where missing
    groups: Columns = dataclasses.field(default_factory=dict)  # text labels
    distance: np.ndarray | None = None  # from the training rows, in units of the flag's threshold
    temperature_rows: int | None = None  # how many other rows a temperature was fitted on
    units: np.ndarray | None = None  # integers, equal for rows that depend on each other
    times: np.ndarray | None = None  # each row's place in time
    has_positions: bool = False  # Each row here is a token or pixel of the example at its line.
    # What `terms_of` needs beyond the other fields, since only the draws can give it.
    terms: Columns = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def noun(self) -> str:
        """What a sentence calls these rows."""
        return "positions" if self.has_positions else "rows"

    def take(self, rows: np.ndarray) -> Self:
        """The evidence of some rows, by index."""

        def select(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: select(item) for key, item in value.items()}
            return value[rows] if isinstance(value, np.ndarray) else value

        return type(self)(**select(vars(self)))

    def lines_not_finite(self) -> np.ndarray:
        """The lines of the rows whose prediction is not finite."""
        arrays = [vars(self)[name] for name in ("mean", "pit", "probs") if name in vars(self)]
        return self.lines[~np.isfinite(np.hstack(arrays)).all(axis=1)]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of several folds together, in the order of their lines."""
        order = np.argsort(np.concatenate([part.lines for part in parts]), kind="stable")

        def join(values: Sequence[Any]) -> Any:
            first = values[0]
            if isinstance(first, dict):
                shared = [key for key in first if all(key in value for value in values)]
                return {key: join([value[key] for value in values]) for key in shared}
            return np.concatenate(values)[order] if isinstance(first, np.ndarray) else first

        return cls(**join([vars(part) for part in parts]))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RegressionEvidence(Evidence):
    """Regression's predictions beside the truth. Arrays are (rows, targets), in their units."""

    y: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    pit: np.ndarray  # the predicted CDF at y; where that jumps, a uniform draw within the jump
    log_prob: np.ndarray
    crps: np.ndarray
    pit_before: np.ndarray | None = None  # before calibration
    epistemic_std: np.ndarray | None = None
    aleatoric_std: np.ndarray | None = None
    median: np.ndarray | None = None  # given where a log target can put it far below the mean
    has_temperature: bool = True  # whether recalibrating could change the spread
    # Conformal bounds by coverage, for the levels that the calibration rows support.
    upper: dict[float, np.ndarray] = dataclasses.field(default_factory=dict)
    lower: dict[float, np.ndarray] = dataclasses.field(default_factory=dict)
    in_band: np.ndarray | None = None  # (rows,) within the 90% band for all targets at once
    # (rows, any) further z, by the names in `combinations.KINDS`; NaN for none
    combined: Columns = dataclasses.field(default_factory=dict)

    def suspects(self, count: int) -> list[int]:
        """Up to `count` targets that vary, those whose z are furthest from right coming first."""
        z = z_scores(self.pit).clip(-4, 4)
        with np.errstate(divide="ignore"):
            gaps = np.abs(np.log(np.square(z).mean(axis=0))) + np.abs(z.mean(axis=0))
        varied = np.flatnonzero(np.ptp(self.y, axis=0) > 0)
        return varied[np.argsort(-gaps[varied], kind="stable")[:count]].tolist() or [0]

    @classmethod
    def from_gaussian(cls, y: ArrayLike, mean: ArrayLike, std: ArrayLike, **more: Any) -> Self:
        """From arrays that are all (rows,) or all (rows, targets); `std` may be one number.

        `more` sets other fields, such as `names`, `inputs` and `groups`.
        """
        given = {"y": y, "mean": mean, "std": std}
        index = require_same_rows(**given)
        columns = next(filter(None, map(column_names, given.values())), ())
        names = tuple(more.get("names", columns))
        # Other names than the columns' own only relabel them.
        arrays = aligned(names if set(names) <= set(columns) else columns, **given)
        y, mean, std = map(_checked, given, arrays)
        more = {"names": names} | more if names else more
        if y.ndim == 0 or mean.shape != y.shape or std.shape not in (y.shape, ()):
            raise InputError(
                f"y, mean and std have shapes {y.shape}, {mean.shape} and {std.shape}. "
                "Make them all (rows,) or all (rows, targets)."
            )
        _refuse("std", std, std <= 0, "A standard deviation must be above 0.")
        y, mean, std = (a.reshape(len(y), -1) for a in np.broadcast_arrays(y, mean, std))
        z = (y - mean) / std
        pit, log_density = special.ndtr(z), -(z**2 + np.log(2 * np.pi)) / 2
        log_prob = log_density - np.log(std)
        return cls(
            y=y,
            mean=mean,
            std=std,
            pit=pit,
            log_prob=log_prob,
            joint_log_prob=log_prob.sum(axis=1),
            crps=std * (z * (2 * pit - 1) + 2 * np.exp(log_density) - np.pi**-0.5),
            **_with_defaults(more, index, *y.shape),
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ClassEvidence(Evidence):
    """Class probabilities beside the true classes."""

    classes: tuple
    y: np.ndarray  # (rows,) indices into `classes`
    probs: np.ndarray  # (rows, classes)
    probs_before: np.ndarray | None = None  # before calibration
    mutual_information: np.ndarray | None = None
    sets: dict[float, np.ndarray] = dataclasses.field(default_factory=dict)  # by coverage
    # By coverage, the classes with too few calibration rows for sets to cover each on its own.
    thin_classes: dict[float, tuple] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_probs(
        cls, y: ArrayLike, probs: ArrayLike, classes: Sequence | None = None, **more: Any
    ) -> Self:
        """From (rows,) labels and (rows, classes) probabilities, or (rows,) of the second class.

        `classes` labels the columns: by default their names, or else 0, 1, ... Named columns are
        matched to it. `more` sets other fields.
        """
        index, columns = require_same_rows(y=y, probs=probs), column_names(probs, "probs")
        classes = columns or None if classes is None else as_array(classes, "classes").tolist()
        y, probs = (
            as_array(y, "y"),
            _checked("probs", as_floats(probs, "probs", classes if columns else None)),
        )
        if y.ndim != 1 or probs.shape[:1] != y.shape or probs.shape[1:] == (1,):
            raise InputError(
                f"y and probs have shapes {y.shape} and {probs.shape}. Give (rows,) labels, with "
                "(rows, classes) probabilities or (rows,) for the second of two classes."
            )
        _refuse("probs", probs, (probs < 0) | (probs > 1), "Give probabilities, not logits.")
        probs = np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs
        total = probs.sum(axis=1)
        _refuse("The sum of probs", total, abs(total - 1) > ROUNDING, "Give every class a column.")
        probs = probs / total[:, None]

        classes = tuple(range(probs.shape[1]) if classes is None else classes)
        index_of = {label: place for place, label in enumerate(classes)}
        if not len(index_of) == len(classes) == probs.shape[1]:
            raise InputError(f"classes must be {probs.shape[1]} distinct labels, one a column.")
        _refuse("y", y, pd.isna(y), "Leave out the rows that have no label.")
        indices = np.array([index_of.get(label, -1) for label in y.tolist()])
        if columns:  # Their names are text, whatever the labels are.
            indices = class_indices(y, classes, len(y))
        _refuse("y", y, indices < 0, "It is not among the classes; name the columns in classes=.")
        with np.errstate(divide="ignore"):  # Probability 0 is legal.
            log_prob = np.log(probs[np.arange(len(y)), indices])
        fields = _with_defaults(more, index, len(y), targets=1)
        return cls(classes=classes, y=indices, probs=probs, joint_log_prob=log_prob, **fields)


def z_scores(pit: np.ndarray) -> np.ndarray:
    """Φ⁻¹(PIT), standard normal if calibrated. It stops at ±8.2, where a PIT rounds to 0 or 1."""
    return special.ndtri(np.clip(np.asarray(pit, float), LEAST_TAIL, 1 - LEAST_TAIL))


def autocorrelations(z: np.ndarray, lags: int) -> np.ndarray:
    """(rows,) -> (lags,), from lag 1. By chance alone each has an sd of about 1/√rows."""
    if not np.ptp(z):
        return np.zeros(lags)
    size = 1 << (len(z) + lags).bit_length()
    products = np.fft.irfft(np.abs(np.fft.rfft(z - z.mean(), size)) ** 2)
    return products[1 : lags + 1] / products[0]


def hat_values(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """(rows,) the hat values of a linear fit, with an intercept, to one or more (rows,) columns.

    They sum to the number of independent coefficients. A missing value counts as the mean.
    """
    x = np.array(list(inputs.values()), float)
    for column in x:
        is_known = np.isfinite(column)
        known = column[is_known]
        varies = known.size and np.ptp(known)
        column[:] = np.where(is_known, (column - known.mean()) / known.std(), 0) if varies else 0
    whitened = np.linalg.pinv(x @ x.T, rtol=1e-10, hermitian=True) @ x
    return 1 / x.shape[1] + np.einsum("ij,ij->j", x, whitened)


def _checked(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim > 2 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}. Make it (rows,) or (rows, columns).")
    _refuse(name, array, ~np.isfinite(array), "Leave out the rows that are not finite.")
    return array


def _refuse(name: str, values: np.ndarray, is_bad: np.ndarray, advice: str) -> None:
    if is_bad.any():
        place = f" at index {np.argwhere(is_bad)[0, 0]}" if values.ndim else ""
        raise InputError(f"{name} is {values[is_bad].tolist()[0]!r}{place}. {advice}")


def _with_defaults(
    fields: dict[str, Any], index: pd.Index | None, rows: int, targets: int
) -> dict[str, Any]:
    """Optional fields, checked, with names and lines where none are given."""
    names = tuple(fields.get("names", ["y"] if targets == 1 else map("y{}".format, range(targets))))
    if len(names) != targets:
        raise InputError(f"names must hold {targets} names, one a target, not {names}.")
    given = {n: fields[n] for n in ("lines", "units", "times") if fields.get(n) is not None}
    inputs, groups = (_columns(fields.get(name, {}), name) for name in ("inputs", "groups"))
    for name, column in [*given.items(), *inputs.items(), *groups.items()]:
        index = require_same_rows(**{"the predictions": index, str(name): column})
    given = {"lines": np.arange(1, rows + 1)} | {n: as_array(x, n) for n, x in given.items()}
    inputs = {name: as_floats(x, repr(name)) for name, x in inputs.items()}
    groups = {name: _as_text(as_array(x, repr(name)), name) for name, x in groups.items()}
    for name, column in [*given.items(), *inputs.items(), *groups.items()]:
        if column.shape != (rows,):
            raise InputError(f"{name!r} has shape {column.shape}. Make it ({rows},), as y is.")
    return fields | given | {"names": names, "inputs": inputs, "groups": groups}


def _as_text(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.dtype.kind in "OS" and labels.ndim == 1:
        labels = decode_bytes(pd.Series(labels, dtype=object, name=name)).to_numpy()
    return np.where(pd.isna(labels), "missing", labels.astype(str))


def _columns(table: Any, name: str) -> dict[str, Any]:
    frame = table if isinstance(table, dict) else as_pandas(table, name)
    if not isinstance(frame, dict | pd.DataFrame):
        raise InputError(f"{name} must be a dict of columns, or a data frame.")
    return dict(frame.items())
