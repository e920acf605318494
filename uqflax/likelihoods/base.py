"""What a likelihood must provide, and what follows from that."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.errors import InputError
from uqflax.options import Options

MIN_SCALE = 1e-4  # in units of the target's sd


class Likelihood(Options):
    """A distribution over standardised targets, given a network's outputs.

    A subclass defines `outputs`, `parameters`, `log_prob`, `cdf`, `mean`, `variance` and `sample`
    in JAX. Their arrays have any leading axes, and a last axis of targets.
    """

    def outputs(self, targets: int) -> int:
        """How many values the network gives for each row. Those that set the mean come first."""
        raise NotImplementedError

    def parameters(self, outputs: jax.Array, targets: int) -> Any:
        """(..., outputs + shared) -> the pytree `p` that the other methods take."""
        raise NotImplementedError

    def log_prob(self, p: Any, y: jax.Array) -> jax.Array:
        """(..., targets) log density of each target on its own."""
        raise NotImplementedError

    def cdf(self, p: Any, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def mean(self, p: Any) -> jax.Array:
        raise NotImplementedError

    def variance(self, p: Any) -> jax.Array:
        raise NotImplementedError

    def sample(self, p: Any, key: jax.Array) -> jax.Array:
        """(..., targets) one independent draw for each leading index."""
        raise NotImplementedError

    def shared(self, targets: int) -> int:
        """How many learned values follow the outputs and are the same for every row."""
        return 0

    def locations(self, targets: int) -> int:
        """How many of the outputs set the mean."""
        return targets

    def adapted(self, y: np.ndarray, scale: np.ndarray) -> Self:
        """This likelihood for (rows, targets) training targets that were divided by `scale`."""
        return self

    def joint_log_prob(self, p: Any, y: jax.Array) -> jax.Array:
        """(...) log density of all targets together; they are independent unless overridden."""
        return self.log_prob(p, y).sum(axis=-1)

    def covariance(self, p: Any) -> jax.Array:
        """(..., targets, targets)"""
        return diagonal(self.variance(p))

    def loss(self, p: Any, y: jax.Array) -> jax.Array:
        """The scalar that training lowers on a batch of (rows, targets)."""
        check_shape(self.mean(p), y)
        return -self.joint_log_prob(p, y).mean()

    def with_errors(self, p: Any, errors: jax.Array) -> Any:
        """The parameters after adding Gaussian measurement errors of known sd."""
        raise InputError(
            f"{type(self).__name__} cannot add known measurement errors. "
            "Use the gaussian, mixture or full_covariance likelihood."
        )

    def with_floor(self, p: Any, least: jax.Array) -> Any:
        """The parameters with no scale below (targets,) `least`."""
        raise InputError(f"{type(self).__name__} has no scale to put a floor under.")

    def exp_moments(self, p: Any, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and covariance of `exp(rate * y)`, or of `y` itself where the rate is 0."""
        raise InputError(
            f"With {type(self).__name__}, a log target has no known finite mean or variance in its "
            "own units. Use the gaussian, mixture or full_covariance likelihood."
        )


def positive(raw: jax.Array) -> jax.Array:
    """A scale from a raw output. It and its inverse stay finite, with finite gradients."""
    return jax.nn.softplus(raw) + MIN_SCALE


def diagonal(values: jax.Array) -> jax.Array:
    """(..., n) -> (..., n, n)"""
    return values[..., None] * jnp.eye(values.shape[-1], dtype=values.dtype)


def outer(values: jax.Array) -> jax.Array:
    """(..., n) -> (..., n, n)"""
    return values[..., :, None] * values[..., None, :]


def check_shape(mean: jax.Array, y: jax.Array) -> None:
    """Losses refuse (n,) against (n, 1), which would broadcast to a wrong number."""
    if mean.shape != y.shape:
        raise InputError(f"Targets have shape {y.shape}, but predictions have {mean.shape}.")
