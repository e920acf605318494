"""A vector that is split by path, against the flat one and BlackJAX."""

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.methods import isokinetic
from uqflax.methods.vector import normal_like, ravel, total

RANDOM = np.random.default_rng(0)
SHAPES = {"a": (3, 4, 5), "b": (), "c": (7,)}
SPLIT = {path: RANDOM.uniform(0.5, 2, shape).astype(np.float32) for path, shape in SHAPES.items()}


def test_the_noise_is_the_same():
    noise = jax.jit(normal_like)(key := jax.random.key(3), SPLIT)
    np.testing.assert_allclose(ravel(noise)[0], jax.random.normal(key, (68,)), atol=1e-5)


def test_a_microcanonical_step_is_the_same():
    def log_density(position):
        return -total(jnp.cosh, position)

    def step(vector):
        point = isokinetic.first_point(vector, log_density, jax.random.key(0))
        momentum = isokinetic.refreshed(point.momentum, jax.random.key(1), 0.9, 5.0)
        return isokinetic.integrator(log_density, vector)(point._replace(momentum=momentum), 0.9)

    split, flat = (ravel(jax.jit(step)(vector))[0] for vector in (SPLIT, ravel(SPLIT)[0]))
    np.testing.assert_allclose(split, flat, atol=1e-4)
