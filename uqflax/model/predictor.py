"""From unscaled inputs to a `Predictive`, on all local devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from uqflax.data.scaling import Scaler
from uqflax.data.schema import Schema
from uqflax.engine.devices import AXIS, compiler_options, on_cpu, share
from uqflax.engine.tasks import Recipe, fill_missing
from uqflax.errors import InputError
from uqflax.likelihoods import Categorical
from uqflax.predictive import ClassPredictive, RegressionPredictive
from uqflax.predictive.chunks import Outputs, in_chunks, padded
from uqflax.predictive.mixture import Units

# The most activations that one call may hold on each device.
CPU_VALUES, ACCELERATOR_VALUES = 1 << 23, 1 << 28


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A method's draws, with the scaling around them."""

    schema: Schema
    recipe: Recipe
    arrays: dict[str, Any]  # the method's
    x_scaler: Scaler
    units: Units
    is_flat: bool
    seed: int
    temperature: Any = 1.0
    cdf_map: np.ndarray | None = None
    logit_offsets: np.ndarray | None = None  # (classes,) see `allowing_for`

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, so the copies on them are left out."""
        return {field.name: vars(self)[field.name] for field in dataclasses.fields(self)}

    def allowing_for(self, trained: np.ndarray, withheld: np.ndarray) -> "Predictor":
        """This predictor for the data's own mix of classes, by Bayes' rule.

        The arguments are the class indices of the training rows, and of rows that were taken
        from them for their class.
        """
        if not len(withheld):
            return self
        kept, taken = (
            np.bincount(y.ravel().astype(int), minlength=self.recipe.targets)
            for y in (trained, withheld)
        )
        offsets = np.log1p(taken / np.maximum(kept, 1), dtype=np.float32)
        return dataclasses.replace(self, logit_offsets=offsets)

    def outputs(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """Standardised (rows, *input_shape) -> (draws, rows, width) or logits, in pure JAX."""
        return self._offset(_outputs(self.recipe, self.arrays, x, key))

    @property
    def default_key(self) -> jax.Array:
        return _prediction_key(np.uint32(self.seed))

    def predict(self, x: np.ndarray, errors: Any = None, key: Any = None) -> Any:
        """The `Predictive` for an `x` that is unscaled, as `Dataset.x` is."""
        outputs = self._outputs(x, self.default_key if key is None else key)
        if self.schema.classes is not None:
            if errors is not None:
                raise InputError("Classes have no measurement errors. Leave out errors.")
            return ClassPredictive(
                outputs=outputs,
                temperature=self.temperature,
                classes=self.schema.classes,
                numbered=self.schema.numbered,
            )
        p = RegressionPredictive(
            outputs=outputs,
            temperature=self.temperature,
            likelihood=self.recipe.likelihood,
            units=self.units,
            is_flat=self.is_flat,
            names=self.schema.targets,
            cdf_map=self.cdf_map,
        )
        return p if errors is None else p.with_errors(errors)

    def calibrated(self, p: Any) -> Any:
        """A prediction that these draws have already made, with this recalibration."""
        p = p.tempered(self.temperature)
        return p if self.cdf_map is None else p.mapped(self.cdf_map)

    def uncalibrated(self) -> "Predictor":
        return dataclasses.replace(self, temperature=1.0, cdf_map=None)

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """(rows, values) flat inputs on the standard scale, even those that the network ignores."""
        return np.nan_to_num(self.x_scaler.for_distances(x)).reshape(len(x), -1)

    def with_passes(self, passes: int) -> "Predictor":
        recipe = self.recipe.replace(method=self.recipe.method.with_passes(passes))
        return dataclasses.replace(self, recipe=recipe)

    def _outputs(self, x: np.ndarray, key: jax.Array) -> Outputs:
        mesh = _local_mesh()
        draws, _, width = self._one_row.shape
        budget = CPU_VALUES if on_cpu() else ACCELERATOR_VALUES // draws
        most = mesh.size * budget // self.recipe.architecture.profile.activations
        standard = self.x_scaler.to_float32(x)

        def read(rows: slice) -> np.ndarray:
            def one_chunk(part: slice, size: int) -> jax.Array:
                chunk = padded(standard[rows][part], -(-size // mesh.size) * mesh.size)
                return _over_devices(mesh)(*self._on_devices, chunk, key)

            # A reader may be in a float64 scope on the CPU, and the network must not follow it.
            with jax.enable_x64(self.recipe.architecture.needs_x64), jax.default_device(None):
                return self._offset(in_chunks(one_chunk, len(standard[rows]), most, axis=1))

        return Outputs.computed((draws, len(x), width), read)

    def _offset(self, outputs: Any) -> Any:
        return outputs if self.logit_offsets is None else outputs + self.logit_offsets

    @functools.cached_property
    def _on_devices(self) -> tuple:
        return share((jax.tree.map(np.float32, self.recipe), self.arrays), _local_mesh())

    @functools.cached_property
    def _one_row(self) -> jax.ShapeDtypeStruct:
        row = jax.ShapeDtypeStruct((1, *self.recipe.architecture.input_shape), np.float32)
        return _outputs.eval_shape(self.recipe, self.arrays, row, self.default_key)


@jax.jit
def _outputs(recipe: Recipe, arrays: dict, x: jax.Array, key: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        outputs = recipe.method.outputs(recipe, arrays, fill_missing(x), key)
        if isinstance(recipe.likelihood, Categorical):
            return recipe.likelihood.logits(outputs, recipe.targets)
        return outputs


@jax.jit
def _prediction_key(seed: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), np.uint32(2**32 - 1))  # no task's stream


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))


@functools.cache
def _over_devices(mesh: Mesh) -> Callable:
    whole = PartitionSpec()
    by_rows = jax.shard_map(
        _outputs,
        mesh=mesh,
        in_specs=(whole, whole, PartitionSpec(AXIS), whole),
        out_specs=PartitionSpec(None, AXIS),
        check_vma=False,
    )
    return jax.jit(by_rows, compiler_options=compiler_options())
