"""What a method must provide, and what it may override."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.devices import on_cpu
from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import Batch, DeviceData, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.errors import InputError, NotAssessableError
from uqflax.networks.architecture import Arrays, Mode, Weights
from uqflax.options import Options

MAX_REPLICAS = 100_000
CPU_ROW_PASSES = 2048  # rows × draws evaluated at once; their activations stay in cache


@dataclasses.dataclass(frozen=True, eq=False)
class Draws:
    """What a method made of one task."""

    arrays: dict[str, Any]  # nested dicts of all that `Method.outputs` needs; saved with the model
    history: dict[str, np.ndarray]  # columns of equal length
    failure: str | None = None  # why the draws cannot be used
    unseen: np.ndarray | None = None  # (draws, training rows) True where a draw never saw the row
    # Plain numbers and lists. "weights", if present, names the only weights that are uncertain.
    report: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()  # doubts that the user must hear of


class Method(Options):
    """A way to get from training rows to draws of a network's outputs."""

    # What the draws are, which decides the diagnostics that apply to them:
    # "members" are no posterior draws;
    # "chains" come chain by chain, and `arrays["log_density"]` is (chains, draws a chain), while
    # `report` may give each chain's "step_size" and "divergences", and the "steps" of one;
    # an "approximation" gives independent draws, with (draws,) `arrays["log_q"]`, and
    # `arrays["log_prior"]`, where the outputs are exactly those of weights with these densities.
    kind: ClassVar[Literal["members", "chains", "approximation"]] = "members"
    default_network: ClassVar[Any] = "mlp"  # for tables
    step_factor: ClassVar[int] = 1  # on the default number of training steps
    streams: ClassVar[bool] = True  # False if `fit` needs all the rows on each device

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
        """Fit all tasks at once. Their recipes differ in floats alone."""
        raise NotImplementedError

    def outputs(self, recipe: Recipe, arrays: dict, x: jax.Array, key: jax.Array) -> jax.Array:
        """(rows, *input_shape) -> (draws, rows, outputs). A row never depends on other rows."""

        def one(weights: Weights) -> jax.Array:
            return self.apply(recipe, weights, x, key, "predict")[0]

        return map_draws(one, weights_in(arrays), recipe, len(x))

    @property
    def draw_axes(self) -> dict[str, int]:
        """Options that count exchangeable draws, outermost first. Any subset is a smaller fit."""
        return {}

    def with_passes(self, passes: int) -> Self:
        """This method with another number of random passes at prediction."""
        raise InputError(f"{type(self).__name__} has no passes to set.")

    def network_for(self, network: Any) -> Any:
        """The network that this method makes of the one it is given."""
        return network

    def training_for(self, training: Training) -> Training:
        """The training that this method makes of one whose defaults are resolved."""
        return training

    def check_cost(self, recipe: Recipe, rows: int, tasks: int) -> None:
        """Refuse this many tasks of this many rows if they would be too large or too slow."""

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        """Weights for `recipe.architecture`, drawn from this method's prior."""
        raise NotAssessableError(f"{type(self).__name__} has no prior. Choose a Bayesian method.")

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        """One member's first weights."""
        return recipe.architecture.init(key) if start is None else start

    def apply(
        self, recipe: Recipe, weights: Weights, x: jax.Array, key: jax.Array, mode: Mode
    ) -> tuple[jax.Array, Arrays]:
        """One member's (rows, outputs), and its updated state."""
        is_short = mode == "train" and recipe.training.precision == "bfloat16"
        dtype = jnp.bfloat16 if is_short else None
        return recipe.architecture.apply(weights, x, key, mode, dtype, recipe.dropout)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """What gradient descent lowers on one batch, and the updated state."""
        recipe = replica.recipe
        outputs, state = self.apply(recipe, weights, batch.x, key, "train")
        return recipe.likelihood.loss(recipe.distribution(outputs, batch.errors), batch.y), state


def weights_in(arrays: dict) -> Weights:
    return Weights(arrays["params"], arrays.get("state", {}))


def map_draws(function: Callable, stacked: Any, recipe: Recipe, rows: int) -> jax.Array:
    """Apply a function to each draw, vectorised over as many as suit the device."""
    at_once = 1 if recipe.architecture.profile.convolves else CPU_ROW_PASSES // rows
    if not on_cpu() or at_once >= len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(stacked)
    return jax.lax.map(function, stacked, batch_size=at_once if at_once > 1 else None)
