"""Predictions for classification."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import entr
from numpy.typing import ArrayLike

from uqflax.data.axes import Labelled, class_indices, column_labels, predictions
from uqflax.data.scaling import Array
from uqflax.data.targets import Targets
from uqflax.errors import InputError
from uqflax.likelihoods.categorical import LOG_ZERO
from uqflax.predictive.distribution import Outputs, Predictive
from uqflax.predictive.mixture import WeightedParts
from uqflax.predictive.part import Part
from uqflax.tables.containers import as_array, require_same_rows


class ClassSummary(NamedTuple):
    """Entropies are in nats."""

    probs: Array  # (rows, classes)
    entropy: Array  # (rows,)
    mutual_information: Array | None  # (rows,)


class ClassMixture(WeightedParts):
    """The arithmetic, in pure JAX. Outputs are logits, and `y` is (rows, 1) class indices."""

    def summary(self) -> ClassSummary:
        by_part = [(part, jnp.exp(self._log_probs(part))) for part in self.parts]
        probs = self.average([part.average(draws) for part, draws in by_part])
        entropy = entr(probs).sum(axis=-1)
        expected = self.average([part.average(entr(draws).sum(axis=-1)) for part, draws in by_part])
        return ClassSummary(probs, entropy, jnp.maximum(entropy - expected, 0))

    def log_prob(self, y: jax.Array) -> jax.Array:
        """(rows, 1)"""
        return self.joint_log_prob(y)[:, None]

    def member_scores(self, y: jax.Array) -> dict[str, jax.Array]:
        """(rows, 1) the means over the draws of their own scores."""

        def of_part(part: Part) -> dict[str, jax.Array]:
            probs = jnp.exp(self._log_probs(part))
            is_true = y == jnp.arange(probs.shape[-1])
            return {
                "nll": part.average(-self._draw_log_probs(part, y)),
                "accuracy": (self._votes(part) * is_true).sum(axis=-1),
                "brier": part.average(((probs - is_true) ** 2).sum(axis=-1)),
            }

        return jax.tree.map(lambda *each: self.average(each)[:, None], *map(of_part, self.parts))

    def diversity(self) -> jax.Array:
        """(rows, 1) the chance that two distinct draws predict different classes."""
        votes = self.average([self._votes(part) for part in self.parts])
        differ, are_distinct = (1 - (a**2).sum(axis=1) for a in (votes, self.draw_weights()))
        return (differ / are_distinct)[:, None]

    def draw_summaries(self) -> dict[str, jax.Array]:
        return self.by_draw(lambda part: part.likelihood.summaries(part.outputs / part.temperature))

    def _draw_log_probs(self, part: Part, y: jax.Array) -> jax.Array:
        log_probs = part.likelihood.joint_log_prob(self._log_probs(part), y)
        return jnp.where(log_probs < LOG_ZERO / 1e6, -jnp.inf, log_probs)

    def _sample(self, part: Part, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        def one(key: jax.Array) -> jax.Array:
            draw_key, noise_key = jax.random.split(key)
            drawn = part.pick_draw(self._log_probs(part), draw_key)
            return part.likelihood.sample(drawn, jax.random.fold_in(noise_key, first_row))

        return jax.vmap(one)(keys)

    def _draw_locations(self) -> jax.Array:
        return self.by_draw(lambda part: jnp.exp(self._log_probs(part) / 2))

    @staticmethod
    def _votes(part: Part) -> jax.Array:
        """(rows, classes) the share of the draws that predict each."""
        logits = part.outputs
        return part.average(jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=logits.dtype))

    @staticmethod
    def _log_probs(part: Part) -> jax.Array:
        return part.likelihood.with_temperature(part.outputs, part.temperature)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ClassPredictive(Predictive):
    """A `Predictive` of classes. `y` holds labels, and columns follow the order of `classes`."""

    classes: tuple
    numbered: bool = False  # as in `Schema`: `y` may hold their places instead

    _mixture = ClassMixture.tempered

    @classmethod
    def from_logits(cls, logits: ArrayLike, classes: Sequence | None = None) -> Self:
        """Anyone's predictions: (draws, rows, classes), or (draws, rows) for class 1 of two."""
        return cls._from_labelled(predictions(logits, "logits"), classes)

    @classmethod
    def _from_labelled(cls, given: Labelled, classes: Sequence | None) -> Self:
        logits = given.values.astype(float)
        named = column_labels((*given.axes, None, None, None)[2])
        logits = np.stack([np.zeros_like(logits), logits], axis=-1) if logits.ndim == 2 else logits
        if logits.ndim != 3 or (classes is not None and len(classes) != logits.shape[-1]):
            raise InputError(f"Expected shape (draws, rows, classes), but got {logits.shape}.")
        if named and classes is not None:
            places = pd.DataFrame([range(len(named))], columns=named)
            logits = logits[..., as_array(places, given.name, list(classes))[0]]
        labels = (named or range(logits.shape[-1])) if classes is None else classes
        part = Part.from_logits(Outputs.held(np.maximum(logits, LOG_ZERO)))
        return cls(parts=(part,), classes=tuple(labels), index=given.axes[1])

    @classmethod
    def from_probs(cls, probs: ArrayLike, classes: Sequence | None = None) -> Self:
        """As `from_logits`, for probabilities."""
        given = predictions(probs, "probs")
        probs = given.values.astype(float)
        probs = np.stack([1 - probs, probs], axis=-1) if probs.ndim == 2 else probs
        if (probs < 0).any() or (np.abs(probs.sum(axis=-1) - 1) > 0.02).any():
            raise InputError("Probabilities must be 0 or more, and add up to 1 in each row.")
        with np.errstate(divide="ignore"):
            return cls._from_labelled(given._replace(values=np.log(probs)), classes)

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

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        return self.joint_log_prob(y)

    def indices(self, y: ArrayLike) -> np.ndarray:
        """(rows,) each label's place in `classes`."""
        self.require_flat()
        require_same_rows(predictions=self.index, y=y)
        return class_indices(y, self.classes, len(self), self.numbered)

    def as_matrix(self, y: ArrayLike) -> np.ndarray:
        if not self.positions:
            return self.indices(y)[:, None]
        given = Targets.read(y, self.positions, None, None).without_ignored_labels(self.classes)
        if len(given.values) != len(self):
            raise InputError(f"y has {len(given.values)} rows, but the predictions {len(self)}.")
        return given.indices(self.classes).reshape(-1, 1)

    @cached_property
    def _summary(self) -> Any:
        return jax.tree.map(self.shaped, self.evaluate("summary"))

    def _from_matrix(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.classes)[self.shaped(values, values.ndim - 2)[..., 0]]

    def _shared_fields(self, predictions: Sequence[Self]) -> dict[str, Any]:
        if any(p.classes != self.classes for p in predictions):
            raise InputError("The predictions must all have the same classes, in the same order.")
        return {"classes": self.classes, "numbered": all(p.numbered for p in predictions)}
