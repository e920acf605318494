"""Where JAX computes what belongs on the host."""

import jax


def host_device() -> jax.Device:
    """The CPU, or the first accelerator if JAX_PLATFORMS leaves that out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]
