"""How targets err together, and how their error divides. Each class wraps a chunk's `Mixture`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.scaling import Array, Scaler
from uqflax.likelihoods.gaussian import Expanded, Gaussian, GivenNormals
from uqflax.likelihoods.likelihood import diagonal, outer
from uqflax.predictive.mixture import EDGE, Mapped, Mixture
from uqflax.predictive.part import Moments, Part


class Joint(NamedTuple):
    """The targets' errors, in sds, have the correlation `factor @ factor.T + diag(own**2)`."""

    factor: Array  # (targets, rank)
    own: Array  # (targets,)
    # (targets,) If given, each row's sds are one multiple of these. A smooth curve errs in only a
    # few directions, and sds that varied apart would turn those.
    profile: Array | None = None

    def covariance(self, std: Array) -> Array:
        """(..., targets) -> (..., targets, targets)"""
        return outer(std) * (self.factor @ self.factor.mT + diagonal(self.own**2))

    def log_density(self, z: jax.Array, errors: jax.Array | None = None) -> jax.Array:
        """(...) of (..., targets) errors in sds, with any further independent ones, also in sds."""
        own = self.own if errors is None else jnp.hypot(self.own, errors)
        factor, white = self.factor / own[..., None], z / own
        root = jnp.linalg.cholesky(jnp.eye(factor.shape[-1]) + factor.mT @ factor)
        solve = jnp.vectorize(lambda r, b: cho_solve((r, True), b), signature="(k,k),(k)->(k)")
        shared = solve(root, jnp.einsum("...tk,...t->...k", factor, white))
        # Woodbury's own form would be the difference of two far larger numbers.
        rest = white - jnp.einsum("...tk,...k->...t", factor, shared)
        log_size = jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1) + jnp.log(own).sum(-1)
        return norm.logpdf(rest).sum(-1) - jnp.square(shared).sum(-1) / 2 - log_size


def is_curve(parts: Sequence[Part]) -> bool:
    """Whether a `Joint` makes one multivariate normal of these parts."""
    is_plain = all(type(part.likelihood) in (Gaussian, Expanded) for part in parts)
    return is_plain and len(parts[0].y_scaler.shift) >= MANY_TARGETS


def is_noiseless(noise_weight: Array | None) -> bool:
    return noise_weight is not None and not np.any(noise_weight)


def evened(spread: Array, profile: Array) -> Array:
    """(..., targets) the multiple of `profile` that is as large as these sds."""
    return profile * ((spread / profile) ** 2).mean(axis=-1, keepdims=True) ** 0.5


def calibrated(
    parts: Sequence[Part],
    weights: Array,
    temperature: Array,
    cdf_map: Array | None = None,
    joint: Joint | None = None,
    noise_weight: Array | None = None,
) -> Any:
    """A chunk's mixture, with the methods of `Mixture`, after each step of a recalibration."""
    mixture: Any = Mixture.tempered(parts, weights, temperature)
    if cdf_map is not None:
        mixture = Mapped(mixture, cdf_map)
    elif joint is not None and is_curve(parts):
        mixture = Matched.to(mixture, joint.profile)
    mixture = mixture if joint is None else Correlated(mixture, joint)
    return mixture if noise_weight is None else Apportioned(mixture, noise_weight)


class Matched(NamedTuple):
    """For each target, one normal with the mixture's mean and sd; log-normal for a log target."""

    base: Mixture
    normal: Part

    @classmethod
    def to(cls, base: Mixture, profile: Array | None) -> Self:
        learned = Mixture([part._replace(errors=None) for part in base.parts], base.weights)
        centre, spread = learned.centre_and_spread()
        spread = spread if profile is None else evened(spread, profile)
        by_part: list = [part.y_scaler.logged for part in base.parts]
        logged = None if any(each is None for each in by_part) else jnp.stack(by_part).all(axis=0)
        scaler = Scaler.identity(centre.shape[-1])._replace(logged=logged)
        outputs = jnp.concatenate([centre, spread], axis=-1)[None]
        return cls(base, Part(GivenNormals(), outputs, scaler, errors=base.parts[0].errors))

    def moments(self) -> Moments:
        new, old = self.normal.moments(), self.base.moments()
        return _divided(new, new.aleatoric_std, old.epistemic_std, old.aleatoric_std)

    def quantile(self, q: jax.Array) -> jax.Array:
        return self.from_z(ndtri(q))

    def to_z(self, y: jax.Array) -> jax.Array:
        centre, spread = self.normal.centre_and_spread()
        return (self.normal.y_scaler.apply(y) - centre) / spread

    def from_z(self, z: jax.Array) -> jax.Array:
        centre, spread = self.normal.centre_and_spread()
        return self.normal.y_scaler.undo(centre + spread * z)

    def __getattr__(self, name: str) -> Callable:
        """What concerns single draws is as it was."""
        is_marginal = name in ("log_prob", "cdf", "pit", "crps", "centre_and_spread")
        return getattr(Mixture([self.normal], np.ones(1)) if is_marginal else self.base, name)


