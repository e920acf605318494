"""SWAG: a normal distribution fitted to the optimiser's path (Maddox et al. 2019)."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.engine.feed import DeviceData
from uqflax.engine.hosts import fetch
from uqflax.engine.loop import LoopResult, Runtime, run
from uqflax.engine.mesh import Cost
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import SGD, TrainState, train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.methods import prior
from uqflax.methods.method import Method
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.methods.vector import Vector, ravel
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

MIN_SD = 1e-6  # of a weight that never moves; float32 resolves little less


class SWAG(Method):
    """Training goes on at a constant rate, and the weights that it visits give the spread."""

    draws: int = option(250, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float = option(1.0, PRIOR_HELP, above=0)
    snapshots: int = option(30, "Weights that SWAG collects.", at_least=2, at_most=1000)
    snapshot_every: int = option(20, "Steps between snapshots.", at_least=1, at_most=10_000)
    snapshot_rate: float = option(
        2e-3, "The learning rate between snapshots. It sets the spread of the draws.", above=0
    )
    kind = "approximation"

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        return prior.draw_weights(recipe, key, self.prior_scale)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        return prior.posterior_loss(replica, weights, batch, key)

    def training_for(self, training: Training) -> Training:
        return prior.without_decay(training)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        count = len(tasks) * (self.draws + self.snapshots)
        placement = prior.place_draws(tasks[0].recipe, count, runtime)
        trained = train(data, tasks, 1, runtime)
        continued = list(map(_continued, tasks, trained))
        blocks = [self.snapshot_every] * self.snapshots
        program = Snapshots(is_flat=placement.mesh is None)
        of_snapshots = placement.replace(count=len(tasks) * self.snapshots)
        collected = run(program, data, continued, 1, blocks, runtime, of_snapshots)
        return list(map(functools.partial(_draws, placement), tasks, trained, collected))


class ConstantRate(Training):
    """Training at a constant learning rate."""

    def rate_at(self, step: jax.Array) -> Any:
        return self.learning_rate


class Snapshots(SGD):
    """Gradient descent that records the parameters at the end of each block."""

    is_flat: bool = True  # or else by path, for draws that are sharded
    activity = "Collecting"

    def advance(
        self, data: DeviceData, replica: Replica, state: TrainState, steps: jax.Array
    ) -> tuple[TrainState, tuple[Vector]]:
        state, _ = super().advance(data, replica, state, steps)
        params = optax.tree.cast(state.weights.params, np.float32)
        return state, (ravel(params)[0] if self.is_flat else params,)

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        cost = super().cost(data, recipe)
        recorded = (1 + recipe.method.snapshots) * cost.result_bytes
        return cost._replace(result_bytes=recorded, is_recorded=True)


def _continued(task: Task, trained: Draws) -> Task:
    """The task that goes on from the trained weights, on all rows."""
    recipe = task.recipe
    changes: dict[str, Any] = {"learning_rate": recipe.method.snapshot_rate, "schedule": None}
    changes |= {"validation_fraction": 0, "ema": None}
    training = ConstantRate(**vars(recipe.training) | changes)
    return dataclasses.replace(
        task, recipe=recipe.replace(training=training), start=trained.weights
    )


def _draws(placement: Placement, task: Task, trained: Draws, collected: LoopResult) -> Draws:
    method, (last, _, diverged_at) = task.recipe.method, collected.results
    if trained.failure or diverged_at.any():
        diverged = "Training diverged between snapshots. Try a lower snapshot_rate."
        return Draws({}, trained.history, trained.failure or diverged)
    (snapshots,) = placement.flatten(collected.records)
    drawn = sample(snapshots, method.draws, prior.generator(task), placement)
    arrays = prior.independent_draws(drawn, prior.first(fetch(last)), method.prior_scale, placement)
    note = (
        "Each batch holds nearly all rows, so SWAG's snapshots barely differ and it understates "
        "the epistemic spread. Lower batch_size."
    )
    is_quiet = (task.recipe.training.batch_size or 0) > len(task.rows) * 3 / 4
    return Draws(arrays, trained.history, notes=(note,) if is_quiet else ())


def sample(
    snapshots: Vector, draws: int, generator: np.random.Generator, placement: Placement
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """(snapshots, ...) -> chunks of (draws, weights) values and their (draws,) log densities.

    The covariance is half that of the snapshots, plus half of its diagonal. Sharded snapshots stay
    on the devices, where all products with them are taken.
    """
    snapshots = jax.tree.map(_widened, snapshots)
    count = len(jax.tree.leaves(snapshots)[0])
    mean = jax.tree.map(lambda a: a.mean(axis=0), snapshots)
    snapshots = jax.tree.map(lambda a, m: (a - m) / (2 * (count - 1)) ** 0.5, snapshots, mean)
    sd = jax.tree.map(lambda a: ((a**2).sum(axis=0) ** 0.5).clip(MIN_SD), snapshots)
    # Over `sd`, the covariance is I + factor.T @ factor.
    factor = jax.tree.map(lambda a, s: a / s, snapshots, sd)
    like, mean, sd = fetch(mean), *(prior.ravel_draws(fetch(each), 0) for each in (mean, sd))
    del snapshots
    # Woodbury's identity leaves only a (snapshots, snapshots) matrix to factorise.
    root = np.linalg.cholesky(np.eye(count) + _products(factor, factor))
    # The generator gives all noise for the weights, and then all for the snapshots.
    chunks, ahead = placement.chunks(draws), copy.deepcopy(generator)
    for size in chunks:
        ahead.standard_normal((size, len(sd)))
    for size in chunks:
        own = generator.standard_normal((size, len(sd)))
        mixing = ahead.standard_normal((size, count))
        mixed = jax.tree.map(functools.partial(_contract, mixing, axes=1), factor)
        noise = own + prior.ravel_draws(mixed)
        by_path = placement.put(prior.unravel_draws(own, like)) if isinstance(like, dict) else own
        # The squared distance of `noise`, in a form in which no large terms cancel.
        unused = np.linalg.solve(root, mixing.T - _products(factor, by_path))
        extra = (mixing**2).sum(axis=1) - (unused**2).sum(axis=0)
        log_q = prior.log_normal(sd * own, sd, np) - extra / 2 - np.log(np.diag(root)).sum()
        yield mean + sd * noise, log_q


def _widened(array: Any) -> Any:
    return array if isinstance(array, jax.Array) else array.astype(float)


def _products(first: Vector, second: Vector) -> np.ndarray:
    """(m, ...) and (n, ...) vectors -> (m, n) on the host."""
    by_array = jax.tree.map(lambda a, b: _contract(a, b, [[*range(1, a.ndim)]] * 2), first, second)
    return np.sum(jax.tree.leaves(by_array), axis=0, dtype=float)


def _contract(first: Any, second: Any, axes: Any) -> np.ndarray:
    """`tensordot` where the arrays lie, with the result on the host."""
    on_device = isinstance(first, jax.Array) or isinstance(second, jax.Array)
    with jax.default_matmul_precision("highest"):
        return fetch((jnp if on_device else np).tensordot(first, second, axes))
