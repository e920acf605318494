"""Inputs that stay on the host, or on disk, and reach the devices a block of batches at a time.

The order of the rows follows from each member's key and the step, so it needs no loader of its
own: it is the order of resident data, and it resumes with the step.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from uqflax.engine.layout import Hardware
from uqflax.engine.tasks import DeviceData, Task, held_form
from uqflax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedData:
    resident: DeviceData  # with no x and no rows: each replica's x is its rows for the block
    x: np.ndarray  # may be memory-mapped
    rows: np.ndarray  # (tasks, rows)
    convert: Any  # from some rows of x to what a device holds

    @property
    def row_bytes(self) -> int:
        return self.convert(self.x[:1]).nbytes

    def read(self, wanted: tuple[jax.Array, jax.Array]) -> jax.Array:
        """(replicas,) tasks and (replicas, rows) positions -> their inputs, sharded alike.

        Each host reads only what its own devices need.
        """
        tasks, positions = (
            {s.index[0].start: s.data for s in a.addressable_shards} for a in wanted
        )

        @functools.cache  # The devices of a data axis ask for the same rows.
        def of_device(first: int | None) -> Any:
            rows = self.rows[np.asarray(tasks[first])[:, None], np.asarray(positions[first])]
            inputs = self.convert(self.x[rows.ravel()])  # `take` would copy all of a strided x.
            return inputs.reshape(*rows.shape, *self.x.shape[1:])

        shape, sharding = (*wanted[1].shape, *self.x.shape[1:]), wanted[1].sharding
        return jax.make_array_from_callback(shape, sharding, lambda at: of_device(at[0].start))  # type: ignore[index]


def is_streamed(x: np.ndarray, hardware: Hardware) -> bool:
    """Whether these inputs stay off the devices."""
    return _held_bytes(x) > hardware.memory / 2 if hardware.stream is None else hardware.stream


def _held_bytes(x: np.ndarray) -> int:
    return math.prod(x.shape) * (1 if x.dtype == np.uint8 else 4)


def data_for(x: np.ndarray, tasks: Sequence[Task], hardware: Hardware) -> DeviceData | StreamedData:
    """The data of a batch of tasks: on the devices if they fit there, and else streamed."""
    size = _held_bytes(x)
    if not is_streamed(x, hardware):
        if size > hardware.memory:
            raise InputError(
                f"The inputs take {size / 1e9:.3g} GB, too much to hold. Let them stream."
            )
        return DeviceData.of(x, tasks)
    method = tasks[0].recipe.method
    if not method.streams:
        raise InputError(
            f"{type(method).__name__} needs all rows on each device, and cannot stream them "
            f"({size / 1e9:.3g} GB). Use fewer rows, or a method that trains on batches."
        )
    resident = DeviceData.of(x[:1], tasks)
    convert = held_form(x.dtype, tasks)[0]
    return StreamedData(resident._replace(x=None, rows=None), x, resident.rows, convert)
