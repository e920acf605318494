"""Scores of predictions against true values, in the target's units.

Each is a mean over rows, or a function of such means. `<name>_se` is its standard error.
`units` are (rows,) labels, equal for rows that depend on each other, such as repeats of one
setting. Standard errors then count units and not rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from uqflax.data.axes import aligned
from uqflax.errors import InputError
from uqflax.tables.containers import (
    as_array,
    as_floats,
    column_names,
    require_same_rows,
    row_labels,
)

if TYPE_CHECKING:  # The diagnostics import this file, and must not import JAX.
    from uqflax.predictive import ClassPredictive, RegressionPredictive

CALIBRATION_LEVELS = np.arange(1, 100) / 100
ECE_BINS = 15

Scores = dict[str, float]
Terms = dict[str, np.ndarray]  # for each score, (rows,) values whose mean it is


def regression_scores(p: "RegressionPredictive", y: Any, units: Any = None) -> list[Scores]:
    """RMSE, NLL, CRPS and the rest, as one dict for each target."""
    p.require_flat()
    require_same_rows(predictions=p.index, y=y, units=row_labels(units))
    y = p.as_matrix(y)
    if not np.isfinite(y).all():
        raise InputError("A value of y is missing or infinite. Leave its row out of the scores.")
    arrays = y, p.mean, p.std, p.log_prob(y), p.crps(y), p.pit(y)
    by_target = zip(*(array.reshape(y.shape).T for array in arrays), strict=True)
    return [of_numbers(*columns, units=units) for columns in by_target]


def class_scores(p: "ClassPredictive", y: Any, units: Any = None) -> Scores:
    """Accuracy, NLL, the Brier score summed over classes, and top-label ECE in 15 even bins."""
    require_same_rows(predictions=p.index, y=y, units=row_labels(units))
    return of_classes(p.indices(y), p.probs, p.log_prob(y), units)


def of_numbers(*columns: np.ndarray, units: Any = None) -> Scores:
    """From (rows,) y, mean, sd, log density, CRPS and PIT. R² is NaN where `y` does not vary."""
    given = dict(zip(("y", "mean", "std", "log_prob", "crps", "pit"), columns, strict=True))
    require_same_rows(**given, units=row_labels(units))
    y, mean, std, log_prob, crps, pit = aligned(**given)
    estimate = partial(_estimate, units=_numbered(units, len(y)))
    with np.errstate(divide="ignore", invalid="ignore"):
        squared, z = (y - mean) ** 2, (y - mean) / std
        rmse, variance = np.sqrt(squared.mean()), y.var() if np.ptp(y) > 0 else np.nan
        z_std = z.std(ddof=1) if len(z) > 1 else np.nan
        unexplained = (squared - rmse**2 * (y - y.mean()) ** 2 / variance) / variance
        return {
            **estimate("rmse", squared / (2 * rmse), rmse),
            **estimate("mae", np.abs(y - mean)),
            **estimate("r2", unexplained, 1 - rmse**2 / variance),
            **estimate("nll", -log_prob),
            **estimate("crps", crps),
            **estimate("calibration_error", coverage_gaps(pit)),
            **estimate("z_mean", z),
            **estimate("z_std", (z - z.mean()) ** 2 / (2 * z_std), z_std),
            **estimate("sigma_mean", std),
            "sigma_min": float(std.min()),
            "sigma_max": float(std.max()),
        }


def of_classes(
    indices: np.ndarray, probs: np.ndarray, log_prob: np.ndarray, units: Any = None
) -> Scores:
    """From (rows,) true class indices, (rows, classes) probabilities, and the truth's log one."""
    require_same_rows(indices=indices, probs=probs, log_prob=log_prob, units=row_labels(units))
    terms = class_terms(*_by_class(indices, probs, "probs"), as_floats(log_prob, "log_prob"))
    return _estimates(terms, units)


def calibration_error(pit: np.ndarray) -> float:
    """The mean gap between the stated and the true coverage of central intervals, 1% to 99%."""
    return float(coverage_gaps(pit).mean())


def expected_calibration_error(probs: Any, happened: Any, bins: int = ECE_BINS) -> float:
    """The gap between (rows,) probabilities and how often their events happened, by bin."""
    return float(bin_gaps(probs, happened, bins).mean())


def interval_scores(
    lower: np.ndarray, upper: np.ndarray, y: np.ndarray, units: Any = None
) -> Scores:
    """Coverage and width, from (rows,) arrays. Crossed or NaN bounds miss, and have width 0."""
    require_same_rows(lower=lower, upper=upper, y=y, units=row_labels(units))
    lower, upper, y = aligned(lower=lower, upper=upper, y=y)
    _require_present(y=y)
    if not lower.shape == upper.shape == y.shape:
        raise InputError(f"y has shape {y.shape}, but the bounds {lower.shape} and {upper.shape}.")
    return _estimates(interval_terms(lower, upper, y), units)


def set_scores(sets: np.ndarray, indices: np.ndarray, units: Any = None) -> Scores:
    """Coverage and size, from (rows, classes) sets and (rows,) true class indices."""
    require_same_rows(sets=sets, indices=indices, units=row_labels(units))
    indices, sets = _by_class(indices, sets, "sets")
    return _estimates(set_terms(sets.astype(bool, copy=False), indices), units)


