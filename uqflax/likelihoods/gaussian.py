"""Likelihoods made of normal distributions: one a target, a mixture, or a correlated one."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.scipy.special import erf, erfc, logsumexp
from jax.scipy.stats import norm

from uqflax.data.devices import materialised
from uqflax.data.reduction import Reduction
from uqflax.errors import InputError
from uqflax.likelihoods.likelihood import (
    Floored,
    Likelihood,
    check_shape,
    diagonal,
    half_spacing,
    outer,
    positive,
)
from uqflax.options import option, traced

# One weight sets a constant noise level. Unscaled, it would lag far behind the network's fit.
LEVEL_GAIN = 5.0
ATOM_FLOOR = 0.05  # a mixture's least sd where one value stands out, in units of the target's sd
MAX_TARGETS = 64  # The outputs of a full covariance grow with the square of this.
LEAST_OF_REST = 0.1  # of its usual size, in any row


class Normals(NamedTuple):
    """A weighted mixture of normal distributions, often of just one."""

    log_weight: jax.Array  # (..., components)
    mean: jax.Array  # (..., components, targets)
    scale: jax.Array  # (..., components, targets) marginal sds
    factor: jax.Array | None = None  # (..., components, targets, targets) Cholesky, if correlated

    @classmethod
    def single(cls, mean: jax.Array, scale: jax.Array) -> "Normals":
        """From (..., targets) means and sds."""
        return cls(jnp.zeros_like(mean[..., :1]), mean[..., None, :], scale[..., None, :])

    @property
    def covariances(self) -> jax.Array:
        return diagonal(self.scale**2) if self.factor is None else self.factor @ self.factor.mT

    def widened(self, added: jax.Array) -> "Normals":
        """With independent noise of (..., components, targets) variances added."""
        scale, covariances = jnp.sqrt(self.scale**2 + added), self.covariances + diagonal(added)
        factor = None if self.factor is None else jnp.linalg.cholesky(covariances)
        return self._replace(scale=scale, factor=factor)

    def average(self, values: jax.Array) -> jax.Array:
        """The weighted mean over the components of (..., components, *more)."""
        axis = self.log_weight.ndim - 1
        weight = jnp.exp(jnp.expand_dims(self.log_weight, range(axis + 1, values.ndim)))
        return (weight * values).sum(axis)

    def crps(self, y: jax.Array) -> jax.Array:
        """(..., targets) E|X - y| - E|X - X'| / 2, in closed form (Grimit et al. 2006)."""
        # Rows go last, to fill the vector registers, and each pair of components counts once.
        weight, mean, scale = (
            materialised(a.T) for a in (jnp.exp(self.log_weight)[..., None], self.mean, self.scale)
        )
        terms = weight * (_mean_size(mean - y.T[:, None], scale) - weight * scale / np.pi**0.5)
        for shift in range(1, (count := mean.shape[1]) // 2 + 1):
            other = [jnp.roll(a, shift, axis=1) for a in (weight, mean, scale)]
            apart = _mean_size(mean - other[1], jnp.sqrt(scale**2 + other[2] ** 2))
            terms -= weight * other[0] * apart / (1 + (2 * shift == count))
        return terms.sum(axis=1).T


class NormalFamily(Likelihood):
    """A likelihood whose `parameters` are `Normals`."""

    def log_prob(self, p: Normals, y: jax.Array) -> jax.Array:
        by_component = norm.logpdf(y[..., None, :], p.mean, p.scale)
        return _log_total(by_component + p.log_weight[..., None], axis=-2)

    def joint_log_prob(self, p: Normals, y: jax.Array) -> jax.Array:
        residual = y[..., None, :] - p.mean
        if p.factor is None:
            z, scale = residual / p.scale, p.scale
        else:
            z, scale = _solve_lower(p.factor, residual), jnp.diagonal(p.factor, 0, -2, -1)
        by_component = (norm.logpdf(z) - jnp.log(scale)).sum(axis=-1)
        return _log_total(by_component + p.log_weight, axis=-1)

    def stopping_loss(self, p: Normals, y: jax.Array) -> jax.Array | None:
        """Under the CRPS a few far rows raise the NLL long before the predictions get worse."""
        return p.crps(y).sum(axis=-1) if getattr(self, "objective", None) == "crps" else None

    def cdf(self, p: Normals, y: jax.Array) -> jax.Array:
        # `ndtr` is five times as slow on a CPU.
        return p.average(erfc((p.mean - y[..., None, :]) / (p.scale * 2**0.5)) / 2)

    def mean(self, p: Normals) -> jax.Array:
        return p.average(p.mean)

    def variance(self, p: Normals) -> jax.Array:
        return p.average(p.scale**2 + (p.mean - self.mean(p)[..., None, :]) ** 2)

    def covariance(self, p: Normals) -> jax.Array:
        return _pooled(p, p.mean, p.covariances)[1]

    def sample(self, p: Normals, key: jax.Array) -> jax.Array:
        component_key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, p.mean.shape, p.mean.dtype)
        draws = p.mean + (p.scale * noise if p.factor is None else jnp.matvec(p.factor, noise))
        component = jax.random.categorical(component_key, p.log_weight)
        return jnp.take_along_axis(draws, component[..., None, None], axis=-2)[..., 0, :]

    def with_errors(self, p: Normals, errors: jax.Array) -> Normals:
        return p.widened(errors[..., None, :] ** 2)

    def with_floor(self, p: Normals, least: jax.Array) -> Normals:
        return p.widened(jnp.maximum(least**2 - p.scale**2, 0))

    def exp_moments(self, p: Normals, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        logged = rate != 0
        means = _exp_means(p, rate)
        # Stein's lemma gives the covariance where at most one of a pair is exponentiated.
        linear = outer(jnp.where(logged, rate * means, 1)) * p.covariances
        log_normal = outer(means) * jnp.expm1(outer(rate) * p.covariances)
        return _pooled(p, means, jnp.where(outer(logged), log_normal, linear))

    def exp_variances(self, p: Normals, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        means = _exp_means(p, rate)
        variances = jnp.where(rate != 0, means**2 * jnp.expm1((rate * p.scale) ** 2), p.scale**2)
        mean = p.average(means)
        return mean, p.average(variances + (means - mean[..., None, :]) ** 2)

    def fisher(
        self, outputs: jax.Array, targets: int, errors: jax.Array | None, key: jax.Array
    ) -> jax.Array:
        p = self.distribution(outputs, targets, errors)
        if len(p.mean) > 1:
            return super().fisher(outputs, targets, errors, key)
        # The Hessian is quadratic in y, so points with the right mean and covariance are enough.
        root = jnp.diag(p.scale[0]) if p.factor is None else p.factor[0]
        points = p.mean + targets**0.5 * jnp.concatenate([root.T, -root.T])

        def nll(outputs: jax.Array, y: jax.Array) -> jax.Array:
            return -self.joint_log_prob(self.distribution(outputs, targets, errors), y)

        return jax.hessian(lambda o: jax.vmap(nll, (None, 0))(o, points).mean())(outputs)


class Gaussian(NormalFamily, Floored):
    """A mean and an sd for each target."""

    noise: str = option(
        "input", "Noise that varies with the input, or one level.", choices=("input", "constant")
    )
    noise_sd: float | None = option(
        None, "A known sd in place of that: of the target, or of a log target's log.", above=0
    )
    objective: str = option(
        "beta_nll", "The training loss.", choices=("beta_nll", "nll", "crps", "mse", "mse_z")
    )
    beta: float = option(
        0.5, "For beta_nll: each row's weight is its variance to this power.", at_least=0, at_most=1
    )
    penalty: float = option(1.0, "For mse_z: the weight of (mean z² - 1)².", above=0)
    levels: tuple[float, ...] = traced(default=())  # `noise_sd` on each target's scale

    def outputs(self, targets: int) -> int:
        return 2 * targets if self.noise == "input" and self.noise_sd is None else targets

    def shared(self, targets: int) -> int:
        return targets if self.noise == "constant" and self.noise_sd is None else 0

    def adapted(self, y: np.ndarray, scale: np.ndarray) -> Self:
        if self.noise_sd is None:
            return super().adapted(y, scale)
        return self.replace(levels=tuple((self.noise_sd / scale).tolist()))

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        mean, raw = outputs[..., :targets], outputs[..., targets:]
        if self.noise_sd is not None:
            return Normals.single(mean, jnp.zeros_like(mean) + jnp.array(self.levels, mean.dtype))
        is_one_level = self.shared(targets)  # which cannot narrow on a few rows alone
        sd = positive(LEVEL_GAIN * raw) if is_one_level else self.scale_from(raw)
        return Normals.single(mean, sd)

    def mean_loss(
        self, outputs: jax.Array, targets: int, y: jax.Array, errors: jax.Array | None = None
    ) -> jax.Array:
        if self.objective == "mse_z" and y.ndim > 2:
            raise InputError("mse_z has no loss for each position. Choose another objective.")
        return super().mean_loss(outputs, targets, y, errors)

    def loss(self, p: Normals, y: jax.Array) -> jax.Array:
        mean, scale = p.mean[..., 0, :], p.scale[..., 0, :]
        check_shape(mean, y)
        squared_error = (y - mean) ** 2
        match self.objective:
            case "nll":
                losses = -self.log_prob(p, y)
            case "crps":
                losses = p.crps(y)
            case "beta_nll":  # Seitzer et al. 2022: poorly fitted rows keep their pull on the mean.
                losses = -self.log_prob(p, y) * stop_gradient(
                    jnp.exp(2 * self.beta * jnp.log(scale))
                )
            case "mse":  # The sd follows the residuals, but never weights them.
                fixed_mean = p._replace(mean=stop_gradient(p.mean))
                sd_loss = -self.log_prob(fixed_mean, y) * stop_gradient(scale)
                losses = squared_error + sd_loss - stop_gradient(sd_loss)
            case _:
                mean_z_squared = (squared_error / scale**2).mean(axis=0)
                losses = squared_error + self.penalty * (mean_z_squared - 1) ** 2
        return losses.sum(axis=-1).mean()


class GaussianMixture(NormalFamily, Floored):
    """Weights, means and sds of a few components (Bishop 1994)."""

    components: int = option(3, "Gaussians in the mixture.", at_least=2, at_most=100)
    objective: str = option("nll", "The training loss.", choices=("nll", "crps"), omit_default=True)

    def outputs(self, targets: int) -> int:
        return self.components * (2 * targets + 1)

    def locations(self, targets: int) -> int:
        return self.components * targets

    def floor_for(self, values: np.ndarray) -> float:
        """A component can settle on any one value that repeats, however many others there are."""
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) < 2 or counts.max() == 1:
            return 0.0
        has_atom = counts.max() >= max(5, 10 * np.median(counts), len(values) / 500)
        return max(half_spacing(distinct), ATOM_FLOOR if has_atom else 0.0)

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        size = self.locations(targets)
        mean, scale, logits = jnp.split(outputs, [size, 2 * size], axis=-1)
        shape = (*outputs.shape[:-1], self.components, targets)
        # Components that start apart find different modes.
        offsets = jnp.linspace(-1, 1, self.components, dtype=outputs.dtype)[:, None]
        floored = self.scale_from(scale.reshape(shape))
        return Normals(jax.nn.log_softmax(logits), mean.reshape(shape) + offsets, floored)

    def loss(self, p: Normals, y: jax.Array) -> jax.Array:
        if self.objective == "nll":
            return super().loss(p, y)
        check_shape(self.mean(p), y)
        if y.shape[-1] > 1:  # Their covariance would be arbitrary.
            raise InputError(
                f"The CRPS cannot teach a mixture how {y.shape[-1]} targets go together. "
                "Use the objective nll, or fit one target."
            )
        return p.crps(y).mean()


class FullCovariance(NormalFamily, Floored):
    """A mean vector and the Cholesky factor of a covariance matrix, for each row."""

    def outputs(self, targets: int) -> int:
        if targets > MAX_TARGETS:
            raise InputError(
                f"full_covariance takes at most {MAX_TARGETS} targets, not {targets}. Use gaussian."
            )
        return targets * (targets + 3) // 2

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        mean, raw_scale, below = jnp.split(outputs, [targets, 2 * targets], axis=-1)
        unit = jnp.zeros((*mean.shape, targets), mean.dtype) + jnp.eye(targets, dtype=mean.dtype)
        unit = unit.at[(..., *np.tril_indices(targets, -1))].set(below / np.sqrt(targets).item())
        factor = self.scale_from(raw_scale)[..., None] * unit
        normal = Normals.single(mean, jnp.linalg.norm(factor, axis=-1))
        return normal._replace(factor=factor[..., None, :, :])


class GivenNormals(NormalFamily):
    """The outputs are the means and sds themselves."""

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        return Normals.single(outputs[..., :targets], outputs[..., targets:])


class Expanded(NormalFamily):
    """Many targets, from outputs for the coefficients of their reduction. Nothing trains on it."""

    base: Gaussian = traced()
    reduction: Reduction = traced()

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        loadings, rest, patterns = (jnp.asarray(a, outputs.dtype) for a in self.reduction)
        p, count = self.base.parameters(outputs, len(loadings) + len(patterns)), len(loadings)
        mean, scale = p.mean[..., 0, :], p.scale[..., 0, :count]
        rest *= jnp.maximum(1 + mean[..., count:] @ patterns, LEAST_OF_REST)
        return Normals.single(
            mean[..., :count] @ loadings, jnp.sqrt(scale**2 @ loadings**2 + rest**2)
        )


def _exp_means(p: Normals, rate: jax.Array) -> jax.Array:
    return jnp.where(rate != 0, jnp.exp(rate * p.mean + (rate * p.scale) ** 2 / 2), p.mean)


def _pooled(p: Normals, means: jax.Array, covariances: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = p.average(means)
    return mean, p.average(covariances + outer(means - mean[..., None, :]))


@jax.custom_jvp
def _mean_size(mean: jax.Array, sd: jax.Array) -> jax.Array:
    """E|X| for a normal X."""
    return _mean_size_jvp((mean, sd), (mean, sd))[0]


@_mean_size.defjvp
def _mean_size_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Most terms of the derivative cancel, which autodiff would not see."""
    (mean, sd), (mean_dot, sd_dot) = primals, tangents
    z = mean / sd
    by_mean, by_sd = erf(z / 2**0.5), (2 / np.pi) ** 0.5 * jnp.exp(-(z**2) / 2)
    return mean * by_mean + sd * by_sd, mean_dot * by_mean + sd_dot * by_sd


def _log_total(log_values: jax.Array, axis: int) -> jax.Array:
    is_single = log_values.shape[axis] == 1
    return log_values.squeeze(axis) if is_single else logsumexp(log_values, axis)


def _solve_lower(factor: jax.Array, vector: jax.Array) -> jax.Array:
    """Forward substitution. For a few targets it is far faster than one LAPACK call a row."""
    solution = jnp.zeros_like(vector)
    for i in range(vector.shape[-1]):
        known = (factor[..., i, :] * solution).sum(axis=-1)
        solution = solution.at[..., i].set((vector[..., i] - known) / factor[..., i, i])
    return solution
