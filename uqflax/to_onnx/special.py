"""Functions that ONNX lacks, or that onnxruntime has only in float32, from those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import erfcx

# log(erfcx(z) / t) is smooth in t = 2 / (2 + z) for all z ≥ 0. This is its polynomial in 2t - 1.
ERFC = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebinterpolate(
        lambda u: np.log(erfcx(4 / (1 + u) - 2) * 2 / (1 + u)), 22
    )
)
STIRLING, STIRLING_FROM = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188), 12


def log1p(x: jax.Array) -> jax.Array:
    """The ratio cancels the rounding of the sum."""
    total = 1 + x
    return jnp.where((total == 1) | (x == np.inf), x, jnp.log(total) * (x / (total - 1)))


def expm1(x: jax.Array) -> jax.Array:
    half = jnp.tanh(x / 2)
    return jnp.where(jnp.abs(x) < 1, 2 * half / (1 - half), jnp.exp(x) - 1)


def asinh(x: jax.Array) -> jax.Array:
    size = jnp.abs(x)
    near = log1p(size + size**2 / (1 + jnp.sqrt(1 + size**2)))
    return jnp.sign(x) * jnp.where(size < 1e8, near, jnp.log(size) + np.log(2))


def erfc(x: jax.Array) -> jax.Array:
    t = 2 / (2 + jnp.abs(x))
    tail = t * jnp.exp(_polynomial(ERFC, 2 * t - 1) - x**2)
    return jnp.where(x < 0, 2 - tail, tail)


def lgamma(x: jax.Array) -> jax.Array:
    """Stirling's series, some whole steps further out. Below 0, the reflection formula."""
    near = jnp.where(x < 0, 1 - x, x)
    far = near + STIRLING_FROM
    series = _polynomial(STIRLING, far**-2) / far + np.log(2 * np.pi) / 2
    steps = jnp.log(near[..., None] + np.arange(STIRLING_FROM)).sum(axis=-1)
    value = (far - 0.5) * jnp.log(far) - far + series - steps
    reflected = jnp.log(np.pi / jnp.abs(jnp.sin(np.pi * (x - x.round())))) - value
    return jnp.where(jnp.isinf(x), np.inf, jnp.where(x < 0, reflected, value))


def _polynomial(rising: Any, x: jax.Array) -> jax.Array:
    return functools.reduce(lambda total, term: total * x + term, rising[::-1])


def _in_float64(function: Callable, x: jax.Array, **_: Any) -> jax.Array:
    return function(x.astype(np.float64)).astype(x.dtype)


FUNCTIONS = {
    name: functools.partial(_in_float64, function)
    for name, function in {
        "asinh": asinh,
        "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
        "erf": lambda x: 1 - erfc(x),
        "erfc": erfc,
        "expm1": expm1,
        "lgamma": lgamma,
        "log1p": log1p,
        "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
        "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    }.items()
}
