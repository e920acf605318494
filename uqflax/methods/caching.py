"""A frozen trunk's features, computed once for each row, for the members to train on.

The members keep their own batches and keys, so their results differ by rounding at most.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from uqflax.data.inputs import Inputs, take_rows
from uqflax.data.scaling import Scaler
from uqflax.engine.feed import DeviceData, StreamedData, data_for, fill_missing
from uqflax.engine.hosts import fetch
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import mesh_to_hold, put, share
from uqflax.engine.task import Task
from uqflax.networks.trunk import AfterTrunk
from uqflax.tables.memory import concatenate

CPU_VALUES = 1 << 23  # the activations of one chunk of rows on each CPU device
MEMORY_SHARE = 1 / 4  # that features may take if they are larger than the inputs


def on_features(
    x: Inputs, tasks: Sequence[Task], runtime: Runtime
) -> tuple[DeviceData | StreamedData, Sequence[Task]] | None:
    """The trunk's features as data, and tasks that start from them. None if they cannot serve."""
    recipe, hardware = tasks[0].recipe, runtime.hardware
    whole, training = recipe.architecture, recipe.training
    reads_inputs = training.crop or training.flip or training.augment or training.metrics
    if not whole.frozen or reads_inputs or (training.batch_size or 0) < 2 * training.accumulate:
        return None
    if not (passes := recipe.method.feature_passes(recipe)):
        return None

    # Tasks whose inputs are scaled alike share their features.
    groups = [[task] for task in tasks] if tasks[0].x_scaler is not None else [list(tasks)]
    rows = [np.unique(np.concatenate([task.rows for task in group])) for group in groups]
    mesh, _ = mesh_to_hold(None, whole.frozen, hardware, whole.partitioning)
    places, count = len(mesh.devices), sum(map(len, rows))
    members = len(tasks) * getattr(recipe.method, "members", 1)
    read = members * (training.steps or 0) * (training.batch_size or 0)
    if recipe.method.kind == "members" and read < count:  # Most features would never be used.
        return None
    most = min(hardware.chunk_values(CPU_VALUES) // whole.profile.activations, len(rows[0]))
    # Odd, so that no layer's width is likely to be taken for the count of rows.
    size = places * max(most | 1, 3)
    rest = AfterTrunk.cut(whole, passes, recipe.dropout, size)
    if rest is None:
        return None
    row = np.dtype([(name, spec.dtype, spec.shape) for name, spec in rest.specs], align=True)
    can_stream = recipe.method.streams and hardware.stream is not False
    on_disk = sum(array.nbytes for array in jax.tree.leaves(x)) if can_stream else 0
    if count * row.itemsize > max(MEMORY_SHARE * hardware.memory, on_disk):
        return None
    on_devices = rest.with_frozen(share(whole.frozen, mesh, whole.partitioning))

    def features(scaler: Scaler | None, chosen: np.ndarray) -> np.ndarray:
        inputs = take_rows(x, np.resize(chosen, size))
        inputs = whole.cast_inputs(inputs) if scaler is None else scaler.to_float32(inputs)
        inputs = put(inputs, mesh, PartitionSpec(mesh.axis_names[0]))
        table = np.empty(len(chosen), row)
        for name, values in fetch(_features(on_devices, inputs, recipe.dropout)).items():
            table[name] = values[: len(chosen)]
        return table

    def chunks() -> Iterator[np.ndarray]:
        done = 0
        for group, of_group in zip(groups, rows, strict=True):
            for chosen in np.array_split(of_group, math.ceil(len(of_group) / size)):
                yield features(group[0].x_scaler, chosen)
                runtime.report_progress("Features", done := done + len(chosen), count)

    # A trunk that mixes the rows of a batch has no features for a row on its own.
    sample, scaler = np.resize(rows[0], size), tasks[0].x_scaler
    among_others, alone = features(scaler, sample), features(scaler, sample[[size // 2] * size])
    if not _agree(among_others[size // 2], alone[size // 2]):
        return None
    table = concatenate(chunks(), count * row.itemsize)
    offsets = np.cumsum([0, *map(len, rows)])
    moved = {
        task: offset + of_group.searchsorted(task.rows)
        for group, of_group, offset in zip(groups, rows, offsets, strict=False)
        for task in group
    }
    after = [dataclasses.replace(t, recipe=t.recipe.replace(architecture=rest)) for t in tasks]
    readers = [
        dataclasses.replace(new, rows=moved[task], x_scaler=None)
        for task, new in zip(tasks, after, strict=True)
    ]
    return data_for({name: table[name] for name, _ in rest.specs}, readers, hardware), after


@jax.jit
def _features(rest: AfterTrunk, x: Inputs, dropout: float | None) -> dict[str, jax.Array]:
    with jax.default_matmul_precision("highest"):
        x = jax.tree.map(lambda a: fill_missing(a) if a.dtype == np.float32 else a, x)
        return rest.features(x, dropout)


def _agree(first: Any, second: Any) -> bool:
    """Whether two rows of features differ by rounding at most."""
    for name in first.dtype.names:
        a, b = np.asarray(first[name], float), np.asarray(second[name], float)
        if not np.allclose(a, b, 1e-4, 1e-5 * np.abs(a[np.isfinite(a)]).max(initial=0)):
            return False
    return True
