"""Gradient descent with early stopping, as a program for the loop."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.data.names import few
from uqflax.engine.augmentation import augment
from uqflax.engine.layout import Cost
from uqflax.engine.loop import Run, blocks_of, run
from uqflax.engine.order import Order
from uqflax.engine.runtime import Runtime
from uqflax.engine.streaming import StreamedData
from uqflax.engine.tasks import Batch, DeviceData, Recipe, Replica, Task, by_task, replicate
from uqflax.errors import InputError, warn
from uqflax.networks.architecture import OWN_LOSS, Arrays, Weights

INIT, ORDER, NOISE = range(3)  # what a replica's keys are for
BLOW_UP = 1e3  # A loss that stays this many times above its first value has diverged.
VALIDATION_CHUNK, WINDOW_STEP = 256, 32  # rows


class Member(NamedTuple):
    replica: Replica
    window_start: Any
    window_size: Any

    def order(self, resample: bool) -> Order:
        replica = self.replica
        return Order(replica.key(ORDER), replica.rows, *self[1:], resample)


class Outcome(NamedTuple):
    weights: Weights  # the best on the member's validation rows
    best_step: Any
    diverged_at: Any  # the step by which the member had diverged, or 0


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    first_loss: jax.Array
    best_loss: jax.Array
    active: jax.Array
    outcome: Outcome


class Trained(NamedTuple):
    """The members of one task."""

    weights: Weights  # (members, ...)
    history: dict[str, np.ndarray]  # columns, with a row for each member and block that it ran
    failure: str | None  # names the members that diverged


def members_of(tasks: Sequence[Task], count: int) -> Member:
    """`count` members of each task, stacked, each with its validation window."""
    windows = np.hstack([task.validation_windows(count) for task in tasks])
    return Member(replicate(tasks, count), *windows)


def train(
    data: DeviceData | StreamedData,
    tasks: Sequence[Task],
    count: int,
    runtime: Runtime | None,
    resample: bool = False,
) -> list[Trained]:
    """Train `count` members for each task. With `resample`, each has a bootstrap sample."""
    training = tasks[0].recipe.training
    assert training.steps and training.check_every
    _check_trainable(tasks[0])
    _check_losses(tasks[0].recipe)
    members = members_of(tasks, count)
    most = int(members.window_size.max())
    if tasks[0].groups is not None:  # Then other splits of these rows can share the program.
        most = -(-most // WINDOW_STEP) * WINDOW_STEP
    program = Descent(most, resample)
    blocks = blocks_of(training.steps, training.check_every)
    ran = program.run(data, members, blocks, runtime)

    def summarise(outcome: Outcome, records: dict, was_active: np.ndarray) -> Trained:
        member, block = np.nonzero(was_active)
        step = np.cumsum(blocks)[block]
        losses = {name: values[member, block] for name, values in records.items()}
        is_kept = step == outcome.best_step[member]
        history = {"member": member, "step": step, **losses, "kept": is_kept}
        return Trained(outcome.weights, history, _failure(outcome.diverged_at))

    return [summarise(*parts) for parts in by_task(ran, len(tasks))]


def _check_trainable(task: Task) -> None:
    """Given members may all be frozen, and so only calibrated."""
    architecture = task.recipe.architecture
    frozen = architecture.survey.frozen
    is_frozen = frozen and frozen == architecture.template.params.likes.keys()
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
    survey = recipe.architecture.survey
    ignore = "To keep it as a record only, wrap it in jax.lax.stop_gradient."
    if survey.refusals:
        raise InputError(f"The network's {survey.refusals[0]}. {ignore}")
    if survey.losses and recipe.method.kind != "members":
        raise InputError(
            f"The network's {few(survey.losses)} has no place in the posterior that "
            f"{type(recipe.method).__name__} works with. Use an ensemble. {ignore}"
        )


def _failure(diverged_at: np.ndarray) -> str | None:
    if not diverged_at.any():
        return None
    named = [f"member {m} by step {diverged_at[m]}" for m in np.flatnonzero(diverged_at)]
    return f"Training diverged: {few(named)}. Try a lower learning_rate."


@dataclasses.dataclass(frozen=True)
class Descent:
    """Each block is a scan of optimiser steps, and then a look at the validation rows."""

    validation_rows: int  # the most that any member has
    resample: bool
    activity = "Training"

    def run(self, data: Any, members: Member, blocks: list[int], runtime: Runtime | None) -> Run:
        recipe = members.replica.recipe
        profile, rows = recipe.architecture.profile, recipe.training.batch_size or 0
        held = 4 * 4 * profile.weights  # the weights, the best ones and two moments, in float32
        if isinstance(
            data, StreamedData
        ):  # Two blocks' rows are held at once.
            held += 2 * (blocks[0] * rows + self.validation_rows) * data.row_bytes
        flops = 6 * rows * (profile.weights + profile.activations)
        working, kept = 4 * rows * profile.activations, 4 * profile.weights
        cost = Cost(held, working, kept, rows, flops, profile.convolves)
        names, has_frozen = members.replica.names(), bool(recipe.architecture.survey.frozen)
        return run(self, data, members, blocks, cost, runtime, names, has_frozen)

    def positions(self, member: Member, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For streaming: the validation rows, and then each step's batch."""
        order, replica = member.order(self.resample), member.replica
        batches = order.batches(steps, replica.recipe.training.batch_size or 0)
        return replica.task, jnp.append(
            order.validation(math.prod(self._validation_shape))[0], batches
        )

    @property
    def _validation_shape(self) -> tuple[int, int]:
        """Chunks, and the rows in each."""
        chunks = math.ceil(self.validation_rows / VALIDATION_CHUNK)
        return chunks, math.ceil(self.validation_rows / max(chunks, 1))

    def start(self, data: DeviceData, member: Member) -> State:
        replica, recipe = member.replica, member.replica.recipe
        weights = recipe.method.init(recipe, replica.key(INIT), replica.start)
        return State(
            weights,
            optimizer=recipe.training.transformation(1.0).init(weights.params),
            first_loss=jnp.float32(0),
            best_loss=jnp.float32(jnp.inf),
            active=jnp.array(True),
            outcome=Outcome(weights, best_step=jnp.int32(0), diverged_at=jnp.int32(0)),
        )

    def advance(
        self, data: DeviceData, member: Member, state: State, steps: jax.Array
    ) -> tuple[State, dict]:
        replica, training = member.replica, member.replica.recipe.training
        assert training.batch_size
        order = member.order(self.resample)
        noise = replica.key(NOISE)

        def step(carry: tuple, inputs: tuple) -> tuple[tuple, jax.Array]:
            (weights, optimizer), (number, rate, positions) = carry, inputs
            offset = math.prod(self._validation_shape) + (number - steps[0]) * len(positions)
            batch = data.take(replica.task, positions, offset)
            return _step(
                replica, weights, optimizer, batch, rate, jax.random.fold_in(noise, number)
            )

        with jax.default_matmul_precision(training.precision):
            rates = jax.vmap(training.rate_at)(steps)
            inputs = steps, rates, order.batches(steps, training.batch_size)
            (weights, optimizer), losses = jax.lax.scan(step, state[:2], inputs)
            record, done = {"training_loss": losses.mean()}, steps[-1] + 1
            score = -done.astype(jnp.float32)  # With no validation rows, later is better.
            if self.validation_rows:
                record["validation_nll"] = self._validate(data, replica, order, weights)
                score = jnp.where(member.window_size > 0, record["validation_nll"], score)
        first_loss = jnp.where(steps[0] == 0, losses[0], state.first_loss)
        state = state._replace(weights=weights, optimizer=optimizer, first_loss=first_loss)
        return _judge(replica, state, losses, score, done), record

    def is_active(self, state: State) -> jax.Array:
        return state.active

    def result(self, state: State) -> Outcome:
        return state.outcome

    def _validate(self, data: DeviceData, replica: Replica, order: Order, weights: Weights) -> Any:
        """The mean negative log-likelihood of the member's validation rows."""
        recipe = replica.recipe

        def log_probs(chunk: tuple) -> jax.Array:
            x, y, errors = data.take(replica.task, *chunk)
            outputs, _ = recipe.method.apply(recipe, weights, x, replica.key(NOISE), "predict")
            return recipe.likelihood.joint_log_prob(recipe.distribution(outputs, errors), y)

        chunks, size = self._validation_shape
        positions, counts = order.validation(chunks * size)
        each = jax.lax.map(
            log_probs, (positions.reshape(chunks, size), size * jnp.arange(chunks))
        ).ravel()
        return -each.mean(where=counts).astype(jnp.float32)


