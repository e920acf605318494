"""Spectral-normalised neural Gaussian processes (Liu et al. 2020), on public names alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_triangular

from uqflax.engine.feed import DeviceData, scan_batches
from uqflax.engine.loop import LoopResult, Program, Runtime, run
from uqflax.engine.mesh import Cost
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.methods.last_layer import with_features
from uqflax.methods.method import Method, map_draws
from uqflax.methods.prior import place_draws
from uqflax.networks import Weights
from uqflax.options import option

# The method's own arrays among a member's. Each hidden kernel has a direction and a least bound.
COEFFICIENTS, FREQUENCIES, PHASES = "sngp:coefficients", "sngp:frequencies", "sngp:phases"
SPREAD, DIRECTION, LEAST_BOUND = "sngp:spread", "sngp:direction:", "sngp:least_bound:"
FIRST_ITERATIONS = 30  # of the power method; each training step takes one more
BLOCK_ROWS = 4096  # that join the precision at once
DRAWS_STREAM = 2  # The split and the other methods use 0 and 1.


class SNGP(Method):
    """Hidden layers of bounded norm, and a Gaussian process in place of the last layer.

    The process has an RBF kernel, as random Fourier features, and a Laplace covariance. It gives
    the logits, or the means; any other outputs, such as a noise level, stay the network's own.
    """

    members: int = option(1, "Networks in the ensemble.", at_least=1, at_most=1000)
    draws: int = option(500, "Draws of each member's process.", at_least=1, at_most=100_000)
    random_features: int = option(
        1024, "Random Fourier features of the process.", at_least=1, at_most=8192
    )
    length_scale: float | None = option(
        None,
        "The kernel's, over the RMS spread of the hidden features as training starts. "
        "Default: 3, or 1 if no hidden kernel is trained.",
        above=0,
    )
    prior_scale: float | None = option(
        None, "The process's prior sd. Default: 1, or 2 for logits.", above=0
    )
    spectral_bound: float = option(2.0, "The largest norm of a layer's kernel.", above=0)
    shards = True

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        params, state = weights = super().init(recipe, key, start)
        row = jax.tree.map(jnp.zeros_like, recipe.architecture.batch_spec(2))
        hidden, *_ = self._network(recipe, weights, row, key, "predict")
        keys = jax.random.split(jax.random.fold_in(key, 2**31), 4)
        size, means = self.random_features, recipe.likelihood.locations(recipe.targets)
        state = state | {
            FREQUENCIES: jax.random.normal(keys[0], (hidden.shape[-1], size), jnp.float32),
            PHASES: jax.random.uniform(keys[1], (size,), jnp.float32, 0, 2 * math.pi),
            SPREAD: jnp.float32(0),
        }
        again = super().init(recipe, keys[3], start).params
        for path in _kernels(params):
            norm, state[DIRECTION + path] = _first_norm(_matrix(path, params[path]), keys[2])
            # A kernel that is given or loaded, rather than drawn, keeps its function.
            state[LEAST_BOUND + path] = norm * jnp.array_equal(params[path], again[path])
        return Weights(params | {COEFFICIENTS: jnp.zeros((size, means), jnp.float32)}, state)

    def apply(
        self, recipe: Recipe, weights: Weights, x: Any, key: jax.Array, mode: Any
    ) -> tuple[jax.Array, dict]:
        return self.forward(recipe, weights, x, key, mode)[1:]

    def forward(
        self, recipe: Recipe, weights: Weights, x: Any, key: jax.Array, mode: Any
    ) -> tuple[jax.Array, jax.Array, dict]:
        """(rows, random_features), whose products approximate the kernel; then as `apply`."""
        hidden, outputs, state = self._network(recipe, self.bounded(weights), x, key, mode)
        if (
            mode == "train"
        ):  # The first batch sets the units, so that the defaults suit any network.
            spread = jax.lax.stop_gradient(_by_position(hidden).var(axis=0).sum() ** 0.5)
            state[SPREAD] = jnp.where(state[SPREAD] > 0, state[SPREAD], spread)
        length, scale = self.length_scale, self.prior_scale
        if length is None:
            length = 3.0 if len(_kernels(weights.params)) > 1 else 1.0
        if scale is None:
            scale = 2.0 if recipe.likelihood.is_classification else 1.0
        hidden /= length * jnp.where(state[SPREAD] > 0, state[SPREAD], 1)
        waves = jnp.cos(hidden @ state[FREQUENCIES] + state[PHASES])
        features = scale * (2 / self.random_features) ** 0.5 * waves
        means = features @ weights.params[COEFFICIENTS]
        return features, outputs.at[..., : means.shape[-1]].set(means), state

    def bounded(self, weights: Weights) -> Weights:
        """The weights that the network uses: each kernel is scaled down to the spectral bound."""
        params, state = dict(weights.params), dict(weights.state)
        for path in _kernels(params):
            matrix = _matrix(path, params[path])
            norm, state[DIRECTION + path] = _norm(matrix, state[DIRECTION + path])
            bound = jnp.maximum(self.spectral_bound, state[LEAST_BOUND + path])
            params[path] *= bound / jnp.maximum(norm, bound)
        return Weights(params, state)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, dict]:
        """Minus the log posterior for each row or position. The coefficients' prior is N(0, 1)."""
        outputs, state = self.apply(replica.recipe, weights, batch.x, key, "train")
        penalty = (weights.params[COEFFICIENTS] ** 2).sum() / (2 * replica.rows)
        total = (penalty - replica.recipe.log_likelihood(outputs, batch)).sum()
        return total / jnp.maximum(_is_unmasked(batch).sum(), 1), state

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        recipe = tasks[0].recipe
        shapes = {"offsets": (recipe.likelihood.locations(recipe.targets), self.random_features)}
        pairs = len(tasks) * self.members * math.ceil(self.draws / 2)
        placement = place_draws(recipe, pairs, runtime, shapes)
        trained = train(data, tasks, self.members, runtime)
        on_all_rows = [
            dataclasses.replace(task, recipe=_without_validation(task.recipe), start=draws.weights)
            for task, draws in zip(tasks, trained, strict=True)
        ]
        batch_size = recipe.training.batch_size or 1
        steps = math.ceil(max(len(task.rows) for task in tasks) / batch_size)
        blocks = min(steps, math.ceil(steps * _batch_positions(recipe) / BLOCK_ROWS))
        epoch = [math.ceil(steps / blocks)] * blocks
        roots = run(Precision(), data, on_all_rows, self.members, epoch, runtime)
        return list(map(functools.partial(_draws, placement), tasks, trained, roots))

    def outputs(self, recipe: Recipe, arrays: dict, x: Any, key: jax.Array) -> jax.Array:
        """A member's draws come in mirrored pairs, so their mean is the trained network's."""

        def one_member(member: tuple[Weights, jax.Array]) -> jax.Array:
            weights, offsets = member
            features, centre, _ = self.forward(recipe, weights, x, key, "predict")
            changes = jnp.einsum("...f,dmf->d...m", features, offsets)
            changes = jnp.concatenate([changes, -changes])
            centre = jnp.broadcast_to(centre, (len(changes), *centre.shape))
            return centre.at[..., : changes.shape[-1]].add(changes)

        members = Weights(arrays["params"], arrays["state"]), arrays["offsets"]
        by_member = map_draws(one_member, members, recipe, len(jax.tree.leaves(x)[0]))
        return jax.lax.collapse(by_member, 0, 2)

    def _network(
        self, recipe: Recipe, weights: Weights, x: Any, key: jax.Array, mode: Any
    ) -> tuple[jax.Array, jax.Array, dict]:
        return with_features(lambda x: Method.apply(self, recipe, weights, x, key, mode), x)


