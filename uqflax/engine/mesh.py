"""The mesh of devices, and how replicas are laid out on it so that they fit in memory.

Replicas are split along one axis of the mesh. A data axis, if there is one, splits the rows of each
replica's batch, and a model axis splits its weights. A device advances a chunk of replicas at once,
under `vmap`. One chunk on every device is a wave, and waves take turns.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from uqflax.data.devices import FOR_BRIEF_WORK, FOR_CPU
from uqflax.engine.hosts import fetch, max_over_hosts
from uqflax.engine.partition import MODEL_AXIS, Partitioning, device_bytes, model_axis_of, shardings
from uqflax.errors import InputError
from uqflax.options import Options, option
from uqflax.tables.memory import available_cores, memory_limit

AXIS, DATA_AXIS = "replica", "data"
CPU_CACHE_BYTES = 9 << 19  # A core is fastest while its chunk of replicas stays in cache.
CPU_MAX_CHUNK = 64  # Larger chunks gain nothing, and a chunk runs until its last replica stops.
USABLE_MEMORY = 0.8
# What each device must keep of a step, for the data axis to be worth summing the gradients.
MIN_FLOPS, MIN_ROWS = 1e9, 4
MAX_VALUES = 1 << 30  # from one chunk of rows; below what an int32 can index


class Hardware(Options):
    """Overrides of the automatic layout. They change results by rounding at most."""

    data_axis: int | None = option(
        None, "Devices that share each member's batch. Default: spare ones, if it pays.", at_least=1
    )
    model_axis: int | None = option(
        None, "Devices that share each member's weights. Default: as few as hold them.", at_least=1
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

    @property
    def room(self) -> float:
        """In bytes, each device's part of the memory."""
        return self.memory / (jax.local_device_count() if on_cpu() else 1)

    def chunk_values(self, in_cache: int = MAX_VALUES) -> int:
        """The most float32 values that a device should compute from one chunk of rows.

        They take an eighth of its memory, which leaves room for their gradients and the weights.
        `in_cache` is what suits a CPU.
        """
        return max(1, min(int(self.room / 32), in_cache if on_cpu() else MAX_VALUES))

    def model_axes(self) -> list[int]:
        """The sizes that the model axis may have, smallest first."""
        devices, data_axis = jax.device_count(), self.data_axis or 1
        if devices % (asked := data_axis * (self.model_axis or 1)):
            names = " × ".join(name for name in ("data_axis", "model_axis") if getattr(self, name))
            raise InputError(f"{names} must divide the {devices} devices, and {asked} does not.")
        return [self.model_axis] if self.model_axis else _divisors(devices // data_axis)


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that members train side by side.

    Call it before JAX makes its first array, which importing BlackJAX does. It has no effect on
    GPUs or TPUs.
    """
    cores = available_cores()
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
    is_recorded: bool = False  # whether the results pile up in the blocks' records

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
    def balanced(
        cls, replicas: int, max_chunk: int | None, data_axis: int = 1, model_axis: int = 1
    ) -> Self:
        """The fewest waves that keep to `max_chunk`, all of one size."""
        mesh = mesh_for(replicas, data_axis, model_axis)
        per_place = math.ceil(replicas / mesh.shape[AXIS])
        waves = math.ceil(per_place / (max_chunk or per_place))
        return cls(mesh, replicas, waves, math.ceil(per_place / waves))

    def slots(self) -> np.ndarray:
        """(waves, places × chunk) replica indices. Those from `replicas` up are padding."""
        return np.arange(self.waves * self.mesh.shape[AXIS] * self.chunk).reshape(self.waves, -1)

    def padded(self) -> np.ndarray:
        """`slots`, with the last replica standing in for the padding."""
        return np.minimum(self.slots(), self.replicas - 1)

    def scatter(self, stacked: Any, partitioning: Partitioning | None = None) -> list[Any]:
        """A pytree of (replicas, ...) arrays as one sharded pytree for each wave."""
        if model_axis_of(stacked) > 1:
            wanted = shardings(stacked, self.mesh, PartitionSpec(AXIS), partitioning)
            return [
                jax.tree.map(lambda a, s, wave=wave: take_as(a, wave, s), stacked, wanted)
                for wave in self.padded()
            ]
        waves = [jax.tree.map(lambda a, wave=wave: a[wave], stacked) for wave in self.padded()]
        return put(waves, self.mesh, PartitionSpec(AXIS), partitioning)

    def gather(self, waves: list[Any]) -> Any:
        """The inverse of `scatter`."""
        fetched = fetch(waves)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.replicas], *fetched)


def mesh_for(replicas: int, data_axis: int = 1, model_axis: int = 1) -> Mesh:
    """Neighbouring devices share a replica. One host leaves out the devices it cannot fill."""
    shared = {name: n for name, n in [(DATA_AXIS, data_axis), (MODEL_AXIS, model_axis)] if n > 1}
    grid = np.array(jax.devices()).reshape(-1, *shared.values())
    return Mesh(grid[:replicas] if jax.process_count() == 1 else grid, (AXIS, *shared))


def plan(
    replicas: int,
    cost: Cost,
    data_bytes: int,
    hardware: Hardware,
    sharded: Callable[[int], tuple[float, float]] = lambda model_axis: (1, 0),
    measure: Callable[[Mesh], int] = lambda mesh: 0,
) -> list[Layout]:
    """Layouts to run one after another, each of which fits in memory. Refuses what cannot fit.

    `sharded` gives the part of a replica's state that one device of a model axis holds, and the
    bytes that it holds for all replicas besides the data. What the compiler makes of a model axis
    is hard to foresee, so `measure` gives the bytes that it adds to those for one replica.
    """
    # CPU devices draw on one memory. A limit on it is divided evenly, unless a replica then fits
    # nowhere. Otherwise idle devices leave their parts to the others.
    evenly = (True, False) if on_cpu() and hardware.memory_gb else (False,)
    for is_even, model_axis in itertools.product(evenly, hardware.model_axes()):
        spare = jax.device_count() // model_axis
        data_axis = hardware.data_axis or choose_data_axis(replicas, cost, spare)
        mesh, (part, shared) = mesh_for(replicas, data_axis, model_axis), sharded(model_axis)
        sharers = len(jax.local_devices() if is_even else mesh.local_devices) if on_cpu() else 1
        room = (hardware.memory - data_bytes) / sharers - shared
        # A step or a checkpoint holds a copy beside the state, and activations have gradients.
        state, activations = 2 * part * cost.state_bytes, 2 * cost.activation_bytes / data_axis
        if model_axis > 1 and room >= state + activations:
            activations = max(activations, measure(mesh) - state)
        if room >= state + activations:
            break
    else:
        needed = data_bytes + sharers * (shared + state + activations)
        over = f" even with a model_axis of {model_axis}," if model_axis > 1 else ""
        raise InputError(
            f"One member and the data need {in_words(needed)} of device memory,{over} and there is "
            f"{in_words(hardware.memory)}. Use a smaller network or batch_size, more devices, "
            "or stream the data, with a small check_every."
        )
    fitting = int(room // (state + activations))
    chunk = min(hardware.chunk or cost.best_chunk or fitting, fitting)
    layout = Layout.balanced(replicas, chunk, data_axis, model_axis)
    waves_at_once = max(1, int((room / layout.chunk - activations) // state))
    if waves_at_once >= layout.waves:
        return [layout]
    width = layout.slots().shape[1]  # All keep one chunk size, and so one program.
    size = waves_at_once * width
    counts = [min(size, replicas - first) for first in range(0, replicas, size)]
    return [layout._replace(replicas=count, waves=math.ceil(count / width)) for count in counts]


def choose_data_axis(replicas: int, cost: Cost, device_count: int) -> int:
    """How many devices share each batch: those that the replicas leave spare, if it pays."""
    most = min(device_count / replicas, cost.flops / MIN_FLOPS, cost.rows / MIN_ROWS)
    return max(size for size in _divisors(device_count) if size <= max(most, 1))


def check_host(replicas: int, size: int) -> None:
    """Refuse results of `size` bytes each unless the host can hold them twice, to join them."""
    if (needed := 2 * replicas * size) > host_memory():
        raise InputError(
            f"The results of {replicas:,} members need {in_words(needed)} on the "
            f"host, which has {in_words(host_memory())}. Use fewer, or a smaller network."
        )


def mesh_to_hold(
    stacked: Any, shared: Any, hardware: Hardware, partitioning: Partitioning, least: int = 1
) -> tuple[Mesh, float]:
    """Where trained weights lie, and the bytes that they leave of their half of a device's memory.

    It is the `holding_mesh` with the smallest model axis that holds the (draws, ...) `stacked`
    arrays and the `shared` ones, or that comes nearest. What is sharded already is never gathered.
    The axis is below `least` only if it must be.
    """
    room, now = hardware.room / 2, model_axis_of(stacked)

    def spare(size: int) -> float:
        held = device_bytes(stacked, size, partitioning, stacked=1)
        return room - held - device_bytes(shared, size, partitioning)

    sizes = [size for size in hardware.model_axes() if size >= max(least, now)] or [now]
    size = max(sizes, key=lambda size: min(spare(size), 0))
    return holding_mesh(size), spare(size)


def holding_mesh(model_axis: int) -> Mesh:
    """This host's devices, or with a model axis those of all hosts. The first axis is for rows."""
    if model_axis == 1:
        return Mesh(np.array(jax.local_devices()), (AXIS,))
    return Mesh(np.array(jax.devices()).reshape(-1, model_axis), (DATA_AXIS, MODEL_AXIS))


def place(weights: Any, hardware: Hardware, partitioning: Partitioning) -> Any:
    """One network's arrays on the devices, for `jax.jit`: sharded if one device cannot hold them.

    It works inside compiled code too. Results may span hosts, so read those with `fetch`.
    """
    # Drawing or differentiating them takes a few times their size.
    mesh, _ = mesh_to_hold(None, [weights] * 4, hardware, partitioning)
    is_whole = MODEL_AXIS not in mesh.shape
    return jax.device_put(weights) if is_whole else share(weights, mesh, partitioning)


def put(
    arrays: Any, mesh: Mesh, spec: PartitionSpec, partitioning: Partitioning | None = None
) -> Any:
    """Host arrays that every host has, or sharded ones, onto a mesh.

    Given a `partitioning` they are weights, which a model axis splits. CPU devices alias an
    `aligned_empty` array.
    """
    sharding = NamedSharding(mesh, spec if any(spec) else PartitionSpec())
    if sharding.is_fully_addressable and MODEL_AXIS not in mesh.shape:
        return jax.device_put(arrays, sharding, may_alias=True)
    return jax.tree.map(put_as, arrays, shardings(arrays, mesh, spec, partitioning))


def put_as(array: Any, sharding: NamedSharding) -> jax.Array:
    """`put` for one array. `jax.device_put` would have the hosts compare their copies of it."""
    if isinstance(array, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(array, sharding)
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding, may_alias=True)
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def take_as(array: Any, indices: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """`put_as` for `array[indices]`, between devices that split it along different axes."""
    if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
        return _take_in_turn(array, indices, sharding)
    return put_as(array[indices], sharding)


@functools.partial(jax.jit, static_argnames="sharding")
def _take_in_turn(array: jax.Array, indices: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Asked to move all at once, XLA gives each device a whole copy, and `device_put` the host."""

    def move(place: jax.Array, moved: jax.Array) -> jax.Array:
        return put_as(moved.at[place[None]].set(array[indices[place[None]]]), sharding)

    empty = put_as(jnp.zeros((len(indices), *array.shape[1:]), array.dtype), sharding)
    return put_as(jax.lax.fori_loop(0, len(indices), move, empty), sharding)


def share(arrays: Any, mesh: Mesh, partitioning: Partitioning | None = None) -> Any:
    """Put a copy of the arrays on every device, or of weights on every model axis."""
    return put(arrays, mesh, PartitionSpec(), partitioning)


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
    return FOR_CPU | (FOR_BRIEF_WORK if runs_once else {}) if on_cpu() else {}


def host_memory() -> int:
    """In bytes."""
    return _least_memory(memory_limit())


def device_memory() -> int:
    """In bytes. CPU devices all draw on the host's."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return _least_memory(limit) if limit else host_memory()


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


@functools.cache  # Hosts meet for it once, so that one of them can later predict alone.
def _least_memory(size: int) -> int:
    """Hosts differ a little, and would wait for ever for each other if their plans did."""
    return -max_over_hosts(-(size >> 20)) << 20


def in_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
