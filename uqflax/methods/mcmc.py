"""Markov chain Monte Carlo, started from the members of an ensemble (Sommer et al. 2025)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np

from uqflax.engine.descent import INIT, Trained, train
from uqflax.engine.devices import on_cpu
from uqflax.engine.layout import Cost
from uqflax.engine.loop import run
from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import DeviceData, Recipe, Replica, Task, by_task, replicate
from uqflax.errors import InputError
from uqflax.methods import posterior
from uqflax.methods.base import MAX_REPLICAS, Draws, Method
from uqflax.methods.posterior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.methods.samplers import MAX_DOUBLINGS, SAMPLERS, WARMUP_ROUNDS, Chain, Record
from uqflax.networks import MLP
from uqflax.networks.architecture import Arrays, Weights
from uqflax.options import option

# The most gradients × rows × weights of one task, unless the user has chosen `thin`.
CPU_WORK, ACCELERATOR_WORK = 1e13, 1e15
LEAST_MOVEMENT = 1e-3  # A sound step changes the log density by about 1.
NOTED_SHARE, STUCK_SHARE = 1e-3, 0.5  # of the steps, if they diverge


class MCMC(Method):
    """Each chain starts from a trained network, and samples the posterior of all training rows."""

    chains: int = option(4, "Markov chains.", at_least=1, at_most=MAX_REPLICAS)
    draws: int = option(250, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float = option(1.0, PRIOR_HELP, above=0)
    sampler: str = option(
        "mclmc", "Microcanonical Langevin, or NUTS, which is exact but slow.", choices=SAMPLERS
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
    kind = "chains"
    default_network: ClassVar = MLP(width=32)  # Every step passes over all rows.

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        return posterior.draw_weights(recipe, key, self.prior_scale)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
        profile = tasks[0].recipe.architecture.profile
        like = posterior.param_shapes(tasks[0].recipe)
        weights, rows = posterior.count(like), data.rows.shape[1]
        chain = self._chain(weights)
        self.check_cost(tasks[0].recipe, rows, len(tasks))
        survey = tasks[0].recipe.architecture.survey
        if survey.has_constants:
            tasks = [dataclasses.replace(task, start=self._first_weights(task)) for task in tasks]
        trained = train(data, tasks, self.chains, runtime)
        starts = jax.tree.map(
            lambda *each: np.concatenate(each), *(_one_state(t.weights) for t in trained)
        )
        replicas = replicate(tasks, self.chains)._replace(start=starts)
        rounds = [1] * (WARMUP_ROUNDS + self.draws)
        cost = Cost(
            held=4 * 10 * weights,
            working=4 * min(rows * profile.activations, posterior.CHUNK_VALUES),
            kept=4 * len(rounds) * weights,
            rows=rows,
            flops=6 * rows * (weights + profile.activations),
            convolves=profile.convolves,
        )
        ran = run(
            chain, data, replicas, rounds, cost, runtime, replicas.names(), bool(survey.frozen)
        )
        kept = jax.tree.map(lambda array: array[:, WARMUP_ROUNDS:], ran.records)
        return [
            _draws(members, records, like, self.draws * chain.thin)
            for members, records in zip(trained, by_task(kept, len(tasks)), strict=True)
        ]

    def _first_weights(self, task: Task) -> Weights:
        """Chains must be trained with the same frozen weights and random features, too."""
        return _one_state(jax.device_get(_initialised(replicate([task], self.chains))))

    def _chain(self, weights: int) -> Chain:
        is_nuts = self.sampler == "nuts"
        thin = self.thin or (1 if is_nuts else min(max(math.isqrt(weights) // 2, 8), 24))
        warmup = self.warmup or (300 if is_nuts else 100 * thin)
        return Chain(math.ceil(warmup / WARMUP_ROUNDS), thin)

    def check_cost(self, recipe: Recipe, rows: int, tasks: int) -> None:
        weights = posterior.count(posterior.param_shapes(recipe))
        chain = self._chain(weights)
        if self.sampler == "mclmc" and weights < 2:
            raise InputError("The mclmc sampler needs 2 weights or more. Set sampler to nuts.")
        fits = f"{tasks:,} fits of " if tasks > 1 else ""
        posterior.check_size(
            4 * tasks * self.chains * (WARMUP_ROUNDS + self.draws) * weights,
            f"{fits}{self.chains:,} chains of {self.draws:,} draws of {weights:,} weights",
            "Lower draws or chains, or use a smaller network.",
        )
        steps = self.chains * (WARMUP_ROUNDS * chain.warmup_steps + self.draws * chain.thin)
        gradients = steps * (2**MAX_DOUBLINGS if self.sampler == "nuts" else 2)
        limit = CPU_WORK if on_cpu() else ACCELERATOR_WORK
        if self.thin is None and gradients * rows * weights > limit:
            raise InputError(
                f"MCMC would pass {gradients:,} times over {rows:,} rows with {weights:,} weights, "
                "which can take hours. Use the ensemble method or a smaller network, "
                f"or set thin={chain.thin} to run it anyway."
            )


@jax.jit
@jax.vmap
def _initialised(replica: Replica) -> Weights:
    return replica.recipe.method.init(replica.recipe, replica.key(INIT), replica.start)


def _one_state(stacked: Weights) -> Weights:
    """All chains take the first one's batch statistics, so that they have one posterior."""
    params, state = stacked
    return Weights(params, {path: array[[0] * len(array)] for path, array in state.items()})


def _draws(members: Trained, records: Record, like: Arrays, steps: int) -> Draws:
    """`records` are (chains, draws, ...), and `steps` are those of one chain after its warm-up."""
    chains, draws, weights = records.position.shape
    state = _one_state(members.weights).state
    arrays = {
        "params": posterior.unflatten(records.position.reshape(chains * draws, weights), like),
        "state": {path: np.repeat(array, draws, axis=0) for path, array in state.items()},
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
    for number, chain in enumerate(map(Record._make, zip(*records, strict=True))):
        at_size = f"at step size {chain.step_size[-1]:.2g}"
        if not (np.isfinite(chain.log_density).all() and np.isfinite(chain.position).all()):
            faults.append(f"chain {number} has no finite log density")
        elif (share := chain.divergences.sum() / steps) > STUCK_SHARE:
            faults.append(f"chain {number} is stuck in {share:.0%} of its steps {at_size}")
        elif chain.movement.mean() < LEAST_MOVEMENT:
            faults.append(f"chain {number} is frozen {at_size}")
    if not faults:
        return None
    more = f" and {len(faults) - 4} more" if len(faults) > 4 else ""
    return (
        f"Sampling failed: {', '.join(faults[:4])}{more}. Leave step_size unset, try a longer "
        "warmup, and look for outliers or a target that has no noise."
    )