def _kernels(params: dict) -> list[str]:
    return [path for path, array in params.items() if path.endswith("kernel") and array.ndim > 1]


def _matrix(path: str, kernel: jax.Array) -> jax.Array:
    """(inputs, outputs). The last two axes of attention's projections are heads and their units."""
    has_heads = kernel.ndim > 2 and path.endswith(("query.kernel", "key.kernel", "value.kernel"))
    return kernel.reshape(-1, math.prod(kernel.shape[-2 if has_heads else -1 :]))


def _norm(matrix: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of the power method: the spectral norm, and the (outputs,) direction that has it."""
    left = _unit(matrix @ direction)
    right = _unit(left @ matrix)
    # A kernel of zeros has no direction, and must not lose the one that it will need.
    return left @ matrix @ right, jnp.where(right.any(), right, direction)


def _first_norm(matrix: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    first = _norm(matrix, jax.random.normal(key, matrix.shape[1:], matrix.dtype))
    return jax.lax.fori_loop(0, FIRST_ITERATIONS, lambda _, last: _norm(matrix, last[1]), first)


def _unit(vector: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(vector / (jnp.linalg.norm(vector) + 1e-12))


def _by_position(array: jax.Array) -> jax.Array:
    """(..., size) -> (rows, size), with a row for each token or pixel that has a target."""
    return array.reshape(-1, array.shape[-1])


def _is_unmasked(batch: Batch) -> jax.Array:
    return ~jnp.isnan(batch.y).any(axis=-1)


def _batch_positions(recipe: Recipe) -> int:
    return (recipe.training.batch_size or 1) * math.prod(recipe.architecture.positions or ())


def _without_validation(recipe: Recipe) -> Recipe:
    return recipe.replace(training=recipe.training.replace(validation_fraction=0))


class Precision(Program):
    """One epoch that gives upper triangular roots R of the coefficients' precisions, RᵀR.

    Each mean has its own, and logits share one. A sum of the precisions themselves, in float32,
    would round away the prior, which is all that sets the variance far from the data.
    """

    activity = "Covariance"

    def start(self, data: DeviceData, replica: Replica) -> jax.Array:
        prior = jnp.eye(replica.recipe.method.random_features, dtype=jnp.float32)
        return jnp.tile(prior, (_precisions(replica.recipe), 1, 1))

    def advance(
        self, data: DeviceData, replica: Replica, state: jax.Array, steps: jax.Array
    ) -> tuple[jax.Array, None]:
        recipe, key = replica.recipe, replica.key(3)

        def step(_: None, batch: Batch, number: jax.Array) -> tuple[None, tuple]:
            features, outputs, _ = recipe.method.forward(
                recipe, replica.start, batch.x, key, "predict"
            )
            information = _information(recipe, outputs, batch, jax.random.fold_in(key, number))
            # The epoch's last batch is filled up with rows that have been counted.
            is_new = number * len(outputs) + jnp.arange(len(outputs)) < replica.rows
            counts = (is_new & _is_unmasked(batch).T).T.reshape(-1, 1)
            return None, (
                jnp.where(counts, _by_position(features), 0),
                jnp.where(counts, information, 0),
            )

        def joined(part: tuple[jax.Array, jax.Array]) -> jax.Array:
            root, weight = part
            return jnp.linalg.qr(jnp.vstack([root, weight[:, None] ** 0.5 * features]), mode="r")

        with jax.default_matmul_precision("highest"):
            _, by_step = scan_batches(step, None, data, replica, steps)
            features, information = map(_by_position, by_step)
            return jax.lax.map(joined, (state, information.T)), None

    def result(self, state: jax.Array) -> jax.Array:
        return state

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        cost, size = super().cost(data, recipe), recipe.method.random_features
        roots = 4 * _precisions(recipe) * size**2
        rows = min(math.prod(data.y.shape[1:-1]), BLOCK_ROWS) + _batch_positions(recipe)
        return cost._replace(
            state_bytes=cost.result_bytes + roots,
            activation_bytes=cost.activation_bytes + 3 * 4 * (rows + size) * size,
            result_bytes=roots,
        )


def _precisions(recipe: Recipe) -> int:
    return 1 if recipe.likelihood.is_classification else recipe.likelihood.locations(recipe.targets)


def _information(recipe: Recipe, outputs: jax.Array, batch: Batch, key: jax.Array) -> jax.Array:
    """(rows, precisions) what each row tells of each mean, or at most of any logit."""
    likelihood = recipe.likelihood

    def diagonal(outputs: jax.Array, errors: jax.Array | None, key: jax.Array) -> jax.Array:
        fisher = likelihood.fisher(outputs, recipe.targets, errors, key).diagonal()
        fisher = jnp.maximum(fisher[: likelihood.locations(recipe.targets)], 0)
        return fisher.max(keepdims=True) if likelihood.is_classification else fisher

    outputs = _by_position(outputs)
    return jax.vmap(diagonal)(outputs, batch.errors, jax.random.split(key, len(outputs)))


def _draws(placement: Placement, task: Task, trained: Draws, precision: LoopResult) -> Draws:
    """The trained arrays, and (members, pairs of draws, means, random_features) offsets."""
    roots = precision.results
    if trained.failure or not np.isfinite(placement.fetch(roots.sum())):
        failure = "The network's outputs are not finite on every training row. Check its inputs."
        return Draws({}, trained.history, trained.failure or failure)
    members, size, means = trained.weights.params[COEFFICIENTS].shape
    pairs = math.ceil(task.recipe.method.draws / 2)
    generator = np.random.default_rng([task.seed, task.stream, DRAWS_STREAM])

    def chunks() -> Iterator[np.ndarray]:
        for member in range(members):
            own = placement.fetch(roots[member])
            for count in placement.chunks(pairs):
                chunk = generator.standard_normal((count, means, size), np.float32)
                for mean in range(means):
                    chunk[:, mean] = solve_triangular(own[mean % len(own)], chunk[:, mean].T).T
                yield chunk

    offsets = placement.concatenate(chunks())
    offsets = placement.map(lambda a: a.reshape(members, pairs, means, size), offsets, stacked=2)
    return dataclasses.replace(trained, arrays=trained.arrays | {"offsets": offsets})
