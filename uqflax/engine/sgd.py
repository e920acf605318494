"""Gradient descent with early stopping, as a program for the loop."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.engine.augmentation import training_batch, with_soft_labels
from uqflax.engine.feed import (
    DeviceData,
    Order,
    StreamedData,
    batch_positions,
    round_up,
    scan_batches,
)
from uqflax.engine.loop import LoopResult, Program, Runtime, lower, run
from uqflax.engine.mesh import Cost, spread_rows
from uqflax.engine.task import INIT_KEY, NOISE_KEY, Batch, Draws, Recipe, Replica, Task
from uqflax.errors import InputError, warn
from uqflax.likelihoods.likelihood import count_unmasked, is_unmasked
from uqflax.networks.architecture import AUXILIARY_LOSS, METRICS, Arrays, Weights
from uqflax.tables.names import few

BLOW_UP = 1e3  # A loss that stays this many times above its first value has diverged.
VALIDATION_CHUNK = 256  # rows
PADDED_BYTES, PADDED_SHARE = 1 << 24, 1e-3  # the most that padded data take, and of the memory
STOPPING_LOSS = "stopping_loss"


def train(
    data: DeviceData | StreamedData,
    tasks: Sequence[Task],
    members: int,
    runtime: Runtime | None = None,
) -> list[Draws]:
    """Train `members` networks for each task, with its method's `init` and `loss`.

    Each task's draws hold the (members, ...) weights that were best on their validation rows, the
    history, and a failure that names any members that diverged. Members begin from `task.start`
    if there is one.
    """
    runtime = runtime or Runtime()
    program, data, blocks = _arranged(data, tasks, members, runtime)
    return [_draws(each, blocks) for each in run(program, data, tasks, members, blocks, runtime)]


def lower_training(
    data: DeviceData | StreamedData, tasks: Sequence[Task], members: int, runtime: Runtime
) -> Iterator[jax.stages.Lowered]:
    """What `train` would compile."""
    program, padded, blocks = _arranged(data, tasks, members, runtime)
    return lower(program, padded, tasks, members, blocks, runtime)


def _arranged(
    data: DeviceData | StreamedData, tasks: Sequence[Task], members: int, runtime: Runtime
) -> tuple["SGD", DeviceData | StreamedData, list[int]]:
    """The program, its data, and the steps of each block."""
    training = tasks[0].recipe.training
    assert training.steps and training.check_every
    _check_trainable(tasks[0])
    _check_losses(tasks[0].recipe)
    validation_rows = max(int(task.validation_windows(members)[1].max()) for task in tasks)
    blocks = split_steps(training.steps, training.check_every)
    chunk = VALIDATION_CHUNK
    if training.accumulate > 1:  # Memory is short, so validation takes no more rows at once.
        chunk = min(chunk, training.rows_at_once)
    # Other tables share the program if they round up alike. That adds about 4% to a block at most.
    step = min(chunk, round_up(blocks[0] * training.rows_at_once, 16) // 16)
    program = SGD(validation_rows=math.ceil(validation_rows / step) * step, validation_chunk=chunk)
    if isinstance(data, DeviceData):
        data = data.padded(min(PADDED_BYTES, PADDED_SHARE * runtime.hardware.memory))
    return program, data, blocks


class TrainState(NamedTuple):
    """One member between blocks. Checkpoints number its arrays in this order."""

    weights: Weights
    optimizer: optax.OptState
    first_loss: jax.Array
    best_loss: jax.Array
    active: jax.Array
    best_weights: Weights  # on the member's validation rows
    best_step: jax.Array
    diverged_at: jax.Array  # the step by which the member had diverged, or 0
    average: Weights | None = None  # of the weights so far, with `ema`

    @property
    def candidate(self) -> Weights:
        """The weights that are validated, and kept if they are the best."""
        return self.weights if self.average is None else self.average


class SGD(Program):
    """The program behind `train`: each block is a scan of optimiser steps, then a validation.

    Its state is a `TrainState`, and its result has that state's best weights, best step and step
    of divergence.
    """

    validation_rows: int = 0  # the most that any member has
    validation_chunk: int = VALIDATION_CHUNK  # the most that are evaluated at once

    def start(self, data: DeviceData, replica: Replica) -> TrainState:
        recipe = replica.recipe
        weights = recipe.method.init(recipe, replica.key(INIT_KEY), replica.start)
        return TrainState(
            weights,
            optimizer=recipe.training.transformation(1.0).init(weights.params),
            first_loss=jnp.float32(0),
            best_loss=jnp.float32(jnp.inf),
            active=jnp.array(True),
            best_weights=weights,
            best_step=jnp.int32(0),
            diverged_at=jnp.int32(0),
            average=None if recipe.training.ema is None else weights,
        )

    def advance(
        self, data: DeviceData, replica: Replica, state: TrainState, steps: jax.Array
    ) -> tuple[TrainState, Any]:
        training, key = replica.recipe.training, replica.key(NOISE_KEY)

        def step(carry: tuple, batch: Batch, schedule: tuple) -> tuple[tuple, tuple]:
            (weights, optimizer, average), (number, rate) = carry, schedule
            step_key = jax.random.fold_in(key, number)
            weights, optimizer, logged = _step(replica, weights, optimizer, batch, rate, step_key)
            if average is not None:
                average = moving_average(average, weights, training.ema, number)
            return (weights, optimizer, average), logged

        with jax.default_matmul_precision(training.precision):
            schedule = steps, jax.vmap(training.rate_at)(steps)
            carry = state.weights, state.optimizer, state.average
            (weights, optimizer, average), (losses, sown) = scan_batches(
                step, carry, data, replica, steps, schedule
            )
            state = state._replace(weights=weights, optimizer=optimizer, average=average)
            means = _joined({"loss": losses.mean()}, jax.tree.map(jnp.mean, sown))
            if training.metrics:
                means = _joined(means, _score_last_batch(data, replica, state.candidate, steps))
            record, done = _prefixed("training", means), steps[-1] + 1
            score = -done.astype(jnp.float32)  # With no validation rows, later is better.
            if self.validation_rows:
                means = self._validate(data, replica, state.candidate, len(steps))
                record |= _prefixed("validation", means)
                stop_by = means[STOPPING_LOSS if STOPPING_LOSS in means else "nll"]
                score = jnp.where(replica.window_size > 0, stop_by, score)
        state = state._replace(first_loss=jnp.where(steps[0] == 0, losses[0], state.first_loss))
        return _early_stopping(replica, state, losses, score, done), record

    def is_active(self, state: TrainState) -> jax.Array:
        return state.active

    def result(self, state: TrainState) -> tuple[Weights, jax.Array, jax.Array]:
        return state.best_weights, state.best_step, state.diverged_at

    def weights(self, state: TrainState) -> Weights:
        return state.candidate

    def kept_weights(self, state: TrainState) -> Weights:
        return state.best_weights

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        cost, training = super().cost(data, recipe), recipe.training
        if training.ema is not None:
            cost = cost._replace(state_bytes=cost.state_bytes + cost.result_bytes)
        if training.accumulate == 1:
            return cost
        share = training.rows_at_once / cost.rows
        return cost._replace(
            # The sum of the gradients is held beside each part's own.
            activation_bytes=int(share * cost.activation_bytes) + cost.result_bytes,
            rows=training.rows_at_once,
            flops=int(share * cost.flops),
        )

    def positions(self, replica: Replica, steps: jax.Array) -> jax.Array:
        validation, _ = Order.from_replica(replica).validation(math.prod(self._validation_shape))
        return jnp.append(super().positions(replica, steps), validation)

    @property
    def _validation_shape(self) -> tuple[int, int]:
        """Chunks, and the rows in each."""
        chunks = math.ceil(self.validation_rows / self.validation_chunk)
        return chunks, math.ceil(self.validation_rows / max(chunks, 1))

    def _validate(self, data: DeviceData, replica: Replica, weights: Weights, steps: int) -> Arrays:
        """The mean "nll" and metrics of the validation rows, after a block of `steps`."""
        recipe, key = replica.recipe, replica.key(NOISE_KEY)

        def of_chunk(chunk: tuple) -> tuple[jax.Array, jax.Array, Arrays]:
            batch = data.take(replica.task, *chunk)
            outputs, _ = recipe.method.apply(recipe, weights, batch.x, key, "predict")
            by_row = recipe.log_likelihood(outputs, batch)
            metrics = _metrics(recipe, outputs, batch)
            if batch.y.ndim == 2:
                p = recipe.distribution(outputs, batch.errors)
                if (loss := recipe.likelihood.stopping_loss(p, batch.y)) is not None:
                    metrics = _joined({STOPPING_LOSS: loss[:, None]}, metrics)
            return by_row, count_unmasked(batch.y), metrics

        chunks, size = self._validation_shape
        positions, in_window = Order.from_replica(replica).validation(chunks * size)
        offsets = steps * (recipe.training.batch_size or 0) + size * jnp.arange(chunks)
        by_row, counts, metrics = jax.lax.map(of_chunk, (positions.reshape(chunks, size), offsets))
        nll = -by_row.ravel().mean(where=in_window).astype(jnp.float32)
        if data.y.ndim > 3:  # For each position, as the training loss is.
            nll /= counts.ravel().mean(where=in_window)
        is_in = in_window.reshape(chunks, size, 1)
        return _joined({"nll": nll}, {n: jnp.nanmean(v, where=is_in) for n, v in metrics.items()})


def _step(
    replica: Replica,
    weights: Weights,
    optimizer: optax.OptState,
    batch: Batch,
    rate: jax.Array,
    key: jax.Array,
) -> tuple[Weights, optax.OptState, tuple[jax.Array, Arrays]]:
    """The next weights and state of the optimiser, and the loss with any sown metrics."""
    recipe, training = replica.recipe, replica.recipe.training
    network_key, batch_key = jax.random.split(key)
    batch = training_batch(recipe, batch, batch_key)

    def gradient_on(params: Arrays, state: Arrays, batch: Batch, key: jax.Array) -> tuple:
        def loss_at(params: Arrays) -> tuple[jax.Array, Arrays]:
            loss, after = recipe.method.loss(replica, Weights(params, state), batch, key)
            return loss + after.pop(AUXILIARY_LOSS) if AUXILIARY_LOSS in after else loss, after

        (loss, after), gradient = jax.value_and_grad(loss_at, has_aux=True)(params)
        return after, (loss, gradient, after.pop(METRICS, {}))

    def at(params: Arrays) -> tuple:
        on_part = functools.partial(gradient_on, params)
        return accumulate(recipe, on_part, weights.state, batch, network_key)

    state, (loss, gradient, sown) = at(weights.params)
    for_line_search = {"value": loss, "grad": gradient, "value_fn": lambda p: at(p)[1][0]}
    updates, optimizer = training.transformation(rate).update(
        gradient, optimizer, weights.params, **for_line_search
    )
    weights = Weights(optax.apply_updates(weights.params, updates), state)
    return weights, optimizer, (loss.astype(jnp.float32), sown)


def accumulate(
    recipe: Recipe, function: Callable, state: Arrays, batch: Batch, key: jax.Array
) -> tuple[Arrays, Any]:
    """`function(state, batch, key) -> (state, means over the batch)`, on one part at a time.

    The parts differ by a row at most. Each has its own key, and gets the last one's state.
    """
    if (parts := recipe.training.accumulate) == 1:
        return function(state, batch, key)
    size, larger = divmod(len(batch.y), parts)

    def count(batch: Batch) -> Any:
        """What the loss is a mean over. A posterior adds up the positions of each row."""
        return count_unmasked(batch.y).sum() if recipe.method.kind == "members" else len(batch.y)

    def add(length: int, carry: tuple, number: jax.Array) -> tuple[tuple, None]:
        # Every `parts`-th row, so that each device of a data axis holds some of the part.
        part = spread_rows(jax.tree.map(lambda a: a[number + parts * np.arange(length)], batch))
        state, means = function(carry[0], part, jax.random.fold_in(key, number))
        share = count(part) / jnp.maximum(count(batch), 1)
        return (state, optax.tree.add_scale(carry[1], share, means)), None

    carry = state, optax.tree.zeros_like(jax.eval_shape(function, state, batch, key)[1])
    for length, numbers in (size + 1, np.arange(larger)), (size, np.arange(larger, parts)):
        if length and len(numbers):
            carry, _ = jax.lax.scan(functools.partial(add, length), carry, numbers)
    return carry


def moving_average(average: Weights, weights: Weights, decay: Any, step: jax.Array) -> Weights:
    """The average after a step, which counts from 0. Counters and keys take their latest values.

    The decay rises from 0, as TensorFlow's does, so that the first weights are soon forgotten.
    """
    gain = jnp.maximum(1 - decay, 9 / (step + 9))

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        if not jnp.issubdtype(new.dtype, jnp.floating):
            return new
        # A constant stays exact, even if it is infinite.
        return jnp.where(old == new, new, old + gain.astype(new.dtype) * (new - old))

    return jax.tree.map(update, average, weights)


def _score_last_batch(
    data: DeviceData, replica: Replica, weights: Weights, steps: jax.Array
) -> Arrays:
    """The mean metrics of a block's last rows, which are predicted as validation rows are."""
    recipe, key = replica.recipe, replica.key(NOISE_KEY)
    (positions,) = batch_positions(replica, steps[-1:])
    offset = (len(steps) - 1) * len(positions)
    batch = data.take(replica.task, positions[: recipe.training.rows_at_once], offset)
    outputs, _ = recipe.method.apply(recipe, weights, batch.x, key, "predict")
    return jax.tree.map(jnp.nanmean, _metrics(recipe, outputs, batch))


