"""How one network fits a task's rows, and the noise level that its residuals call for."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uqflax.engine.tasks import Batch, DeviceData, Recipe
from uqflax.likelihoods import Categorical
from uqflax.methods.posterior import log_probs, predict, row_chunks
from uqflax.networks.architecture import SHARED, Weights

SEARCH = -2.0, 25.0  # asinh of a shared value: noise sds from the least allowed to 1e11
HALVINGS = 30


class Assessment(NamedTuple):
    weights: Weights
    log_likelihood: Any
    noise: dict[str, Any]  # (targets,) "noise_sd" and "residual_rms"; empty for classes


@functools.partial(jax.jit, static_argnames="fits_shared")
def assess(
    recipe: Recipe, weights: Weights, data: DeviceData, task: Any, rows: Any, fits_shared: bool
) -> Assessment:
    """With `fits_shared`, first fit the likelihood's own values, which a user's network lacks."""
    architecture, likelihood = recipe.architecture, recipe.likelihood

    chunks = row_chunks(data.rows.shape[1], architecture.profile.activations)
    is_real, chunks = chunks.ravel() < rows, jnp.minimum(chunks, rows - 1)
    batch = data.take(task, chunks.ravel())  # Its x is never used, and so never computed.
    with jax.default_matmul_precision("highest"):
        outputs = jax.lax.map(
            lambda part: predict(recipe, weights, data.take(task, part).x), chunks
        )
        outputs = outputs.reshape(-1, architecture.width)
        if fits_shared and architecture.shared:
            shared = _best_shared(recipe, outputs, batch, is_real)
            weights = weights._replace(params=weights.params | {SHARED: shared})
            outputs = outputs.at[:, architecture.outputs :].set(shared)
        total = log_probs(recipe, outputs, batch).sum(where=is_real)
        if isinstance(likelihood, Categorical):
            return Assessment(weights, total, {})
        p = recipe.distribution(outputs, batch.errors)
        squares = {
            "noise_sd": likelihood.variance(p),
            "residual_rms": (batch.y - likelihood.mean(p)) ** 2,
        }
    noise = {name: each.mean(0, where=is_real[:, None]) ** 0.5 for name, each in squares.items()}
    return Assessment(weights, total, noise)


def _best_shared(recipe: Recipe, outputs: jax.Array, batch: Batch, is_real: jax.Array) -> jax.Array:
    """(shared,) by bisection on the log-likelihood's slope. Each belongs to one target alone."""
    architecture = recipe.architecture

    def log_likelihood(shared: jax.Array) -> jax.Array:
        changed = outputs.at[:, architecture.outputs :].set(shared)
        return log_probs(recipe, changed, batch).sum(where=is_real)

    def halve(_: jax.Array, bounds: tuple) -> tuple:
        low, high = bounds
        middle = (low + high) / 2
        rises = jax.grad(log_likelihood)(jnp.sinh(middle)) > 0
        return jnp.where(rises, middle, low), jnp.where(rises, high, middle)

    bounds = tuple(jnp.full(architecture.shared, bound, jnp.float32) for bound in SEARCH)
    return jnp.sinh(jax.lax.fori_loop(0, HALVINGS, halve, bounds)[0])
