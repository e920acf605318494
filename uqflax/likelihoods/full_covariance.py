"""Gaussian noise that is correlated between targets."""

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.errors import InputError
from uqflax.likelihoods.floors import Floored
from uqflax.likelihoods.normal import NormalFamily, Normals

MAX_TARGETS = 64  # The outputs grow with the square of this.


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