def _metrics(recipe: Recipe, outputs: jax.Array, batch: Batch) -> Arrays:
    """(rows, values) for each of the user's metrics, with NaN at masked positions."""
    if not recipe.training.metrics:
        return {}
    metrics, rows = recipe.training.metrics(outputs, with_soft_labels(recipe, batch)), len(batch.y)
    if not isinstance(metrics, dict):
        raise InputError(f"metrics must return a dict, not {type(metrics).__name__}.")
    for name, values in metrics.items():
        if jnp.shape(values)[:1] != (rows,):
            raise InputError(
                f"The metric {name!r} has shape {jnp.shape(values)} for {rows} rows. Return a "
                "value for each row, and their mean is logged."
            )
    counts = is_unmasked(batch.y)

    def by_row(values: jax.Array) -> jax.Array:
        if values.shape[: counts.ndim] == counts.shape:
            values = jnp.where(counts[..., None], values.reshape(*counts.shape, -1), jnp.nan)
        return values.reshape(rows, -1)

    return {name: by_row(jnp.float32(values)) for name, values in metrics.items()}


def _joined(values: Arrays, metrics: Arrays) -> Arrays:
    if taken := values.keys() & metrics.keys():
        raise InputError(f"{min(taken)!r} is logged already. Give the metric another name.")
    return values | metrics


