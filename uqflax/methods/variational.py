"""Mean-field variational inference, or Bayes by Backprop (Blundell et al. 2015)."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import Runtime
from uqflax.engine.sgd import train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.methods import prior
from uqflax.methods.method import Method
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.networks import MLP
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

LOG_SD = "variational:log_sd"  # (weights,) among the parameters, whose others are the means
FIRST_SD = 0.01  # times the prior's; little noise at first lets the means find the data


class Variational(Method):
    """Each weight has its own normal distribution, trained to raise the evidence lower bound."""

    draws: int = option(250, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float = option(1.0, PRIOR_HELP, above=0)
    kind = "approximation"
    # Unused weights return to the prior, and their noise drowns a larger network.
    default_network: ClassVar = MLP(width=32, depth=1)
    step_factor = 4  # The noise in the weights slows training.

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        return prior.draw_weights(recipe, key, self.prior_scale)

    def training_for(self, training: Training) -> Training:
        # Early stopping and clipping would each move the result away from the bound's optimum.
        return prior.without_decay(training).replace(validation_fraction=0, clip_norm=None)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        prior.check_draws(len(tasks) * self.draws, tasks[0].recipe.architecture.profile.weights)
        return list(map(_draws, tasks, train(data, tasks, 1, runtime)))

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        params, state = super().init(recipe, key, start)
        log_sd = jnp.full(prior.count(params), jnp.log(FIRST_SD * self.prior_scale))
        return Weights(params | {LOG_SD: log_sd}, state)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """Minus the bound for each row, from one draw of the weights."""
        recipe, (means, log_sd) = replica.recipe, _parts(weights)
        noise_key, network_key = jax.random.split(key)
        (mean, unravel), sd = prior.ravel(means.params), jnp.exp(log_sd)
        values = mean + sd * jax.random.normal(noise_key, mean.shape, mean.dtype)
        drawn = means._replace(params=unravel(values))
        outputs, state = self.apply(recipe, drawn, batch.x, network_key, "train")
        spread = (mean**2 + sd**2) / self.prior_scale**2
        divergence = ((spread - 1) / 2 + jnp.log(self.prior_scale) - log_sd).sum()
        return divergence / replica.rows - recipe.log_likelihood(outputs, batch).mean(), state


def _parts(weights: Weights) -> tuple[Weights, jax.Array]:
    """The network at the means, and the (weights,) log sds."""
    means = {path: array for path, array in weights.params.items() if path != LOG_SD}
    return weights._replace(params=means), weights.params[LOG_SD]


def _draws(task: Task, trained: Draws) -> Draws:
    method, (means, log_sd) = task.recipe.method, _parts(prior.first(trained.weights))
    sd = np.exp(log_sd, dtype=np.float64)
    offsets = sd * prior.generator(task).standard_normal((method.draws, len(sd)))
    values, log_q = (
        np.asarray(prior.ravel(means.params)[0]) + offsets,
        prior.log_normal(offsets, sd, np),
    )
    arrays = prior.independent_draws(values, log_q, means, method.prior_scale)
    return Draws(arrays, trained.history, trained.failure)
