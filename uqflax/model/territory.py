"""A model's extrapolation flag: built from its training rows, and asked about new ones."""

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.scaling import nan_outside, row_chunks
from uqflax.diagnostics.extrapolation import THRESHOLD_ROWS, Territory
from uqflax.model.predictor import Predictor

SCALE_ROWS = 32  # enough to tell whether most rows are in other units
MOST_SDS = 2000  # Further out, float32 cannot tell the distances between rows.


def territory_of(
    data: Dataset,
    rows: np.ndarray,
    predictor: Predictor,
    robust: bool,
    groups: np.ndarray | None = None,
) -> Territory:
    """Where these shuffled rows lie. Unless `robust`, it knows only their distances and range.

    (rows,) `groups` count from 0, and are equal for rows that go together.
    """
    wild = None if predictor.x_scaler.limits is None else data.wild
    bounds, shape = wild and wild.bounds(), data.x.shape[1:]
    if wild is not None:  # Far values that mean something are part of it.
        reach = predictor.x_scaler.shift + np.outer([-1, 1], MOST_SDS * predictor.x_scaler.scale)
        bounds = np.where(wild.is_real, reach, wild.bounds())

    def standardised(chosen: np.ndarray) -> np.ndarray:
        return predictor.standardised(nan_outside(data.x[chosen], bounds))

    low, high = np.full(data.x[0].size, np.inf), np.full(data.x[0].size, -np.inf)
    in_order = np.sort(rows)
    for part in row_chunks(len(rows), data.x[0].size):
        chunk = standardised(in_order[part])
        low, high = np.minimum(low, chunk.min(axis=0)), np.maximum(high, chunk.max(axis=0))
    groups = groups if robust else None
    if groups is not None and groups.max() + 1 < len(rows):  # Their rows are adjacent.
        order = np.random.default_rng(0).permutation(len(rows))
        rows, groups = rows[order], groups[order]
    sample, is_table = standardised(rows[:THRESHOLD_ROWS]), len(shape) == 1
    territory = Territory.of(sample, low, high, groups=groups, find_gaps=robust and is_table)
    return territory.with_channels(shape[-1]) if robust and not is_table else territory


def scale_notes(territory: Territory, predictor: Predictor, x: np.ndarray) -> list[str]:
    """A warning if most of these images or sequences seem to be in other units than the fit's."""
    if territory.least_contrast is None:
        return []
    sample = x[np.linspace(0, len(x) - 1, min(len(x), SCALE_ROWS)).astype(int)]
    if territory.is_off_scale(predictor.standardised(sample)).mean() < 0.5:
        return []
    # To four digits of each channel's span, since the territory is kept in float32.
    trained = predictor.x_scaler.undo(territory.channel_range())
    trained[np.abs(trained) < 1e-4 * np.ptp(trained, axis=0)] = 0
    flat = sample.reshape(-1, sample.shape[-1])
    given = np.array([flat.min(axis=0), flat.max(axis=0)], float)
    # Channels may each have units of their own, so show the one that has moved the most.
    spans = np.ptp([*given, *trained], axis=0)
    worst = (np.abs(given - trained).sum(axis=0) / np.where(spans > 0, spans, 1)).argmax()
    where = f" in channel {worst}" if len(spans) > 1 else ""
    return [
        f"These inputs range from {given[0, worst]:.4g} to {given[1, worst]:.4g}{where}, but the "
        f"training rows ranged from {trained[0, worst]:.4g} to {trained[1, worst]:.4g}, so the "
        "predictions are extrapolating. Give the inputs on the scale that the fit was given."
    ]
