"""The likelihood for classification."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.scaling import Scaler
from uqflax.data.targets import observed
from uqflax.errors import InputError
from uqflax.likelihoods.likelihood import Likelihood, check_shape
from uqflax.likelihoods.support import Support

LOG_ZERO = -1e30  # finite, so that a temperature can divide it
NO_ERRORS = "Classes have no measurement errors. Leave out errors."


class Categorical(Likelihood):
    """A softmax over the outputs. `targets` counts the classes.

    `y` is (..., 1) class indices, or (..., classes) soft labels, which have an expected `log_prob`.
    """

    support = Support(0, discrete=True)
    is_classification = True

    def outputs(self, targets: int) -> int:
        return targets

    def parameters(self, outputs: jax.Array, targets: int) -> jax.Array:
        """(..., classes) log probabilities."""
        return jax.nn.log_softmax(outputs)

    def log_prob(self, p: jax.Array, y: jax.Array) -> jax.Array:
        if y.shape[-1] > 1:
            return (y * jnp.where(y > 0, p, 0)).sum(axis=-1, keepdims=True)
        return jnp.where(y == jnp.arange(p.shape[-1]), p, 0).sum(axis=-1, keepdims=True)

    def loss(self, p: jax.Array, y: jax.Array) -> jax.Array:
        check_shape(p if y.shape[-1] > 1 else p[..., :1], y)
        return -self.log_prob(p, y).mean()

    def sample(self, p: jax.Array, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, p)[..., None]

    def with_temperature(self, p: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(p / temperature)

    def soft_labels(self, y: jax.Array, classes: int) -> jax.Array:
        """(..., classes) from class indices or soft labels. A masked position stays NaN."""
        self._require_cross_entropy()
        return y if y.shape[-1] > 1 else jnp.where(jnp.isnan(y), y, y == jnp.arange(classes))

    def check_options(self, targets: int, is_logged: bool, has_errors: bool) -> None:
        if is_logged:
            raise InputError("log_targets goes with neither classes nor known errors. Drop one.")
        if has_errors:
            raise InputError(NO_ERRORS)

    def for_training(
        self, y: np.ndarray, y_scaler: Scaler, standardise: bool = True, has_errors: bool = False
    ) -> Self:
        self.check_options(y.shape[-1], y_scaler.logged is not None, has_errors)
        if y.shape[-1] > 1:
            self._require_cross_entropy()
        return self.adapted(observed(y), y_scaler.scale)

    def for_prediction(self, outputs: jax.Array, targets: int) -> jax.Array:
        """(..., classes) finite logits, whose softmax is the distribution of `parameters`."""
        if self._is_softmax:
            return outputs  # Normalising them in float32 would only lose digits.
        return jnp.maximum(self.parameters(outputs, targets), LOG_ZERO)

    def fisher(
        self, outputs: jax.Array, targets: int, errors: jax.Array | None, key: jax.Array
    ) -> jax.Array:
        if self._is_softmax:  # The Hessian is the same for every y.
            return jax.hessian(lambda logits: -jax.nn.log_softmax(logits)[0])(outputs)
        scores = jax.jacfwd(self.parameters)(outputs, targets)  # (classes, width)
        return scores.T @ (jnp.exp(self.parameters(outputs, targets))[:, None] * scores)

    def summaries(self, p: jax.Array) -> dict[str, jax.Array]:
        """Centred logits. Probabilities would round to 1, and then look constant."""
        return {"logit": p - p.mean(axis=-1, keepdims=True)}

    def squared_noise(self, p: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        return {}

    def _require_cross_entropy(self) -> None:
        for name in ("log_prob", "joint_log_prob", "loss"):
            if getattr(type(self), name) is not getattr(Categorical, name):
                raise InputError(
                    f"{type(self).__name__} has its own {name}, which takes class indices, so it "
                    "cannot train on soft or smoothed labels. Use the categorical likelihood."
                )

    @property
    def _is_softmax(self) -> bool:
        return type(self).parameters is Categorical.parameters
