"""Which axis of each array the mesh's model axis splits. The compiler does the rest."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MODEL_AXIS = "model"
MIN_SHARDED = 1024  # values; smaller arrays stay whole unless they are annotated

# By a weight's path, a name or None for each of its axes, as `nnx.with_partitioning` takes them.
Partitioning = Mapping[str, tuple]


def split_axis(shape: tuple[int, ...], names: tuple | None, size: int, stacked: int) -> int | None:
    """The axis that `size` devices split, if any. It is never one of the first `stacked`.

    `names` are those of the last axes. They choose the axis named "model", or else the last one
    that has a name. If that does not divide, or there are no names, the longest that does is split.
    """
    if size == 1 or (names is not None and not any(names)):
        return None
    axes = [axis for axis in reversed(range(stacked, len(shape))) if shape[axis] % size == 0]
    named = dict(enumerate(names or (), len(shape) - len(names or ())))
    wanted = [axis for axis, name in named.items() if MODEL_AXIS in np.atleast_1d(name)]
    if chosen := [axis for axis in axes if (axis in wanted if wanted else named.get(axis))]:
        return chosen[0]
    is_large = math.prod(shape[stacked:]) >= MIN_SHARDED
    return max(axes, key=shape.__getitem__, default=None) if is_large else None


def shardings(
    arrays: Any, mesh: Mesh, spec: PartitionSpec, partitioning: Partitioning | None
) -> Any:
    """For each array or shape, `spec` on its first axes, and the model axis on one of the others.

    An array in a dict under a weight's path, such as its moment in Adam, is split as the weight is.
    With no `partitioning`, none is split.
    """
    size = 1 if partitioning is None else mesh.shape.get(MODEL_AXIS, 1)

    def sharding(path: tuple, array: Any) -> NamedSharding:
        axis = split_axis(np.shape(array), _names(path, partitioning or {}), size, len(spec))
        rest = [] if axis is None else [*[None] * (axis - len(spec)), MODEL_AXIS]
        return NamedSharding(mesh, PartitionSpec(*spec[: np.ndim(array)], *rest))

    return jax.tree.map_with_path(sharding, arrays)


def shapes_on(arrays: Any, mesh: Mesh, spec: PartitionSpec, partitioning: Partitioning) -> Any:
    """The arrays' shapes and dtypes, with those shardings."""
    return jax.tree.map(
        lambda array, sharding: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        arrays,
        shardings(arrays, mesh, spec, partitioning),
    )


def device_bytes(arrays: Any, size: int, partitioning: Partitioning, stacked: int = 0) -> int:
    """What one of the `size` devices of a model axis holds of these arrays or shapes."""

    def held(path: tuple, array: Any) -> int:
        is_whole = split_axis(array.shape, _names(path, partitioning), size, stacked) is None
        return array.size * array.dtype.itemsize // (1 if is_whole else size)

    leaves = jax.tree.leaves_with_path(arrays)
    return sum(held(path, array) for path, array in leaves if hasattr(array, "shape"))


def model_axis_of(arrays: Any) -> int:
    """The size of the model axis that any of these arrays lie on, or 1."""
    meshes = (getattr(getattr(a, "sharding", None), "mesh", None) for a in jax.tree.leaves(arrays))
    return max((mesh.shape.get(MODEL_AXIS, 1) for mesh in meshes if mesh is not None), default=1)


def _names(path: tuple, partitioning: Partitioning) -> tuple | None:
    """Those of a weight also serve a method's own array, such as "prior:" and the weight's path."""
    key = str(getattr(path[-1], "key", "")) if path else ""
    return partitioning.get(key, partitioning.get(key.rpartition(":")[2]))
