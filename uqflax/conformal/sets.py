"""Conformal sets of classes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.conformal.thresholds import (
    among_positions,
    by_group,
    check_folds,
    needed_rank,
    pool,
    rank,
)
from uqflax.data.axes import class_indices
from uqflax.data.rare_classes import least_misses, least_rows, thin_note
from uqflax.errors import InputError, warn
from uqflax.predictive import ClassPredictive
from uqflax.tables.containers import as_array, as_floats, column_names

SCORES = ("lac", "aps", "raps")
CHUNK_VALUES = 1 << 14  # scored at once, which keeps the temporaries in cache


def prediction_set(
    new: Any, calibration: Any, y: Any, coverage: float = 0.9, **options: Any
) -> Any:
    """(new rows, classes) True for the classes in each split-conformal set.

    `new` and `calibration` are each a `Predictive` or (rows, classes) probabilities, and `y` holds
    the calibration rows' labels, or class indices. Named columns are read as labels, and the
    result has those of `new`. The options are those of `SetRule`.
    """
    return cross_set([new], [calibration], [y], coverage, **options)


def cross_set(
    new: Sequence[Any],
    held_out: Sequence[Any],
    y: Sequence[Any],
    coverage: float = 0.9,
    **options: Any,
) -> np.ndarray:
    """Cross-conformal sets (Vovk 2015), from lists with an item for each fold as in `cv_plus`."""
    check_folds(new, held_out, y, groups=options.get("groups"))
    known = {p.classes for p in (*new, *held_out) if isinstance(p, ClassPredictive)}
    if len(known) > 1:
        raise InputError("The predictions must all have the same classes, in the same order.")
    classes = next(filter(None, (*known, *map(_classes, (*new, *held_out)))), ())
    own = [_probs(p, classes) for p in held_out]

    def indices(p: Any, probs: np.ndarray, truth: Any) -> np.ndarray:
        if isinstance(p, ClassPredictive):
            return p.indices(truth)
        return (
            class_indices(truth, classes, len(probs))
            if _classes(p)
            else _indices(truth, *probs.shape)
        )

    labels = list(map(indices, held_out, own, y))
    rule = SetRule(**options)
    sets = rule.sets([_probs(p, classes) for p in new], own, labels, coverage)
    thin = rule.thin_classes(labels, classes or range(sets.shape[1]), coverage)
    warn(thin_note(thin, coverage))
    return sets


@dataclasses.dataclass(frozen=True, kw_only=True)
class SetRule:
    """How sets are made.

    "lac" gives the smallest sets (Sadinle, Lei and Wasserman 2019). "aps" adapts them to hard rows
    (Romano, Sesia and Candès 2020). "raps" adds `penalty` for each rank past `free_ranks`
    (Angelopoulos et al. 2021). With a `seed`, those two are randomised, which makes their coverage
    exact; without one, they always hold the top class.

    `per_class=True` covers each true class on its own, so one with too few rows is in every set.
    "auto" covers those that have enough rows, and all rows together; False only the latter.
    """

    score: str = "lac"
    per_class: bool | str = "auto"
    groups: tuple[Any, Any] | None = None  # as in `interval`
    never_empty: bool = False  # add the top class to an empty set
    seed: int | None = None
    penalty: float = 0.01
    free_ranks: int = 1

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise InputError(f"score must be one of {', '.join(SCORES)}, not {self.score!r}.")
        if self.per_class not in (True, False, "auto"):
            raise InputError(f"per_class must be True, False or 'auto', not {self.per_class!r}.")

    def sets(
        self,
        new: list,
        held_out: list,
        labels: list,
        coverage: float,
        is_extra: Any = False,
        units: np.ndarray | None = None,
    ) -> np.ndarray:
        """From each fold's probabilities for the new rows and its own, and its class indices.

        `is_extra` marks the rows that were chosen for their class. They are no sample of all rows,
        so they count for that class's threshold alone. `units` number the examples, if the rows are
        their positions; see `one_for_each_unit`.
        """
        shapes = {p.shape for p in new} | {(len(new[0]), p.shape[1]) for p in held_out}
        if len(shapes) > 1:
            raise InputError("The predictions must all have the same classes and new rows.")
        rng = None if self.seed is None else np.random.default_rng(self.seed)
        truth, fold_of = pool(labels)
        scores = self._scores(pool(held_out)[0], rng and rng.random((len(truth), 1)))
        scores = scores[np.arange(len(truth)), truth]
        noise = rng and rng.random((len(new[0]), 1))
        candidates = [self._scores(probs, noise) for probs in new]
        sets, is_extra = np.zeros(new[0].shape, bool), np.broadcast_to(is_extra, truth.shape)
        for words, own, rows in by_group(self.groups, len(truth), len(sets)):
            own = np.arange(len(truth))[own]
            counts = _examples_by_class(truth, units, own, sets.shape[1])
            ranks, is_overall = self._class_ranks(counts, coverage, words)
            if is_overall:
                peers, each = own[~is_extra[own]], [candidate[rows] for candidate in candidates]
                count = len(peers if units is None else pd.unique(units[peers]))
                k = among_positions(rank(count, coverage, words), count, len(peers))
                sets[rows] = _conforms(each, scores[peers], fold_of[peers], k)
            for c in np.flatnonzero(ranks):
                peers, each = own[truth[own] == c], [candidate[rows, c] for candidate in candidates]
                k = among_positions(ranks[c], counts[c], len(peers))
                sets[rows, c] |= _conforms(each, scores[peers], fold_of[peers], k)
        if self.never_empty:
            sets[np.arange(len(sets)), np.sum(new, axis=0).argmax(axis=-1)] |= ~sets.any(axis=-1)
        return sets

    def thin_classes(
        self, labels: list, classes: Sequence, coverage: float, units: np.ndarray | None = None
    ) -> tuple:
        """Those that "auto" cannot cover on their own in some group, given each fold's indices."""
        if self.per_class != "auto":
            return ()
        truth, is_thin = np.concatenate(labels), np.zeros(len(classes), bool)
        for _, own, _ in by_group(
            self.groups, len(truth), len(self.groups[1]) if self.groups else 0
        ):
            is_thin |= _is_thin(_examples_by_class(truth, units, own, len(classes)), coverage)
        return tuple(itertools.compress(classes, is_thin))

    def _class_ranks(self, counts: np.ndarray, coverage: float, words: str) -> tuple[Any, bool]:
        """Each class's k, or 0; and whether the sets must also hold those of one overall threshold.

        A thin class takes that threshold, so the guarantee needs all to take it. Counts are judged
        one row short: the choice then holds whichever row is the new one, as exchangeability asks.
        """
        if not self.per_class:
            return np.zeros_like(counts), True
        if self.per_class != "auto":
            return [rank(n, coverage, f" of class {c}{words}") for c, n in enumerate(counts)], False
        return _affordable_ranks(counts, coverage), bool(_is_thin(counts - 1, coverage).any())

    def _scores(self, probs: np.ndarray, noise: Any) -> np.ndarray:
        """(rows, classes) how badly each class fits."""
        if self.score == "lac":
            return 1 - probs
        scores, (count, classes) = np.empty(probs.shape), probs.shape
        late = np.maximum(np.arange(classes) + 1 - self.free_ranks, 0)
        step = max(CHUNK_VALUES // classes, 1)
        for rows in (slice(first, first + step) for first in range(0, count, step)):
            order = np.argsort(-probs[rows], axis=-1, kind="stable")
            order += classes * np.arange(len(order))[:, None]  # Flat indices are the fastest.
            ranked = probs[rows].take(order)
            by_rank = ranked.cumsum(axis=-1) - ranked * (1 if noise is None else noise[rows])
            if self.score == "raps":
                by_rank += self.penalty * late
            scores[rows].ravel()[order] = by_rank
        return scores


def _examples_by_class(
    truth: np.ndarray, units: np.ndarray | None, rows: Any, classes: int
) -> np.ndarray:
    """(classes,) how many of these rows have each, or how many of their examples."""
    held = truth[rows] if units is None else pd.unique((units * classes + truth)[rows]) % classes
    return np.bincount(held, minlength=classes)


def _affordable_ranks(counts: np.ndarray, coverage: float) -> np.ndarray:
    """(classes,) k as near to the needed one as each class's rows allow, or 0 for too few rows.

    Too few are the same at every coverage, so a higher coverage never takes a class out of a set.
    """
    ranks = np.minimum(needed_rank(counts, coverage), counts + 1 - least_misses(len(counts)))
    return np.where(counts >= least_rows(len(counts)), ranks, 0)


def _is_thin(counts: np.ndarray, coverage: float) -> np.ndarray:
    return _affordable_ranks(counts, coverage) < needed_rank(counts, coverage)


def _conforms(candidates: list, scores: np.ndarray, fold_of: np.ndarray, k: int) -> Any:
    """Where fewer than k scores lie below a candidate's, each compared within its own fold."""
    if k > len(scores):
        return True
    if len(candidates) == 1:
        return candidates[0] <= np.partition(scores, k - 1)[k - 1]
    folds = [(np.sort(scores[fold_of == f]), candidates[f]) for f in np.unique(fold_of)]
    # Most candidates lie on one side of every fold's share of k, and so need no search.
    is_in = np.all([c <= own[(k - 1) * len(own) // len(scores)] for own, c in folds], axis=0)
    is_out = np.all([c > own[(k * len(own) - 1) // len(scores)] for own, c in folds], axis=0)
    is_open = ~(is_in | is_out)
    is_in[is_open] = sum(own.searchsorted(c[is_open]) for own, c in folds) < k
    return is_in


def _classes(prediction: Any) -> tuple:
    """The labels of its columns, if they have any."""
    if isinstance(prediction, ClassPredictive):
        return prediction.classes
    return column_names(prediction, "probs")


def _probs(prediction: Any, classes: tuple) -> np.ndarray:
    """(rows, classes), where (rows,) stands for the second of two classes."""
    if isinstance(prediction, ClassPredictive):
        return prediction.probs
    probs = as_floats(prediction, "probs", classes if _classes(prediction) else None)
    probs = np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs
    if probs.ndim != 2:
        raise InputError(f"Probabilities must be (rows, classes), not {probs.shape}.")
    totals = np.einsum("rc->r", probs)  # several times faster than `sum` over a short axis
    if not (probs.min(initial=0) >= 0 and (np.abs(totals - 1) <= 0.02).all()):
        raise InputError("Probabilities must be 0 or more, and add up to 1 in each row.")
    return probs


def _indices(y: Any, rows: int, classes: int) -> np.ndarray:
    y = as_array(y, "y")
    if y.shape != (rows,) or y.dtype.kind not in "biuf" or not np.isin(y, range(classes)).all():
        raise InputError(f"y must hold a class index, 0 to {classes - 1}, for each of {rows} rows.")
    return y.astype(int)
