"""How rows reach the replicas: from one copy on the devices, or streamed from the host.

Either way a replica's order follows from its key and the step. So streaming needs no loader of its
own, gives the same results, and resumes with the step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from uqflax.data.inputs import Inputs, padded, take_rows
from uqflax.data.scaling import CACHED_VALUES, Scaler, row_chunks
from uqflax.engine.mesh import Hardware, aligned_empty, host_memory, spread_rows
from uqflax.engine.task import ORDER_KEY, Batch, Replica, Task
from uqflax.errors import InputError
from uqflax.tables.memory import prefetch
from uqflax.tables.shares import is_shared

SHUFFLE_ROUNDS = 12
LEAST_PADDED = 8192  # rows
HOST_SHARE = 0.4  # of its memory, that the inputs may take on their way to the devices


class DeviceData(NamedTuple):
    """The data of a batch of tasks, as the devices hold it. `take` reads rows from it."""

    x: Inputs  # (all rows, ...)
    scaler: Scaler | None  # (tasks, columns) takes x to each task's own scale; None for raw inputs
    rows: Any  # (tasks, rows) each task's rows of x; short tasks are padded
    y: Any  # (tasks, rows, targets)
    errors: Any  # like y, or None

    @classmethod
    def from_tasks(cls, x: Inputs, tasks: Sequence[Task]) -> Self:
        convert, scaler = _device_format(x, tasks)
        has_errors = tasks[0].errors is not None
        return cls(
            convert(jax.tree.map(np.asarray, x)),
            scaler,
            _padded([task.rows for task in tasks], np.int32),
            _padded([task.y for task in tasks], np.float32),
            _padded([task.errors for task in tasks], np.float32) if has_errors else None,
        )

    def padded(self, most_bytes: float) -> Self:
        """With its rows repeated up to one of a few counts, if it then takes at most `most_bytes`.

        Tables of other lengths then share the programs that only `take` rows.
        """
        by_task = self.rows, self.y, self.errors
        rows = max(round_up(len(jax.tree.leaves(self.x)[0]), LEAST_PADDED), self.rows.shape[1])
        sizes = [a.nbytes / len(a) for a in jax.tree.leaves(self.x)]
        sizes += [a.nbytes / a.shape[1] for a in jax.tree.leaves(by_task)]
        if rows * sum(sizes) > most_bytes:
            return self
        x = jax.tree.map(lambda array: padded(np.asarray(array), rows), self.x)
        longer = jax.tree.map(lambda array: padded(np.asarray(array), rows, axis=1), by_task)
        return type(self)(x, self.scaler, *longer)

    def take(self, task: Any, positions: jax.Array, offset: Any = None) -> Batch:
        """The batch at (rows,) positions among the rows of the task with this index.

        It is for compiled code, and each position must be below the task's count of rows.
        Streamed inputs come in the order of their use, and these start at `offset` among them.
        """

        def pick(array: jax.Array, *index: jax.Array) -> jax.Array:
            return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        scaler = jax.tree.map(lambda array: array[task], self.scaler)
        if self.rows is None:
            size = len(positions)
            x = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, offset, size), self.x)
        else:
            rows = pick(self.rows, task, positions)
            x = jax.tree.map(lambda array: pick(array, rows), self.x)
        errors = None if self.errors is None else pick(self.errors, task, positions)
        if scaler is not None:
            x = fill_missing(scaler.apply(x))
        return spread_rows(Batch(x, pick(self.y, task, positions), errors))


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedData:
    """Inputs that stay on the host, or on disk, and reach the devices a block at a time."""

    on_device: DeviceData  # with no x and no rows: each replica's x is its rows for the block
    x: Inputs  # may be memory-mapped
    rows: np.ndarray  # (tasks, rows)
    convert: Callable[[Inputs], Inputs]  # from some rows of x to what a device holds

    @functools.cached_property
    def first_row(self) -> Inputs:
        return self.convert(take_rows(self.x, slice(1)))

    def read(self, tasks: jax.Array, positions: jax.Array) -> Inputs:
        """(replicas,) tasks and (replicas, rows) positions -> their inputs, sharded alike.

        Each host gets only what its own devices need. All hosts must call it together.
        """
        local_tasks, local_positions = (
            {shard.index[0].start: np.asarray(shard.data) for shard in array.addressable_shards}
            for array in (tasks, positions)
        )

        rows = {
            first: self.rows[of_shard[:, None], local_positions[first]]
            for first, of_shard in local_tasks.items()  # once for the devices of a data axis
        }
        x, places = self._at_hand(np.stack(list(rows.values())))
        shards = {first: self._converted(x, at) for first, at in zip(rows, places, strict=True)}

        def assemble(number: int, leaf: np.ndarray) -> jax.Array:
            def shard(index: Any) -> np.ndarray:
                return shards[index[0].start][number]

            shape = *positions.shape, *leaf.shape[1:]
            return jax.make_array_from_callback(shape, positions.sharding, shard)

        leaves, structure = jax.tree.flatten(self.first_row)
        return jax.tree.unflatten(
            structure, [assemble(number, leaf) for number, leaf in enumerate(leaves)]
        )

    def _at_hand(self, rows: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """Arrays on this host that hold these rows, and the places of the rows in them."""
        if not is_shared(self.x):
            return self.x, rows
        distinct, places = np.unique(rows, return_inverse=True)
        return take_rows(self.x, distinct), places

    def _converted(self, x: Inputs, rows: np.ndarray) -> list[np.ndarray]:
        """These rows of each array. They are read a few at a time, and converted while in cache."""
        flat, likes = rows.ravel(), jax.tree.leaves(self.first_row)
        for array in jax.tree.leaves(x):
            prefetch(array, flat)
        leaves = [aligned_empty((len(flat), *a.shape[1:]), a.dtype) for a in likes]
        for part in row_chunks(len(flat), sum(a.size for a in likes), CACHED_VALUES):
            chunk = self.convert(jax.tree.map(lambda a, at=flat[part]: a[at], x))
            for leaf, values in zip(leaves, jax.tree.leaves(chunk), strict=True):
                leaf[part] = values
        return [leaf.reshape(*rows.shape, *leaf.shape[1:]) for leaf in leaves]


def data_for(x: Inputs, tasks: Sequence[Task], hardware: Hardware) -> DeviceData | StreamedData:
    """The data of a batch of tasks: on the devices if they fit there, and else streamed."""
    size, method = _device_bytes(x), tasks[0].recipe.method
    if not is_streamed(x, hardware):
        if size > hardware.memory:
            raise InputError(
                f"The inputs take {size / 1e9:.3g} GB, too much to hold. Let them stream."
            )
        return DeviceData.from_tasks(x, tasks)
    if not method.streams:
        raise InputError(
            f"{type(method).__name__} needs all rows on each device, and cannot stream them "
            f"({size / 1e9:.3g} GB). Use fewer rows, or a method that trains on batches."
        )
    data = DeviceData.from_tasks(take_rows(x, slice(1)), tasks)
    convert, _ = _device_format(x, tasks)
    return StreamedData(data._replace(x=None, rows=None), x, data.rows, convert)


def is_streamed(x: Inputs, hardware: Hardware) -> bool:
    """Whether these inputs stay off the devices."""
    if hardware.stream is not None:
        return hardware.stream
    return _device_bytes(x) > min(hardware.memory / 2, HOST_SHARE * host_memory())


def scan_batches(
    step: Callable[[Any, Batch, Any], tuple[Any, Any]],
    carry: Any,
    data: DeviceData,
    replica: Replica,
    steps: jax.Array,
    xs: Any = None,
) -> tuple[Any, Any]:
    """`jax.lax.scan` over a replica's training batches at the (steps,) numbers of one block.

    `step(carry, batch, x)` returns the next carry and an output. `x` is that step's part of `xs`,
    a pytree of (steps, ...) arrays, or by default the step's number. Batches have the size that
    `recipe.training` gives, and leave out the replica's validation rows.
    """

    def with_batch(carry: Any, inputs: tuple) -> tuple[Any, Any]:
        number, x, positions = inputs
        offset = (number - steps[0]) * len(positions)
        return step(carry, data.take(replica.task, positions, offset), x)

    inputs = steps, steps if xs is None else xs, batch_positions(replica, steps)
    return jax.lax.scan(with_batch, carry, inputs)


def batch_positions(replica: Replica, steps: jax.Array) -> jax.Array:
    """(steps, batch size) positions among the rows of the replica's task."""
    size = replica.recipe.training.batch_size
    assert size
    return Order.from_replica(replica).batches(steps, size)