def worst_class(
    sets: np.ndarray, indices: np.ndarray, classes: Sequence, units: Any = None
) -> dict[str, Any]:
    """The class that the sets cover least, with its coverage and rows. Of equals, the largest."""
    require_same_rows(sets=sets, indices=indices, units=row_labels(units))
    indices, sets = _by_class(indices, sets, "sets")
    covered, rows = set_terms(sets, indices)["coverage"], np.bincount(indices)
    with np.errstate(invalid="ignore"):  # A class with no rows is NaN, which sorts last.
        worst = np.lexsort((-rows, np.bincount(indices, covered) / rows))[0]
    is_worst = indices == worst
    units = None if units is None else as_array(units, "units")[is_worst]
    found = _estimates({"worst_class_coverage": covered[is_worst]}, units)
    return {"worst_class": classes[worst], **found, "worst_class_rows": int(rows[worst])}


def class_terms(indices: np.ndarray, probs: np.ndarray, log_prob: np.ndarray) -> Terms:
    """Each row's term in `of_classes`."""
    is_right = probs.argmax(axis=-1) == indices
    is_true = indices[:, None] == np.arange(probs.shape[1])
    return {
        "nll": -log_prob,
        "accuracy": is_right,
        "brier": ((probs - is_true) ** 2).sum(axis=-1),
        "ece": bin_gaps(probs.max(axis=-1), is_right, ECE_BINS),
    }


def interval_terms(lower: np.ndarray, upper: np.ndarray, y: np.ndarray) -> Terms:
    """Each row's term in `interval_scores`."""
    return {"coverage": (lower <= y) & (y <= upper), "width": np.fmax(upper - lower, 0)}


def set_terms(sets: np.ndarray, indices: np.ndarray) -> Terms:
    """Each row's term in `set_scores`."""
    return {"coverage": sets[np.arange(len(sets)), indices], "size": sets.sum(axis=-1)}


def by_unit(terms: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(units,) values with the mean of the terms, whose plain standard error is the clustered one.

    `units` count from 0, with no gaps. Where they are equally large, each is its own terms' mean.
    """
    totals = np.bincount(units, terms - terms.mean())
    return terms.mean() + totals * len(totals) / len(terms)


def _by_class(indices: Any, table: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) class indices, and the (rows, classes) array that they point into."""
    if column_names(table, name):
        raise InputError(f"Class indices cannot be matched to the names of {name}. Pass an array.")
    indices, table = as_array(indices, "indices"), as_array(table, name)
    _require_present(indices=indices, **{name: table})
    return indices.astype(int, copy=False), table


def _require_present(**arrays: np.ndarray) -> None:
    for name, values in arrays.items():
        if pd.isna(values).any():
            raise InputError(f"A value of {name} is missing. Leave its row out of the scores.")


def _numbered(units: Any, rows: int) -> np.ndarray | None:
    if units is None:
        return None
    if (
        np.shape(units) != (rows,)
        or (numbers := pd.factorize(as_array(units, "units"))[0]).min() < 0
    ):
        raise InputError(f"units must hold a label for each of {rows:,} rows.")
    return numbers


def _estimates(terms: Terms, units: Any) -> Scores:
    units = _numbered(units, len(next(iter(terms.values()))))
    pairs = (_estimate(name, values, units=units) for name, values in terms.items())
    return {key: value for pair in pairs for key, value in pair.items()}


def _estimate(
    name: str, terms: np.ndarray, value: float | None = None, *, units: np.ndarray | None
) -> Scores:
    """The mean of (rows,) terms; or a value whose first-order dependence on each row they are."""
    with np.errstate(invalid="ignore"):
        sample = terms if units is None else by_unit(terms, units)
        error = sample.std(ddof=1) / len(sample) ** 0.5 if len(sample) > 1 else np.nan
    if terms.dtype == bool and error == 0:
        # A share of 0 or 1 is not certain. This is the reach of Wilson's interval at one sd.
        error = 1 / (len(sample) + 1)
    return {name: float(terms.mean() if value is None else value), f"{name}_se": float(error)}


def coverage_gaps(pit: np.ndarray) -> np.ndarray:
    """(rows,) terms whose mean is the calibration error."""
    pit = as_floats(pit, "pit")
    first_covering = CALIBRATION_LEVELS.searchsorted(np.abs(2 * pit - 1))
    covered = np.bincount(first_covering, minlength=len(CALIBRATION_LEVELS) + 1).cumsum()[:-1]
    sign = np.sign(covered / len(pit) - CALIBRATION_LEVELS)
    from_level = np.append(sign[::-1].cumsum()[::-1], 0)
    gaps = (from_level[first_covering] - sign @ CALIBRATION_LEVELS) / len(CALIBRATION_LEVELS)
    return np.where(np.isnan(pit), np.nan, gaps)


def bin_gaps(probs: np.ndarray, happened: np.ndarray, bins: int) -> np.ndarray:
    """(rows,) terms whose mean is the expected calibration error."""
    probs, happened = aligned(probs=probs, happened=happened)
    _require_present(probs=probs, happened=happened)
    bin_of, gap = np.minimum((probs * bins).astype(int), bins - 1), happened - probs
    return np.sign(np.bincount(bin_of, gap))[bin_of] * gap
