"""The memory of every compiled program of a sharded fit, against the plan, on 8 CPU devices.

    python -m experiments.speed.memory

In the first fits a member's training state is three times what each device may hold. In the others
the devices are larger, and the draws are nearly twice what each may hold. The figures are the
compiler's own, for one device: a program's arguments, results and temporaries.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx
from jax._src import compiler  # JAX has no public hook that sees each executable.

import uqflax as uq

DEVICES, WIDTH = 8, 384
# The weights, the best ones and Adam's two moments, of the four square layers alone.
STATE_BYTES = 4 * 4 * 4 * WIDTH**2
ROOM = STATE_BYTES // 3  # on each device
TRAINING = uq.Training(steps=20, check_every=5, batch_size=4, learning_rate=1e-3)
SPLITS = uq.Splits(test_fraction=0.15, calibration_fraction=0.25)


class Deep(nnx.Module):
    """Its first square layer says how to split it, and the others leave that to uqflax."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        plain = nnx.initializers.lecun_normal()
        starts = nnx.with_partitioning(plain, ("model", None)), plain, plain, plain
        self.stem = nnx.Linear(inputs, WIDTH, rngs=rngs)
        self.layers = nnx.List(nnx.Linear(WIDTH, WIDTH, kernel_init=s, rngs=rngs) for s in starts)
        self.head = nnx.Linear(WIDTH, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        for layer in self.layers:
            x = jax.numpy.tanh(layer(x))
        return self.head(x)


LARGE_MEMBERS: dict[str, dict[str, Any]] = {
    "ensemble": {"method": uq.Ensemble(members=2)},
    "laplace": {"method": uq.Laplace(draws=8)},
    "mcmc": {  # of both ends, about a frozen trunk
        "method": uq.MCMC(chains=2, draws=8, warmup=8, thin=1, step_size=0.02),
        "training": TRAINING.replace(trainable=["head.*", "stem.bias"]),
    },
    "diagonal": {"method": uq.Laplace(curvature="diagonal", draws=4, prior_scale=0.01)},
}
MANY_DRAWS = {
    "mcmc": uq.MCMC(chains=1, draws=4, warmup=8, thin=1, step_size=0.02),  # and 20 to warm up
    "sghmc": uq.SGHMC(chains=2, draws=12, thin=2, warmup_cycles=0),
    "laplace": uq.Laplace(curvature="diagonal", draws=48, prior_scale=0.01),
    "swag": uq.SWAG(draws=24, snapshots=6, snapshot_every=2),
    "variational": uq.Variational(draws=24),
    "sngp": uq.SNGP(members=24, draws=8, random_features=64),
}
FITS = LARGE_MEMBERS | {f"{name} draws": {"method": m} for name, m in MANY_DRAWS.items()}
ROOMS = {name: ROOM if name in LARGE_MEMBERS else 10 * ROOM for name in FITS}


def rows(count: int = 200, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 2))
    return x, x[:, 0] + x[:, 1] ** 2 + rng.normal(0, 0.3, count)


def fit(name: str, memory: float | None, **options: Any) -> uq.Model:
    """`memory` is in bytes, for all of this host's devices."""
    hardware = uq.Hardware(memory_gb=memory and memory / 1e9)
    settings = {"network": Deep, "training": TRAINING, "splits": SPLITS} | FITS[name]
    if "workdir" in options and name in LARGE_MEMBERS:  # Their checkpoints' copies count too.
        options["checkpoint_every"] = 0
    return uq.fit(*rows(), **settings, hardware=hardware, **options)


def outcome(model: uq.Model) -> np.ndarray:
    p = model.predict(rows(50, seed=1)[0])
    return np.stack([p.mean, p.std])


@contextlib.contextmanager
def peaks() -> Iterator[dict[str, int]]:
    """By name, the most bytes on a device of any program that is compiled meanwhile."""
    found: dict[str, int] = {}
    original = compiler.compile_or_get_cached

    def recording(*arguments: Any, **options: Any) -> Any:
        name = arguments[1].operation.attributes["sym_name"].value.removeprefix("jit_")
        executable = original(*arguments, **options)
        stats = executable.get_compiled_memory_stats()
        held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
        found[name] = max(found.get(name, 0), held + stats.temp_size_in_bytes)
        return executable

    with mock.patch.object(compiler, "compile_or_get_cached", recording):
        yield found


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"A member's state: {STATE_BYTES / 1e6:.2f} MB. A device's memory: {ROOM / 1e6:.2f} MB.")
    for name, room in ROOMS.items():
        with peaks() as found, tempfile.TemporaryDirectory() as workdir:
            sharded = outcome(fit(name, DEVICES * room, workdir=workdir))
        means, sds = np.abs(sharded - outcome(fit(name, None))).max(axis=1)
        print(f"\n{name}: means are within {means:.1e} of an unsharded fit's, and sds {sds:.1e}")
        for program, size in sorted(found.items(), key=lambda item: -item[1])[:8]:
            print(f"  {program:24} {size / 1e6:5.2f} MB, {size / room:4.0%} of the plan")


if __name__ == "__main__":
    main()