def round_up(count: int, least: int) -> int:
    """To a power of 2, or to `least`."""
    return max(1 << (count - 1).bit_length(), least)


def fill_missing(standard: jax.Array) -> jax.Array:
    """A missing input takes the training mean, which is 0 on the standard scale."""
    return jnp.where(jnp.isnan(standard), 0, standard)


class Order(NamedTuple):
    """Which rows a replica sees, and when. All follows from its key, so nothing is stored.

    Positions count through a task's rows, which are in a shuffled order. The replica's validation
    rows are one window of them, and it trains on the rest.
    """

    key: jax.Array
    rows: Any  # of the task
    window_start: Any
    window_size: Any
    resample: bool  # train on a bootstrap sample

    @classmethod
    def from_replica(cls, replica: Replica) -> Self:
        window, resample = (
            (replica.window_start, replica.window_size),
            replica.recipe.method.resample,
        )
        return cls(replica.key(ORDER_KEY), replica.rows, *window, resample)

    def validation(self, size: int) -> tuple[jax.Array, jax.Array]:
        """(size,) positions, and which of them lie in the window."""
        offsets = jnp.arange(size, dtype=jnp.int32)
        return (self.window_start + offsets) % self.rows, offsets < self.window_size

    def batches(self, steps: jax.Array, size: int) -> jax.Array:
        """(steps, size) positions. Each epoch visits every training row once, in a new order."""
        count = self.rows - self.window_size
        epoch, batch = jnp.divmod(steps, -(-count // size))
        # An epoch's last batch is filled up from its first, more than once if rows are very few.
        places = _wrap(batch[:, None] * size + jnp.arange(size, dtype=jnp.int32) % count, count)
        return self.training(permute(places, count, self.key, epoch[:, None]))

    def training(self, places: jax.Array) -> jax.Array:
        """The positions at these places, from 0 to `rows - window_size`, of the training set."""
        if self.resample:
            salt = jax.random.bits(jax.random.fold_in(self.key, 1), (2,), jnp.uint32)
            drawn = _mix(_mix(places.astype(jnp.uint32) ^ salt[0]) + salt[1])
            places = (drawn >> 1).astype(jnp.int32) % (self.rows - self.window_size)
        return _wrap((self.window_start + self.window_size) % self.rows + places, self.rows)


def permute(
    places: jax.Array, count: jax.Array | int, key: jax.Array, epoch: jax.Array
) -> jax.Array:
    """Where a random permutation of `range(count)` sends `places`; each epoch has its own.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). It needs no sort and no table.
    """

    def swap_or_not(places: jax.Array, salt: jax.Array) -> tuple[jax.Array, None]:
        secret = _mix(salt + _mix(epoch.astype(jnp.uint32)))
        pivot = (secret >> 1).astype(jnp.int32) % count
        partner = _wrap(pivot - places + count, count)
        coin = _mix(jnp.maximum(places, partner).astype(jnp.uint32) ^ secret) >> 31
        return jnp.where(coin == 1, partner, places), None

    return jax.lax.scan(swap_or_not, places, jax.random.bits(key, (SHUFFLE_ROUNDS,), jnp.uint32))[0]


def _wrap(values: jax.Array, count: jax.Array | int) -> jax.Array:
    """`values % count` for values below `2 * count`, with no division."""
    return jnp.where(values < count, values, values - count)


def _mix(bits: jax.Array) -> jax.Array:
    """A uint32 hash: the finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _device_bytes(x: Inputs) -> int:
    return sum(a.size * (1 if a.dtype in (np.uint8, bool) else 4) for a in jax.tree.leaves(x))


def _device_format(
    x: Inputs, tasks: Sequence[Task]
) -> tuple[Callable[[Inputs], Inputs], Scaler | None]:
    """What turns rows of x into what the devices hold, and the tasks' scalers from there on."""
    scalers = [task.x_scaler for task in tasks if task.x_scaler is not None]
    if not scalers:
        specs = tasks[0].recipe.architecture.batch_spec(1)
        dtypes = jax.tree.map(lambda spec: spec.dtype, specs)
        return lambda x: jax.tree.map(_aligned_copy, x, dtypes), None
    if any(scaler.limits is not None for scaler in scalers):  # To stack, all need them.
        none = np.outer([-np.inf, np.inf], np.ones_like(scalers[0].scale))
        scalers = [s if s.limits is not None else s._replace(limits=none) for s in scalers]
    if x.dtype == np.uint8:  # Pixels stay small, and float32 scales them exactly enough.
        return lambda x: _aligned_copy(x, np.uint8), _stack(scalers)
    common = _finest(scalers)
    remaining = _stack([scaler.after(common) for scaler in scalers])
    return lambda x: common.to_float32(x, out=aligned_empty(x.shape, np.float32)), remaining


def _finest(scalers: Sequence[Scaler]) -> Scaler:
    """Each column's narrowest scaling, so that one task's outlier merges no other task's values."""
    shifts, scales = np.stack([scaler[:2] for scaler in scalers], axis=1)
    finest = scales.argmin(axis=0), np.arange(scales.shape[1])
    return Scaler(shifts[finest], scales[finest], bends=scalers[0].bends)


def _stack(scalers: Sequence[Scaler]) -> Scaler:
    return jax.tree.map(lambda *leaves: np.stack(leaves).astype(np.float32), *scalers)


def _aligned_copy(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def _padded(arrays: Sequence[Any], dtype: DTypeLike) -> np.ndarray:
    out = aligned_empty((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), dtype)
    for number, array in enumerate(arrays):
        out[number, : len(array)], out[number, len(array) :] = array, array[0]
    return out
