"""How far observed outputs lie from a model's predictions: the likelihood of its inputs.

It is normal, in the logarithm for a log target. Its covariance is the model's own, and the
observation's errors on the diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.calibration import Recalibration
from uqflax.data.devices import float64_on_cpu
from uqflax.data.reduction import MANY_TARGETS
from uqflax.model.function import mixture_function
from uqflax.model.predictor import Predictor
from uqflax.predictive.distribution import compiled_for_host

# A value that is fewer errors than this above 0 is not compared in its logarithm. Over many targets
# a slight bias adds up, so those need more.
PRECISE, VERY_PRECISE = 3.0, 30.0
OWN = 1e-3  # of each sd, which is taken as independent so that every covariance has an inverse


class Observed(NamedTuple):
    """(observations, targets) each. A missing value has an infinite error."""

    y: Any
    errors: Any
    relative: Any  # further errors, as shares of the true values


class Weights(NamedTuple):
    """For each observation, the inverse root of a covariance: a scale, less a few directions."""

    scale: Any  # (observations, targets)
    directions: Any  # (observations, targets, rank), orthonormal
    losses: Any  # (observations, rank) the share of a residual that goes along each


class Misfit:
    """Methods take (observations, points, features) codes in float64, and give NumPy arrays."""

    def __init__(self, predictor: Predictor, recalibration: Recalibration):
        self.joint, targets = recalibration.joint, len(predictor.schema.targets)
        self.logged = np.full(targets, False if predictor.logged is None else predictor.logged)
        # With many targets, a slightly wrong trend of the sds would outweigh the means. So each
        # observation keeps the covariance of its best fit, which is also far cheaper.
        self.is_frozen = targets >= MANY_TARGETS
        self._mixture = mixture_function(predictor.gathered(), recalibration)

    def normals(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(points, features) -> (points, targets) means and sds, of the logs of log targets."""
        return self._call(_normals, x)

    def on_scale(self, observed: Observed, centre: Any, some: slice = slice(None)) -> tuple:
        """For some targets: the residuals, their errors, and the unit of the model's sds in those.

        No error depends on its own observed value, or low values would weigh more.
        """
        y, errors, relative, centre, logged = (
            a[..., some] for a in (*observed, centre, self.logged)
        )
        xp, least = centre.__array_namespace__(), VERY_PRECISE if self.is_frozen else PRECISE
        predicted = xp.where(logged, xp.exp(xp.where(logged, centre, 0)), centre)
        total = xp.hypot(errors, relative * predicted)
        if not logged.any():
            return y - centre, total, xp.ones(())
        in_logs = logged & (y > least * xp.hypot(errors, relative * y))
        value = xp.where(in_logs, y, 1)
        share = xp.where(in_logs, xp.hypot(errors / value, relative), 0)
        residuals = xp.where(in_logs, xp.log(value) + share**2 / 2 - centre, y - predicted)
        if self.is_frozen:  # Over a few targets that bias is slight, and the density stays whole.
            share = total / xp.where(logged, predicted, 1)
        return residuals, xp.where(in_logs, share, total), xp.where(logged & ~in_logs, predicted, 1)

    def weights(
        self, x: np.ndarray, observed: Observed, together: bool = True, slip: Any = None
    ) -> Weights:
        """At (observations, features); unless `together`, as if the targets were independent.

        A (features, any) `slip` adds the errors that such shifts of the inputs would make.
        """
        centre, spread = self.normals(x)
        _, errors, unit = self.on_scale(observed, centre)
        if self.joint is not None and self.is_frozen:
            factor, own = spread[..., None] * self.joint.factor, spread * self.joint.own
        else:
            values, vectors = np.linalg.eigh(self._call(_correlations, x))
            factor = spread[..., None] * vectors * np.sqrt(np.maximum(values, 0))[:, None]
            own = OWN * spread
        if self.is_frozen:  # Zeros keep the shape, and so the compiled programs.
            slip = np.zeros((x.shape[1],) * 2) if slip is None else slip
            shifts = self._call(_jacobian, x) @ slip * self.sizes(spread)[:, None, None]
            factor = np.concatenate([factor, shifts], axis=-1)
        scale = 1 / np.hypot(unit * (own if together else spread), errors)
        factor = factor * (unit * scale)[..., None]
        directions, sizes, _ = np.linalg.svd(factor, full_matrices=False)
        with float64_on_cpu():  # They are too large to copy for each step.
            return jax.device_put(
                Weights(scale, directions, together * (1 - 1 / np.hypot(1, sizes)))
            )

    def sizes(self, spread: np.ndarray) -> np.ndarray:
        """(points,) how large the errors are there against the usual, from their sds."""
        if self.joint is None or self.joint.profile is None:
            return np.ones(len(spread))
        return (spread / self.joint.profile).mean(axis=1)

    def slopes(self, x: np.ndarray, observed: Observed, weights: Weights) -> tuple:
        """The χ² under these weights, half its gradient, and its Gauss-Newton matrix."""
        return self._call(_slopes, x, observed, weights)

    def log_likelihood(self, x: np.ndarray, observed: Observed, weights: Weights) -> tuple:
        """(observations, points) that less a constant, and the χ² within it."""
        return self._call(_frozen if self.is_frozen else _exact, x, observed, weights)

    def _call(self, function: Callable, *arrays: Any) -> Any:
        with float64_on_cpu():
            return jax.device_get(self._compiled(function)(*arrays))

    @functools.cached_property
    def _compiled(self) -> Callable:
        return functools.cache(
            lambda function: compiled_for_host(functools.partial(function, self))
        )


