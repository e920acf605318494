"""The devices and hosts, and moving arrays to and from them."""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.engine.compile_cache import leave_compile_cache
from uqflax.errors import InputError

AXIS, DATA_AXIS = "replica", "data"


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that members train side by side.

    Call it before JAX makes its first array, which importing BlackJAX does. It has no effect on
    GPUs or TPUs.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        raise InputError(
            "JAX has already made an array, as `import blackjax` does, so its devices are set. "
            "Call use_all_cores() right after importing uqflax, before any such import."
        ) from None


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Make the devices of several processes one mesh. Call it before JAX makes its first array.

    With no arguments, JAX finds the others on a TPU slice or in a Slurm job. Otherwise give all
    three: the host:port of process 0, the number of processes, and this one's number.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would keep SIGTERM to itself.
    leave_compile_cache()
    if coordinator is processes is process is None:
        try:
            return jax.distributed.initialize()
        except ValueError:
            raise InputError(
                "Found no TPU slice or Slurm job. Give coordinator, processes and process."
            ) from None
    if not (coordinator and processes and process is not None and 0 <= process < processes):
        raise InputError("Give coordinator as host:port, processes, and a process below that.")
    # Left to itself, the coordinator would listen on every interface.
    explicit = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    return jax.distributed.initialize(coordinator, processes, process, **explicit)  # type: ignore[arg-type]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_first_host() -> bool:
    return jax.process_index() == 0


def compiler_options(runs_once: bool = False) -> dict[str, Any]:
    if not on_cpu():
        return {}
    # Where the CPU has them, 512-bit vectors make a training step about a tenth faster.
    # Less optimisation halves the time to compile a program that only draws the first weights.
    effort = {"xla_backend_optimization_level": 1} if runs_once else {}
    return {"xla_cpu_prefer_vector_width": 512, **effort}


def host_memory() -> int:
    """In bytes."""
    return _least_memory(psutil.virtual_memory().total)


def device_memory() -> int:
    """In bytes. CPU devices all draw on the host's."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return _least_memory(limit) if limit else host_memory()


def _least_memory(size: int) -> int:
    """Hosts differ a little, and would wait for ever for each other if their plans did."""
    return -greatest(-(size >> 20)) << 20


def put(arrays: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Host arrays that every host has, onto a mesh. CPU devices alias an `aligned_empty` array."""
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(arrays, sharding, may_alias=True)
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(np.shape(a), sharding, np.asarray(a).__getitem__),
        arrays,
    )


def share(arrays: Any, mesh: Mesh) -> Any:
    """Put whole arrays on every device."""
    return put(arrays, mesh, PartitionSpec())


def fetch(arrays: Any) -> Any:
    """Sharded arrays, whole, on every host. All hosts must call it together."""
    if jax.process_count() == 1:
        return jax.device_get(arrays)
    return _from_all_hosts(arrays)


def greatest(value: int) -> int:
    """Of the values of all hosts, so that they act as one. All must call it together."""
    if jax.process_count() == 1:
        return value
    return int(_from_all_hosts(np.array([value], np.int32)).max())


def _from_all_hosts(arrays: Any) -> Any:
    try:
        return multihost_utils.process_allgather(arrays, tiled=True)
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise ConnectionError(
            f"A host or a device has failed. Start all hosts again to resume. JAX said: {cause}"
        ) from error


def write_once(write: Callable[[], object]) -> None:
    """The first host writes. The others wait for it, and fail if it does."""
    try:
        if is_first_host():
            write()
    except Exception:
        greatest(True)
        raise
    if greatest(False):
        raise OSError("The first host could not write to the work directory. See its message.")


def spread_rows(batch: Any) -> Any:
    """Ask for the rows to be split along the data axis, if there is one.

    The compiler does the rest, so BatchNorm and dropout work as they do on one device.
    """
    if DATA_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return batch
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(DATA_AXIS))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array on a 64-byte boundary, which is what XLA needs to use it in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
