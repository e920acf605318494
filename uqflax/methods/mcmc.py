"""Markov chain Monte Carlo, started from the members of an ensemble (Sommer et al. 2025).

The kernels are BlackJAX's, and both share one warm-up.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import Program, Runtime, run
from uqflax.engine.mesh import Cost, on_cpu
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import train
from uqflax.engine.task import INIT_KEY, Draws, Recipe, Replica, Task, replicate
from uqflax.errors import InputError
from uqflax.methods import isokinetic, prior
from uqflax.methods.method import MAX_REPLICAS, Method
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.methods.vector import Vector, as_vector, ravel, total
from uqflax.networks import MLP
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

# The most gradients × rows × weights of one task, unless the user has chosen `thin`.
CPU_WORK, ACCELERATOR_WORK = 1e13, 1e15
MIN_MOVEMENT = 1e-3  # A sound step changes the log density by about 1.
NOTED_SHARE, STUCK_SHARE = 1e-3, 0.5  # of the steps, if they diverge
MOMENTUM_KEY, MOVE_KEY = 3, 4  # the purposes of a chain's keys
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


class MCMC(Method):
    """Each chain starts from a trained network, and samples the posterior of all training rows."""

    chains: int = option(4, "Markov chains.", at_least=1, at_most=MAX_REPLICAS)
    draws: int = option(250, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float = option(1.0, PRIOR_HELP, above=0)
    sampler: str = option(
        "mclmc",
        "Microcanonical Langevin, or NUTS, which is exact but slow.",
        choices=("mclmc", "nuts"),
    )
    warmup: int | None = option(
        None,
        "Steps of a chain before its draws. Default: 100 × thin; 300 for nuts.",
        at_least=1,
        at_most=10**9,
    )
    thin: int | None = option(
        None,
        "Steps of a chain from draw to draw. Default: 8 to 24; 1 for nuts.",
        at_least=1,
        at_most=10**6,
    )
    step_size: float | None = option(None, "A chain's step size. Default: tuned.", above=0)
    streams = False
    shards = True
    kind = "chains"
    default_network: ClassVar = MLP(width=32)  # Every step passes over all rows.

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        return prior.draw_weights(recipe, key, self.prior_scale)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        recipe, rounds = tasks[0].recipe, WARMUP_ROUNDS + self.draws
        placement = prior.place_draws(recipe, len(tasks) * self.chains * rounds, runtime)
        self.check_cost(recipe, data.rows.shape[1], len(tasks))
        if recipe.architecture.analysis.has_constants:
            tasks = list(map(_with_one_state, tasks))
        trained = train(data, tasks, self.chains, runtime)
        started = [
            dataclasses.replace(task, start=_one_state(members.weights))
            for task, members in zip(tasks, trained, strict=True)
        ]
        chain = self._chain(_weight_count(recipe)).replace(
            chunk_values=runtime.hardware.chunk_values(prior.CHUNK_VALUES),
            is_flat=placement.mesh is None,
        )
        sampled = run(chain, data, started, self.chains, [1] * rounds, runtime, placement)
        return [
            _draws(members, result.records, self.draws * chain.thin, placement)
            for members, result in zip(trained, sampled, strict=True)
        ]

    def _chain(self, weights: int) -> "Chain":
        is_nuts = self.sampler == "nuts"
        thin = self.thin or (1 if is_nuts else min(max(math.isqrt(weights) // 2, 8), 24))
        warmup = self.warmup or (300 if is_nuts else 100 * thin)
        return Chain(warmup_steps=math.ceil(warmup / WARMUP_ROUNDS), thin=thin)

    def check_cost(self, recipe: Recipe, rows: int, tasks: int) -> None:
        weights = _weight_count(recipe)
        chain = self._chain(weights)
        if self.sampler == "mclmc" and weights < 2:
            raise InputError("The mclmc sampler needs 2 weights or more. Set sampler to nuts.")
        steps = self.chains * (WARMUP_ROUNDS * chain.warmup_steps + self.draws * chain.thin)
        gradients = steps * (2**MAX_DOUBLINGS if self.sampler == "nuts" else 2)
        limit = CPU_WORK if on_cpu() else ACCELERATOR_WORK
        if self.thin is None and gradients * rows * weights > limit:
            raise InputError(
                f"MCMC would pass {gradients:,} times over {rows:,} rows with {weights:,} weights, "
                "which can take hours. Use the ensemble method or a smaller network, "
                f"or set thin={chain.thin} to run it anyway."
            )


class Tuning(NamedTuple):
    """What the warm-up adapts."""

    step_size: jax.Array
    metric: Vector  # posterior variances, over their geometric mean
    length: jax.Array  # how far MCLMC goes before it forgets its direction


class Window(NamedTuple):
    """Running moments of the position (Welford 1962)."""

    steps: jax.Array
    mean: Vector
    squares: Vector

    @classmethod
    def empty(cls, position: Vector) -> "Window":
        return cls(jnp.float32(0), position, optax.tree.zeros_like(position))

    def including(self, position: Vector) -> "Window":
        before = optax.tree.sub(position, self.mean)
        mean = jax.tree.map(lambda m, gap: m + gap / (self.steps + 1), self.mean, before)
        products = optax.tree.mul(before, optax.tree.sub(position, mean))
        return Window(self.steps + 1, mean, optax.tree.add(self.squares, products))


class ChainState(NamedTuple):
    """One chain between rounds. Checkpoints number its arrays in this order."""

    point: Any  # BlackJAX's state, with `position` and `logdensity`
    tuning: Tuning
    window: Window


class Record(NamedTuple):
    """One round."""

    position: Vector  # at its end
    log_density: Any
    step_size: Any
    divergences: Any
    movement: Any  # the mean change of the log density in a step


class Move(NamedTuple):
    """One step of a kernel."""

    point: Any
    diverged: jax.Array
    slack: jax.Array  # positive if the step could have been longer; 0 on average when tuned


class Chain(Program):
    """Each block is one round: `WARMUP_ROUNDS` of them tune, and each later one ends in a draw."""

    warmup_steps: int  # in a round
    thin: int
    chunk_values: int = prior.CHUNK_VALUES  # the most that one chunk of rows computes
    is_flat: bool = True  # whether positions are recorded so; sharded draws are by path
    activity = "Sampling"

    def start(self, data: DeviceData, replica: Replica) -> ChainState:
        import blackjax

        method, (position, _) = replica.recipe.method, _as_position(replica)
        with jax.default_matmul_precision("highest"):
            log_density = _log_posterior(data, replica, self.chunk_values)
            if method.sampler == "nuts":
                point = blackjax.mcmc.nuts.init(position, log_density)
            else:
                point = isokinetic.first_point(position, log_density, replica.key(MOMENTUM_KEY))
        step_size = FIRST_STEP_SIZE if method.step_size is None else method.step_size
        tuning = Tuning(
            step_size=jnp.float32(step_size),
            metric=optax.tree.ones_like(position),
            length=jnp.float32(method.prior_scale * optax.tree.size(position) ** 0.5),
        )
        return ChainState(point, tuning, Window.empty(position))

    def advance(
        self, data: DeviceData, replica: Replica, state: ChainState, steps: jax.Array
    ) -> tuple[ChainState, Record]:
        (number,), method = steps, replica.recipe.method
        key = jax.random.fold_in(replica.key(MOVE_KEY), number)
        log_density = _log_posterior(data, replica, self.chunk_values)
        kernel = nuts if method.sampler == "nuts" else mclmc
        is_warmup = number < WARMUP_ROUNDS
        adapts = is_warmup & (method.step_size is None)
        late_gain = LATE_GAIN[method.sampler] if method.step_size is None else 0.0

        def step(index: jax.Array, carry: tuple) -> tuple:
            (point, tuning, window), divergences, movement = carry
            move = kernel(jax.random.fold_in(key, index), point, log_density, tuning)
            # Robbins and Monro (1951), begun afresh in each window.
            gain = jnp.where(adapts, 0.3 * (window.steps + 5) ** -0.6, late_gain)
            tuning = tuning._replace(step_size=tuning.step_size * jnp.exp(gain * move.slack))
            return (
                ChainState(move.point, tuning, window.including(move.point.position)),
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
        params = _as_position(replica)[1](point.position)
        position = ravel(point.position)[0] if self.is_flat else params
        record = Record(position, point.logdensity, step_size, divergences, movement / length)
        return state, record

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        """Each step passes over all rows, and the records hold a position for each round."""
        profile, weights = recipe.architecture.profile, _weight_count(recipe)
        rows = data.rows.shape[1]
        return Cost(
            state_bytes=4 * 10 * weights,
            activation_bytes=4 * min(rows * profile.activations, self.chunk_values),
            result_bytes=4 * (WARMUP_ROUNDS + recipe.method.draws) * weights,
            rows=rows,
            flops=6 * rows * (weights + profile.activations),
            convolves=profile.convolves,
            is_recorded=True,
        )


def mclmc(key: jax.Array, point: Any, log_density: Callable, tuning: Tuning) -> Move:
    """Microcanonical Langevin (Robnik et al. 2023). It has no accept step, so it has a bias."""
    # BlackJAX's own kernel draws four normal vectors a step, which cost as much as a gradient.
    momentum = isokinetic.refreshed(point.momentum, key, tuning.step_size, tuning.length)
    integrate = isokinetic.integrator(log_density, tuning.metric)
    moved, kinetic_change = integrate(point._replace(momentum=momentum), tuning.step_size)
    energy_change = kinetic_change - (moved.logdensity - point.logdensity)
    excess = energy_change**2 / (optax.tree.size(momentum) * ENERGY_VARIANCE)
    diverged = ~((excess < DIVERGENCE_RATIO) & jnp.isfinite(optax.tree.sum(moved.momentum)))
    back = point._replace(momentum=jax.tree.map(jnp.negative, momentum))
    moved = optax.tree.where(diverged, back, moved)
    return Move(moved, diverged, jnp.where(diverged, -10, jnp.maximum(1 - excess, -10)))


def nuts(key: jax.Array, point: Any, log_density: Callable, tuning: Tuning) -> Move:
    """The No-U-Turn sampler (Hoffman and Gelman 2014)."""
    import blackjax

    kernel = blackjax.mcmc.nuts.build_kernel()
    moved, info = kernel(key, point, log_density, tuning.step_size, tuning.metric, MAX_DOUBLINGS)
    return Move(moved, info.is_divergent, 6 * (jnp.nan_to_num(info.acceptance_rate) - ACCEPTANCE))


def _as_position(replica: Replica) -> tuple[Vector, Callable[[Vector], Arrays]]:
    """A chain's first position, and what gives the parameters at any. NUTS needs a flat one."""
    assert replica.start
    return (ravel if replica.recipe.method.sampler == "nuts" else as_vector)(replica.start.params)


