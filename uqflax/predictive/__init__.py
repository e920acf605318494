"""Draws of a network's outputs as one distribution for each row: a weighted mixture."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from uqflax.data.scaling import Scaler
from uqflax.errors import InputError
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.categorical import NO_ERRORS
from uqflax.predictive.classification import ClassMixture, ClassPredictive, ClassSummary
from uqflax.predictive.distribution import Outputs, Predictive, in_chunks, padded
from uqflax.predictive.mixture import Mixture
from uqflax.predictive.part import Part, merged
from uqflax.predictive.regression import Prediction, RegressionPredictive

__all__ = [
    "ClassPredictive",
    "ClassSummary",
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
    parts: Sequence[Part], weights: np.ndarray, temperature: ArrayLike, is_flat: bool
) -> Prediction | ClassSummary:
    """The moments or class probabilities of parts that hold such outputs, in pure JAX.

    A single draw has None for what only the draws' disagreement can say.
    """
    if len(shape := parts[0].outputs.shape[1:-1]) > 1:
        flat = [p._replace(outputs=jax.lax.collapse(p.outputs, 1, -1)) for p in parts]
        result = summarise(flat, weights, temperature, is_flat)
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), result)
    is_single = sum(len(part.outputs) for part in parts) == 1
    if parts[0].likelihood.is_classification:
        logits = [Part.from_logits(part.outputs) for part in parts]
        summary = ClassMixture.tempered(logits, weights, temperature).summary()
        return summary._replace(mutual_information=None) if is_single else summary
    parts, of_merged = merged(parts, weights.tolist(), jnp.concatenate)
    mixture = Mixture.tempered(parts, np.array(of_merged), temperature)
    mean, std, epistemic, aleatoric = (m[:, 0] if is_flat else m for m in mixture.moments())
    return Prediction(mean, std, None if is_single else epistemic, aleatoric, mixture.covariance())
