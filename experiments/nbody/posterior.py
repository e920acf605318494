"""The posterior of a cluster's inputs given its measured outputs, by NUTS and on a grid.

The prior is uniform over the ranges of the table.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from experiments.nbody.make_table import INPUT_RANGES

LOW, HIGH = np.array(list(INPUT_RANGES.values())).T
MEASUREMENT_SD = np.array([0.02, 0.02, 0.01])  # 2% on each radius
CHAINS = 4
START_TRIES = 256

# From inputs (..., 3) to the mean (..., 3) and covariance (..., 3, 3) of a measurement.
Moments = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def measurement(emulate: Callable, correlated: bool = True) -> Moments:
    def moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = emulate(x)
        covariance = p.covariance if correlated else p.covariance * np.eye(len(MEASUREMENT_SD))
        return p.mean, covariance + np.diag(MEASUREMENT_SD**2)

    return moments


def from_normal(u: jax.Array) -> jax.Array:
    """Turns standard normals, which have no walls for a chain to hit, into the prior."""
    return LOW + (HIGH - LOW) * stats.norm.cdf(u)


def sampler(moments: Moments, warmup: int, draws: int) -> Callable:
    """From a key and a measurement (3,) to inputs (chains, draws, 3) and divergences."""
    import blackjax  # not at the top: it makes an array, after which `use_all_cores` is too late

    def chain(key: jax.Array, observed: jax.Array) -> tuple[jax.Array, jax.Array]:
        def log_density(u: jax.Array) -> jax.Array:
            log_likelihood = stats.multivariate_normal.logpdf(observed, *moments(from_normal(u)))
            return log_likelihood - u @ u / 2

        start_key, warmup_key, draw_key = jax.random.split(key, 3)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts, log_density, is_mass_matrix_diagonal=False, target_acceptance_rate=0.9
        )
        # From one draw of the prior, a chain can end in a local mode that has next to no mass.
        tries = jax.random.normal(start_key, (START_TRIES, len(LOW)))
        start = tries[jax.vmap(log_density)(tries).argmax()]
        (state, tuned), _ = adaptation.run(warmup_key, start, warmup)
        _, (states, info) = blackjax.util.run_inference_algorithm(
            draw_key, blackjax.nuts(log_density, **tuned), draws, initial_state=state
        )
        return from_normal(states.position), info.is_divergent

    # One chain after another, since under vmap every step would wait for the longest.
    return jax.jit(lambda key, y: jax.lax.map(lambda k: chain(k, y), jax.random.split(key, CHAINS)))


def log_likelihoods(moments: Moments, x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From measurements, (3,) or one for each of the inputs `x`, to (inputs,), less a constant."""
    mean, covariance = jax.lax.map(moments, jnp.asarray(x), batch_size=1024)
    mean, factor = np.asarray(mean, float), np.linalg.cholesky(np.asarray(covariance, float))
    whiten, log_size = np.linalg.inv(factor), np.log(np.linalg.diagonal(factor)).sum(axis=1)

    def at(observed: np.ndarray) -> np.ndarray:
        z = np.einsum("nij,nj->ni", whiten, observed - mean)
        return -np.einsum("ni,ni->n", z, z) / 2 - log_size

    return at
