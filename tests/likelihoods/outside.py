"""Likelihoods as a user would write them from the docs, with public names alone."""

import jax
import jax.numpy as jnp
from jax.scipy import special, stats

import uqflax as uq


class Poisson(uq.Likelihood):
    support = uq.Support(0, discrete=True)

    def outputs(self, targets):
        return targets

    def parameters(self, outputs, targets):
        return jnp.exp(outputs)

    def log_prob(self, p, y):
        return stats.poisson.logpmf(y, p)

    def cdf(self, p, y):
        return stats.poisson.cdf(y, p)

    def mean(self, p):
        return p

    def variance(self, p):
        return p

    def sample(self, p, key):
        return jax.random.poisson(key, p)


class SoftPoisson(Poisson):
    """Its rate grows slowly with the output, and its functions are smooth between the counts."""

    def parameters(self, outputs, targets):
        return jax.nn.softplus(outputs)

    def log_prob(self, p, y):
        return y * jnp.log(p) - p - special.gammaln(y + 1)

    def cdf(self, p, y):
        return special.gammaincc(y + 1, p)


class Gamma(uq.Likelihood):
    """`p` is the mean and the shape."""

    support = uq.Support(0)

    def outputs(self, targets):
        return 2 * targets

    def parameters(self, outputs, targets):
        return jnp.exp(outputs[..., :targets]), jnp.exp(outputs[..., targets:])

    def log_prob(self, p, y):
        return stats.gamma.logpdf(y, p[1], scale=p[0] / p[1])

    def cdf(self, p, y):
        return stats.gamma.cdf(y, p[1], scale=p[0] / p[1])

    def mean(self, p):
        return p[0]

    def variance(self, p):
        return p[0] ** 2 / p[1]

    def sample(self, p, key):
        return jax.random.gamma(key, p[1]) * p[0] / p[1]

    def with_temperature(self, p, temperature):
        return p[0], p[1] / temperature**2


class Beta(uq.Likelihood):
    support = uq.Support(0, 1)

    def outputs(self, targets):
        return 2 * targets

    def parameters(self, outputs, targets):
        return jnp.exp(outputs[..., :targets]), jnp.exp(outputs[..., targets:])

    def log_prob(self, p, y):
        return stats.beta.logpdf(y, *p)

    def cdf(self, p, y):
        return stats.beta.cdf(y, *p)

    def mean(self, p):
        return p[0] / (p[0] + p[1])

    def variance(self, p):
        return self.mean(p) * (1 - self.mean(p)) / (p[0] + p[1] + 1)

    def sample(self, p, key):
        return jax.random.beta(key, *p)


class Hurdle(uq.Likelihood):
    """Exactly 0, or else exponential. `p` is that one's mean and its probability."""

    support = uq.Support(0, atoms=(0,))

    def outputs(self, targets):
        return 2 * targets

    def parameters(self, outputs, targets):
        return jnp.exp(outputs[..., :targets]), jax.nn.sigmoid(outputs[..., targets:])

    def log_prob(self, p, y):
        return jnp.where(y == 0, jnp.log1p(-p[1]), jnp.log(p[1] / p[0]) - y / p[0])

    def cdf(self, p, y):
        return 1 - p[1] * jnp.exp(-y / p[0])

    def mean(self, p):
        return p[0] * p[1]

    def variance(self, p):
        return p[0] ** 2 * p[1] * (2 - p[1])
