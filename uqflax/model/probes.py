"""A few outputs that show whether the user's own code still computes what it did.

A run holds only the name of such code, and two lambdas or two edits of a class share a name.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.conformal.bands import Band
from uqflax.data.schema import Schema
from uqflax.likelihoods import Categorical
from uqflax.model.calibrating import Fold
from uqflax.model.config import Config
from uqflax.model.predictor import Predictor
from uqflax.model.preparation import recipe_for
from uqflax.networks import NETWORKS
from uqflax.networks.architecture import Architecture

ROWS, MOST_VALUES = 8, 64
# Of the outputs' own scale. Devices round differently, and far more so in 16-bit floats.
TOLERANCE, TOLERANCE_16_BIT = 1e-3, 5e-2


def predictions(predictor: Predictor, x: np.ndarray) -> dict[str, np.ndarray]:
    """For the first rows of `x`, or for random ones if it has none."""
    x = x[:ROWS] if len(x) else predictor.x_scaler.undo(_random_rows(x.shape[1:]))
    p = predictor.uncalibrated().predict(x)
    if predictor.schema.classes:  # Logs, since a sure model's probabilities would hide a change.
        values = np.log(p.probs + 1e-30)
        return {"x": x, "values": values, "scale": 1 + np.abs(values).max(axis=1, keepdims=True)}
    return {"x": x, "values": np.stack([p.mean, p.std]), "scale": p.std + p.mean.std(axis=0)}


def predicts_as_before(predictor: Predictor, before: dict[str, np.ndarray]) -> bool:
    now = predictions(predictor, before["x"])["values"]
    return _agree(now, before["values"], before["scale"], _program(predictor))


def scores_as_before(fold: Fold) -> bool:
    """For format 1, which saved no predictions but those behind its conformal scores.

    Runs that predict with dropout masks, or with a likelihood's own class probabilities, are let
    through: it may have drawn other masks, and it ignored those probabilities.
    """
    predictor, part = fold.predictor, slice(4 * ROWS)
    if not len(fold.x) or "passes" in predictor.recipe.method.draw_axes:
        return True
    p = predictor.predict(fold.x[part], None if fold.errors is None else fold.errors[part])
    if not predictor.schema.classes:  # to a twentieth of an sd
        now = Band.of(p, "scaled").scores(fold.y[part])
        return _agree(now, fold.summary[part], 0.05 / TOLERANCE, _program(predictor))
    is_plain = type(predictor.recipe.likelihood) is Categorical
    return not is_plain or _agree(p.probs, fold.summary[part], 1.0, _program(predictor))


def first_outputs(config: Config, schema: Schema) -> list[float] | None:
    """Those of the user's own network before training; None for a built-in one."""
    if type(config.network) in NETWORKS.values():
        return None
    return np.asarray(_untrained(recipe_for(config, schema).architecture), float).tolist()


def starts_as_before(config: Config, schema: Schema, before: list[float] | None) -> bool:
    if before is None or (now := first_outputs(config, schema)) is None:
        return True
    program = functools.partial(_untrained, recipe_for(config, schema).architecture)
    scale = np.abs(np.nan_to_num(before, posinf=0, neginf=0)).max()
    return _agree(np.array(now), np.array(before), scale, program)


@functools.partial(jax.jit, static_argnums=0)
def _untrained(architecture: Architecture) -> jax.Array:
    def lively(array: jax.Array) -> jax.Array:  # A layer that starts at 0 would hide the others.
        pattern = 0.1 * jnp.cos(jnp.arange(array.size)).reshape(array.shape)
        return jnp.where(array.any(), array, pattern.astype(array.dtype))

    weights = architecture.init(key := jax.random.key(0))
    weights = weights._replace(params=jax.tree.map(lively, weights.params))
    x = jnp.asarray(_random_rows(architecture.input_shape), jnp.float32)
    with jax.default_matmul_precision("highest"):
        return architecture.apply(weights, x, key, "dropout")[0].T.ravel()[:MOST_VALUES]


def _program(predictor: Predictor) -> Callable[[], Any]:
    row = np.zeros((1, *predictor.recipe.architecture.input_shape), np.float32)
    return lambda: predictor.outputs(jnp.asarray(row), predictor.default_key)


def _random_rows(shape: tuple[int, ...]) -> np.ndarray:
    """Half are positive, for a network that takes logs or indices."""
    rows = np.random.RandomState(0).normal(size=(ROWS, *shape))  # NumPy never changes this stream.
    rows[::2] = np.abs(rows[::2])
    return rows


def _agree(now: np.ndarray, before: np.ndarray, scale: Any, program: Callable[[], Any]) -> bool:
    def within(tolerance: float) -> bool:
        allowed = tolerance * np.nan_to_num(scale, nan=np.finfo(float).max)
        return np.allclose(now, before, rtol=1e-5, atol=allowed, equal_nan=True)

    if now.shape != before.shape:
        return False
    return within(TOLERANCE) or (
        within(TOLERANCE_16_BIT) and "f16[" in str(jax.make_jaxpr(program)())
    )
