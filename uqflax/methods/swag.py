"""SWAG: a normal distribution fitted to the optimiser's path (Maddox et al. 2019)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import LoopResult, Runtime, run
from uqflax.engine.sgd import SGD, TrainState, train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.methods import prior
from uqflax.methods.method import Method
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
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
        profile = tasks[0].recipe.architecture.profile
        prior.check_draws(len(tasks) * (self.draws + self.snapshots), profile.weights)
        trained = train(data, tasks, 1, runtime)
        continued = list(map(_continued, tasks, trained))
        blocks = [self.snapshot_every] * self.snapshots
        collected = run(Snapshots(), data, continued, 1, blocks, runtime)
        return list(map(_draws, tasks, trained, collected))


class ConstantRate(Training):
    """Training at a constant learning rate."""

    def rate_at(self, step: jax.Array) -> Any:
        return self.learning_rate


class Snapshots(SGD):
    """Gradient descent that records the (weights,) at the end of each block."""

    activity = "Collecting"

    def advance(
        self, data: DeviceData, replica: Replica, state: TrainState, steps: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        state, _ = super().advance(data, replica, state, steps)
        return state, prior.ravel(state.weights.params)[0]


def _continued(task: Task, trained: Draws) -> Task:
    """The task that goes on from the trained weights, on all rows."""
    recipe = task.recipe
    changes: dict[str, Any] = {"learning_rate": recipe.method.snapshot_rate, "schedule": None}
    changes |= {"validation_fraction": 0, "ema": None}
    training = ConstantRate(**vars(recipe.training) | changes)
    return dataclasses.replace(
        task, recipe=recipe.replace(training=training), start=trained.weights
    )


def _draws(task: Task, trained: Draws, collected: LoopResult) -> Draws:
    method, (last, _, diverged_at) = task.recipe.method, collected.results
    if trained.failure or diverged_at.any():
        diverged = "Training diverged between snapshots. Try a lower snapshot_rate."
        return Draws({}, trained.history, trained.failure or diverged)
    values, log_q = sample(collected.records[0], method.draws, prior.generator(task))
    arrays = prior.independent_draws(values, log_q, prior.first(last), method.prior_scale)
    note = (
        "Each batch holds nearly all rows, so SWAG's snapshots barely differ and it understates "
        "the epistemic spread. Lower batch_size."
    )
    is_quiet = (task.recipe.training.batch_size or 0) > len(task.rows) * 3 / 4
    return Draws(arrays, trained.history, notes=(note,) if is_quiet else ())


def sample(
    snapshots: np.ndarray, draws: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(snapshots, weights) -> (draws, weights) values, and their (draws,) log densities.

    The covariance is half that of the snapshots, plus half of its diagonal.
    """
    count, weights = snapshots.shape
    mean = snapshots.mean(axis=0, dtype=np.float64)
    deviations = (snapshots - mean) / np.sqrt(2 * (count - 1))
    sd = np.maximum(np.linalg.norm(deviations, axis=0), MIN_SD)
    factor = deviations / sd  # Over `sd`, the covariance is I + factor.T @ factor.
    noise = generator.standard_normal((draws, weights))
    noise += generator.standard_normal((draws, count)) @ factor
    # Woodbury's identity leaves only a (snapshots, snapshots) matrix to factorise.
    root = np.linalg.cholesky(np.eye(count) + factor @ factor.T)
    explained = (np.linalg.solve(root, factor @ noise.T) ** 2).sum(axis=0)
    log_q = prior.log_normal(sd * noise, sd, np) + explained / 2 - np.log(np.diag(root)).sum()
    return mean + sd * noise, log_q
