"""Draws of a network's outputs as one distribution for each row: a weighted mixture."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.scaling import Scaler
from uqflax.errors import InputError
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.categorical import NO_ERRORS
from uqflax.predictive.classification import ClassMixture, ClassPredictive, ClassSummary
from uqflax.predictive.distribution import Outputs, Predictive, in_chunks, padded
from uqflax.predictive.joint import Joint, calibrated, is_noiseless
from uqflax.predictive.part import Part, merged
from uqflax.predictive.regression import CurvePrediction, Prediction, RegressionPredictive

__all__ = [
    "ClassPredictive",
    "ClassSummary",
    "CurvePrediction",
    "Outputs",
    "Part",
    "Prediction",
    "Predictive",
    "RegressionPredictive",
    "from_outputs",
    "in_chunks",
    "padded",
    "summarise",
]


def from_outputs(
    likelihood: Likelihood,
    outputs: Outputs | np.ndarray,
    y_scaler: Scaler,
    *,
    names: tuple[str, ...] | None = None,
    is_flat: bool = False,
    classes: Sequence | None = None,
    numbered: bool = False,
    errors: ArrayLike | None = None,
) -> Predictive:
    """The uncalibrated prediction from `for_prediction`, (draws, rows, *positions, width).

    The keywords are the fields of `RegressionPredictive` and `ClassPredictive`, and known errors.
    """
    outputs = outputs if isinstance(outputs, Outputs) else Outputs.held(outputs)
    positions, outputs = outputs.shape[2:-1], outputs.flat()
    if likelihood.is_classification:
        if errors is not None:
            raise InputError(NO_ERRORS)
        labels = tuple(range(outputs.shape[-1]) if classes is None else classes)
        parts = (Part.from_logits(outputs),)
        return ClassPredictive(parts=parts, classes=labels, numbered=numbered, positions=positions)
    parts = (Part(likelihood, outputs, y_scaler),)
    p = RegressionPredictive(parts=parts, is_flat=is_flat, names=names, positions=positions)
    return p if errors is None else p.with_errors(errors)


def summarise(
    parts: Sequence[Part],
    weights: np.ndarray,
    temperature: ArrayLike,
    is_flat: bool,
    joint: Joint | None = None,
    noise_weight: np.ndarray | None = None,
) -> Any:
    """The moments or class probabilities of parts that hold such outputs, in pure JAX.

    A single draw has None for what only the draws' disagreement can say. So is the covariance of
    many targets that have a `joint`.
    """
    if len(shape := parts[0].outputs.shape[1:-1]) > 1:
        flat = [p._replace(outputs=jax.lax.collapse(p.outputs, 1, -1)) for p in parts]
        result = summarise(flat, weights, temperature, is_flat, joint, noise_weight)
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), result)
    is_single = sum(len(part.outputs) for part in parts) == 1 and not is_noiseless(noise_weight)
    if parts[0].likelihood.is_classification:
        logits = [Part.from_logits(part.outputs) for part in parts]
        summary = ClassMixture.tempered(logits, weights, temperature).summary()
        return summary._replace(mutual_information=None) if is_single else summary
    parts, of_merged = merged(parts, weights.tolist(), jnp.concatenate)
    mixture = calibrated(parts, np.array(of_merged), temperature, None, joint, noise_weight)
    mean, std, epistemic, aleatoric = (m[:, 0] if is_flat else m for m in mixture.moments())
    is_large = joint is not None and len(joint.own) >= MANY_TARGETS
    covariance: Any = None if is_large else mixture.covariance()
    return Prediction(mean, std, None if is_single else epistemic, aleatoric, covariance)
