"""The base class of methods, and the function that runs any of them on a batch of tasks."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.data.scaling import Scaler
from uqflax.engine.callbacks import progress_bar
from uqflax.engine.feed import DeviceData, data_for
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import on_cpu
from uqflax.engine.sgd import lower_training, train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.errors import InputError, NotAssessableError
from uqflax.factories import Factory
from uqflax.methods.caching import on_features
from uqflax.methods.member import Member
from uqflax.networks.architecture import Arrays, Mode, Weights
from uqflax.networks.network import Network
from uqflax.networks.trunk import Pass, hoist_shared
from uqflax.options import Options
from uqflax.tables.memory import available_cores

MAX_REPLICAS = 100_000
MOST_COMPILERS = 4  # at once, since each takes a few hundred MB
MOST_AHEAD_BYTES = 1 << 24  # of inputs; larger ones train for far longer than they compile
CPU_ROW_PASSES = 2048  # rows × draws evaluated at once; their activations stay in cache


def fit_tasks(x: Inputs, tasks: Sequence[Task], runtime: Runtime | None = None) -> list[Draws]:
    """Run each task's method on its rows of `x`. Tasks that can share a program do."""
    batches: dict[Hashable, list[Task]] = {}
    for task in tasks:
        program = jax.tree.structure((task.recipe, task.start)), task.recipe.training.steps
        frozen = tuple(map(id, task.recipe.architecture.frozen.values()))
        scaler = task.x_scaler or Scaler(0, 1)  # A batch has one copy of x, which is already bent.
        inputs = scaler.whitening is None, scaler.bends is None or scaler.bends.tobytes()
        batches.setdefault((program, frozen, inputs), []).append(task)
    fitted: dict[Task, Draws] = {}
    runtime = runtime or Runtime()
    ahead = _compiling_ahead(x, list(batches.values()), runtime)
    with ahead as compilations, progress_bar(runtime.progress) as report:
        runtime = dataclasses.replace(runtime, report_progress=report)
        for batch, compilation in zip(batches.values(), compilations, strict=True):
            futures.wait(compilation)  # One that has failed fails again, in its own place.
            cached = on_features(x, batch, runtime)
            data, given = cached or (data_for(x, batch, runtime.hardware), batch)
            draws = batch[0].recipe.method.fit(data, given, runtime)
            fitted.update(zip(batch, draws, strict=True))
    return [fitted[task] for task in tasks]


@contextlib.contextmanager
def _compiling_ahead(
    x: Inputs, batches: Sequence[Sequence[Task]], runtime: Runtime
) -> Iterator[list[list[futures.Future]]]:
    """By batch, compilations that go on side by side, and while the earlier batches train.

    XLA releases the GIL. Tracing stays on this thread, where users' code expects to run.
    """
    threads = min(available_cores(), MOST_COMPILERS, len(batches))
    is_small = sum(array.nbytes for array in jax.tree.leaves(x)) <= MOST_AHEAD_BYTES
    # Hosts tune GPU programs together, so they must compile in one order.
    is_useful = threads > 1 and is_small and jax.process_count() == 1
    pool = futures.ThreadPoolExecutor(threads)

    def begin(batch: Sequence[Task]) -> list[futures.Future]:
        method, frozen = batch[0].recipe.method, batch[0].recipe.architecture.frozen
        if not is_useful or type(method).fit is not Method.fit or frozen:
            return []
        data, members = data_for(x, batch, runtime.hardware), getattr(method, "members", 1)
        return [pool.submit(each.compile) for each in lower_training(data, batch, members, runtime)]

    try:
        yield list(map(begin, batches))
    finally:
        pool.shutdown(cancel_futures=True)


