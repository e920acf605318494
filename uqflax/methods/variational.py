"""Mean-field variational inference, or Bayes by Backprop (Blundell et al. 2015)."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import Runtime
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.methods import prior
from uqflax.methods.method import Method
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.methods.vector import Vector, as_vector, normal_like, total
from uqflax.networks import MLP
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

# The key of a flat vector among the parameters, whose others are the means. A sharded vector's
# arrays have this, a colon and their path.
LOG_SD = "variational:log_sd"
FIRST_SD = 0.01  # times the prior's; little noise at first lets the means find the data


class Variational(Method):
    """Each weight has its own normal distribution, trained to raise the evidence lower bound."""

    draws: int = option(250, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float = option(1.0, PRIOR_HELP, above=0)
    kind = "approximation"
    # Unused weights return to the prior, and their noise drowns a larger network.
    default_network: ClassVar = MLP(width=32, depth=1)
    step_factor = 4  # The noise in the weights slows training.
    weight_factor = 2

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        return prior.draw_weights(recipe, key, self.prior_scale)

    def training_for(self, training: Training) -> Training:
        # Early stopping and clipping would each move the result away from the bound's optimum.
        return prior.without_decay(training).replace(validation_fraction=0, clip_norm=None)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        placement = prior.place_draws(tasks[0].recipe, len(tasks) * self.draws, runtime)
        trained = train(data, tasks, 1, runtime)
        return [_draws(*pair, placement) for pair in zip(tasks, trained, strict=True)]

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        params, state = super().init(recipe, key, start)
        # Many positions in a row narrow the posterior, and too wide a start is slow to shrink.
        sd = FIRST_SD / math.prod(recipe.architecture.positions or ()) ** 0.5
        first, (mean, _) = jnp.log(sd * self.prior_scale), as_vector(params)
        means = (
            {f":{path}": a for path, a in mean.items()} if isinstance(mean, dict) else {"": mean}
        )
        log_sd = {LOG_SD + name: jnp.full(a.shape, first) for name, a in means.items()}
        return Weights(params | log_sd, state)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """Minus the bound for each row, from one draw of the weights."""
        recipe, (means, log_sd) = replica.recipe, _parts(weights)
        noise_key, network_key = jax.random.split(key)
        (mean, unravel), sd = as_vector(means.params), jax.tree.map(jnp.exp, log_sd)
        values = jax.tree.map(lambda m, s, z: m + s * z, mean, sd, normal_like(noise_key, mean))
        drawn = means._replace(params=unravel(values))
        outputs, state = self.apply(recipe, drawn, batch.x, network_key, "train")

        def from_prior(mean: jax.Array, sd: jax.Array, log_sd: jax.Array) -> jax.Array:
            spread = (mean**2 + sd**2) / self.prior_scale**2
            return (spread - 1) / 2 + jnp.log(self.prior_scale) - log_sd

        divergence = total(from_prior, mean, sd, log_sd)
        return divergence / replica.rows - recipe.log_likelihood(outputs, batch).mean(), state


def _parts(weights: Weights) -> tuple[Weights, Vector]:
    """The network at the means, and the log sds."""
    params = weights.params
    means = {path: array for path, array in params.items() if not path.startswith(LOG_SD)}
    log_sd = params[LOG_SD] if LOG_SD in params else {p: params[f"{LOG_SD}:{p}"] for p in means}
    return weights._replace(params=means), log_sd


def _draws(task: Task, trained: Draws, placement: Placement) -> Draws:
    method, (means, log_sd) = task.recipe.method, _parts(prior.first(trained.weights))
    mean, sd = prior.ravel_draws(means.params, 0), np.exp(prior.ravel_draws(log_sd, 0))

    def chunks(generator: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for count in placement.chunks(method.draws):
            offsets = sd * generator.standard_normal((count, len(sd)))
            yield mean + offsets, prior.log_normal(offsets, sd, np)

    drawn = chunks(prior.generator(task))
    arrays = prior.independent_draws(drawn, means, method.prior_scale, placement)
    return Draws(arrays, trained.history, trained.failure)