def _step(
    replica: Replica, weights: Weights, optimizer: Any, batch: Batch, rate: Any, key: jax.Array
) -> tuple[tuple, jax.Array]:
    recipe, training = replica.recipe, replica.recipe.training
    network_key, image_key = jax.random.split(key)
    if training.crop or training.flip:
        batch = batch._replace(x=augment(batch.x, image_key, training.crop, training.flip))

    def loss_of(params: Arrays) -> tuple[jax.Array, Arrays]:
        moved = weights._replace(params=params)
        loss, state = recipe.method.loss(replica, moved, batch, network_key)
        return loss + state.pop(OWN_LOSS) if OWN_LOSS in state else loss, state

    (loss, state), gradient = jax.value_and_grad(loss_of, has_aux=True)(weights.params)
    for_line_search = {"value": loss, "grad": gradient, "value_fn": lambda p: loss_of(p)[0]}
    updates, optimizer = training.transformation(rate).update(
        gradient, optimizer, weights.params, **for_line_search
    )
    weights = Weights(optax.apply_updates(weights.params, updates), state)
    return (weights, optimizer), loss.astype(jnp.float32)


def _judge(
    replica: Replica, state: State, losses: jax.Array, score: jax.Array, step: jax.Array
) -> State:
    """Keep the weights if they are the best so far; stop the member if it is stale or diverged."""
    training, outcome = replica.recipe.training, state.outcome
    checksum = losses.sum() + score + optax.tree.sum(state.weights.params)
    blew_up = losses.min() > BLOW_UP * jnp.maximum(1, jnp.abs(state.first_loss))
    diverged = state.active & (~jnp.isfinite(checksum) | blew_up)
    improved = state.active & (score <= state.best_loss)
    outcome = Outcome(
        weights=optax.tree.where(improved, state.weights, outcome.weights),
        best_step=jnp.where(improved, step, outcome.best_step),
        diverged_at=jnp.where(diverged, step, outcome.diverged_at),
    )
    active = state.active & ~diverged
    if training.patience and training.check_every:
        active &= step - outcome.best_step < training.patience * training.check_every
    best_loss = jnp.where(improved, score, state.best_loss)
    return state._replace(best_loss=best_loss, active=active, outcome=outcome)
