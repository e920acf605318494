"""Which inputs to simulate next.

The draws' covariance between inputs says what one simulation would teach about the others. Eight
members give it rank 7, and spurious ties between distant inputs, so it is tapered with distance.
Each pick then removes the most epistemic variance from all the candidates, given the earlier picks.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform
from scipy.stats import qmc

from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.errors import InputError
from uqflax.model.model import Model
from uqflax.model.predictor import Predictor
from uqflax.options import Options, option
from uqflax.tables.names import find_columns, listing, match
from uqflax.tables.roles import Feature

CANDIDATES = 1 << 14  # that `candidates_within` makes
SHORTLIST = 2048  # Their covariance is held in full.
REACH = 0.3  # of the taper, in median distances between candidates
FLOOR = 1e-9  # a share of the mean variance: where the draws agree, distance alone decides


class Picking(Options):
    count: int = option(20, "How many inputs to choose.", at_least=1, at_most=1000)
    seed: int = option(0, "Sets any sample of candidates.", at_least=0, below=2**32)


def suggest(
    model: Model, candidates: Any, count: int = Picking.count, *, exclude: Any = None, seed: int = 0
) -> np.ndarray:
    """(count,) the positions of the candidates most worth simulating, the best first.

    `candidates` and `exclude` are in any form that `predict` takes. No pick repeats another, a row
    of `exclude`, or a row that the model keeps: its calibration rows, and 1,024 training rows.
    """
    model.schema.refuse_positions("suggest")
    picking, x = Picking(count=count, seed=seed), model.inputs(candidates)
    rows = _new_rows(model, x, exclude)
    if len(rows) < picking.count:
        raise InputError(
            f"Only {len(rows):,} of the {num_rows(x):,} candidates are distinct and new, and count "
            f"is {picking.count:,}. Give more candidates, or ask for fewer."
        )

    def predict(rows: np.ndarray) -> Any:
        return model.calibration.apply(model.predictor.predict(take_rows(x, rows)))

    p = predict(rows)
    p.require_several_draws("Epistemic uncertainty")
    variance = p.epistemic_variance()
    floor = FLOOR * (variance.mean() or 1.0)
    kept, weights = _shortlist(variance + floor, max(SHORTLIST, 4 * picking.count), picking.seed)
    rows = rows[kept]
    deviations = predict(rows).epistemic_deviations()
    covariance = (deviations @ deviations.T + floor) * _taper(model.predictor, take_rows(x, rows))
    return rows[_greedy(covariance, weights, picking.count)]


def candidates_within(
    model: Model,
    bounds: Mapping[str, Any] | None = None,
    *,
    training_range: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Sobol points for `suggest`, with a column for each feature.

    `bounds` gives a number its `(low, high)` or one fixed value, and a category its labels.
    A category with none takes every label; a number takes its `training_range`, if that is set.
    A feature that was whole in training stays whole, unless a bound is a float.
    """
    features, bounds = model.schema.features, bounds or {}
    if not features:
        raise InputError("Images and sequences have no bounds. Give candidates.")
    names = find_columns(bounds, [feature.name for feature in features])
    given = dict(zip(names, bounds.values(), strict=True))
    seen = training_ranges(model)
    if not training_range and (unbounded := [name for name in seen if name not in given]):
        raise InputError(f"{listing(unbounded)} need bounds. Give them, or pass --training_range.")
    pairs = zip(features, qmc.Sobol(len(features), seed=seed).random(CANDIDATES).T, strict=True)
    return pd.DataFrame({each.name: values_within(each, given, seen, u) for each, u in pairs})


def values_within(
    feature: Feature, given: Mapping[str, Any], seen: Mapping[str, tuple], u: np.ndarray
) -> np.ndarray:
    """Numbers or labels at levels in [0, 1) of its `given` bounds, or else of what was `seen`."""
    name = feature.name
    own = given.get(name, feature.categories or seen[name])
    own = list(own) if np.ndim(own) else [own]
    is_label = feature.categories is not None
    return _labels(feature, own, u) if is_label else _numbers(name, own, seen[name], u)