class Method(Options):
    """A way to get from training rows to draws of a network's outputs.

    A subclass declares its options with `option`, and overrides what it changes. `fit` runs on the
    host; `init`, `apply`, `loss`, `outputs` and `draw_prior` are compiled, and must be pure JAX.

    Attributes:
        kind: What the draws are, which decides the diagnostics that apply to them.
            "members" are no posterior draws. "chains" come chain by chain, with (chains, draws a
            chain) `arrays["log_density"]`; `report` may give each chain's "step_size" and
            "divergences", and the "steps" of one. An "approximation" gives independent draws, with
            (draws,) `arrays["log_q"]` and `arrays["log_prior"]` if the outputs are exactly those
            of weights with these densities.
        default_network: For tables, if the user names none.
        step_factor: Multiplies the default number of training steps.
        weight_factor: How many values it trains for each of the network's weights.
        streams: False if `fit` reads rows other than through `train` or `scan_batches`, and so
            needs all of them on each device.
        shards: Whether `fit` can take its members' weights as sharded `jax.Array`s, as `train`
            then gives those that are too large for one device.
        resample: Whether each member's batches come from its own bootstrap sample.
    """

    kind: ClassVar[Literal["members", "chains", "approximation"]] = "members"
    default_network: ClassVar[Network | str] = "mlp"
    step_factor: ClassVar[int] = 1
    weight_factor: ClassVar[int] = 1
    streams: ClassVar[bool] = True
    shards: ClassVar[bool] = False
    resample: ClassVar[bool] = False

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        """One member's first weights. `start` holds those that the user gave it, if any."""
        if start is not None and recipe.architecture.is_whole(start):
            return start
        drawn = recipe.architecture.init(key)
        if start is None:
            return drawn
        return Weights(drawn.params | start.params, drawn.state | start.state)

    def apply(
        self, recipe: Recipe, weights: Weights, x: Inputs, key: jax.Array, mode: Mode
    ) -> tuple[jax.Array, Arrays]:
        """One member's (rows, width) outputs, and its updated state.

        `mode` is "train", "predict", or "dropout" for prediction with dropout on.
        """
        dtype = _training_dtype(recipe) if mode == "train" else None
        return recipe.architecture.apply(weights, x, key, mode, dtype, recipe.dropout)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """The scalar that gradient descent lowers, a mean over the batch, and the updated state."""
        recipe = replica.recipe
        outputs, state = self.apply(recipe, weights, batch.x, key, "train")
        return recipe.likelihood.mean_loss(outputs, recipe.targets, batch.y, batch.errors), state

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        """The draws of each task: by default `members` trained networks, if that is an option.

        The tasks' recipes differ in floats alone. `self` is the first one's method, so read a float
        option from `task.recipe.method`.
        """
        return train(data, tasks, getattr(self, "members", 1), runtime)

    def outputs(self, recipe: Recipe, arrays: dict, x: Inputs, key: jax.Array) -> jax.Array:
        """`Draws.arrays` and a batch of inputs -> (draws, rows, width) outputs.

        A row's outputs must not depend on the other rows.
        """

        def predict(weights: Weights) -> jax.Array:
            return self.apply(recipe, weights, x, key, "predict")[0]

        return map_draws(predict, Weights.from_arrays(arrays), recipe, num_rows(x))

    def modules(self, recipe: Recipe, stacked: Weights, key: jax.Array) -> list[nnx.Module]:
        """For callbacks, a module with the outputs of each of some (members, ...) weights."""
        architecture = getattr(recipe.architecture, "whole", recipe.architecture)
        paths = architecture.shapes
        own = Weights(*({p: a for p, a in part.items() if p in paths} for part in stacked))
        networks = architecture.modules(own, key, recipe.dropout)
        if self._is_its_network:
            return networks
        recipe = recipe.replace(architecture=architecture)
        return [Member(net, recipe, take_rows(stacked, n), key) for n, net in enumerate(networks)]

    @property
    def _is_its_network(self) -> bool:
        return type(self).apply is Method.apply

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        """Weights for `recipe.architecture`, drawn from this method's prior."""
        raise NotAssessableError(f"{type(self).__name__} has no prior. Choose a Bayesian method.")

    @property
    def draw_axes(self) -> dict[str, int]:
        """Options that count exchangeable draws, outermost first. Any subset is a smaller fit."""
        return {}

    def with_passes(self, passes: int) -> Self:
        """This method with another number of random passes at prediction."""
        raise InputError(f"{type(self).__name__} has no passes to set.")

    def network_for(self, network: Network | Factory) -> Network | Factory:
        """The network that this method makes of the one it is given."""
        return network

    def training_for(self, training: Training) -> Training:
        """The training that this method makes of a resolved one, which may be its own result."""
        return training

    def feature_passes(self, recipe: Recipe) -> tuple[Pass, ...]:
        """Each mode and dtype with which `fit` calls `recipe.architecture.apply`.

        Its batches may then hold a frozen trunk's features in place of the inputs. A method of
        your own has none unless it overrides this, since it might read or change the inputs.
        """
        if not type(self).__module__.startswith("uqflax."):
            return ()
        widened: tuple[Pass, ...] = () if self.kind == "members" else (("predict", jnp.float32),)
        return ("train", _training_dtype(recipe)), ("predict", None), *widened

    def check_cost(self, recipe: Recipe, rows: int, tasks: int) -> None:
        """Refuse this many tasks of this many rows if they would be too large or too slow."""


def _training_dtype(recipe: Recipe) -> Any:
    return jnp.bfloat16 if recipe.training.precision == "bfloat16" else None


def map_draws(function: Callable, stacked: Any, recipe: Recipe, rows: int) -> jax.Array:
    """`jax.vmap(function)(stacked)` over draws, in groups that suit the device and these rows.

    What `function` computes from frozen weights and the batch alone is computed once.
    """
    at_once = 1 if recipe.architecture.profile.convolves else CPU_ROW_PASSES // rows
    if not on_cpu() or at_once >= len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(stacked)
    function = hoist_shared(function, stacked) if recipe.architecture.frozen else function
    return jax.lax.map(function, stacked, batch_size=at_once if at_once > 1 else None)
