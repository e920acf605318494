"""Where many copies of a network's weights are kept: on the host, or sharded over all devices."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.engine.hosts import fetch
from uqflax.engine.mesh import Hardware, mesh_to_hold, put_as, take_as
from uqflax.engine.partition import MODEL_AXIS, device_bytes, shardings, split_axis
from uqflax.networks.architecture import Architecture

CHUNK_VALUES = 1 << 23  # of the draws that a host makes at once


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The place of some members or draws, and the operations that leave them there.

    With a `mesh`, each large array is a `jax.Array` that is split along a weight's own axis, and
    all hosts must make the same calls. Small arrays, and all if there is no mesh, are NumPy's.
    """

    architecture: Architecture
    hardware: Hardware
    count: int
    shapes: dict[str, Any]  # of one member or draw, by path
    mesh: Mesh | None = None

    def planned(self, beside: Any = None, least: int = 1) -> Self:
        """Sharded if one device cannot hold them and all can, with a model axis of `least` or more.

        The devices also hold the frozen weights, and any arrays or shapes `beside` those.
        """
        shared, names = [self.architecture.frozen, beside], self.architecture.partitioning
        mesh, spare = mesh_to_hold(self._stacked, shared, self.hardware, names, least)
        return self.replace(mesh=mesh if MODEL_AXIS in mesh.shape and spare >= 0 else None)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields."""
        return dataclasses.replace(self, **changes)

    @property
    def model_axis(self) -> int:
        """How many devices share each large array."""
        return self.mesh.shape[MODEL_AXIS] if self.mesh else 1

    def device_bytes(self, model_axis: int) -> int:
        """What each device would hold of them with such an axis."""
        return device_bytes(self._stacked, model_axis, self.architecture.partitioning, stacked=1)

    @property
    def host_bytes(self) -> int:
        """What each host holds of them."""
        names, size = self.architecture.partitioning, self.model_axis
        stacked = self._stacked.items()
        whole = [a for p, a in stacked if split_axis(a.shape, names.get(p), size, 1) is None]
        return sum(4 * array.size for array in whole)

    def chunks(self, count: int) -> list[int]:
        """Numbers of draws that add up to `count`, and that a host can make at once."""
        limit = min(self.hardware.chunk_values(), CHUNK_VALUES)
        size = max(1, limit // max(1, sum(map(math.prod, self.shapes.values()))))
        return [min(size, count - first) for first in range(0, count, size)]

    def put(self, arrays: Any, count: int | None = None) -> Any:
        """A pytree of (draws, ...) arrays, or their first `count`, from anywhere to its place."""

        if self.mesh is None:
            return jax.tree.map(lambda array: array[:count], fetch(arrays))

        def one(array: Any, sharding: NamedSharding) -> Any:
            if sharding.is_fully_replicated:
                return fetch(array)[:count]
            if isinstance(array, jax.Array) and array.sharding != sharding:
                return take_as(array, np.arange(len(array))[:count], sharding)
            return put_as(array[:count], sharding)

        return jax.tree.map(one, arrays, self.shardings(arrays))

    @staticmethod
    def fetch(arrays: Any) -> Any:
        """A pytree of small arrays as NumPy's on every host, wherever they are."""
        return fetch(arrays)

    def map(self, function: Callable, *trees: Any, stacked: int = 1) -> Any:
        """`jax.tree.map`, with the results in their place. They have `stacked` leading axes.

        `function` must suit both NumPy and JAX arrays, as their methods and operators do.
        """
        if self.mesh is None:
            return jax.tree.map(function, *fetch(trees))

        def one(sharding: NamedSharding, *arrays: Any) -> Any:
            if sharding.is_fully_replicated:
                return function(*fetch(arrays))
            return jax.jit(function, out_shardings=sharding)(*arrays)

        shapes = jax.tree.map(lambda *arrays: jax.eval_shape(function, *arrays), *trees)
        return jax.tree.map(one, self.shardings(shapes, stacked), *trees)

    def concatenate(self, chunks: Iterable[Any]) -> Any:
        """Pytrees of (some draws, ...) arrays as one. Each is placed before the next is made."""
        first, *others = map(self.put, chunks)
        return self.map(concatenate, first, *others) if others else first

    def flatten(self, arrays: Any, skip: int = 0) -> Any:
        """(chains, draws, ...) -> (chains × draws, ...), less each chain's first `skip` draws."""

        def flat(array: Any) -> Any:
            chains, draws, *shape = array.shape
            return array[:, skip:].reshape(chains * (draws - skip), *shape)

        return self.map(flat, arrays)

    def shardings(self, arrays: Any, stacked: int = 1) -> Any:
        """For each array or shape with this many leading axes, its sharding on the `mesh`."""
        assert self.mesh
        spec = PartitionSpec(*[None] * stacked)
        return shardings(arrays, self.mesh, spec, self.architecture.partitioning)

    @property
    def _stacked(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            path: jax.ShapeDtypeStruct((self.count, *shape), np.float32)
            for path, shape in self.shapes.items()
        }


def concatenate(*parts: Any) -> Any:
    """Of NumPy or JAX arrays, which stay where they are."""
    return parts[0] if len(parts) == 1 else parts[0].__array_namespace__().concat(parts)
