"""Milliseconds per member and training step of a CNN: under `vmap`, and one after another.

    python -m experiments.speed.convolutions

Each is a scan of Adam steps on 64 images of 28 × 28 pixels, on one device.
"""

import functools
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import optax

from experiments.speed.timing import best_times, print_header, print_row
from uqflax.engine.mesh import compiler_options, on_cpu
from uqflax.networks import CNN, convolution
from uqflax.networks.architecture import Architecture, Arrays, Weights

MEMBERS, BATCH_SIZE = 4, 64
ARCHITECTURE = Architecture(CNN(), jax.ShapeDtypeStruct((28, 28, 1), "float32"), outputs=10)
OPTIMIZER = optax.adam(1e-3)


def train(params: Arrays, batches: jax.Array) -> Arrays:
    def loss(params: Arrays, x: jax.Array) -> jax.Array:
        outputs, _ = ARCHITECTURE.apply(Weights(params, {}), x, jax.random.key(0), "train")
        return -jax.nn.log_softmax(outputs)[:, 0].mean()

    def step(carry: tuple, x: jax.Array) -> tuple[tuple, None]:
        params, state = carry
        updates, state = OPTIMIZER.update(jax.grad(loss)(params, x), state)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, OPTIMIZER.init(params)), batches)[0][0]


def trainer(convolve: Callable, vectorised: bool, steps: int) -> Callable[[], object]:
    """A compiled call that trains all members, with `convolve` on whatever platform this is."""
    keys = jax.random.split(jax.random.key(0), MEMBERS)
    shape = (MEMBERS, steps, BATCH_SIZE, *ARCHITECTURE.input_shape)
    batches = np.random.default_rng(0).standard_normal(shape, np.float32)
    stacked = jax.vmap(ARCHITECTURE.init)(keys).params, jax.device_put(batches)
    each = [jax.tree.map(lambda array, m=m: array[m], stacked) for m in range(MEMBERS)]
    calls = [stacked] if vectorised else each
    # A new function each time, or JAX would reuse the trace that has the other convolution.
    function = jax.vmap(train) if vectorised else functools.partial(train)
    with mock.patch.multiple(convolution, by_patches=convolve, by_primitive=convolve):
        compiled = jax.jit(function).lower(*calls[0]).compile(compiler_options())
    return lambda: jax.block_until_ready([compiled(*arguments) for arguments in calls])


def main() -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {MEMBERS} members\n")
    print_header("Convolution", "One after another", "Under vmap")
    for name, convolve, cpu_steps in (
        ("Patches and a matrix product", convolution.by_patches, 30),
        ("XLA's own", convolution.by_primitive, 3),
    ):
        steps = cpu_steps if on_cpu() else 200
        calls = {vectorised: trainer(convolve, vectorised, steps) for vectorised in (False, True)}
        times = best_times(calls, rounds=3).values()
        print_row([name, *(f"{seconds / steps / MEMBERS * 1e3:.3g}" for seconds in times)])


if __name__ == "__main__":
    main()
