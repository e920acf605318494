"""A fitted model as a pure JAX function in physical units."""

import dataclasses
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
from uqflax.likelihoods.censored import Censored
from uqflax.model.predictor import Predictor
from uqflax.predictive import CurvePrediction, Part, Prediction, summarise
from uqflax.predictive.joint import calibrated
from uqflax.predictive.part import merged

NO_MOMENTS = "A CDF map has no moments in closed form. Recalibrate by temperature."
RESOLUTION = 1e-4  # of a column's sd, which float32 must tell apart
FLOAT32 = np.finfo(np.float32)
LARGEST = 1e37  # of a column's typical values, which leaves float32 room for the others
PLAIN_BITS = 30  # Within this power of 2 of 1, float32 holds a variance and its slopes.


def as_function(predictor: Predictor, recalibration: Recalibration) -> Callable[[Inputs], Any]:
    """See `Model.as_function`."""
    if recalibration.cdf_map is not None:
        raise InputError(NO_MOMENTS)
    for each in predictor.parts:
        _check_resolution(each)
    units = _working_units(predictor)
    is_rescaled = (units != 1).any()
    joint, noise_weight = recalibration.joint, recalibration.noise_weight
    if joint is not None and joint.profile is not None:
        logged = False if predictor.logged is None else predictor.logged
        joint = joint._replace(profile=joint.profile / np.where(logged, 1, units))

    @jax.jit
    def function(x: Inputs) -> Any:
        batch, rows = _as_rows(predictor, x)
        parts, weights = parts_for(predictor, rows), np.array(predictor.weights)
        parts = [_divided(part, units) for part in parts] if is_rescaled else parts
        with jax.default_matmul_precision("highest"):
            temperature, *rest = _copied((recalibration.temperature, joint, noise_weight))
            result = summarise(parts, weights, temperature, predictor.schema.is_flat, *rest)
        result = _multiplied(result, _copied(units)) if is_rescaled else result
        # Where `predict` would raise an error, a compiled function can only answer NaN.
        is_known = _are_known(predictor, rows)
        result = jax.tree.map(
            lambda a: jnp.where(is_known, a.T, jnp.nan).T.reshape((*batch, *a.shape[1:])), result
        )
        if joint is None or result.covariance is not None:
            return result
        return CurvePrediction._make([*result[:4], _copied(joint._replace(profile=None))])

    return function


def mixture_function(predictor: Predictor, recalibration: Recalibration) -> Callable:
    """From a table's (rows, features) codes to their calibrated mixture, in JAX's 64-bit mode."""
    if recalibration.cdf_map is not None:
        raise InputError(NO_MOMENTS)

    def function(codes: jax.Array) -> Any:
        parts, weights = merged(parts_for(predictor, codes), predictor.weights, jnp.concatenate)
        temperature, joint = _copied((recalibration.temperature, recalibration.joint))
        return calibrated(parts, np.array(weights), temperature, None, joint)

    return function


def parts_for(predictor: Predictor, rows: Inputs) -> list[Part]:
    """The uncalibrated parts of the prediction for (rows, ...) inputs in physical units."""
    schema, key = predictor.schema, predictor.default_key

    def part_for(own: Predictor) -> Part:
        _check_resolution(own)  # The float64 mode may have ended since the function was made.
        x_scaler, y_scaler, reduction = _copied((own.x_scaler, own.y_scaler, own.reduction))
        inputs, architecture = rows, own.recipe.architecture
        if x_scaler is not None:
            inputs = x_scaler.apply(schema.expand(rows, jnp) if schema.is_table else rows)
        inputs = jax.tree.map(
            lambda a, spec: a.astype(spec.dtype), inputs, architecture.batch_spec(1)
        )
        # As in `predict`. In the 64-bit mode, dropout would draw other masks.
        with jax.enable_x64(architecture.needs_x64):
            outputs = own.outputs(inputs, key)
        return Part(own.replace(reduction=reduction).likelihood, outputs.astype(float), y_scaler)

    return list(map(part_for, predictor.parts))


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
    schema, x_scaler = predictor.schema, predictor.x_scaler
    most = np.where(_can_be_divided(predictor), LARGEST, 1e17)  # Otherwise squares must fit too.
    shift, scale, *_ = _sizes(predictor)
    columns: list[tuple] = [(schema.targets, shift, scale, most)]
    if x_scaler is not None:
        bends = [] if x_scaler.bends is None else [x_scaler.bends]
        columns[:0] = [(schema.column_names, *each[:2], LARGEST) for each in (*bends, x_scaler)]
    for names, shift, scale, most in columns:
        is_coarse = np.maximum(np.abs(shift) * FLOAT32.eps, FLOAT32.tiny) > RESOLUTION * scale
        is_extreme = np.isfinite(scale) & ((np.abs(shift) + scale > most) | (scale < 1 / most))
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


def _working_units(predictor: Predictor) -> np.ndarray:
    """(targets,) a power of 2 near the sd of each target that is huge or tiny, and else 1."""
    bits = np.round(np.log2(_sizes(predictor).scale))
    is_divisible = np.all([_can_be_divided(part) for part in predictor.parts], axis=0)
    return np.exp2(np.where(is_divisible & np.isfinite(bits) & (abs(bits) > PLAIN_BITS), bits, 0))


def _can_be_divided(predictor: Predictor) -> np.ndarray:
    """(targets,) False for whole numbers, and for bounds other than 0 that are not ours to move."""
    likelihood, targets = predictor.recipe.likelihood, len(predictor.schema.targets)
    supports, is_ours = likelihood.support.by_target(targets), isinstance(likelihood, Censored)
    return np.array([not s.discrete and (is_ours or not any(s.bounds)) for s in supports])


def _divided(part: Part, units: np.ndarray) -> Part:
    """The part for y / units."""
    likelihood, scaler, logged = part.likelihood, part.y_scaler, part.is_logged
    if isinstance(likelihood, Censored):
        supports = (
            dataclasses.replace(
                s, low=s.low / unit, high=s.high / unit, atoms=tuple(a / unit for a in s.atoms)
            )
            for s, unit in zip(likelihood.supports, units.tolist(), strict=True)
        )
        likelihood = likelihood.replace(supports=tuple(supports))
    shift = np.where(logged, scaler.shift - np.log(units), scaler.shift / units)
    scale = np.where(logged, scaler.scale, scaler.scale / units)
    return part._replace(likelihood=likelihood, y_scaler=scaler._replace(shift=shift, scale=scale))


def _multiplied(p: Any, units: np.ndarray) -> Prediction:
    """Back in y's units. A spread beyond the floats is NaN, as 0 or infinity might be believed."""

    def held(before: jax.Array, after: jax.Array) -> jax.Array:
        is_held = jnp.isfinite(after) & (jnp.abs(after) >= jnp.finfo(after.dtype).tiny)
        return jnp.where(is_held | (before == 0), after, jnp.nan)

    covariance = p.covariance
    if covariance is not None:  # The barrier keeps the compiler from squaring the units first.
        covariance = jax.lax.optimization_barrier(covariance * units[:, None]) * units
        covariance = held(p.covariance, covariance)
    units = units.squeeze()
    sds = jax.tree.map(lambda sd: held(sd, sd * units), p._replace(mean=None, covariance=None))
    return sds._replace(mean=p.mean * units, covariance=covariance)
