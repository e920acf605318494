"""Classes."""

import jax
import jax.numpy as jnp

from uqflax.likelihoods.base import Likelihood, check_shape

LOG_ZERO = -1e30  # finite, so that a temperature can divide it


class Categorical(Likelihood):
    """A softmax over the outputs. `targets` counts the classes; `y` is (..., 1) class indices."""

    def outputs(self, targets: int) -> int:
        return targets

    def parameters(self, outputs: jax.Array, targets: int) -> jax.Array:
        """(..., classes) log probabilities."""
        return jax.nn.log_softmax(outputs)

    def logits(self, outputs: jax.Array, targets: int) -> jax.Array:
        """(..., classes) finite values whose softmax is the distribution of `parameters`."""
        if type(self).parameters is Categorical.parameters:
            return outputs  # Normalising them in float32 would only lose digits.
        return jnp.maximum(self.parameters(outputs, targets), LOG_ZERO)

    def log_prob(self, p: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(y == jnp.arange(p.shape[-1]), p, 0).sum(axis=-1, keepdims=True)

    def loss(self, p: jax.Array, y: jax.Array) -> jax.Array:
        check_shape(p[..., :1], y)
        return -self.log_prob(p, y).mean()

    def sample(self, p: jax.Array, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, p)[..., None]
