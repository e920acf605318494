"""A model's draws, one by one and with no temperature, at the rows that it was trained on."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.scaling import row_chunks
from uqflax.errors import InputError, NotAssessableError
from uqflax.likelihoods import Likelihood
from uqflax.model.model import Model
from uqflax.predictive import Predictive
from uqflax.predictive.classes import ClassMixture

USE_KFOLD = "score it by K-fold cross-validation, with uqflax.studies.kfold"


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Methods take indices of the data's rows, and give (*shape, rows, ...) in float64."""

    model: Model
    data: Dataset

    @classmethod
    def of(cls, model: Model, x: Any, y: Any = None, errors: Any = None) -> Self:
        """Refuses other data than the fit's, and draws that say nothing of the posterior."""
        data = data_of_fit(model, x, y, errors)
        method, arrays = model.config.method, model.predictor.arrays
        name = type(method).__name__
        if method.kind == "members":
            raise NotAssessableError(f"{name} gives no posterior draws, so {USE_KFOLD}.")
        if method.kind == "approximation" and not {"log_q", "log_prior"} <= arrays.keys():
            raise NotAssessableError(f"{name}'s draws have no known density, so {USE_KFOLD}.")
        return cls(model, data)

    @property
    def has_chains(self) -> bool:
        return self.model.config.method.kind == "chains"

    @property
    def shape(self) -> tuple[int, ...]:
        """(chains, draws), or (draws,) for an approximation."""
        return np.shape(self.model.predictor.arrays["log_density" if self.has_chains else "log_q"])

    @property
    def rows(self) -> np.ndarray:
        """The training rows, in the data's order."""
        return np.sort(self.model.rows.train)

    def chunks(self) -> list[np.ndarray]:
        """The training rows, in parts whose outputs fit in memory."""
        rows, width = self.rows, self.model.predictor.recipe.architecture.width
        return [rows[part] for part in row_chunks(len(rows), math.prod(self.shape) * width)]

    @cached_property
    def densities(self) -> dict[str, Any]:
        """For an approximation, each draw's `log_q`, and its unnormalised log posterior `log_p`."""
        if self.has_chains:
            return {}
        arrays = self.model.predictor.arrays
        log_lik = sum(self.log_lik(rows).sum(axis=-1) for rows in self.chunks())
        return {"log_p": log_lik + np.asarray(arrays["log_prior"]), "log_q": arrays["log_q"]}

    def log_lik(self, rows: np.ndarray) -> np.ndarray:
        """The log-likelihood of all of a row's targets together, in their own units."""
        return self._each_draw(_log_lik, rows)

    def cdf(self, rows: np.ndarray) -> np.ndarray:
        """The CDF at each target. Classes have none."""
        return self._each_draw(_cdf, rows)

    def predictions(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """As `identified`, in the targets' units, or in those of a log target's logarithm."""
        return self._each_draw(_predictions, rows)

    def _each_draw(self, function: Callable, rows: np.ndarray) -> Any:
        p = predict(self.model, self.data, rows)
        return jax.tree.map(
            lambda by_row: by_row.swapaxes(0, 1).reshape(*self.shape, len(rows), *by_row.shape[2:]),
            p.evaluate(function, self.data.y[rows]),
        )


def data_of_fit(model: Model, x: Any, y: Any, errors: Any) -> Dataset:
    """Read data as `fit` took them, and check that they are the same."""

    def unless_names(given: Any) -> Any:  # The model knows its columns' names.
        names = given if isinstance(given, list | tuple) else [given]
        is_few = len(names) == len(model.schema.targets)
        return None if is_few and all(isinstance(name, str) for name in names) else given

    data = model.read(x, unless_names(y), unless_names(errors))
    has_same_errors = model.origin.get("data", data.fingerprint) == data.fingerprint
    if not (np.array_equal(data.row_hashes, model.row_hashes) and has_same_errors):
        raise InputError("These are not the data of the fit. Give all the same rows, in order.")
    return data


def predict(model: Model, data: Dataset, rows: np.ndarray, **changes: Any) -> Predictive:
    """The uncalibrated prediction for some rows, after any changes to the predictor."""
    predictor = dataclasses.replace(model.predictor.uncalibrated(), logit_offsets=None, **changes)
    return predictor.predict(data.x[rows], data.errors_of(rows))


def points_of(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """What two scores must share to be compared: rows and targets, though not features."""
    return np.column_stack([rows, data.y[rows]])


def identified(likelihood: Likelihood, p: Any) -> dict[str, jax.Array]:
    """What a likelihood's parameters say of y. Unlike weights, these have no symmetries."""
    return {"mean": likelihood.mean(p), "sd": jnp.sqrt(likelihood.variance(p))}


def identified_logits(logits: jax.Array) -> dict[str, jax.Array]:
    """The same for classes. Probabilities would round to 1, and then look constant."""
    return {"logit": logits - logits.mean(axis=-1, keepdims=True)}


# These take a chunk's mixture and targets, and give (rows, draws, ...).


def _log_lik(mixture: Any, y: jax.Array) -> jax.Array:
    return mixture.draw_log_probs(y).T


def _cdf(mixture: Any, y: jax.Array) -> jax.Array:
    standard = mixture.for_each_draw(mixture.units.to_standard(y))
    return mixture.likelihood.cdf(mixture.observed, standard).clip(0, 1).swapaxes(0, 1)


def _predictions(mixture: Any, y: jax.Array) -> dict[str, jax.Array]:
    if isinstance(mixture, ClassMixture):
        return identified_logits(mixture.outputs.swapaxes(0, 1))
    shift, scale, _ = mixture.units
    mean, sd = (a.swapaxes(0, 1) for a in identified(mixture.likelihood, mixture.learned).values())
    return {"mean": shift + scale * mean, "sd": scale * sd}
