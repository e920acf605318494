"""What the Bayesian methods share: the prior, the likelihood of a task's rows, and the draws."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.inputs import Inputs
from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import Runtime
from uqflax.engine.placement import Placement
from uqflax.engine.task import Batch, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.errors import InputError, NotAssessableError
from uqflax.methods.vector import as_vector, total
from uqflax.networks.architecture import Arrays, Weights

PRIOR_HELP = "The sd of each weight's prior. If not given, laplace fits it."
DRAWS_HELP = "Draws kept; for mcmc, of each chain. Unless it is given, laplace keeps 1,000."
MAX_DRAWS = 100_000
MAX_BYTES = 4e9  # of one fit's largest arrays on a host
CHUNK_VALUES = 1 << 21  # held at once on a CPU by one replica as it goes through its rows


def draw_weights(recipe: Recipe, key: jax.Array, prior_scale: float | jax.Array) -> Weights:
    """Weights from the prior, under which all are independent and N(0, prior_scale²)."""
    architecture = recipe.architecture
    shapes = jax.eval_shape(architecture.init, key)
    if shapes.state and not architecture.analysis.state_is_fixed:
        raise NotAssessableError(
            f"The network's state, such as {next(iter(shapes.state))}, follows the rows and has no "
            "prior. Use a network without BatchNorm or other state that training changes."
        )
    noise = jax.random.normal(key, (count(shapes.params),), jnp.float32)
    constants = architecture.init(key).state if shapes.state else {}
    return Weights(unravel_draws(prior_scale * noise, shapes.params), constants)


def log_normal(values: Any, scale: Any, xp: Any = jnp) -> Any:
    """(..., weights) -> (...) the log density of independent N(0, scale²) values."""
    return -((values / scale) ** 2 / 2 + xp.log(scale) + math.log(2 * math.pi) / 2).sum(axis=-1)


def predict(recipe: Recipe, weights: Weights, x: Inputs) -> jax.Array:
    """(rows, width) outputs, with no dropout and with stored batch statistics.

    They are computed in float32 at least, since rounding would stall a sampler's small steps.
    """
    return recipe.architecture.apply(weights, x, jax.random.key(0), "predict", jnp.float32)[0]


def log_likelihood(
    data: DeviceData, replica: Replica, weights: Weights, limit: int | None = None
) -> jax.Array:
    """The sum over all of a task's rows, in chunks that compute at most `limit` values."""
    recipe, rows = replica.recipe, data.rows.shape[1]

    def chunk_total(positions: jax.Array) -> jax.Array:
        batch = data.take(replica.task, jnp.minimum(positions, rows - 1))
        by_row = recipe.log_likelihood(predict(recipe, weights, batch.x), batch)
        return by_row.sum(where=positions < replica.rows)

    chunks = row_chunks(rows, recipe.architecture.profile.activations, limit)
    if len(chunks) == 1:
        return chunk_total(chunks[0])
    # A gradient recomputes each chunk, or it would hold the activations of all of them.
    return jax.lax.map(jax.checkpoint(chunk_total), chunks).sum()


def row_chunks(rows: int, values: int, limit: int | None = None) -> np.ndarray:
    """(chunks, size) positions that cover the rows, if one row takes `values` of memory."""
    chunks = math.ceil(rows / max(1, (limit or CHUNK_VALUES) // values))
    return np.arange(chunks * math.ceil(rows / chunks), dtype=np.int32).reshape(chunks, -1)


def posterior_loss(
    replica: Replica, weights: Weights, batch: Batch, key: jax.Array
) -> tuple[jax.Array, Arrays]:
    """A `Method.loss`: minus the log posterior for each row, as one batch estimates it.

    The method needs a `prior_scale`, the sd of each weight's normal prior.
    """
    recipe = replica.recipe
    outputs, state = recipe.method.apply(recipe, weights, batch.x, key, "train")
    vector, _ = as_vector(weights.params)
    penalty = total(lambda values: (values / recipe.method.prior_scale) ** 2, vector) / 2
    return penalty / replica.rows - recipe.log_likelihood(outputs, batch).mean(), state


def without_decay(training: Training) -> Training:
    """Weight decay would act as a second prior."""
    return training.replace(weight_decay=training.weight_decay and 0.0)


def generator(task: Task) -> np.random.Generator:
    """For the draws of an approximation, which hosts make in float64, a chunk at a time."""
    return np.random.default_rng([task.seed, task.stream, 1])  # [seed, 0] would repeat the split's


def independent_draws(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    network: Weights,
    prior_scale: float,
    placement: Placement,
) -> dict[str, Any]:
    """The `Draws.arrays` of chunks of (draws, weights) values and their (draws,) log densities.

    All draws take this network's state.
    """
    return placement.concatenate(
        {
            "params": unravel_draws(values.astype(np.float32), network.params),
            "state": {path: np.stack([a] * len(values)) for path, a in network.state.items()},
            "log_q": log_q,
            "log_prior": log_normal(values, prior_scale, np),
        }
        for values, log_q in chunks
    )


def first(stacked: Weights) -> Weights:
    """The first member of (members, ...) weights."""
    return jax.tree.map(lambda array: array[0], stacked)


def param_shapes(recipe: Recipe) -> Arrays:
    """The shape and type of each of the network's parameters."""
    return jax.eval_shape(lambda: recipe.architecture.init(jax.random.key(0))).params


def count(params: Arrays) -> int:
    """The number of weights in arrays, or in their shapes."""
    return sum(array.size for array in params.values())


def ravel_draws(arrays: Any, stacked: int = 1) -> np.ndarray:
    """(draws, weights) in float64, from (draws, ...) host arrays, or with no `stacked` axis."""
    flat = [np.reshape(a, (*a.shape[:stacked], -1)) for a in jax.tree.leaves(arrays)]
    return np.concatenate(flat, axis=-1, dtype=np.float64)


def unravel_draws(values: Any, shapes: Arrays) -> Arrays:
    """The inverse of `ravel_draws` for (..., weights) values. It copies no NumPy array."""
    paths = sorted(shapes)
    ends = np.cumsum([shapes[path].size for path in paths]).tolist()
    return {
        path: values[..., start:end].reshape(values.shape[:-1] + shapes[path].shape)
        for path, start, end in zip(paths, [0, *ends], ends, strict=False)
    }


def check_size(size: float, what: str, remedy: str) -> None:
    """Refuse to allocate this many bytes if they are too many."""
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. "
            f"{remedy}"
        )


def check_draws(draws: int, weights: int) -> None:
    """Refuse more float32 draws of the weights than a host may hold."""
    what = f"{draws:,} draws of {weights:,} weights"
    check_size(4 * draws * weights, what, "Lower draws, or use a smaller network or more devices.")


def place_draws(
    recipe: Recipe, draws: int, runtime: Runtime, shapes: dict[str, Any] | None = None
) -> Placement:
    """Where this many draws of the weights go, counting all tasks. It refuses what fits nowhere.

    Draws of something else, which lie beside the weights, have these `shapes` by name.
    """
    architecture = recipe.architecture
    on_host = Placement(architecture, runtime.hardware, draws, shapes or architecture.shapes)
    beside = param_shapes(recipe) if shapes else None
    placement = on_host.planned(beside, least=2 if on_host.host_bytes > MAX_BYTES else 1)
    if placement.host_bytes > MAX_BYTES:
        check_draws(draws, sum(map(math.prod, on_host.shapes.values())))
    return placement