def parse_bounds(texts: Sequence[str]) -> dict[str, list[str]]:
    """From texts such as "mass=1:5" and "metal=iron:tin"."""
    bounds = {}
    for text in texts:
        name, _, values = text.rpartition("=")
        if not name or name in bounds:
            raise InputError(f"Cannot use the bound {text!r}. Write name=low:high, once a name.")
        bounds[name] = values.split(":")
    return bounds


def _new_rows(model: Model, x: Inputs, exclude: Any) -> np.ndarray:
    """The positions of the rows that the network can tell from all known and earlier ones."""
    predictor, given = model.predictor, [fold.x for fold in model.calibration.folds]
    given += [] if exclude is None else [model.inputs(exclude)]
    standard = [predictor.standardised(part) for part in (*given, x) if num_rows(part)]
    every = np.vstack([predictor.territory.reference, *standard], dtype=np.float32) + 0.0  # no -0.0
    _, first = np.unique(np.ascontiguousarray(every).view(f"V{every[0].nbytes}"), return_index=True)
    known = len(every) - num_rows(x)
    return np.sort(first[first >= known]) - known


def _shortlist(variance: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A priority sample of rows, by their variance, and how many rows each one stands for."""
    priority = variance / (1 - np.random.default_rng(seed).random(len(variance)))
    threshold = np.sort(priority)[-size - 1] if len(priority) > size else 0.0
    kept = np.flatnonzero(priority > threshold)
    return kept, np.maximum(1, threshold / variance[kept])


def _taper(predictor: Predictor, x: Inputs) -> np.ndarray:
    """(rows, rows) an exponential kernel, which has full rank. Each input's range counts alike."""
    span = predictor.territory.high - predictor.territory.low
    distances = pdist(predictor.standardised(x) / np.where(span > 0, span, 1))
    return np.exp(-squareform(distances) / (REACH * np.median(distances) if len(distances) else 1))


def _greedy(covariance: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Condition a Gaussian process on one exact observation after another, in place."""
    picks: list[int] = []
    jitter = FLOOR * covariance.diagonal()
    for _ in range(count):
        variance = covariance.diagonal() + jitter
        removed = np.einsum("ij,ij,j->i", covariance, covariance, weights) / variance
        removed[picks] = -np.inf
        picks.append(best := int(removed.argmax()))
        covariance -= np.outer(covariance[best], covariance[best] / variance[best])
    return picks


def training_ranges(model: Model) -> dict[str, tuple]:
    """Each numeric feature's least and greatest value; as ints if all its values are whole."""
    scaler, territory = model.predictor.x_scaler, model.predictor.territory
    assert scaler is not None  # A table always has one.
    standard = np.vstack([territory.low, territory.high, territory.reference])
    values = scaler.undo(standard)
    # The model keeps float32, so ask whether rounding would change that.
    is_whole = (scaler.for_distances(values.round()) == standard) & (np.abs(values) < 2**53)
    is_whole[2:] |= territory.reference == 0  # which is how a gap is kept
    return {
        name: tuple(round(end) if is_whole[:, i].all() else float(end) for end in values[:2, i])
        for i, name in enumerate(model.schema.input_names)
        if not model.schema.indicators[i]
    }


def _labels(feature: Feature, given: list, u: np.ndarray) -> np.ndarray:
    known = feature.categories or ()
    labels = [match(str(label), known) for label in given]
    if not labels or None in labels:
        raise InputError(f"{feature.name!r} takes labels among {listing(known)}, not {given}.")
    return np.array(labels)[(u * len(labels)).astype(int)]


def _numbers(name: str, given: list, seen: tuple, u: np.ndarray) -> np.ndarray:
    ends = [_number(end) for end in given]
    if len(ends) not in (1, 2) or not all(map(math.isfinite, ends)) or ends[0] > ends[-1]:
        raise InputError(f"{name!r} takes one number, or a low and then a high one, not {given}.")
    low, high = ends[0], ends[-1]
    if all(isinstance(end, int) for end in (*ends, *seen)):
        return low + (u * (high - low + 1)).astype(int)
    return low + u * (high - low)


def _number(given: Any) -> Any:
    """An int or a float, as it is written; NaN if it is neither."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(str(given))
    return math.nan
