"""A task is one fit: its rows, scaling and settings. A batch of tasks shares one copy of x."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.scaling import Scaler
from uqflax.engine.devices import aligned_empty, spread_rows
from uqflax.engine.training import Training
from uqflax.likelihoods import Likelihood
from uqflax.networks.architecture import Architecture, Weights
from uqflax.options import Options, traced


class Recipe(Options):
    """What is fitted, and how. Replicas of one program may differ in its floats alone."""

    architecture: Architecture
    targets: int  # or classes
    likelihood: Likelihood = traced()
    training: Training = traced()
    method: Any = traced()
    dropout: float | None = None  # of a built-in network, whose architecture holds a stand-in

    def distribution(self, outputs: jax.Array, errors: jax.Array | None = None) -> Any:
        """The likelihood's parameters for observations with these measurement errors."""
        p = self.likelihood.parameters(outputs, self.targets)
        return p if errors is None else self.likelihood.with_errors(p, errors)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    recipe: Recipe
    rows: np.ndarray  # (rows,) the training rows of x, in a shuffled order
    x_scaler: Scaler
    y: np.ndarray  # (rows, targets) standardised, or (rows, 1) class indices
    errors: np.ndarray | None = None  # (rows, targets) known sds, on the scale of y
    seed: int = 0
    stream: int = 0  # Tasks with one seed and one stream make the same random choices.
    start: Weights | None = None  # stacked on a leading axis; replicas take them in turn
    groups: np.ndarray | None = None  # (rows,) equal for rows that stay together, and are adjacent

    def validation_windows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """(count,) starts and sizes among `rows`: where each member stops early.

        Each window follows the last one's, may wrap around the end, and cuts no group.
        """
        rows = len(self.rows)
        size = self.recipe.training.validation_rows(rows)
        starts, sizes = np.arange(count) * size % rows, np.full(count, size)
        if self.groups is not None and size and self.groups[0] != self.groups[-1]:
            edges = np.flatnonzero(np.diff(self.groups, prepend=-1))
            twice = np.concatenate([edges, edges + rows, [2 * rows]])
            first = edges.searchsorted(starts, side="right") - 1
            starts = edges[first]
            last = np.minimum(twice.searchsorted(starts + size), first + len(edges) - 1)
            sizes = twice[last] - starts
            # A group that is most of the rows would leave too little to train on.
            sizes = np.where(2 * sizes > rows + size, size, sizes)
        return starts.astype(np.int32), sizes.astype(np.int32)


class Batch(NamedTuple):
    x: jax.Array
    y: jax.Array
    errors: jax.Array | None


class DeviceData(NamedTuple):
    """The data of a batch of tasks, as the devices hold it. Short tasks are padded."""

    x: Any  # (all rows, *input_shape)
    scaler: Scaler  # (tasks, columns) takes x to each task's own scale
    rows: Any  # (tasks, rows)
    y: Any  # (tasks, rows, targets)
    errors: Any

    @classmethod
    def of(cls, x: np.ndarray, tasks: Sequence[Task]) -> Self:
        convert, scalers = held_form(x.dtype, tasks)
        has_errors = tasks[0].errors is not None
        return cls(
            convert(x),
            stack(scalers),
            _padded([task.rows for task in tasks], np.int32),
            _padded([task.y for task in tasks], np.float32),
            _padded([task.errors for task in tasks], np.float32) if has_errors else None,
        )

    def take(self, task: jax.Array, positions: jax.Array, offset: Any = None) -> Batch:
        """The examples at these positions among a task's rows.

        Streamed inputs come in the order of their use, and these start at `offset` among them.
        """

        def pick(array: jax.Array, *index: jax.Array) -> jax.Array:
            return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        scaler = jax.tree.map(lambda array: array[task], self.scaler)
        if self.rows is None:
            held = jax.lax.dynamic_slice_in_dim(self.x, offset, len(positions))
        else:
            held = pick(self.x, pick(self.rows, task, positions))
        errors = None if self.errors is None else pick(self.errors, task, positions)
        x, y = fill_missing(scaler.apply(held)), pick(self.y, task, positions)
        return spread_rows(Batch(x, y, errors))