def _log_posterior(data: DeviceData, replica: Replica, limit: int) -> Callable[[Vector], jax.Array]:
    """Of positions, less the log evidence."""
    start, (_, unravel) = replica.start, _as_position(replica)
    assert start
    log_prior = functools.partial(prior.log_normal, scale=replica.recipe.method.prior_scale)

    def log_density(position: Vector) -> jax.Array:
        weights = start._replace(params=unravel(position))
        log_likelihood = prior.log_likelihood(data, replica, weights, limit)
        return log_likelihood + total(log_prior, jax.tree.map(jnp.atleast_1d, position))

    return log_density


def _rescaled(state: ChainState) -> ChainState:
    """Tune to the spread of the window that has ended, and open a new one."""
    point, tuning, window = state
    variance = jax.tree.map(lambda squares: squares / window.steps, window.squares)
    size = float(optax.tree.size(variance))
    # A short window may miss a weight's spread.
    least = 5e-3 * (optax.tree.sum(variance) / size) / window.steps
    variance = jax.tree.map(lambda array: array + least, variance)
    typical = jnp.exp(total(jnp.log, variance) / size)
    metric = jax.tree.map(lambda array: array / typical, variance)
    measured = tuning._replace(metric=metric, length=jnp.sqrt(typical * size))
    is_usable = (window.steps >= 10) & (typical > 0)
    tuning = optax.tree.where(is_usable, measured, tuning)
    return ChainState(point, tuning, Window.empty(point.position))


