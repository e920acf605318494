"""What the Bayesian methods share: the prior, the likelihood of a task's rows, and flat weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.tasks import Batch, DeviceData, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.errors import InputError, NotAssessableError
from uqflax.networks.architecture import Arrays, Weights

PRIOR_HELP = "The sd of each weight's prior. If not given, laplace fits it."
DRAWS_HELP = "Draws kept; for mcmc, of each chain. Unless it is given, laplace keeps 1,000."
MAX_DRAWS = 100_000
MAX_BYTES = 4e9  # of one fit's largest arrays
CHUNK_VALUES = 1 << 21  # held at once by one replica as it goes through its rows


def draw_weights(recipe: Recipe, key: jax.Array, prior_scale: Any) -> Weights:
    """Weights from the prior, under which all are independent and N(0, prior_scale²)."""
    architecture = recipe.architecture
    like = jax.eval_shape(architecture.init, key)
    if like.state and not architecture.survey.state_is_fixed:
        raise NotAssessableError(
            f"The network's state, such as {next(iter(like.state))}, follows the rows and has no "
            "prior. Use a network without BatchNorm or other state that training changes."
        )
    noise = jax.random.normal(key, (count(like.params),), jnp.float32)
    constants = architecture.init(key).state if like.state else {}
    return Weights(unflatten(prior_scale * noise, like.params), constants)


def log_normal(values: Any, scale: Any, xp: Any = jnp) -> Any:
    """(..., weights) -> (...) the log density of independent N(0, scale²) values."""
    return -((values / scale) ** 2 / 2 + xp.log(scale) + math.log(2 * math.pi) / 2).sum(axis=-1)


def predict(recipe: Recipe, weights: Weights, x: jax.Array) -> jax.Array:
    """(rows, width) outputs, with no dropout and with stored batch statistics.

    They are computed in float32 at least, since rounding would stall a sampler's small steps.
    """
    return recipe.architecture.apply(weights, x, jax.random.key(0), "predict", jnp.float32)[0]


def log_probs(recipe: Recipe, outputs: jax.Array, batch: Batch) -> jax.Array:
    """(rows,) the log-likelihood of each row."""
    return recipe.likelihood.joint_log_prob(recipe.distribution(outputs, batch.errors), batch.y)


def log_likelihood(data: DeviceData, replica: Replica, weights: Weights) -> jax.Array:
    """The sum over all of a task's rows, a chunk at a time."""
    recipe, rows = replica.recipe, data.rows.shape[1]

    def of_chunk(positions: jax.Array) -> jax.Array:
        batch = data.take(replica.task, jnp.minimum(positions, rows - 1))
        each = log_probs(recipe, predict(recipe, weights, batch.x), batch)
        return each.sum(where=positions < replica.rows)

    chunks = row_chunks(rows, recipe.architecture.profile.activations)
    if len(chunks) == 1:
        return of_chunk(chunks[0])
    # A gradient recomputes each chunk, or it would hold the activations of all of them.
    return jax.lax.map(jax.checkpoint(of_chunk), chunks).sum()


def row_chunks(rows: int, values: int) -> Any:
    """(chunks, size) positions that cover the rows, if one row takes `values` of memory."""
    chunks = math.ceil(rows / max(1, CHUNK_VALUES // values))
    return np.arange(chunks * math.ceil(rows / chunks), dtype=np.int32).reshape(chunks, -1)


def posterior_loss(
    replica: Replica, weights: Weights, batch: Batch, key: jax.Array
) -> tuple[jax.Array, Arrays]:
    """A `Method.loss`: minus the log posterior for each row, as one batch estimates it."""
    recipe = replica.recipe
    outputs, state = recipe.method.apply(recipe, weights, batch.x, key, "train")
    penalty = ((flatten(weights.params) / recipe.method.prior_scale) ** 2).sum() / 2
    return penalty / replica.rows - log_probs(recipe, outputs, batch).mean(), state


def without_decay(training: Training) -> Training:
    """Weight decay would act as a second prior."""
    return training.replace(weight_decay=training.weight_decay and 0.0)


def generator(task: Task) -> np.random.Generator:
    """For the draws of an approximation, which are made on the host in float64."""
    return np.random.default_rng([task.seed, task.stream, 1])  # [seed, 0] would repeat the split's


def independent_draws(
    values: np.ndarray, log_q: np.ndarray, like: Weights, prior_scale: float
) -> dict[str, Any]:
    """The `Draws.arrays` of (draws, weights) values. `like` is one network, and lends its state."""
    return {
        "params": unflatten(values.astype(np.float32), like.params),
        "state": {path: np.stack([array] * len(values)) for path, array in like.state.items()},
        "log_q": log_q,
        "log_prior": log_normal(values, prior_scale, np),
    }


def only(stacked: Weights) -> Weights:
    """The one member of (1, ...) weights."""
    return jax.tree.map(lambda array: array[0], stacked)


def param_shapes(recipe: Recipe) -> Arrays:
    """The shape and type of each of the network's parameters."""
    return jax.eval_shape(lambda: recipe.architecture.init(jax.random.key(0))).params


def count(params: Arrays) -> int:
    return sum(array.size for array in params.values())


def flatten(params: Arrays, xp: Any = jnp) -> Any:
    """(weights,) in the order of their paths."""
    return xp.concatenate([params[path].ravel() for path in sorted(params)]).astype(np.float32)


def unflatten(flat: Any, like: Arrays) -> Arrays:
    """The inverse of `flatten`, for JAX or NumPy arrays of shape (..., weights)."""
    paths = sorted(like)
    ends = np.cumsum([like[path].size for path in paths])
    return {
        path: flat[..., end - like[path].size : end].reshape(flat.shape[:-1] + like[path].shape)
        for path, end in zip(paths, ends.tolist(), strict=True)
    }


def check_size(size: float, what: str, remedy: str) -> None:
    """Refuse to allocate this many bytes if they are too many."""
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. "
            f"{remedy}"
        )


def check_draws(draws: int, weights: int) -> None:
    """Refuse more float32 draws of the weights than fit in memory."""
    what = f"{draws:,} draws of {weights:,} weights"
    check_size(4 * draws * weights, what, "Lower draws, or use a smaller network.")
