"""A fitted model as a pure JAX function in physical units."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.calibration import Recalibration
from uqflax.data.inputs import Inputs
from uqflax.data.scaling import Scaler
from uqflax.errors import InputError
from uqflax.model.predictor import Predictor
from uqflax.predictive import Part, summarise

RESOLUTION = 1e-4  # of a column's sd, which float32 must tell apart


def as_function(predictor: Predictor, recalibration: Recalibration) -> Callable[[Inputs], Any]:
    """See `Model.as_function`."""
    if recalibration.cdf_map is not None:
        raise InputError("A CDF map has no moments in closed form. Recalibrate by temperature.")
    schema, key = predictor.schema, predictor.default_key
    for each in predictor.parts:
        _check_resolution(each)

    def part_for(own: Predictor, rows: Inputs) -> Part:
        _check_resolution(own)  # The float64 mode may have ended since.
        x_scaler, y_scaler = _copied((own.x_scaler, own.y_scaler))
        inputs = rows
        if x_scaler is not None:
            inputs = x_scaler.apply(schema.expand(rows, jnp) if schema.is_table else rows)
        inputs = jax.tree.map(lambda a, spec: a.astype(spec.dtype), inputs, schema.input_spec)
        return Part(own.recipe.likelihood, own.outputs(inputs, key).astype(float), y_scaler)

    @jax.jit
    def function(x: Inputs) -> Any:
        batch, rows = _as_rows(predictor, x)
        parts, weights = [part_for(own, rows) for own in predictor.parts], predictor.weights
        with jax.default_matmul_precision("highest"):
            temperature = _copied(recalibration.temperature)
            result = summarise(parts, np.array(weights), temperature, schema.is_flat)
        # Where `predict` would raise an error, a compiled function can only answer NaN.
        is_known = _are_known(predictor, rows)
        return jax.tree.map(
            lambda a: jnp.where(is_known, a.T, jnp.nan).T.reshape(*batch, *a.shape[1:]), result
        )

    return function


def _as_rows(predictor: Predictor, x: Inputs) -> tuple[tuple[int, ...], Inputs]:
    """The leading axes of `x`, and `x` with those as one axis of rows."""
    schema, spec = predictor.schema, predictor.schema.input_spec
    if schema.is_table:
        spec = jax.ShapeDtypeStruct((len(schema.features),), np.float32)
    if isinstance(spec, dict) and len({jax.tree.structure(x), jax.tree.structure(spec)}) > 1:
        raise InputError(f"x must be a dict of arrays like {jax.tree.map(np.shape, spec)}.")
    if not isinstance(spec, dict) and (isinstance(x, dict) or hasattr(x, "_fields")):
        raise InputError("x must be an array, with features in the order of schema.features.")
    batches = set()

    def flatten(path: Any, like: jax.ShapeDtypeStruct, given: Any) -> jax.Array:
        name, is_float = f"x{jax.tree_util.keystr(path)}", jnp.issubdtype(like.dtype, jnp.floating)
        array = jnp.asarray(given, float if is_float else None)
        if not is_float and jnp.issubdtype(array.dtype, jnp.floating):
            raise InputError(f"{name} holds floats, but the network takes {like.dtype}.")
        batches.add(batch := array.shape[: max(array.ndim - like.ndim, 0)])
        if array.shape[len(batch) :] != like.shape:
            raise InputError(f"{name} has shape {array.shape}, but it must end in {like.shape}.")
        return array.reshape(math.prod(batch), *like.shape)

    rows = jax.tree.map_with_path(flatten, spec, x)
    if len(batches) > 1:
        raise InputError(f"The arrays of x must have the same leading axes, not {sorted(batches)}.")
    return batches.pop(), rows


def _copied(constants: Any) -> Any:
    """JAX remembers the float32 form of a traced constant, even for later float64 calls."""
    return jax.tree.map(np.copy, constants)


def _are_known(predictor: Predictor, rows: Inputs) -> jax.Array:
    """(rows,) False where a category's index is out of range, or a gap is one the fit never saw."""
    if not predictor.schema.is_table:
        by_array = [jnp.isfinite(a).reshape(len(a), -1).all(axis=-1) for a in jax.tree.leaves(rows)]
        return jnp.all(jnp.stack(by_array), axis=0)
    features = predictor.schema.features
    counts = np.array([len(feature.categories or ()) for feature in features])
    is_index = (rows == jnp.round(rows)) & (rows >= 0) & (rows < counts)
    is_value = jnp.where(counts > 0, is_index, jnp.isfinite(rows))
    return (is_value | (jnp.isnan(rows) & np.array([f.has_missing for f in features]))).all(axis=-1)


def _check_resolution(predictor: Predictor) -> None:
    if jax.config.read("jax_enable_x64"):
        return
    schema, scalers = predictor.schema, [(predictor.schema.targets, _sizes(predictor))]
    if predictor.x_scaler is not None:
        scalers.insert(0, (schema.column_names, predictor.x_scaler))
    for names, (shift, scale, *_) in scalers:
        is_coarse = np.abs(shift) * np.finfo(np.float32).eps > RESOLUTION * scale
        # Covariances are squares, so scales must stay within the root of float32's range.
        is_extreme = np.isfinite(scale) & ((scale > 1e17) | (scale < 1e-17))
        if (unresolved := is_coarse | is_extreme).any():
            i = unresolved.argmax()
            raise InputError(
                f"float32 cannot resolve {names[i]!r} (mean {shift[i]:.10g}, sd {scale[i]:.3g}). "
                'Call jax.config.update("jax_enable_x64", True), or shift and rescale it and refit.'
            )


def _sizes(predictor: Predictor) -> Scaler:
    """A typical value of each target, and its spread there, in its own units."""
    shift, scale, _, logged, *_ = predictor.y_scaler
    if logged is None:
        return Scaler(shift, scale)
    median = np.exp(np.where(logged, shift, 0))
    return Scaler(np.where(logged, median, shift), median * scale)
