"""Where a fit's training rows lie: by their values, and by the trained network's features."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, take_rows
from uqflax.data.scaling import Scaler, nan_outside, reduce_rows
from uqflax.data.splits import Split
from uqflax.diagnostics.extrapolation import FALSE_ALARMS, THRESHOLD_ROWS, Territory, all_but_few
from uqflax.model.predictor import Predictor, standardised, values_per_row

MOST_SDS = 2000  # Further out, float32 cannot tell the distances between rows.
FEATURE_ROWS = 4096
LEAST_FACTOR = 0.5  # on the training rows' radius, as where held-out rows repeat them


def territory_of(
    data: Dataset, rows: np.ndarray, x_scaler: Scaler | None, robust: bool, groups: np.ndarray
) -> Territory:
    """Where these shuffled rows lie. Unless `robust`, it knows only their distances and range.

    (rows,) `groups` count from 0, and are equal for rows that go together.
    """
    bounds = None
    if x_scaler is not None and x_scaler.limits is not None and (outliers := data.outliers):
        # Outliers that mean something are part of it.
        reach = x_scaler.undo(np.outer([-MOST_SDS, MOST_SDS], np.ones_like(x_scaler.scale)))
        bounds = np.where(outliers.is_real, reach, outliers.bounds())

    def values_of(x: Inputs, chosen: np.ndarray) -> np.ndarray:
        return standardised(x_scaler, nan_outside(take_rows(x, chosen), bounds))

    def range_of(*values: np.ndarray) -> np.ndarray:
        return np.array([(joined := np.vstack(values)).min(axis=0), joined.max(axis=0)], float)

    width = values_per_row(data.x)
    low, high = reduce_rows(data.x, rows, width, lambda *part: range_of(values_of(*part)), range_of)
    if robust and groups.max() + 1 < len(rows):  # The rows of a group are adjacent.
        order = np.random.default_rng(0).permutation(len(rows))
        rows, groups = rows[order], groups[order]
    axes = data.x.ndim if robust and x_scaler is not None else 0
    territory = Territory.from_sample(
        values_of(data.x, rows[:THRESHOLD_ROWS]),
        low,
        high,
        groups=groups if robust else None,
        find_gaps=axes == 2,
        channels=data.x.shape[-1] if axes > 2 else None,
    )
    if x_scaler is not None:
        return territory
    specs = jax.tree.leaves(data.schema.input_spec)  # Ids and masks have no range to leave.
    is_float = np.hstack([[jnp.issubdtype(a.dtype, jnp.floating)] * a.size for a in specs])
    return territory._replace(margin=np.where(is_float, territory.margin, np.inf))


def with_features(predictors: Sequence[Predictor], data: Dataset, split: Split) -> list[Predictor]:
    """One for each of `split.training_sets`, flagging by the network's features unless on a table.

    Held-out rows set the threshold. With folds, each fold's own predictor measures them.
    """
    if not data.schema.is_raw and data.x.ndim == 2:
        return list(predictors)

    def with_reference(predictor: Predictor, rows: np.ndarray) -> Predictor:
        rows = _sample(rows, FEATURE_ROWS)
        features, groups = predictor.features(data.inputs_of(rows)), split.dependence.clusters(rows)
        return predictor.replace(territory=predictor.territory.with_features(features, groups))

    def widened(predictor: Predictor) -> Predictor:
        territory = predictor.territory
        assert territory.feature_radius is not None
        radius = np.asarray(factor * territory.feature_radius)
        return predictor.replace(territory=territory._replace(feature_radius=radius))

    predictors = list(map(with_reference, predictors, split.training_sets))
    held_out = split.folds or [np.setdiff1d(split.calibration, split.oversampled)]
    distances = [
        _distances(predictor, data.inputs_of(_sample(rows, THRESHOLD_ROWS // len(held_out))))
        for predictor, rows in zip(predictors[-len(held_out) :], held_out, strict=True)
        if len(rows)
    ]
    factor = _threshold(np.concatenate([[], *distances]))
    return list(map(widened, predictors))


def _sample(rows: np.ndarray, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:most]  # The rows of a group are adjacent.


def _distances(predictor: Predictor, x: Inputs) -> np.ndarray:
    """(rows,) with infinity for those that are flagged whatever the radius is."""
    distance = predictor.flags(x).distance
    nearby = np.zeros_like(distance)
    distance[predictor.territory.is_outside(predictor.standardised(x), nearby)] = np.inf
    return distance


def _threshold(distances: np.ndarray) -> float:
    """For 1% of false flags in all, of which the tests of range and contrast may take half."""
    finite = distances[np.isfinite(distances)]
    if len(finite) < 1 / FALSE_ALARMS:  # Too few rows can widen the radius, but not narrow it.
        return finite.max(initial=1)
    taken = min(1 - len(finite) / len(distances), FALSE_ALARMS / 2)
    return max(all_but_few(finite, FALSE_ALARMS - taken), LEAST_FACTOR)
