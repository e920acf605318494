"""Where JAX computes what belongs on the host, and how XLA compiles for that."""

import contextlib
from collections.abc import Iterator

import jax

from uqflax.errors import InputError

# Where the CPU has them, 512-bit vectors make a training step about a tenth faster.
FOR_CPU = {"xla_cpu_prefer_vector_width": 512}
# For a program that takes far longer to compile than to run. XLA's older code generator, which
# later versions lack, takes under half the time, and its code runs up to twice as long.
FOR_BRIEF_WORK = {"xla_backend_optimization_level": 1} | (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11)
    else {}
)


def host_device() -> jax.Device:
    """The CPU, or the first accelerator if JAX_PLATFORMS leaves that out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def float64_device() -> jax.Device:
    if (device := host_device()).platform == "tpu":
        raise InputError("Scores need float64, which a TPU lacks. Add cpu to JAX_PLATFORMS.")
    return device


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """TPUs have no float64, and these results are wanted on the host anyway."""
    with jax.enable_x64(True), jax.default_device(float64_device()):
        yield


def materialised(array: jax.Array) -> jax.Array:
    """Stop XLA from folding a transpose into its users, which its fast CPU kernels then decline."""
    return jax.lax.optimization_barrier(array) if jax.default_backend() == "cpu" else array
