"""The mesh of devices, and how replicas are laid out on it so that they fit in memory.

Replicas are split along one axis of the mesh. A second axis, if there is one, splits the rows of
each replica's batch. A device advances a chunk of replicas at once, under `vmap`. One chunk on
every device is a wave, and waves take turns.
"""

import math
import os
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from uqflax.engine.hosts import fetch, max_over_hosts
from uqflax.errors import InputError
from uqflax.options import Options, option

AXIS, DATA_AXIS = "replica", "data"
CPU_CACHE_BYTES = 9 << 19  # A core is fastest while its chunk of replicas stays in cache.
CPU_MAX_CHUNK = 64  # Larger chunks gain nothing, and a chunk runs until its last replica stops.
USABLE_MEMORY = 0.8
# What each device must keep of a step, for the data axis to be worth summing the gradients.
MIN_FLOPS, MIN_ROWS = 1e9, 4


class Hardware(Options):
    """Overrides of the automatic layout. They change results by rounding at most."""

    data_axis: int | None = option(
        None, "Devices that share each member's batch. Default: spare ones, if it pays.", at_least=1
    )
    chunk: int | None = option(
        None, "Most members that a device advances at once. Default: what is fastest.", at_least=1
    )
    memory_gb: float | None = option(
        None, "The memory to plan with, on each device or in all for a CPU. Default: 80%.", above=0
    )
    stream: bool | None = option(
        None, "Feed batches from the host. Default: if the inputs take over half of the memory."
    )

    @property
    def memory(self) -> float:
        """In bytes."""
        return 1e9 * self.memory_gb if self.memory_gb else USABLE_MEMORY * device_memory()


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


class Cost(NamedTuple):
    """What one replica needs, roughly. It decides how many share a device."""

    state_bytes: int = 1  # on its device, between blocks
    activation_bytes: int = 0  # besides that, while it advances
    result_bytes: int = 0  # on the host, at the end
    rows: int = 1  # of one step
    flops: int = 0  # of one step
    convolves: bool = False

    @property
    def best_chunk(self) -> int | None:
        """The most replicas that one device should advance at once, or None for all of them."""
        if not on_cpu():
            return None
        in_cache = min(CPU_CACHE_BYTES // (self.state_bytes + self.activation_bytes), CPU_MAX_CHUNK)
        # Convolutions are slower under vmap on a CPU: see experiments/speed/convolutions.py.
        return 1 if self.convolves else max(1, in_cache)


class Layout(NamedTuple):
    """Replicas in waves. In one wave, each place on the replica axis advances one chunk of them."""

    mesh: Mesh
    replicas: int
    waves: int
    chunk: int

    @classmethod
    def balanced(cls, replicas: int, max_chunk: int | None, data_axis: int = 1) -> Self:
        """The fewest waves that keep to `max_chunk`, all of one size."""
        mesh = mesh_for(replicas, data_axis)
        per_place = math.ceil(replicas / mesh.shape[AXIS])
        waves = math.ceil(per_place / (max_chunk or per_place))
        return cls(mesh, replicas, waves, math.ceil(per_place / waves))

    def slots(self) -> np.ndarray:
        """(waves, places × chunk) replica indices. Those from `replicas` up are padding."""
        return np.arange(self.waves * self.mesh.shape[AXIS] * self.chunk).reshape(self.waves, -1)

    def padded(self) -> np.ndarray:
        """`slots`, with the last replica standing in for the padding."""
        return np.minimum(self.slots(), self.replicas - 1)

    def scatter(self, stacked: Any) -> list[Any]:
        """A pytree of (replicas, ...) host arrays as one sharded pytree for each wave."""
        waves = [jax.tree.map(lambda a, wave=wave: a[wave], stacked) for wave in self.padded()]
        return put(waves, self.mesh, PartitionSpec(AXIS))

    def gather(self, waves: list[Any]) -> Any:
        """The inverse of `scatter`."""
        fetched = fetch(waves)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.replicas], *fetched)


def mesh_for(replicas: int, data_axis: int = 1) -> Mesh:
    """Neighbouring devices form the data axis. One host leaves out the devices it cannot fill."""
    grid = np.array(jax.devices()).reshape(-1, data_axis)
    grid = grid[:replicas] if jax.process_count() == 1 else grid
    return Mesh(grid, (AXIS, DATA_AXIS)) if data_axis > 1 else Mesh(grid[:, 0], (AXIS,))


def plan(replicas: int, cost: Cost, data_bytes: int, hardware: Hardware) -> list[Layout]:
    """Layouts to run one after another, each of which fits in memory. Refuses what cannot fit."""
    data_axis = choose_data_axis(replicas, cost, jax.device_count(), hardware.data_axis)
    mesh = mesh_for(replicas, data_axis)
    sharers = len(mesh.local_devices) if on_cpu() else 1
    room = (hardware.memory - data_bytes) / sharers
    # A step or a checkpoint holds a copy beside the state, and activations have gradients.
    state, activations = 2 * cost.state_bytes, 2 * cost.activation_bytes / data_axis
    if room < state + activations:
        needed = data_bytes + sharers * (state + activations)
        raise InputError(
            f"One member and the data need {_in_words(needed)} of device memory, and there is "
            f"{_in_words(hardware.memory)}. Use a smaller network or batch_size, a larger "
            "data_axis, or stream the data, with a small check_every."
        )
    # The host holds the results twice while it joins them.
    if (needed := 2 * replicas * cost.result_bytes) > host_memory():
        raise InputError(
            f"The results of {replicas:,} members need {_in_words(needed)} on the "
            f"host, which has {_in_words(host_memory())}. Use fewer, or a smaller network."
        )
    fitting = int(room // (state + activations))
    chunk = min(hardware.chunk or cost.best_chunk or fitting, fitting)
    layout = Layout.balanced(replicas, chunk, data_axis)
    waves_at_once = max(1, int((room / layout.chunk - activations) // state))
    if waves_at_once >= layout.waves:
        return [layout]
    width = layout.slots().shape[1]  # All keep one chunk size, and so one program.
    size = waves_at_once * width
    counts = [min(size, replicas - first) for first in range(0, replicas, size)]
    return [layout._replace(replicas=count, waves=math.ceil(count / width)) for count in counts]


def choose_data_axis(replicas: int, cost: Cost, device_count: int, asked: int | None) -> int:
    """How many devices share each batch: those that the replicas leave spare, if it pays."""
    sizes = [size for size in range(1, device_count + 1) if device_count % size == 0]
    if asked and asked not in sizes:
        raise InputError(f"data_axis must divide the {device_count} devices, and {asked} does not.")
    most = min(device_count / replicas, cost.flops / MIN_FLOPS, cost.rows / MIN_ROWS)
    return asked or max(size for size in sizes if size <= max(most, 1))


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
    """Put a copy of the arrays on every device."""
    return put(arrays, mesh, PartitionSpec())


def spread_rows(batch: Any) -> Any:
    """Ask for the rows to be split along the data axis, if there is one.

    The compiler does the rest, so BatchNorm and dropout work as they do on one device.
    """
    if DATA_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return batch
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(DATA_AXIS))


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array on a 64-byte boundary, which is what XLA needs to use it in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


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
    return -max_over_hosts(-(size >> 20)) << 20


def _in_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
