"""What training gives: a function from inputs to a `Predictive`, and what it was trained on."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, as_matrix, num_rows, take_rows
from uqflax.data.reduction import Reduction
from uqflax.data.scaling import Scaler, row_chunks
from uqflax.data.schema import Schema
from uqflax.data.splits import Split
from uqflax.diagnostics.extrapolation import Territory
from uqflax.engine.feed import fill_missing
from uqflax.engine.hosts import fetch
from uqflax.engine.mesh import (
    AXIS,
    DATA_AXIS,
    Hardware,
    compiler_options,
    mesh_to_hold,
    on_cpu,
    put,
    share,
)
from uqflax.engine.partition import MODEL_AXIS, device_bytes, model_axis_of
from uqflax.engine.task import Recipe
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.censored import Censored
from uqflax.likelihoods.gaussian import Expanded
from uqflax.methods import Draws, Method
from uqflax.methods.method import CPU_ROW_PASSES
from uqflax.model.config import Config
from uqflax.networks import Architecture, Weights
from uqflax.networks.features import features_of
from uqflax.predictive import Outputs, Predictive, from_outputs, in_chunks, padded
from uqflax.predictive.distribution import HELD_VALUES

CPU_VALUES = 1 << 23  # the activations of one draw in a call, on each core
FEATURE_VALUES = 1 << 23  # that are measured at once
SCALE_ROWS = 32  # enough to tell whether most rows are in other units


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    """A method's draws, with the scaling around them. Each `x` is unscaled, as `Dataset.x` is."""

    config: Config  # resolved
    schema: Schema
    recipe: Recipe
    draws: Draws
    x_scaler: Scaler | None  # None if the inputs reach the network untouched
    y_scaler: Scaler
    reduction: Reduction | None = None  # of the scaled targets, if the outputs are for that
    logit_offsets: np.ndarray | None = None  # (classes,)
    cross_fitted: tuple["Predictor", ...] = ()  # one without each of `split.folds`
    hardware: Hardware = dataclasses.field(default_factory=Hardware)

    # What it was trained on.
    split: Split
    row_hashes: np.ndarray  # of all the rows given to `fit`
    territory: Territory
    notes: tuple[str, ...] = ()  # what training had to settle for
    ruled_out: tuple[str, ...] = ()  # flags that those rows would refuse
    devices: str = ""  # that it was trained on, in words; unknown for earlier formats

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, so the copies on them and their axes are left out."""
        whole = self.gathered().replace(hardware=Hardware(memory_gb=self.hardware.memory_gb))
        return {field.name: vars(whole)[field.name] for field in dataclasses.fields(self)}

    def gathered(self) -> Self:
        """Itself with all its draws on this host. If they are sharded, all hosts must call it."""
        if model_axis_of(self.draws.arrays) == 1:
            return self
        return self.replace(draws=dataclasses.replace(self.draws, arrays=fetch(self.draws.arrays)))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def parts(self) -> tuple["Predictor", ...]:
        """Those whose draws it mixes: a stack's candidates, or else itself."""
        return (self,)

    @property
    def weights(self) -> tuple[float, ...]:
        """Of the parts. They add up to 1."""
        return (1.0,)

    @property
    def likelihood(self) -> Likelihood:
        """That of the targets, given the outputs."""
        own: Any = self.recipe.likelihood
        return own if self.reduction is None else Expanded(base=own, reduction=self.reduction)

    @property
    def logged(self) -> np.ndarray | None:
        """(targets,) True where every part models the logarithm, so that y must be positive."""
        by_part = [part.y_scaler.logged for part in self.parts]
        return None if any(each is None for each in by_part) else np.all(np.array(by_part), axis=0)

    @property
    def on_log_scale(self) -> np.ndarray | None:
        """As `logged`, but with the targets of a declared support, which may also be 0."""
        likelihood = self.recipe.likelihood
        return likelihood.logged if isinstance(likelihood, Censored) else self.logged

    def with_passes(self, passes: int) -> Self:
        return self.replace(
            recipe=self.recipe.replace(method=self.recipe.method.with_passes(passes))
        )

    def predict(
        self, x: Inputs, errors: np.ndarray | None = None, key: jax.Array | None = None
    ) -> Predictive:
        """The uncalibrated prediction, computed on all local devices.

        Draws that are too large for one device are sharded over those of all hosts, which must
        then make the same call.
        """
        outputs = self._outputs_in_chunks(x, self.default_key if key is None else key)
        return self._predictive(outputs, errors)

    def predict_rows(self, data: Dataset, rows: np.ndarray) -> Predictive:
        """`predict` for some rows of a data set, with their known errors."""
        return self.predict(data.inputs_of(rows), data.errors_of(rows))

    def predict_and_flag(
        self, x: Inputs, errors: np.ndarray | None = None
    ) -> tuple[Predictive, "Flags"]:
        """`predict` and `flags`, with one pass through the network for both."""
        draws, _, *of_row = self._outputs_of_one_row.shape
        features = self.territory.features
        values = num_rows(x) * (draws * math.prod(of_row) + values_per_row(features))
        if features is None or self._plan.groups or values > HELD_VALUES:
            return self.predict(x, errors), self.flags(x)
        outputs, (features,) = self._run(_both, None, x, self.default_key)
        return self._predictive(self._with_offsets(outputs), errors), self.flags(x, features)

    def flags(self, x: Inputs, features: np.ndarray | None = None) -> "Flags":
        """For a table, by its values, and otherwise by its `features`, which may be given."""
        territory, rows = self.territory, num_rows(x)
        if territory.features is not None:
            chunks = row_chunks(rows, territory.features.shape[1], FEATURE_VALUES)
            found = (
                self.features(take_rows(x, part)) if features is None else features[part]
                for part in chunks
            )
            by_features = np.concatenate(list(map(territory.feature_distance, found)))

        def by_values(part: slice) -> tuple[np.ndarray, np.ndarray]:
            values = self.standardised(take_rows(x, part))
            if territory.features is None:
                distance = territory.distance(values)
            elif self.x_scaler is None:  # Distances between token ids mean nothing.
                distance = by_features[part]
            else:  # A network is blind to some changes, so the pixels count too, for half as much.
                distance = by_features[part] * territory.distance(values) ** 0.5
            return distance, territory.is_outside(values, distance)

        parts = map(by_values, row_chunks(rows, values_per_row(x)))
        return Flags(*map(np.concatenate, zip(*parts, strict=True)))

    def features(self, x: Inputs) -> np.ndarray:
        """(rows, features) what the last layer of the first draw's network reads."""
        first = slice(1) if self._plan.groups else None
        return self._run(_features, first, x, self.default_key)[0]

    def outputs(self, network_inputs: Inputs, key: jax.Array) -> jax.Array:
        """(draws, rows, width) outputs or logits, in pure JAX."""
        return self._with_offsets(_outputs(self.recipe, self.draws.arrays, network_inputs, key))

    @property
    def default_key(self) -> jax.Array:
        return _prediction_key(np.uint32(self.config.seed))

    @property
    def spans_hosts(self) -> bool:
        """Whether all hosts must make each prediction together."""
        return MODEL_AXIS in self._plan.mesh.shape

    def is_extrapolating(self, x: Inputs) -> np.ndarray:
        return self.flags(x).is_extrapolating

    def standardised(self, x: Inputs) -> np.ndarray:
        """(rows, values) the inputs as the territory measures them."""
        return standardised(self.x_scaler, x)

    def scale_notes(self, x: Inputs) -> list[str]:
        """A warning if most of these images or sequences seem to be in other units."""
        if self.territory.least_contrast is None or self.x_scaler is None:
            return []
        sample = x[np.linspace(0, len(x) - 1, min(len(x), SCALE_ROWS)).astype(int)]
        if self.territory.is_off_scale(self.standardised(sample)).mean() < 0.5:
            return []
        # To four digits of each channel's span, since the territory is kept in float32.
        trained = self.x_scaler.undo(self.territory.channel_range())
        trained[np.abs(trained) < 1e-4 * np.ptp(trained, axis=0)] = 0
        values = sample.reshape(-1, sample.shape[-1])
        given = np.array([values.min(axis=0), values.max(axis=0)], float)
        # Channels may each have units of their own, so show the one that has moved the most.
        spans = np.ptp([*given, *trained], axis=0)
        worst = (np.abs(given - trained).sum(axis=0) / np.where(spans > 0, spans, 1)).argmax()
        where = f" in channel {worst}" if len(spans) > 1 else ""
        return [
            f"These inputs range from {given[0, worst]:.4g} to {given[1, worst]:.4g}{where}, but "
            f"the training rows ranged from {trained[0, worst]:.4g} to {trained[1, worst]:.4g}, so "
            "the predictions are extrapolating. Give the inputs on the scale that the fit was "
            "given."
        ]

    def _predictive(self, outputs: Outputs | np.ndarray, errors: np.ndarray | None) -> Predictive:
        schema = self.schema
        return from_outputs(
            self.likelihood,
            outputs,
            self.y_scaler,
            names=schema.targets,
            is_flat=schema.is_flat,
            classes=schema.classes,
            numbered=schema.numbered,
            errors=errors,
        )

    def _outputs_in_chunks(self, x: Inputs, key: jax.Array) -> Outputs:
        draws, _, *of_row = self._outputs_of_one_row.shape

        def compute(rows: slice) -> np.ndarray:
            wanted = take_rows(x, rows)
            if not (groups := self._plan.groups):
                return self._with_offsets(self._run(_outputs, None, wanted, key))
            parts = [self._run(_outputs, group, wanted, key) for group in groups]
            return self._with_offsets(np.concatenate(parts))

        return Outputs.computed((draws, num_rows(x), *of_row), compute)

    def _run(self, function: Callable, group: slice | None, x: Inputs, key: jax.Array) -> Any:
        """A function like `_outputs`, by chunks of rows, for a group of draws or for all."""
        architecture, (mesh, _, most_rows) = self.recipe.architecture, self._plan
        convert = architecture.cast_inputs if self.x_scaler is None else self.x_scaler.to_float32
        places = len(mesh.devices)
        if MODEL_AXIS in mesh.shape:
            key = jax.random.wrap_key_data(share(fetch(jax.random.key_data(key)), mesh))

        def of_chunk(part: slice, size: int) -> Any:
            size = -(-size // places) * places
            chunk = jax.tree.map(lambda a: padded(a, size), convert(take_rows(x, part)))
            return _over_devices(function, mesh)(self._recipe_on_devices, arrays, chunk, key)

        # The caller may be in a float64 scope on the CPU, and the network must not follow it.
        with jax.enable_x64(architecture.needs_x64), jax.default_device(None):
            if group is None:
                arrays = self._draws_on_devices
            else:
                arrays = self._put(take_rows(self.draws.weights._asdict(), group))
            return in_chunks(of_chunk, num_rows(x), places * most_rows, axis=1)

    def _with_offsets(self, outputs: Any) -> Any:
        return outputs if self.logit_offsets is None else outputs + self.logit_offsets

    def _put(self, arrays: dict) -> dict:
        partitioning = self.recipe.architecture.partitioning
        return put(arrays, self._plan.mesh, PartitionSpec(None), partitioning)

    @functools.cached_property
    def _plan(self) -> "Plan":
        architecture, hardware, arrays = self.recipe.architecture, self.hardware, self.draws.arrays
        draws, _, *of_row = self._outputs_of_one_row.shape
        resident = [arrays] * (1 + len(self.split.folds))  # Its folds' draws are as large.
        partitioning, groups = architecture.partitioning, []
        mesh, spare = mesh_to_hold(resident, architecture.frozen, hardware, partitioning)
        if spare < 0 and type(self.recipe.method).outputs is Method.outputs:  # Draws stand alone.
            held = device_bytes(resident, mesh.shape.get(MODEL_AXIS, 1), partitioning, stacked=1)
            size = min(max(1, int(len(resident) * draws * (1 + spare / held))), draws)
            groups, draws = [slice(first, first + size) for first in range(0, draws, size)], size

        limit, activations = hardware.chunk_values(), architecture.profile.activations
        # `map_draws` has a CPU take the draws in turn, so few have activations at any time.
        in_turn = architecture.profile.convolves or CPU_ROW_PASSES * activations <= limit
        at_once = 1 if on_cpu() and in_turn else draws
        rows = limit // (at_once * activations + draws * math.prod(of_row))
        return Plan(mesh, groups, min(rows, hardware.chunk_values(CPU_VALUES) // activations))

    @functools.cached_property
    def _draws_on_devices(self) -> dict:
        return self._put(self.draws.arrays)

    @functools.cached_property
    def _recipe_on_devices(self) -> Recipe:
        mesh, bare = self._plan.mesh, self.recipe.with_frozen({})
        vars(self)["_frozen"] = frozen = Frozen.on(mesh, self.recipe.architecture)
        return share(jax.tree.map(np.float32, bare), mesh).with_frozen(frozen.on_devices)

    @functools.cached_property
    def _outputs_of_one_row(self) -> jax.ShapeDtypeStruct:
        row = self.recipe.architecture.batch_spec(1)
        return _outputs.eval_shape(self.recipe, self.draws.arrays, row, self.default_key)


class Flags(NamedTuple):
    """How far some inputs are from the training rows. Each is (rows,)."""

    distance: np.ndarray  # above 1 is extrapolating
    is_extrapolating: np.ndarray  # by that distance or by another test


class Plan(NamedTuple):
    """How a prediction keeps within the memory of the devices."""

    mesh: Mesh
    groups: list[slice]  # of draws that take turns on the devices; none if all stay there
    rows: int  # the most in one call, for each place on the mesh's first axis


@dataclasses.dataclass(eq=False)
class Frozen:
    """Frozen weights on a mesh. The predictors of a fit or a study share one copy."""

    on_host: dict[str, np.ndarray]  # kept, so that no other arrays get their ids
    on_devices: dict[str, jax.Array]
    copies: ClassVar[weakref.WeakValueDictionary] = weakref.WeakValueDictionary()

    @classmethod
    def on(cls, mesh: Mesh, architecture: Architecture) -> Self:
        arrays = architecture.frozen
        key = mesh, *map(id, arrays.values())
        copy = cls.copies.get(key) or cls(arrays, share(arrays, mesh, architecture.partitioning))
        return cls.copies.setdefault(key, copy)


def standardised(x_scaler: Scaler | None, x: Inputs) -> np.ndarray:
    """(rows, values) as a territory measures them."""
    if x_scaler is None:
        return as_matrix(x).astype(np.float32)
    return as_matrix(np.nan_to_num(x_scaler.for_distances(x)))


def values_per_row(x: Inputs) -> int:
    return sum(array[:1].size for array in jax.tree.leaves(x))


def _filled(x: Inputs) -> Inputs:
    return jax.tree.map(lambda a: fill_missing(a) if a.dtype == np.float32 else a, x)


@jax.jit
def _outputs(recipe: Recipe, arrays: dict, x: Inputs, key: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        outputs = recipe.method.outputs(recipe, arrays, _filled(x), key)
        return recipe.likelihood.for_prediction(outputs, recipe.targets)


@jax.jit
def _features(recipe: Recipe, arrays: dict, x: Inputs, key: jax.Array) -> jax.Array:
    """(1, rows, features), to have its rows where `_outputs` does."""

    def network(x: Inputs) -> jax.Array:
        if not type(recipe.method).outputs.__module__.startswith("uqflax."):
            # Its draws need not be weights.
            return recipe.method.outputs(recipe, arrays, x, key)[0]
        weights = take_rows(Weights.from_arrays(arrays), 0)
        return recipe.method.apply(recipe, weights, x, key, "predict")[0]

    with jax.default_matmul_precision("highest"):
        return features_of(network, _filled(x))[None]


def _both(*arguments: Any) -> tuple[jax.Array, jax.Array]:
    """In one program, where the compiler merges what they share, such as a frozen trunk."""
    return _outputs(*arguments), _features(*arguments)


@jax.jit
def _prediction_key(seed: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), np.uint32(2**32 - 1))  # no task's stream


@functools.cache
def _over_devices(function: Callable, mesh: Mesh) -> Callable:
    """A function like `_outputs`, with the rows split along the mesh's first axis."""
    replicated = PartitionSpec()
    if MODEL_AXIS in mesh.shape:
        # The compiler follows the weights, and every host gets the result.
        whole = NamedSharding(mesh, replicated)
        jitted = jax.jit(function, out_shardings=whole, compiler_options=compiler_options())
        rows = PartitionSpec(DATA_AXIS)
        return lambda recipe, arrays, x, key: jitted(recipe, arrays, put(x, mesh, rows), key)
    by_rows = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(replicated, replicated, PartitionSpec(AXIS), replicated),
        out_specs=PartitionSpec(None, AXIS),
        check_vma=False,
    )
    return jax.jit(by_rows, compiler_options=compiler_options())