def _prefixed(prefix: str, values: Arrays) -> Arrays:
    return {f"{prefix}_{name}": value for name, value in values.items()}


def _early_stopping(
    replica: Replica, state: TrainState, losses: jax.Array, score: jax.Array, step: jax.Array
) -> TrainState:
    """Keep the weights if they are the best so far; stop the member if it is stale or diverged."""
    training = replica.recipe.training
    checksum = losses.sum() + score + optax.tree.sum(state.weights.params)
    blew_up = losses.min() > BLOW_UP * jnp.maximum(1, jnp.abs(state.first_loss))
    diverged = state.active & (~jnp.isfinite(checksum) | blew_up)
    improved = state.active & (score <= state.best_loss)
    state = state._replace(
        best_weights=optax.tree.where(improved, state.candidate, state.best_weights),
        best_step=jnp.where(improved, step, state.best_step),
        diverged_at=jnp.where(diverged, step, state.diverged_at),
    )
    active = state.active & ~diverged
    if training.patience and training.check_every:
        active &= step - state.best_step < training.patience * training.check_every
    return state._replace(best_loss=jnp.where(improved, score, state.best_loss), active=active)


def split_steps(steps: int, size: int) -> list[int]:
    """Block lengths that add up to `steps`."""
    return [min(size, steps - start) for start in range(0, steps, size)]


