"""SWAG: a normal distribution fitted to the optimiser's path (Maddox et al. 2019)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from uqflax.engine.descent import Descent, Member, Outcome, State, Trained, members_of, train
from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import Batch, DeviceData, Recipe, Replica, Task, by_task
from uqflax.engine.training import Training
from uqflax.methods import posterior
from uqflax.methods.base import Draws, Method
from uqflax.methods.posterior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP, log_normal
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

LEAST_SD = 1e-6  # of a weight that never moves; float32 resolves little less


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
        return posterior.draw_weights(recipe, key, self.prior_scale)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        return posterior.posterior_loss(replica, weights, batch, key)

    def training_for(self, training: Training) -> Training:
        return posterior.without_decay(training)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
        profile = tasks[0].recipe.architecture.profile
        posterior.check_draws(len(tasks) * (self.draws + self.snapshots), profile.weights)
        trained = train(data, tasks, 1, runtime)
        members = members_of(list(map(_continued, tasks, trained)), 1)
        blocks = [self.snapshot_every] * self.snapshots
        ran = Collection(0, resample=False).run(data, members, blocks, runtime)
        return [
            _draws(task, first, outcome, snapshots[0])
            for task, first, (outcome, snapshots, _) in zip(
                tasks, trained, by_task(ran, len(tasks)), strict=True
            )
        ]


class Steady(Training):
    """Training at a constant learning rate."""

    def rate_at(self, step: jax.Array) -> Any:
        return self.learning_rate


@dataclasses.dataclass(frozen=True)
class Collection(Descent):
    """Gradient descent that records the (weights,) at the end of each block."""

    activity = "Collecting"

    def advance(
        self, data: DeviceData, member: Member, state: State, steps: jax.Array
    ) -> tuple[State, Any]:
        state, _ = super().advance(data, member, state, steps)
        return state, posterior.flatten(state.weights.params)


def _continued(task: Task, trained: Trained) -> Task:
    """The task that goes on from the trained weights, on all rows."""
    recipe = task.recipe
    steady: dict[str, Any] = {"learning_rate": recipe.method.snapshot_rate, "schedule": None}
    training = Steady(**vars(recipe.training) | steady).replace(validation_fraction=0)
    return dataclasses.replace(
        task, recipe=recipe.replace(training=training), start=trained.weights
    )


def _draws(task: Task, trained: Trained, outcome: Outcome, snapshots: np.ndarray) -> Draws:
    method = task.recipe.method
    if trained.failure or outcome.diverged_at.any():
        diverged = "Training diverged between snapshots. Try a lower snapshot_rate."
        return Draws({}, trained.history, trained.failure or diverged)
    values, log_q = sample(snapshots, method.draws, posterior.generator(task))
    last = posterior.only(outcome.weights)
    arrays = posterior.independent_draws(values, log_q, last, method.prior_scale)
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
    sd = np.maximum(np.linalg.norm(deviations, axis=0), LEAST_SD)
    factor = deviations / sd  # Over `sd`, the covariance is I + factor.T @ factor.
    noise = generator.standard_normal((draws, weights))
    noise += generator.standard_normal((draws, count)) @ factor
    # Woodbury's identity leaves only a (snapshots, snapshots) matrix to factorise.
    root = np.linalg.cholesky(np.eye(count) + factor @ factor.T)
    explained = (np.linalg.solve(root, factor @ noise.T) ** 2).sum(axis=0)
    log_q = log_normal(sd * noise, sd, np) + explained / 2 - np.log(np.diag(root)).sum()
    return mean + sd * noise, log_q
