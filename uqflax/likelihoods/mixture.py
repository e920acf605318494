"""A mixture of Gaussians, for targets that take several values at one input."""

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.likelihoods.floors import Floored, half_spacing
from uqflax.likelihoods.normal import NormalFamily, Normals
from uqflax.options import option

ATOM_FLOOR = 0.05  # in units of the target's sd


class GaussianMixture(NormalFamily, Floored):
    """Weights, means and sds of a few components (Bishop 1994)."""

    components: int = option(3, "Gaussians in the mixture.", at_least=2, at_most=100)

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