def _draws(result: LoopResult, blocks: list[int]) -> Draws:
    """The history has a row for each member and each block that it ran."""
    weights, best_step, diverged_at = result.results
    member, block = np.nonzero(result.was_active)
    step = np.cumsum(blocks)[block]
    losses = {name: values[member, block] for name, values in result.records.items()}
    history = {"member": member, "step": step, **losses, "kept": step == best_step[member]}
    diverged = [f"member {m} by step {diverged_at[m]}" for m in np.flatnonzero(diverged_at)]
    failure = f"Training diverged: {few(diverged)}. Try a lower learning_rate."
    return Draws(weights._asdict(), history, failure if diverged else None)


def _check_trainable(task: Task) -> None:
    """Some weight must be trainable, unless given members are only to be calibrated."""
    architecture = task.recipe.architecture
    frozen = architecture.analysis.frozen
    is_frozen = frozen and frozen == architecture.template.params.specs.keys()
    are_members = task.recipe.method.kind == "members"
    if not is_frozen or architecture.shared or (are_members and task.start is not None):
        return
    message = (
        f"No gradient reaches any of the network's weights ({few(sorted(frozen))}). "
        "Take some of them out of jax.lax.stop_gradient."
    )
    if not are_members:  # There is no posterior over no weights.
        raise InputError(message)
    warn([message])


def _check_losses(recipe: Recipe) -> None:
    """No loss that the network leaves behind, as with `sow`, is dropped."""
    analysis = recipe.architecture.analysis
    ignore = "To keep it as a record only, wrap it in jax.lax.stop_gradient."
    if analysis.refusals:
        raise InputError(f"The network's {analysis.refusals[0]}. {ignore}")
    if analysis.losses and recipe.method.kind != "members":
        raise InputError(
            f"The network's {few(analysis.losses)} has no place in the posterior that "
            f"{type(recipe.method).__name__} works with. Use an ensemble. {ignore}"
        )
