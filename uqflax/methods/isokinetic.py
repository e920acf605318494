"""The dynamics of microcanonical Langevin, in which the momentum keeps a length of 1.

They are BlackJAX's for a flat `Vector`. It would flatten any other, so a sharded one has the same
steps here, array by array.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from uqflax.methods.vector import Vector, normal_like, total


def first_point(position: Vector, log_density: Callable, key: jax.Array) -> Any:
    """BlackJAX's state at a position, with a random direction."""
    from blackjax.mcmc.integrators import IntegratorState

    momentum = _unit(normal_like(key, position))
    return IntegratorState(position, momentum, *jax.value_and_grad(log_density)(position))


def refreshed(momentum: Vector, key: jax.Array, step_size: jax.Array, length: jax.Array) -> Vector:
    """With as much noise as makes it forget its direction over this length."""
    from blackjax.mcmc import integrators

    if not isinstance(momentum, dict):
        return integrators.partially_refresh_momentum(momentum, key, step_size, length)
    sd = jnp.sqrt(jnp.expm1(2 * step_size / length) / optax.tree.size(momentum))
    return _unit(optax.tree.add_scale(momentum, sd, normal_like(key, momentum)))


def integrator(log_density: Callable, metric: Vector) -> Callable:
    """McLachlan's: (point, step size) -> the next point, and the change of kinetic energy."""
    from blackjax.mcmc import integrators

    if not isinstance(metric, dict):
        return integrators.isokinetic_mclachlan(log_density, metric)
    scale, freedom = jax.tree.map(jnp.sqrt, metric), float(optax.tree.size(metric) - 1)

    def turn(
        momentum: Vector, gradient: Vector, step: jax.Array, share: float, energy: Any, **_: Any
    ) -> tuple[Vector, Vector, jax.Array]:
        """Towards the gradient (Ver Steeg and Galstyan 2021). It also gives the velocity."""
        force = optax.tree.mul(gradient, scale)
        norm = jnp.maximum(optax.tree.norm(force), 1e-13)
        cosine, angle = total(jnp.multiply, momentum, force) / norm, step * share * norm / freedom
        lost = -jnp.expm1(-angle)
        pull = lost * (2 - lost + cosine * lost) / norm
        turned = _unit(jax.tree.map(lambda m, f: 2 * (1 - lost) * m + pull * f, momentum, force))
        gained = freedom * (angle + jnp.log1p(jnp.expm1(-2 * angle) * (1 - cosine) / 2))
        return turned, optax.tree.mul(turned, scale), gained + (0 if energy is None else energy)

    return integrators.generalized_two_stage_integrator(
        turn,
        integrators.euclidean_position_update_fn(log_density),
        integrators.mclachlan_coefficients,
        integrators.format_isokinetic_state_output,
    )


def _unit(vector: Vector) -> Vector:
    norm = optax.tree.norm(vector)
    return jax.tree.map(lambda array: array / norm, vector)
