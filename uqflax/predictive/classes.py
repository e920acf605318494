"""Predictions of classes."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import entr

from uqflax.data.arrays import as_array, require_same_rows
from uqflax.data.axes import Labelled, class_indices, column_labels, predictions
from uqflax.errors import InputError
from uqflax.likelihoods.categorical import LOG_ZERO, Categorical
from uqflax.predictive.base import Predictive
from uqflax.predictive.chunks import Outputs
from uqflax.predictive.pooling import average, log_average, pick_draw


class ClassSummary(NamedTuple):
    """Entropies are in nats."""

    probs: jax.Array  # (rows, classes)
    entropy: jax.Array  # (rows,)
    mutual_information: Any  # (rows,)


class ClassMixture(NamedTuple):
    """The arithmetic, in pure JAX. The temperature divides each draw's logits."""

    outputs: jax.Array  # (draws, rows, classes) logits
    temperature: Any
    included: Any = None  # (draws, rows)

    def summary(self) -> ClassSummary:
        each = jnp.exp(self._log_probs())
        probs = average(each, self.included)
        entropy = entr(probs).sum(axis=-1)
        expected_entropy = average(entr(each).sum(axis=-1), self.included)
        return ClassSummary(probs, entropy, jnp.maximum(entropy - expected_entropy, 0))

    def draw_log_probs(self, y: jax.Array) -> jax.Array:
        """(draws, rows) for (rows, 1) class indices."""
        each = Categorical().joint_log_prob(self._log_probs(), y)
        return jnp.where(each < LOG_ZERO / 1e6, -jnp.inf, each)

    def joint_log_prob(self, y: jax.Array) -> jax.Array:
        return log_average(self.draw_log_probs(y), self.included)

    def sample(self, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        """(rows, samples) class indices, for one key a sample; `first_row` tells chunks apart."""

        def one(key: jax.Array) -> jax.Array:
            draw_key, noise_key = jax.random.split(key)
            drawn = pick_draw(self._log_probs(), self.included, draw_key)
            return Categorical().sample(drawn, jax.random.fold_in(noise_key, first_row[0]))[:, 0]

        return jax.vmap(one)(keys).T

    def _log_probs(self) -> jax.Array:
        return jax.nn.log_softmax(self.outputs / self.temperature)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ClassPredictive(Predictive):
    """A `Predictive` of classes. `y` holds labels, and columns follow the order of `classes`."""

    classes: tuple
    numbered: bool = False  # as in `Schema`: `y` may hold their places instead

    @classmethod
    def from_logits(cls, logits: Any, classes: Sequence | None = None) -> Self:
        """Anyone's predictions: (draws, rows, classes), or (draws, rows) for class 1 of two."""
        return cls._of(predictions(logits, "logits"), classes)

    @classmethod
    def _of(cls, given: Labelled, classes: Sequence | None) -> Self:
        logits, named = (
            given.values.astype(float),
            column_labels((*given.axes, None, None, None)[2]),
        )
        logits = np.stack([np.zeros_like(logits), logits], axis=-1) if logits.ndim == 2 else logits
        if logits.ndim != 3 or (classes is not None and len(classes) != logits.shape[-1]):
            raise InputError(f"Expected shape (draws, rows, classes), but got {logits.shape}.")
        if named and classes is not None:
            places = pd.DataFrame([range(len(named))], columns=named)
            logits = logits[..., as_array(places, given.name, list(classes))[0]]
        labels = (named or range(logits.shape[-1])) if classes is None else classes
        outputs = Outputs.of(np.maximum(logits, LOG_ZERO))
        return cls(outputs=outputs, classes=tuple(labels), index=given.axes[1])

    @classmethod
    def from_probs(cls, probs: Any, classes: Sequence | None = None) -> Self:
        """As `from_logits`, for probabilities."""
        given = predictions(probs, "probs")
        probs = given.values.astype(float)
        probs = np.stack([1 - probs, probs], axis=-1) if probs.ndim == 2 else probs
        if (probs < 0).any() or (np.abs(probs.sum(axis=-1) - 1) > 0.02).any():
            raise InputError("Probabilities must be 0 or more, and add up to 1 in each row.")
        with np.errstate(divide="ignore"):
            return cls._of(given._replace(values=np.log(probs)), classes)

    @property
    def probs(self) -> np.ndarray:
        """(rows, classes) the mean of the draws' probabilities."""
        return self._summary.probs

    @property
    def predicted(self) -> np.ndarray:
        """(rows,) the most probable labels."""
        return np.asarray(self.classes)[self.probs.argmax(axis=-1)]

    @property
    def entropy(self) -> np.ndarray:
        """(rows,) total uncertainty, in nats."""
        return self._summary.entropy

    @property
    def mutual_information(self) -> np.ndarray:
        """(rows,) the part of the entropy that comes from the draws' disagreement."""
        self.require_several_draws("Mutual information")
        return self._summary.mutual_information

    def log_prob(self, y: Any) -> np.ndarray:
        return self.evaluate(ClassMixture.joint_log_prob, self.indices(y)[:, None])

    joint_log_prob = log_prob

    def sample(self, key: jax.Array, count: int) -> np.ndarray:
        keys, cost = jax.random.split(key, count), 1 + count // self.draws
        indices = self.evaluate(ClassMixture.sample, np.arange(len(self)), keys=keys, cost=cost)
        return np.asarray(self.classes)[indices.T]

    def indices(self, y: Any) -> np.ndarray:
        """(rows,) each label's place in `classes`."""
        require_same_rows(predictions=self.index, y=y)
        return class_indices(y, self.classes, len(self), self.numbered)

    def mixture(self, outputs: Any, included: Any, chunk: Callable) -> ClassMixture:
        return ClassMixture(outputs, np.full(1, self.temperature, float), included)

    @cached_property
    def _summary(self) -> Any:
        return self.evaluate(ClassMixture.summary)