def _weight_count(recipe: Recipe) -> int:
    return prior.count(prior.param_shapes(recipe))


def _with_one_state(task: Task) -> Task:
    """Chains must be trained with the same frozen weights and random features, too."""
    state = jax.device_get(_first_state(replicate([task], 1)))
    return dataclasses.replace(task, start=Weights(task.start.params if task.start else {}, state))


@jax.jit
@jax.vmap
def _first_state(replica: Replica) -> Arrays:
    return replica.recipe.method.init(replica.recipe, replica.key(INIT_KEY), replica.start).state


def _one_state(stacked: Weights) -> Weights:
    """All chains take the first one's batch statistics, so that they have one posterior."""
    return stacked._replace(state={path: array[:1] for path, array in stacked.state.items()})


def _draws(members: Draws, records: Record, steps: int, placement: Placement) -> Draws:
    """`records` are (chains, rounds, ...), and `steps` are those of one chain after its warm-up."""
    positions = placement.flatten(records.position, skip=WARMUP_ROUNDS)
    if not isinstance(positions, dict):
        positions = prior.unravel_draws(positions, prior.first(members.weights).params)
    records = jax.tree.map(lambda a: a[:, WARMUP_ROUNDS:], records._replace(position=None))
    chains, draws = records.log_density.shape
    state = placement.put(_one_state(members.weights).state)
    arrays = {
        "params": positions,
        "state": placement.map(lambda array: array.repeat(chains * draws, axis=0), state),
        "log_density": records.log_density,
    }
    divergences = records.divergences.sum(axis=1)
    report = {
        "step_size": records.step_size[:, -1].tolist(),
        "divergences": divergences.tolist(),
        "steps": steps,
    }
    note = (
        f"{divergences.sum():,} of {chains * steps:,} sampler steps diverged (by chain: "
        f"{', '.join(map(str, divergences[:8]))}), so the draws may miss part of the posterior. "
        "Try a longer warmup, or a smaller prior_scale."
    )
    failure = members.failure or _failure(records, steps)
    notes = (note,) if divergences.mean() > NOTED_SHARE * steps else ()
    return Draws(arrays, members.history, failure, report=report, notes=notes)


def _failure(records: Record, steps: int) -> str | None:
    """Names the chains whose draws are not from the posterior at all."""
    faults = []
    for number, chain in enumerate(Record(None, *c) for c in zip(*records[1:], strict=True)):
        at_size = f"at step size {chain.step_size[-1]:.2g}"
        if not np.isfinite(chain.log_density).all():  # nor is it if a position is not
            faults.append(f"chain {number} has no finite log density")
        elif (share := chain.divergences.sum() / steps) > STUCK_SHARE:
            faults.append(f"chain {number} is stuck in {share:.0%} of its steps {at_size}")
        elif chain.movement.mean() < MIN_MOVEMENT:
            faults.append(f"chain {number} is frozen {at_size}")
    if not faults:
        return None
    more = f" and {len(faults) - 4} more" if len(faults) > 4 else ""
    return (
        f"Sampling failed: {', '.join(faults[:4])}{more}. Leave step_size unset, try a longer "
        "warmup, and look for outliers or a target that has no noise."
    )
