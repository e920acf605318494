"""Candidates that fill a box of inputs evenly."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import qmc

from uqflax.data.names import find_columns, listing, match
from uqflax.data.schema import Feature
from uqflax.errors import InputError
from uqflax.model import Model

CANDIDATES = 1 << 14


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
    seen = _training_ranges(model)
    if not training_range and (unbounded := [name for name in seen if name not in given]):
        raise InputError(f"{listing(unbounded)} need bounds. Give them, or pass --training_range.")
    columns, points = {}, qmc.Sobol(len(features), seed=seed).random(CANDIDATES)
    for feature, u in zip(features, points.T, strict=True):
        name = feature.name
        own = given.get(name, feature.categories or seen[name])
        own = list(own) if np.ndim(own) else [own]
        is_label = feature.categories is not None
        columns[name] = _labels(feature, own, u) if is_label else _numbers(name, own, seen[name], u)
    return pd.DataFrame(columns)


def parse_bounds(texts: Sequence[str]) -> dict[str, list[str]]:
    """From texts such as "mass=1:5" and "metal=iron:tin"."""
    bounds = {}
    for text in texts:
        name, _, values = text.rpartition("=")
        if not name or name in bounds:
            raise InputError(f"Cannot use the bound {text!r}. Write name=low:high, once a name.")
        bounds[name] = values.split(":")
    return bounds


def _training_ranges(model: Model) -> dict[str, tuple]:
    """Each numeric feature's least and greatest value; as ints if all its values are whole."""
    scaler, territory = model.predictor.x_scaler, model.territory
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
