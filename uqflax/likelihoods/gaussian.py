"""Independent Gaussian noise on each target, and the losses that train it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from uqflax.likelihoods.base import check_shape, positive
from uqflax.likelihoods.floors import Floored
from uqflax.likelihoods.normal import NormalFamily, Normals
from uqflax.options import option, traced

# One weight sets a constant noise level. Unscaled, it would lag far behind the network's fit.
LEVEL_GAIN = 5.0


class Gaussian(NormalFamily, Floored):
    """A mean and an sd for each target."""

    noise: str = option(
        "input", "Noise that varies with the input, or one level.", choices=("input", "constant")
    )
    noise_sd: float | None = option(
        None, "A known sd in place of that: of the target, or of a log target's log.", above=0
    )
    objective: str = option(
        "beta_nll", "The training loss.", choices=("beta_nll", "nll", "mse", "mse_z")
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

    def loss(self, p: Normals, y: jax.Array) -> jax.Array:
        mean, scale = p.mean[..., 0, :], p.scale[..., 0, :]
        check_shape(mean, y)
        squared_error = (y - mean) ** 2
        match self.objective:
            case "nll":
                each = -self.log_prob(p, y)
            case "beta_nll":  # Seitzer et al. 2022: poorly fitted rows keep their pull on the mean.
                each = -self.log_prob(p, y) * stop_gradient(jnp.exp(2 * self.beta * jnp.log(scale)))
            case "mse":  # The sd follows the residuals, but never weights them.
                fixed_mean = p._replace(mean=stop_gradient(p.mean))
                sd_loss = -self.log_prob(fixed_mean, y) * stop_gradient(scale)
                each = squared_error + sd_loss - stop_gradient(sd_loss)
            case _:
                mean_z_squared = (squared_error / scale**2).mean(axis=0)
                each = squared_error + self.penalty * (mean_z_squared - 1) ** 2
        return each.sum(axis=-1).mean()
