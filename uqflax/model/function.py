"""A fitted model as a pure JAX function in physical units."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.scaling import Scaler
from uqflax.errors import InputError
from uqflax.model.predictor import Predictor
from uqflax.predictive.classes import ClassMixture, ClassSummary
from uqflax.predictive.mixture import Mixture

RESOLUTION = 1e-4  # of a column's sd, which float32 must tell apart


class Prediction(NamedTuple):
    """As the `Predictive`'s properties of the same names."""

    mean: jax.Array
    std: jax.Array
    epistemic_std: jax.Array | None  # None for a single member
    aleatoric_std: jax.Array
    covariance: jax.Array  # (..., targets, targets)


def as_function(predictor: Predictor) -> Callable[[Any], Prediction | ClassSummary]:
    """See `Model.as_function`."""
    if predictor.cdf_map is not None:
        raise InputError("A CDF map has no moments in closed form. Recalibrate by temperature.")
    schema = predictor.schema
    row_shape = schema.shape or (len(schema.features),)
    key = predictor.default_key
    _check_resolution(predictor)

    @jax.jit
    def function(x: Any) -> Prediction | ClassSummary:
        _check_resolution(predictor)  # The float64 mode may have ended since.
        if isinstance(x, dict) or hasattr(x, "_fields"):
            raise InputError("x must be an array, with features in the order of schema.features.")
        x = jnp.asarray(x, float)
        batch = x.shape[: -len(row_shape)]
        if x.shape[len(batch) :] != row_shape:
            raise InputError(f"x has shape {x.shape}, but it must end in {row_shape}.")
        rows = x.reshape(math.prod(batch), *row_shape)
        standard = _copied(predictor.x_scaler).apply(
            rows if schema.shape else schema.expand(rows, jnp)
        )
        outputs = predictor.outputs(standard.astype(jnp.float32), key).astype(float)
        with jax.default_matmul_precision("highest"):
            result = _summarise(predictor, outputs)
        # Where `predict` would raise an error, a compiled function can only answer NaN.
        is_known = _are_known(predictor, rows)
        return jax.tree.map(
            lambda a: jnp.where(is_known, a.T, jnp.nan).T.reshape(*batch, *a.shape[1:]), result
        )

    return function


def _summarise(predictor: Predictor, outputs: jax.Array) -> Prediction | ClassSummary:
    is_single = len(outputs) == 1
    units, temperature = _copied((predictor.units, predictor.temperature))
    if predictor.schema.classes is not None:
        summary = ClassMixture(outputs, temperature).summary()
        return summary._replace(mutual_information=None) if is_single else summary
    mixture = Mixture(predictor.recipe.likelihood, outputs, units, temperature)
    moments = (m[:, 0] if predictor.is_flat else m for m in mixture.moments())
    prediction = Prediction(*moments, covariance=mixture.covariance())  # type: ignore[misc]
    return prediction._replace(epistemic_std=None) if is_single else prediction


def _copied(constants: Any) -> Any:
    """JAX remembers the float32 form of a traced constant, even for later float64 calls."""
    return jax.tree.map(np.copy, constants)


def _are_known(predictor: Predictor, rows: jax.Array) -> jax.Array:
    """(rows,) False where a category's index is out of range, or a gap is one the fit never saw."""
    if predictor.schema.shape:
        return jnp.isfinite(rows).reshape(len(rows), -1).all(axis=-1)
    features = predictor.schema.features
    counts = np.array([len(feature.categories or ()) for feature in features])
    is_index = (rows == jnp.round(rows)) & (rows >= 0) & (rows < counts)
    is_value = jnp.where(counts > 0, is_index, jnp.isfinite(rows))
    return (is_value | (jnp.isnan(rows) & np.array([f.has_missing for f in features]))).all(axis=-1)


def _check_resolution(predictor: Predictor) -> None:
    if jax.config.read("jax_enable_x64"):
        return
    schema = predictor.schema
    x_names = (
        [f"channel {i}" for i in range(schema.shape[-1])] if schema.shape else schema.input_names
    )
    for names, (shift, scale, *_) in (
        (x_names, predictor.x_scaler),
        (schema.targets, _sizes(predictor)),
    ):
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
    shift, scale, logged = predictor.units
    if logged is None:
        return Scaler(shift, scale)
    median = np.exp(np.where(logged, shift, 0))
    return Scaler(np.where(logged, median, shift), median * scale)
