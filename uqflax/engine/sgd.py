"""Gradient descent with early stopping, as a program for the loop."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.engine.feed import DeviceData, Order, StreamedData, scan_batches
from uqflax.engine.loop import LoopResult, Program, Runtime, run
from uqflax.engine.task import INIT_KEY, NOISE_KEY, Batch, Draws, Recipe, Replica, Task
from uqflax.errors import InputError, warn
from uqflax.networks.architecture import AUXILIARY_LOSS, Arrays, Weights
from uqflax.tables.names import few

BLOW_UP = 1e3  # A loss that stays this many times above its first value has diverged.
VALIDATION_CHUNK, WINDOW_STEP = 256, 32  # rows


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
    training = tasks[0].recipe.training
    assert training.steps and training.check_every
    _check_trainable(tasks[0])
    _check_losses(tasks[0].recipe)
    validation_rows = max(int(task.validation_windows(members)[1].max()) for task in tasks)
    if tasks[0].groups is not None:  # Then other splits of these rows can share the program.
        validation_rows = math.ceil(validation_rows / WINDOW_STEP) * WINDOW_STEP
    blocks = split_steps(training.steps, training.check_every)
    results = run(SGD(validation_rows=validation_rows), data, tasks, members, blocks, runtime)
    return [_draws(result, blocks) for result in results]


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


class SGD(Program):
    """The program behind `train`: each block is a scan of optimiser steps, then a validation.

    Its state is a `TrainState`, and its result has that state's best weights, best step and step
    of divergence.
    """

    validation_rows: int = 0  # the most that any member has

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
        )

    def advance(
        self, data: DeviceData, replica: Replica, state: TrainState, steps: jax.Array
    ) -> tuple[TrainState, Any]:
        training, key = replica.recipe.training, replica.key(NOISE_KEY)

        def step(carry: tuple, batch: Batch, schedule: tuple) -> tuple[tuple, jax.Array]:
            (weights, optimizer), (number, rate) = carry, schedule
            return _step(replica, weights, optimizer, batch, rate, jax.random.fold_in(key, number))

        with jax.default_matmul_precision(training.precision):
            schedule = steps, jax.vmap(training.rate_at)(steps)
            (weights, optimizer), losses = scan_batches(
                step, (state.weights, state.optimizer), data, replica, steps, schedule
            )
            record, done = {"training_loss": losses.mean()}, steps[-1] + 1
            score = -done.astype(jnp.float32)  # With no validation rows, later is better.
            if self.validation_rows:
                record["validation_nll"] = self._validate(data, replica, weights, len(steps))
                score = jnp.where(replica.window_size > 0, record["validation_nll"], score)
        first_loss = jnp.where(steps[0] == 0, losses[0], state.first_loss)
        state = state._replace(weights=weights, optimizer=optimizer, first_loss=first_loss)
        return _early_stopping(replica, state, losses, score, done), record

    def is_active(self, state: TrainState) -> jax.Array:
        return state.active

    def result(self, state: TrainState) -> tuple[Weights, jax.Array, jax.Array]:
        return state.best_weights, state.best_step, state.diverged_at

    def positions(self, replica: Replica, steps: jax.Array) -> jax.Array:
        validation, _ = Order.from_replica(replica).validation(math.prod(self._validation_shape))
        return jnp.append(super().positions(replica, steps), validation)

    @property
    def _validation_shape(self) -> tuple[int, int]:
        """Chunks, and the rows in each."""
        chunks = math.ceil(self.validation_rows / VALIDATION_CHUNK)
        return chunks, math.ceil(self.validation_rows / max(chunks, 1))

    def _validate(
        self, data: DeviceData, replica: Replica, weights: Weights, steps: int
    ) -> jax.Array:
        """The mean negative log-likelihood of the validation rows, after a block of `steps`."""
        recipe, key = replica.recipe, replica.key(NOISE_KEY)

        def log_likelihood(chunk: tuple) -> jax.Array:
            batch = data.take(replica.task, *chunk)
            outputs, _ = recipe.method.apply(recipe, weights, batch.x, key, "predict")
            return recipe.log_likelihood(outputs, batch)

        chunks, size = self._validation_shape
        positions, in_window = Order.from_replica(replica).validation(chunks * size)
        offsets = steps * (recipe.training.batch_size or 0) + size * jnp.arange(chunks)
        by_row = jax.lax.map(log_likelihood, (positions.reshape(chunks, size), offsets)).ravel()
        return -by_row.mean(where=in_window).astype(jnp.float32)


def _step(
    replica: Replica,
    weights: Weights,
    optimizer: optax.OptState,
    batch: Batch,
    rate: jax.Array,
    key: jax.Array,
) -> tuple[tuple[Weights, optax.OptState], jax.Array]:
    recipe, training = replica.recipe, replica.recipe.training
    network_key, image_key = jax.random.split(key)
    if training.crop or training.flip:
        batch = batch._replace(x=augment(batch.x, image_key, training.crop, training.flip))

    def loss_at(params: Arrays) -> tuple[jax.Array, Arrays]:
        moved = weights._replace(params=params)
        loss, state = recipe.method.loss(replica, moved, batch, network_key)
        return loss + state.pop(AUXILIARY_LOSS) if AUXILIARY_LOSS in state else loss, state

    (loss, state), gradient = jax.value_and_grad(loss_at, has_aux=True)(weights.params)
    for_line_search = {"value": loss, "grad": gradient, "value_fn": lambda p: loss_at(p)[0]}
    updates, optimizer = training.transformation(rate).update(
        gradient, optimizer, weights.params, **for_line_search
    )
    weights = Weights(optax.apply_updates(weights.params, updates), state)
    return (weights, optimizer), loss.astype(jnp.float32)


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
        best_weights=optax.tree.where(improved, state.weights, state.best_weights),
        best_step=jnp.where(improved, step, state.best_step),
        diverged_at=jnp.where(diverged, step, state.diverged_at),
    )
    active = state.active & ~diverged
    if training.patience and training.check_every:
        active &= step - state.best_step < training.patience * training.check_every
    return state._replace(best_loss=jnp.where(improved, score, state.best_loss), active=active)


def augment(images: jax.Array, key: jax.Array, crop: int, flip: bool) -> jax.Array:
    """Random shifts and mirror images of (rows, height, width, channels) images.

    Each moves by up to `crop` pixels each way, repeating its edge. With `flip`, half are mirrored.
    """
    rows, height, width, _ = images.shape
    shift_key, flip_key = jax.random.split(key)
    down, right = jax.random.randint(shift_key, (2, rows, 1), -crop, crop + 1)
    lines = jnp.clip(jnp.arange(height) + down, 0, height - 1)
    columns = jnp.clip(jnp.arange(width) + right, 0, width - 1)
    if flip:
        columns = jnp.where(
            jax.random.bernoulli(flip_key, 0.5, (rows, 1)), columns[:, ::-1], columns
        )
    return jax.vmap(lambda image, i, j: image[i][:, j])(images, lines, columns)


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
