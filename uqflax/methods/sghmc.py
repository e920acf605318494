"""Cyclical stochastic gradient HMC (Chen et al. 2014; Zhang et al. 2020), on public names alone."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.engine.feed import DeviceData, scan_batches
from uqflax.engine.loop import LoopResult, Program, Runtime, run
from uqflax.engine.mesh import Cost
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import accumulate, train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.errors import NotAssessableError
from uqflax.methods.method import Method
from uqflax.methods.prior import draw_weights, place_draws, posterior_loss
from uqflax.networks import MLP, Weights
from uqflax.options import option

LEAST_CYCLE, CYCLE_EPOCHS = 250, 2  # the default cycle, in steps and in passes over the rows
BLOCK_STEPS = 250  # at most
# A network's posterior has walls, where one batch could throw a chain far away. So an array's
# force is cut to this many times its usual size, once that has been measured for some steps.
MOST_FORCE, MEASURING_STEPS = 4.0, 20
NOISE_KEY = 3


class SGHMC(Method):
    """Each chain starts from a trained network, and samples the posterior with minibatches.

    The step size falls to 0 along a cosine, again and again. Long steps explore, and each cycle
    ends in a draw, where the noise of the batches has died away.
    """

    chains: int = option(4, "Markov chains.", at_least=1, at_most=100_000)
    draws: int = option(30, "Draws of each chain, one a cycle.", at_least=1, at_most=100_000)
    thin: int | None = option(
        None, "Steps in a cycle. Default: two epochs, and 250 or more.", at_least=2, at_most=10**6
    )
    warmup_cycles: int = option(5, "Cycles before the first draw.", at_least=0, at_most=100_000)
    step_size: float = option(0.003, "At the start of a cycle, on the scale of Adam's.", above=0)
    friction: float = option(0.1, "The share of the momentum lost in a step.", above=0, at_most=1)
    prior_scale: float = option(1.0, "The sd of each weight's prior.", above=0)
    temperature: float | None = option(
        None, "Sample the posterior to the power 1 / this, such as 0.01 for a cold one.", above=0
    )
    kind = "chains"
    shards = True
    default_network: ClassVar = MLP(width=32)

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        if self.temperature is not None or recipe.architecture.profile.is_random:
            raise NotAssessableError(
                "With a temperature or dropout, SGHMC does not sample its prior's posterior."
            )
        return draw_weights(recipe, key, self.prior_scale)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        recipe = tasks[0].recipe
        placement = place_draws(recipe, len(tasks) * self.chains * self.draws, runtime)
        trained = train(data, tasks, self.chains, runtime)
        started = list(map(_continued, tasks, trained))
        epoch = max(len(task.rows) for task in tasks) / (recipe.training.batch_size or 1)
        cycle = self.thin or LEAST_CYCLE * math.ceil(CYCLE_EPOCHS * epoch / LEAST_CYCLE)
        blocks = [min(BLOCK_STEPS, cycle - done) for done in range(0, cycle, BLOCK_STEPS)]
        blocks *= self.warmup_cycles + self.draws
        sampled = run(Cycles(cycle=cycle), data, started, self.chains, blocks, runtime, placement)
        return list(map(functools.partial(_draws, placement), trained, sampled))


class Particle(NamedTuple):
    """One chain between steps."""

    weights: Weights
    momentum: dict  # whose variance is the temperature
    squares: dict  # a running mean of the squared gradients


class Cycles(Program):
    """The state is a `Particle`, and the (draws, ...) weights and log densities so far."""

    cycle: int = LEAST_CYCLE  # steps
    activity = "Sampling"

    def start(self, data: DeviceData, replica: Replica) -> tuple[Particle, Any]:
        weights: Any = replica.start
        zeros, draws = optax.tree.zeros_like(weights.params), replica.recipe.method.draws
        kept = jax.tree.map(
            lambda array: jnp.zeros((draws, *array.shape), array.dtype), (weights, jnp.float32(0))
        )
        return Particle(weights, zeros, zeros), kept

    def advance(
        self, data: DeviceData, replica: Replica, state: tuple[Particle, Any], steps: jax.Array
    ) -> tuple[tuple[Particle, Any], dict]:
        def step(particle: Particle, batch: Batch, number: jax.Array) -> tuple[Particle, jax.Array]:
            return _step(replica, particle, batch, number, number % self.cycle / self.cycle)

        particle, kept = state
        with jax.default_matmul_precision(replica.recipe.training.precision):
            particle, losses = scan_batches(step, particle, data, replica, steps)
        # An estimate from the last batches, among which the chain barely moves.
        log_density = -replica.rows * losses[-math.ceil(len(losses) / 5) :].mean()
        # Each block overwrites its cycle's draw, and the warm-up the first draw.
        draw = jnp.maximum(steps[0] // self.cycle - replica.recipe.method.warmup_cycles, 0)
        kept = jax.tree.map(
            lambda a, new: a.at[draw].set(new), kept, (particle.weights, log_density)
        )
        return (particle, kept), {"log_density": log_density}

    def result(self, state: tuple[Particle, Any]) -> Any:
        return state[1]

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        cost = super().cost(data, recipe)
        kept = recipe.method.draws * cost.result_bytes
        return cost._replace(state_bytes=cost.state_bytes + kept, result_bytes=kept)


def _step(
    replica: Replica, particle: Particle, batch: Batch, number: jax.Array, phase: jax.Array
) -> tuple[Particle, jax.Array]:
    """A kick, half a drift, friction and noise, and half a drift (Leimkuhler and Matthews 2013).

    `phase` goes from 0 to 1 in a cycle. With the full gradient, a normal posterior is exact.
    """
    method, (weights, momentum, squares) = replica.recipe.method, particle
    network_key, noise_key = jax.random.split(jax.random.fold_in(replica.key(NOISE_KEY), number))

    def gradient_on(state: dict, part: Batch, key: jax.Array) -> tuple[dict, tuple]:
        def loss_at(params: dict) -> tuple[jax.Array, dict]:
            return posterior_loss(replica, Weights(params, state), part, key)

        (loss, after), gradient = jax.value_and_grad(loss_at, has_aux=True)(weights.params)
        return {path: after[path] for path in state}, (loss, gradient)  # without sown metrics

    state, (loss, gradient) = accumulate(
        replica.recipe, gradient_on, weights.state, batch, network_key
    )
    # A mean over all steps: step lengths that followed the position would hold a chain where it
    # fits badly.
    share = 1 / (number + 1)
    rate = method.friction * method.step_size * (1 + jnp.cos(jnp.pi * phase)) / 2
    temperature = 1 if method.temperature is None else method.temperature
    noise_sd = jnp.sqrt(method.friction * (2 - method.friction) * temperature)
    noise = optax.tree.random_like(noise_key, gradient)

    moved = Particle(Weights({}, state), {}, {})
    for path, position in weights.params.items():
        force = -replica.rows * gradient[path]
        size = jnp.sqrt(jnp.mean(force**2 / (squares[path] + method.prior_scale**-2)))
        force *= jnp.where(number > MEASURING_STEPS, jnp.minimum(1, MOST_FORCE / size), 1)
        moved.squares[path] = squares[path] + share * (force**2 - squares[path])
        # As in Adam, but never below the force of the prior alone.
        length = jnp.sqrt(rate * jax.lax.rsqrt(moved.squares[path] + method.prior_scale**-2))
        kicked = momentum[path] + length * force
        moved.momentum[path] = (1 - method.friction) * kicked + noise_sd * noise[path]
        moved.weights.params[path] = position + length * (kicked + moved.momentum[path]) / 2
    return moved, loss


def _continued(task: Task, trained: Draws) -> Task:
    """The task that goes on from the trained weights, on all rows."""
    training = task.recipe.training.replace(validation_fraction=0)
    return dataclasses.replace(
        task, recipe=task.recipe.replace(training=training), start=trained.weights
    )


def _draws(placement: Placement, trained: Draws, sampled: LoopResult) -> Draws:
    weights, log_density = sampled.results[0], placement.fetch(sampled.results[1])
    diverged = np.flatnonzero(~np.isfinite(log_density).all(axis=1))
    if trained.failure or len(diverged):
        failure = f"SGHMC diverged in chains {diverged.tolist()}. Try a lower step_size."
        return Draws({}, trained.history, trained.failure or failure)
    arrays = placement.flatten(weights)._asdict()
    return Draws(arrays | {"log_density": log_density}, trained.history)
