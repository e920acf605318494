"""A frozen trunk's features, computed once for each row, for the members to train on.

The members keep their own batches and keys, so their results differ by rounding at most.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from uqflax.data.inputs import Inputs, take_rows
from uqflax.data.scaling import Scaler
from uqflax.engine.augmentation import with_soft_labels
from uqflax.engine.feed import DeviceData, StreamedData, data_for, fill_missing
from uqflax.engine.hosts import fetch
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import mesh_to_hold, put, share
from uqflax.engine.task import Batch, Task
from uqflax.networks.trunk import AfterTrunk
from uqflax.tables.memory import concatenate

CPU_VALUES = 1 << 23  # the activations of one chunk of rows on each CPU device
MEMORY_SHARE = 1 / 4  # that features may take if they are larger than the inputs
KEPT_SHARE = 1 / 16  # that they may take while a study goes on to other methods


def on_features(
    x: Inputs, tasks: Sequence[Task], runtime: Runtime
) -> tuple[DeviceData | StreamedData, Sequence[Task]] | None:
    """The trunk's features as data, and tasks that start from them. None if they cannot serve."""
    recipe, hardware = tasks[0].recipe, runtime.hardware
    whole, training = recipe.architecture, recipe.training
    if not whole.frozen or (training.batch_size or 0) < 2 * training.accumulate:
        return None
    if not (passes := recipe.method.feature_passes(recipe)) or _reads_inputs(tasks[0]):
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
    source = _Source(rest, recipe.dropout, (x, rows, [group[0].x_scaler for group in groups]))
    earlier, table = runtime.features.pop("source", None), runtime.features.pop("table", None)
    first = slice(min(size, len(rows[0])))
    if not (earlier and source.is_same(earlier) and _agree(among_others[first], table[first])):
        del earlier, table
        table = concatenate(chunks(), count * row.itemsize)
    if table.nbytes <= KEPT_SHARE * hardware.memory:
        runtime.features.update(source=source, table=table)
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


class _Source(NamedTuple):
    """All that some features depend on."""

    rest: AfterTrunk
    dropout: float | None
    inputs: tuple  # x, and the rows and the scaler of each group

    def is_same(self, other: "_Source") -> bool:
        """Also if the networks differ after the trunk."""

        def arrays(source: _Source) -> tuple[list, Any]:
            rest = source.rest
            trunk = jax.make_jaxpr(lambda x: rest.features(x, source.dropout))
            traced = trunk(rest.whole.batch_spec(3))  # Its constants are the frozen weights.
            return jax.tree.flatten((rest.specs, str(traced.jaxpr), traced.consts, source.inputs))

        (mine, form), (theirs, other_form) = arrays(self), arrays(other)
        pairs = zip(mine, theirs, strict=True)
        return form == other_form and all(a is b or np.array_equal(a, b) for a, b in pairs)


class _NoInputs(Batch):
    @property
    def x(self) -> Any:
        raise LookupError


def _reads_inputs(task: Task) -> bool:
    """Whether the training's augmentation or metrics need a batch's own x."""
    recipe, training, hidden = task.recipe, task.recipe.training, object()
    if training.crop or training.flip or not (training.augment or training.metrics):
        return bool(training.crop or training.flip)

    def use(y: jax.Array, errors: jax.Array | None, key: jax.Array) -> None:
        batch = _NoInputs(*with_soft_labels(recipe, Batch(hidden, y, errors)))
        if training.augment and training.augment(batch, key)[0] is not hidden:
            raise LookupError
        if training.metrics:
            training.metrics(jnp.zeros((*y.shape[:-1], recipe.architecture.width)), batch)

    some = take_rows((task.y, task.errors), np.zeros(training.batch_size or 1, int))
    try:
        jax.eval_shape(use, *jax.tree.map(np.float32, some), jax.random.key(0))
    except Exception:  # Any other fault of theirs is met again in training.
        return True
    return False


@jax.jit
def _features(rest: AfterTrunk, x: Inputs, dropout: float | None) -> dict[str, jax.Array]:
    with jax.default_matmul_precision("highest"):
        x = jax.tree.map(lambda a: fill_missing(a) if a.dtype == np.float32 else a, x)
        return rest.features(x, dropout)


def _agree(first: Any, second: Any) -> bool:
    """Whether rows of features differ by rounding at most."""
    for name in first.dtype.names:
        a, b = np.asarray(first[name], float), np.asarray(second[name], float)
        if not np.allclose(a, b, 1e-4, 1e-5 * np.abs(a[np.isfinite(a)]).max(initial=0)):
            return False
    return True