class Correlated(NamedTuple):
    """Each target keeps its distribution, and a normal copula joins them."""

    base: Any
    joint: Joint

    def covariance(self) -> jax.Array:
        learned, errors = self.joint.covariance(_learned(self.base.moments())), self._errors
        return learned if errors is None else learned + diagonal(errors**2)

    def std_of_sums(self, weights: jax.Array) -> jax.Array:
        learned, (factor, own, _) = _learned(self.base.moments()), self.joint
        alone = (learned * own) ** 2 + (0 if self._errors is None else self._errors**2)
        shared = (learned[:, None] * weights.T) @ factor
        return jnp.sqrt(jnp.square(shared).sum(axis=-1) + alone @ weights**2)

    def joint_log_prob(self, y: jax.Array) -> jax.Array:
        if self.base.support.has_mass:  # The copula then has no density.
            return self.base.joint_log_prob(y)
        if isinstance(self.base, Matched):
            z = self.base.to_z(y)
        else:
            z = ndtri(jnp.clip(self.base.cdf(y), EDGE, 1 - EDGE))
        margins, (share, errors) = self.base.log_prob(y), self._shares()
        change = (margins - norm.logpdf(z) - jnp.log(share)).sum(axis=-1)
        joined = change + self.joint.log_density(z / share, errors)
        return jnp.where(jnp.isneginf(margins).any(axis=-1), -jnp.inf, joined)

    def sample(self, rows: jax.Array, keys: jax.Array) -> jax.Array:
        (factor, own, _), (share, errors) = self.joint, self._shares()
        own = own if errors is None else jnp.hypot(own, errors)

        def one(key: jax.Array) -> jax.Array:
            shape, key = (len(rows), sum(factor.shape)), jax.random.fold_in(key, rows[0])
            alone, shared = jnp.split(jax.random.normal(key, shape), [len(factor)], axis=-1)
            z = share * (shared @ factor.T + own * alone)
            if isinstance(self.base, Matched):
                return self.base.from_z(z)
            return self.base.quantile(jnp.clip(ndtr(z), EDGE, 1 - EDGE))

        return jax.lax.map(one, keys).swapaxes(0, 1)

    def _shares(self) -> tuple[Array, jax.Array | None]:
        """The learned sd as a share of the total, and any known errors as multiples of it."""
        if self._errors is None:
            return 1.0, None
        moments = self.base.moments()
        return _learned(moments) / moments.std, self._errors / _learned(moments)

    @property
    def _errors(self) -> jax.Array | None:
        return self.base.parts[0].errors

    def __getattr__(self, name: str) -> Callable:
        return getattr(self.base, name)


class Apportioned(NamedTuple):
    """The same distribution, with another share of its variance called noise."""

    base: Any
    noise_weight: Array  # (targets,) on the aleatoric sd, against the epistemic; 0 for no noise

    def moments(self) -> Moments:
        old = self.base.moments()
        epistemic = jnp.where(self.noise_weight == 0, 1, old.epistemic_std)
        noise = jnp.where(self.noise_weight == 0, 0, self.noise_weight * old.aleatoric_std)
        return _divided(old, _learned(old), epistemic, noise)

    def __getattr__(self, name: str) -> Callable:
        return getattr(self.base, name)


def _learned(moments: Moments) -> jax.Array:
    """The sd without any known errors."""
    return jnp.hypot(moments.epistemic_std, moments.aleatoric_std)


def _divided(moments: Moments, std: Array, epistemic: Array, aleatoric: Array) -> Moments:
    """With `std` divided in the ratio of the last two."""
    whole = jnp.hypot(epistemic, aleatoric)
    is_plain = jnp.isfinite(whole) & (whole > 0)
    parts = (
        jnp.where(is_plain, std * (part / jnp.where(is_plain, whole, 1)), part)
        for part in (epistemic, aleatoric)
    )
    return Moments(moments.mean, moments.std, *parts)
