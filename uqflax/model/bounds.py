"""The default conformal intervals of a model, as a pure JAX function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.conformal.intervals import Bounds
from uqflax.conformal.thresholds import needed_rank, shortfall
from uqflax.data.inputs import Inputs
from uqflax.errors import InputError
from uqflax.likelihoods.support import BOUND_ROUNDING, Support
from uqflax.model.calibrate import Calibration
from uqflax.model.function import parts_for
from uqflax.model.predictor import Predictor
from uqflax.predictive.mixture import Mixture


def bounds_function(calibration: Calibration, coverage: float) -> Callable[[Inputs], Bounds]:
    """From (rows, ...) inputs to the (rows × positions, targets) bounds of `Model.interval`.

    After cross-fitting these are CV+, which calls the predictor of every fold.
    """
    predictors = [fold.predictor.gathered() for fold in calibration.folds]
    if predictors[0].schema.classes:
        raise InputError("Classes have no intervals, and sets are not exported. Give no coverage.")
    scores = [fold.scores("scaled", coverage) for fold in calibration.folds]
    count = sum(map(len, scores))
    place = count - int(needed_rank(count, coverage)) + 1  # of a bound, from the outside
    if place < 1:
        raise InputError(f"{shortfall(count, coverage)} Give a lower coverage, or none.")
    largest = [np.sort(of_fold, axis=0)[-place:].T for of_fold in scores]
    logged = False if predictors[0].logged is None else predictors[0].logged

    def function(rows: Inputs) -> Bounds:
        mixtures = [_uncalibrated(predictor, rows) for predictor in predictors]
        bands = [mixture.centre_and_spread() for mixture in mixtures]

        def bound(side: int) -> jax.Array:
            if len(bands) == 1:
                ((centre, spread),) = bands
                return centre + side * spread * largest[0][:, 0]
            reaches = [
                side * centre[..., None] + spread[..., None] * of_fold
                for (centre, spread), of_fold in zip(bands, largest, strict=True)
            ]
            return side * jnp.sort(jnp.concatenate(reaches, axis=-1))[..., -place]

        lower, upper = (jnp.where(logged, jnp.exp(end), end) for end in map(bound, (-1, 1)))
        return _tightened(mixtures[0].support, lower, upper)

    return function


def _uncalibrated(predictor: Predictor, rows: Inputs) -> Mixture:
    parts = parts_for(predictor, rows)
    flat = [part._replace(outputs=jax.lax.collapse(part.outputs, 1, -1)) for part in parts]
    return Mixture.tempered(flat, np.array(predictor.weights), 1.0)


def _tightened(support: Support, lower: jax.Array, upper: jax.Array) -> tuple:
    """`Support.tighten` in JAX, with NaN for an interval that is empty."""
    first = jnp.ceil(lower - BOUND_ROUNDING * jnp.maximum(jnp.abs(lower), 1))
    last = jnp.floor(upper + BOUND_ROUNDING * jnp.maximum(jnp.abs(upper), 1))

    def tightened(end: jax.Array, whole: jax.Array) -> jax.Array:
        whole = jnp.where(first > last, jnp.round((lower + upper) / 2), whole)
        end = jnp.where(support.discrete, whole, end) if np.any(support.discrete) else end
        return jnp.where(lower > upper, jnp.nan, end.clip(support.low, support.high))

    return tightened(lower, first), tightened(upper, last)
