"""A task is one fit: its rows, scaling and settings. A method turns tasks into draws."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from uqflax.data.reduction import Reduction
from uqflax.data.scaling import Scaler
from uqflax.engine.partition import model_axis_of
from uqflax.engine.placement import concatenate
from uqflax.engine.training import Training
from uqflax.likelihoods import Likelihood
from uqflax.networks.architecture import Architecture, Arrays, Weights
from uqflax.options import Options, traced


class Recipe(Options):
    """What is fitted, and how. Tasks whose recipes differ in floats alone share one program.

    In compiled code, the options typed `float` are traced scalars with one replica's own values.
    """

    architecture: Architecture = traced()  # Its frozen weights are the same for all replicas.
    targets: int  # how many targets, or classes
    likelihood: Likelihood = traced()
    training: Training = traced()  # with every default resolved
    method: Any = traced()  # a `Method`
    dropout: float | None = None  # of a built-in network, whose architecture holds a placeholder

    def with_frozen(self, arrays: Arrays) -> Self:
        """This recipe with other frozen weights: none, or copies on devices, or tracers."""
        return self.replace(architecture=self.architecture.with_frozen(arrays))

    def distribution(self, outputs: jax.Array, errors: jax.Array | None = None) -> Any:
        """(..., width) outputs -> the likelihood's parameters, with any measurement errors."""
        return self.likelihood.distribution(outputs, self.targets, errors)

    def log_likelihood(self, outputs: jax.Array, batch: "Batch") -> jax.Array:
        """(rows, *positions, width) outputs -> (rows,) each row's, over its unmasked positions."""
        return self.likelihood.log_likelihood(outputs, self.targets, batch.y, batch.errors)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """One fit, on the host. Folds, seeds and settings are tasks that share one copy of x."""

    recipe: Recipe
    rows: np.ndarray  # (rows,) the training rows of x, in a shuffled order
    x_scaler: Scaler | None  # None if the inputs reach the network untouched
    y: np.ndarray  # as in `Batch`
    errors: np.ndarray | None = None  # (rows, targets) known sds, on the scale of y
    seed: int = 0
    stream: int = 0  # Tasks with one seed and one stream make the same random choices.
    start: Weights | None = None  # some or all, stacked on a leading axis; replicas take turns
    groups: np.ndarray | None = None  # (rows,) equal for rows that stay together, and are adjacent
    y_scaler: Scaler | None = None  # what made y of the targets
    reduction: Reduction | None = None  # and then of those, if y holds their coefficients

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


@dataclasses.dataclass(frozen=True, eq=False)
class Draws:
    """What a method made of one task.

    Attributes:
        arrays: Nested dicts of all that `Method.outputs` needs, which are saved with the model.
            By default "params" and "state", those of `Weights` stacked as (draws, ...).
            They are NumPy's, or sharded as a `Placement` leaves them.
        history: Columns of equal length, for history.csv.
        failure: Why the draws cannot be used, if they cannot.
        unseen: (draws, training rows) True where a draw never saw the row.
        report: Plain numbers and lists. "weights" names the only weights that are uncertain.
        notes: Doubts that the user must hear of.
    """

    arrays: dict[str, Any]
    history: dict[str, np.ndarray]
    failure: str | None = None
    unseen: np.ndarray | None = None
    report: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def weights(self) -> Weights:
        """(draws, ...) the "params" and "state" among the arrays."""
        return Weights.from_arrays(self.arrays)


class Batch(NamedTuple):
    """Some of a task's rows, on a device."""

    x: Any  # (rows, ...) inputs as the network takes them: one array, or a dict of arrays
    # (rows, *positions, targets) in float32 and on the likelihood's scale, with NaN where masked.
    # Classes are (..., 1) indices, or (..., classes) soft labels.
    y: jax.Array
    errors: jax.Array | None  # (rows, targets) known sds, on the scale of y


class Replica(NamedTuple):
    """One member or chain of one task, as compiled code sees it. Its numbers are traced scalars."""

    recipe: Recipe
    task: Any  # the task's index in the batch
    rows: Any  # how many training rows the task has
    seed: Any
    stream: Any
    index: Any  # of this replica within the task
    start: Weights | None  # those of its weights that it was given to start from
    window_start: Any  # of its validation rows, among the task's
    window_size: Any

    def key(self, purpose: int) -> jax.Array:
        """A key that depends on the seed, stream and index, never on the layout.

        Each `purpose` gives another. Training uses 0, 1 and 2.
        """
        key = jax.random.key(self.seed)
        for part in (self.stream, self.index, purpose):
            key = jax.random.fold_in(key, part)
        return key


INIT_KEY, ORDER_KEY, NOISE_KEY = range(3)  # the purposes of a replica's keys in training


def replicate(tasks: Sequence[Task], count: int) -> Replica:
    """`count` replicas of each task, stacked as (tasks × count, ...), task by task.

    Their recipes have no frozen weights, which are never stacked. A sharded start stays so.
    """
    index = np.arange(count, dtype=np.int32)

    def in_turn(stacked: Any) -> Any:
        stacked = stacked if model_axis_of(stacked) > 1 else np.asarray(stacked)
        return stacked if len(stacked) == count else stacked[index % len(stacked)]

    def replicas(number: int, task: Task) -> Replica:
        return Replica(
            jax.tree.map(
                lambda value: np.full(count, value, np.float32), task.recipe.with_frozen({})
            ),
            np.full(count, number, np.int32),
            np.full(count, len(task.rows), np.int32),
            np.full(count, task.seed, np.uint32),
            np.full(count, task.stream, np.uint32),
            index,
            jax.tree.map(in_turn, task.start),
            *task.validation_windows(count),
        )

    by_task = [replicas(number, task) for number, task in enumerate(tasks)]
    return jax.tree.map(concatenate, *by_task)
