"""One Markov chain, as a program for the loop. Both BlackJAX kernels share its warm-up."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from uqflax.engine.tasks import DeviceData, Replica
from uqflax.methods.posterior import flatten, log_likelihood, log_normal, unflatten

MOMENTUM, MOVES = 3, 4  # what a chain's keys are for; training has those below
WARMUP_ROUNDS = 20
WINDOW_ENDS = (4, 8, 15)  # rounds after which the weights' scales are measured anew
FIRST_STEP_SIZE = 0.02
ENERGY_VARIANCE = 5e-4  # for each weight; sets the step size of MCLMC, and so its bias
DIVERGENCE_RATIO = 1e3  # MCLMC turns back if a step's squared energy error is this many times that.
ACCEPTANCE = 0.85  # of NUTS
MAX_DOUBLINGS = 10
# A network's posterior has narrow parts that no warm-up has met, where a fixed step gets stuck.
# So MCLMC goes on tuning its step, slowly. NUTS would no longer be exact if it did.
LATE_GAIN = {"mclmc": 3e-3, "nuts": 0.0}


class Tuning(NamedTuple):
    step_size: jax.Array
    metric: jax.Array  # (weights,) posterior variances, over their geometric mean
    length: jax.Array  # how far MCLMC goes before it forgets its direction


class Window(NamedTuple):
    """Running moments of the position (Welford 1962)."""

    steps: jax.Array
    mean: jax.Array
    squares: jax.Array

    @classmethod
    def empty(cls, position: jax.Array) -> "Window":
        return cls(jnp.float32(0), position, jnp.zeros_like(position))

    def including(self, position: jax.Array) -> "Window":
        mean = self.mean + (position - self.mean) / (self.steps + 1)
        squares = self.squares + (position - self.mean) * (position - mean)
        return Window(self.steps + 1, mean, squares)


class State(NamedTuple):
    point: Any  # BlackJAX's state, with `position` and `logdensity`
    tuning: Tuning
    window: Window


class Record(NamedTuple):
    """One round."""

    position: Any  # (weights,) at its end
    log_density: Any
    step_size: Any
    divergences: Any
    movement: Any  # the mean change of the log density in a step


class Move(NamedTuple):
    point: Any
    diverged: jax.Array
    slack: jax.Array  # positive if the step could have been longer; 0 on average when tuned


def mclmc(key: jax.Array, point: Any, log_density: Callable, tuning: Tuning) -> Move:
    """Microcanonical Langevin (Robnik et al. 2023). It has no accept step, so it has a bias."""
    from blackjax.mcmc import integrators

    # BlackJAX's own kernel draws four normal vectors a step, which cost as much as a gradient.
    momentum = integrators.partially_refresh_momentum(
        point.momentum, key, tuning.step_size, tuning.length
    )
    integrate = integrators.isokinetic_mclachlan(log_density, tuning.metric)
    moved, kinetic_change = integrate(point._replace(momentum=momentum), tuning.step_size)
    energy_change = kinetic_change - (moved.logdensity - point.logdensity)
    excess = energy_change**2 / (point.position.size * ENERGY_VARIANCE)
    diverged = ~((excess < DIVERGENCE_RATIO) & jnp.isfinite(moved.momentum).all())
    moved = optax.tree.where(diverged, point._replace(momentum=-momentum), moved)
    return Move(moved, diverged, jnp.where(diverged, -10, jnp.maximum(1 - excess, -10)))


def nuts(key: jax.Array, point: Any, log_density: Callable, tuning: Tuning) -> Move:
    """The No-U-Turn sampler (Hoffman and Gelman 2014)."""
    import blackjax

    kernel = blackjax.mcmc.nuts.build_kernel()
    moved, info = kernel(key, point, log_density, tuning.step_size, tuning.metric, MAX_DOUBLINGS)
    return Move(moved, info.is_divergent, 6 * (jnp.nan_to_num(info.acceptance_rate) - ACCEPTANCE))


SAMPLERS = {"mclmc": mclmc, "nuts": nuts}


@dataclasses.dataclass(frozen=True)
class Chain:
    """Each block is one round: `WARMUP_ROUNDS` of them tune, and each later one ends in a draw."""

    warmup_steps: int  # in a round
    thin: int
    activity = "Sampling"

    def start(self, data: DeviceData, replica: Replica) -> State:
        import blackjax

        assert replica.start
        method, position = replica.recipe.method, flatten(replica.start.params)
        with jax.default_matmul_precision("highest"):
            log_density = _log_posterior(data, replica)
            if method.sampler == "nuts":
                point = blackjax.mcmc.nuts.init(position, log_density)
            else:
                point = blackjax.mcmc.mclmc.init(position, log_density, replica.key(MOMENTUM))
        tuning = Tuning(
            step_size=jnp.float32(
                FIRST_STEP_SIZE if method.step_size is None else method.step_size
            ),
            metric=jnp.ones_like(position),
            length=jnp.float32(method.prior_scale * position.size**0.5),
        )
        return State(point, tuning, Window.empty(position))

    def advance(
        self, data: DeviceData, replica: Replica, state: State, steps: jax.Array
    ) -> tuple[State, Record]:
        (number,), method = steps, replica.recipe.method
        key = jax.random.fold_in(replica.key(MOVES), number)
        log_density = _log_posterior(data, replica)
        is_warmup = number < WARMUP_ROUNDS
        adapts = is_warmup & (method.step_size is None)
        late_gain = LATE_GAIN[method.sampler] if method.step_size is None else 0.0

        def step(index: jax.Array, carry: tuple) -> tuple:
            (point, tuning, window), divergences, movement = carry
            move = SAMPLERS[method.sampler](
                jax.random.fold_in(key, index), point, log_density, tuning
            )
            # Robbins and Monro (1951), begun afresh in each window.
            gain = jnp.where(adapts, 0.3 * (window.steps + 5) ** -0.6, late_gain)
            tuning = tuning._replace(step_size=tuning.step_size * jnp.exp(gain * move.slack))
            return (
                State(move.point, tuning, window.including(move.point.position)),
                divergences + move.diverged,
                movement + jnp.abs(move.point.logdensity - point.logdensity),
            )

        length = jnp.where(is_warmup, self.warmup_steps, self.thin)
        with jax.default_matmul_precision("highest"):
            first = state, jnp.int32(0), jnp.float32(0)
            state, divergences, movement = jax.lax.fori_loop(0, length, step, first)
        ends_window = adapts & jnp.isin(number + 1, jnp.array(WINDOW_ENDS))
        state = optax.tree.where(ends_window, _rescaled(state), state)
        point, step_size = state.point, state.tuning.step_size
        record = Record(point.position, point.logdensity, step_size, divergences, movement / length)
        return state, record

    def is_active(self, state: State) -> jax.Array:
        return jnp.array(True)

    def result(self, state: State) -> None:
        """The draws are in the records."""


def _log_posterior(data: DeviceData, replica: Replica) -> Callable[[jax.Array], jax.Array]:
    """Of (weights,) positions, less the log evidence."""
    start, prior_scale = replica.start, replica.recipe.method.prior_scale
    assert start

    def log_density(position: jax.Array) -> jax.Array:
        weights = start._replace(params=unflatten(position, start.params))
        return log_likelihood(data, replica, weights) + log_normal(position, prior_scale)

    return log_density


def _rescaled(state: State) -> State:
    """Tune to the spread of the window that has ended, and open a new one."""
    point, tuning, window = state
    variance = window.squares / window.steps
    variance += 5e-3 * variance.mean() / window.steps  # A short window may miss a weight's spread.
    typical = jnp.exp(jnp.log(variance).mean())
    measured = tuning._replace(metric=variance / typical, length=jnp.sqrt(typical * variance.size))
    is_usable = (window.steps >= 10) & (typical > 0)
    return State(point, optax.tree.where(is_usable, measured, tuning), Window.empty(point.position))