class Replica(NamedTuple):
    """One member or chain of one task."""

    recipe: Recipe
    task: Any  # its place in the batch
    rows: Any  # how many the task has
    seed: Any
    stream: Any
    index: Any  # its place within the task
    start: Weights | None

    def key(self, purpose: int) -> jax.Array:
        """A key that depends on the seed, stream and index, never on the layout."""
        key = jax.random.key(self.seed)
        for part in (self.stream, self.index, purpose):
            key = jax.random.fold_in(key, part)
        return key

    def names(self) -> list[str]:
        """Of stacked replicas, for logs."""
        pairs = zip(self.task.tolist(), self.index.tolist(), strict=True)
        return [f"task {task}/{index}" if task else str(index) for task, index in pairs]


def replicate(tasks: Sequence[Task], count: int) -> Replica:
    """`count` replicas of each task, stacked as (tasks × count, ...), task by task."""
    index = np.arange(count, dtype=np.int32)

    def of_task(place: int, task: Task) -> Replica:
        recipe, rows = jax.tree.map(np.float32, task.recipe), np.int32(len(task.rows))
        seed, stream = np.uint32(task.seed), np.uint32(task.stream)
        one = Replica(recipe, np.int32(place), rows, seed, stream, index=None, start=None)
        start = jax.tree.map(lambda stacked: np.asarray(stacked)[index % len(stacked)], task.start)
        return jax.tree.map(lambda v: np.full(count, v), one)._replace(index=index, start=start)

    each = [of_task(place, task) for place, task in enumerate(tasks)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *each)


def by_task(stacked: Any, tasks: int) -> list[Any]:
    """Undo the stacking of `replicate`: one (count, ...) pytree for each task."""
    grouped = jax.tree.map(lambda a: a.reshape(tasks, len(a) // tasks, *a.shape[1:]), stacked)
    return [jax.tree.map(lambda array, t=t: array[t], grouped) for t in range(tasks)]


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves).astype(np.float32), *trees)


def fill_missing(standard: jax.Array) -> jax.Array:
    """A missing input takes the training mean, which is 0 on the standard scale."""
    return jnp.where(jnp.isnan(standard), 0, standard)


def held_form(dtype: Any, tasks: Sequence[Task]) -> tuple[Callable, list[Scaler]]:
    """What turns rows of x into what the devices hold, and each task's scaler from there on."""
    scalers = [task.x_scaler for task in tasks]
    if any(scaler.limits is not None for scaler in scalers):  # To stack, all need them.
        none = np.outer([-np.inf, np.inf], np.ones_like(scalers[0].scale))
        scalers = [s if s.limits is not None else s._replace(limits=none) for s in scalers]
    common = _finest(scalers)

    def pixels(x: np.ndarray) -> np.ndarray:
        held = aligned_empty(x.shape, np.uint8)
        held[...] = x
        return held

    if dtype == np.uint8:  # They stay small, and float32 scales them exactly enough.
        return pixels, scalers
    after = [scaler.after(common) for scaler in scalers]
    return lambda x: common.to_float32(x, out=aligned_empty(x.shape, np.float32)), after


def _finest(scalers: Sequence[Scaler]) -> Scaler:
    """Each column's narrowest scaling, so that one task's outlier merges no other task's values."""
    shifts, scales = np.stack([scaler[:2] for scaler in scalers], axis=1)
    finest = scales.argmin(axis=0), np.arange(scales.shape[1])
    return Scaler(shifts[finest], scales[finest])


def _padded(arrays: Sequence[Any], dtype: Any) -> np.ndarray:
    out = aligned_empty((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), dtype)
    for place, array in enumerate(arrays):
        out[place, : len(array)], out[place, len(array) :] = array, array[0]
    return out