def _normals(misfit: Misfit, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    moments = misfit._mixture(x.reshape(-1, x.shape[-1])).centre_and_spread()
    return jax.tree.map(lambda a: a.reshape(*x.shape[:-1], -1), moments)


def _jacobian(misfit: Misfit, x: jax.Array) -> jax.Array:
    """(points, features) -> (points, targets, features)"""
    return _along_features(lambda x: _normals(misfit, x)[0], x)[1].mT


def _along_features(function: Callable, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The (..., targets) values of a pointwise function, and (..., features, targets) slopes."""
    values, linear = jax.linearize(function, x)
    axes = jnp.eye(x.shape[-1])
    return values, jax.vmap(lambda axis: linear(axis + jnp.zeros_like(x)), 0, x.ndim - 1)(axes)


def _correlations(misfit: Misfit, x: jax.Array) -> jax.Array:
    covariance = misfit._mixture(x.reshape(-1, x.shape[-1])).covariance()
    std = jnp.sqrt(jnp.diagonal(covariance, 0, -2, -1))
    correlations = covariance / std[:, :, None] / std[:, None, :]
    return correlations.reshape(*x.shape[:-1], *correlations.shape[1:])


def _residuals(misfit: Misfit, centre: jax.Array, observed: Observed) -> tuple:
    return misfit.on_scale(Observed(*(a[:, None] for a in observed)), centre)


def _whitened(misfit: Misfit, x: jax.Array, observed: Observed, weights: Weights) -> jax.Array:
    scaled = _residuals(misfit, _normals(misfit, x)[0], observed)[0] * weights.scale[:, None]
    return scaled - (scaled @ weights.directions * weights.losses[:, None]) @ weights.directions.mT


def _slopes(misfit: Misfit, x: jax.Array, observed: Observed, weights: Weights) -> tuple:
    z, jacobian = _along_features(lambda x: _whitened(misfit, x, observed, weights), x)
    return jnp.square(z).sum(axis=-1), jnp.matvec(jacobian, z), jacobian @ jacobian.mT


def _frozen(misfit: Misfit, x: jax.Array, observed: Observed, weights: Weights) -> tuple:
    chi2 = jnp.square(_whitened(misfit, x, observed, weights)).sum(axis=-1)
    return -chi2 / 2, chi2


def _exact(misfit: Misfit, x: jax.Array, observed: Observed, _: Weights) -> tuple:
    centre, spread = _normals(misfit, x)
    residuals, errors, unit = _residuals(misfit, centre, observed)
    is_known, spread = jnp.isfinite(errors), unit * spread
    total = jnp.hypot(spread, jnp.where(is_known, errors, 0))
    share = is_known * spread / total * (1 - OWN**2)
    # Elimination, target by target. For so few it is far faster than a LAPACK call for each point.
    matrix = _correlations(misfit, x) * share[..., None] * share[..., None, :]
    matrix = jnp.where(jnp.eye(centre.shape[-1], dtype=bool), 1, matrix)
    z = is_known * residuals / total
    chi2 = log_size = jnp.zeros(z.shape[:-1])
    for _target in range(centre.shape[-1]):
        pivot, column = matrix[..., 0, 0], matrix[..., 1:, 0]
        chi2, log_size = chi2 + z[..., 0] ** 2 / pivot, log_size + jnp.log(pivot) / 2
        z = z[..., 1:] - column * (z[..., 0] / pivot)[..., None]
        matrix = matrix[..., 1:, 1:] - column[..., None] * (column / pivot[..., None])[..., None, :]
    return -chi2 / 2 - log_size - jnp.log(total).sum(axis=-1, where=is_known), chi2
