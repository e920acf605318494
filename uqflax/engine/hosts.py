"""Several processes that act as one. All hosts must call each function here together."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from uqflax.engine.compile_cache import leave_compile_cache
from uqflax.errors import InputError
from uqflax.options import Options, option


class Hosts(Options):
    """A command that has these flags is joined to the other hosts before it starts."""

    distributed: bool = option(False, "Join the other hosts of a TPU slice or Slurm job.")
    coordinator: str | None = option(None, "Or join them by hand: the host:port of process 0.")
    processes: int | None = option(None, "How many processes there are then.", at_least=1)
    process: int | None = option(None, "Which of them this is, from 0.", at_least=0)


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Make the devices of several processes one mesh. Call it before JAX makes its first array.

    With no arguments, JAX finds the others on a TPU slice or in a Slurm job. Otherwise give all
    three: the host:port of process 0, the number of processes, and this one's number.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would keep SIGTERM to itself.
    leave_compile_cache()
    explicit: dict[str, Any] = {}
    if (coordinator, processes, process) != (None, None, None):
        if not (coordinator and processes and process is not None and 0 <= process < processes):
            raise InputError("Give coordinator as host:port, processes, and a process below that.")
        # Left to itself, the coordinator would listen on every interface.
        bind = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
        explicit = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bind}
    try:
        jax.distributed.initialize(coordinator, processes, process, **explicit)
    except ValueError:
        raise InputError(
            "Found no TPU slice or Slurm job. Give coordinator, processes and process."
        ) from None
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise InputError(
            "JAX has already made an array, so it cannot join other hosts. In Python, join them "
            "first. A config file and its imports must leave making arrays to the network."
        ) from None


def devices_in_words() -> str:
    """Such as "2 × cpu" or "32 × TPU v5 lite on 8 hosts". It asks no other host."""
    kinds = Counter(device.device_kind for device in jax.devices())
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return ", ".join(f"{count} × {kind}" for kind, count in kinds.items()) + hosts


def is_first_host() -> bool:
    """Whether this is the process that writes files and logs. It asks no other host."""
    return jax.process_index() == 0


def max_over_hosts(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(_all_gather(np.array([value], np.int32)).max())


def any_host(flag: bool) -> bool:
    """Whether the flag is set on any host."""
    return bool(max_over_hosts(flag))


def barrier() -> None:
    """Wait until every host has come this far."""
    max_over_hosts(0)


def write_once(write: Callable[[], object]) -> None:
    """The first host writes. The others wait for it, and fail if it does."""
    try:
        if is_first_host():
            write()
    except Exception:
        any_host(True)
        raise
    if any_host(False):
        raise OSError("The first host could not write to the work directory. See its message.")


def survivable_errors() -> tuple[type[Exception], ...]:
    """Those after which a study may go on to its next fits, for an `except` clause.

    A device's error, such as a lack of memory, may reach one host alone. If that host went on, it
    would be out of step with the others.
    """
    return (InputError,) if jax.process_count() > 1 else (InputError, jax.errors.JaxRuntimeError)


def sum_over_hosts(value: int) -> int:
    """Modulo 2⁶⁴."""
    if jax.process_count() > 1:
        halves = np.array([value % 2**64], np.uint64).view(np.uint32)
        value = sum(_all_gather(halves).view(np.uint64).tolist())
    return value % 2**64


def fetch(arrays: Any) -> Any:
    """A pytree of sharded arrays as complete NumPy arrays, on every host."""
    if jax.process_count() > 1:
        arrays = jax.tree.map(
            lambda a: a if getattr(a, "is_fully_addressable", True) else _all_gather(a), arrays
        )
    return jax.device_get(arrays)


def _all_gather(arrays: Any) -> Any:
    try:
        return multihost_utils.process_allgather(arrays, tiled=True)
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise ConnectionError(
            f"A host or a device has failed. Start all hosts again to resume. JAX said: {cause}"
        ) from error
