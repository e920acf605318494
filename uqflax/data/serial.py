"""Search rows for repeats and for errors that depend on their order.

The same search runs on the data before any fit, and on anyone's predictions after it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.repeats import Features, Sketch, find_repeats, hash_rows, numbered

FALSE_ALARMS = 0.002  # for all the tests of one order together
MIN_ROWS = 30
STRETCHES, STRETCH_ROWS = 128, 128  # A longer table is read in so many stretches of rows.
MOST_VALUES = 1 << 21  # of the inputs in those
CLASS_OUTCOMES, NUMBER_OUTCOMES = 4, 12
MOST_SORTED_PARTS = 10  # as when several sorted files were joined
MIN_RUN = 20  # Among fewer rows that tie in a sort, order says nothing.
MOST_KINDS = 12  # Up to so many values may have been sorted in any order.
PILOT_INPUTS, PILOT_FEATURES, PILOT_ROWS = 48, 128, 4096


class SearchData(NamedTuple):
    """What the search reads. Each array has a row for every row given, searched or not."""

    x: np.ndarray  # (rows, ...) all that may explain the outcomes
    outcomes: Callable[[np.ndarray], np.ndarray]  # row indices -> (rows, few); see `few_outcomes`
    input_keys: np.ndarray  # (rows, columns) the inputs that the rows may be sorted by
    other_keys: tuple[np.ndarray, ...]  # (rows, columns) each: targets and all else that may be
    features: Features | None = None  # None for images and sequences
    labels: np.ndarray | None = None  # (rows,) class indices, if rows may come a class at a time
    hashes: np.ndarray | None = None  # (rows,) equal for equal inputs; by default those of `x`
    gap_columns: int = 0  # how many of the last columns of `x` only indicate missing values
    has_distances: bool = True  # False where inputs such as token ids are equal or else unlike


class Serial(NamedTuple):
    """What one order of the rows shows."""

    is_dependent: bool  # Rows that are close in it err alike.
    is_telling: bool  # It is no sort, along which even a fit to independent rows would err alike.


class Findings(NamedTuple):
    groups: np.ndarray | None  # (rows searched,) as given or found; None if neither was asked
    are_near: bool  # The groups join inputs that are only nearly equal.
    order: Serial  # in the order in which the rows were given


def search_rows(
    data: SearchData, rows: np.ndarray, groups: np.ndarray | None, find_groups: bool
) -> Findings:
    """Find the groups of repeats among these row indices, and then examine the groups' order.

    (rows,) `groups` that are known are used as they are, and so is None without `find_groups`.
    """
    are_near = False
    if groups is None and find_groups:
        # Whether a cell is missing says nothing of which specimen it is.
        x = data.x[..., : data.x.shape[-1] - data.gap_columns]
        hashes = hash_rows(data.x) if data.hashes is None else data.hashes
        groups, are_near = find_repeats(
            x, rows, hashes, data.outcomes(rows), data.features, data.has_distances
        )
    rows = rows if groups is None else rows[numbered(groups)[1]]  # A group's first stands for it.
    if data.labels is not None and _come_by_class(labels := data.labels[rows].astype(int)):
        rows = rows[np.argsort(labels, kind="stable")]
    rows = rows[_stretches(len(rows), data.x[0].size)]
    keys = np.hstack([columns[rows] for columns in (data.input_keys, *data.other_keys)])
    order = _examine(data.x[rows], data.outcomes(rows), keys, data.input_keys.shape[1])
    return Findings(groups, are_near, order)


def examine_by_time(data: SearchData, rows: np.ndarray, times: np.ndarray) -> Serial:
    """Examine row indices in the order of their (rows,) dates, which is no sort by any input."""
    shuffle = np.random.default_rng(0).permutation(len(rows))  # The file must break no tie.
    rows = rows[shuffle[np.argsort(times[shuffle])]][_stretches(len(rows), data.x[0].size)]
    return _examine(data.x[rows], data.outcomes(rows), np.empty((len(rows), 0)), 0)


def few_outcomes(y: np.ndarray, are_classes: bool) -> np.ndarray:
    """(rows, targets) numbers or (rows, 1) class indices -> (rows, few) that stand for them."""
    if not are_classes:
        if y.shape[1] <= NUMBER_OUTCOMES:
            return y
        firsts = np.arange(NUMBER_OUTCOMES) * y.shape[1] // NUMBER_OUTCOMES
        return np.add.reduceat(y / y[:PILOT_ROWS].std(axis=0).clip(1e-300), firsts, axis=1)
    labels = y[:, 0].astype(int)
    size = labels.max() + 1, min(max(labels.max(), 1), CLASS_OUTCOMES)
    return np.random.default_rng(0).normal(size=size)[labels]


def chance_of_order(series: np.ndarray, run: np.ndarray | None = None) -> float:
    """The p-value of (rows, series) being in a random order, or in one within each `run`.

    It joins a test for a trend with F tests of the means of 2, 4, 8, ... adjacent rows.
    """
    scores, rows = normal_scores(series), len(series)
    run = np.zeros(rows, int) if run is None else run
    means = np.add.reduceat(scores, np.flatnonzero(np.diff(run, prepend=-1)))
    scores -= (means / np.bincount(run)[:, None])[run]
    total = np.sum(scores**2, axis=0).clip(1e-300)
    line = np.linspace(-1, 1, rows)
    explained = [((line @ scores) ** 2 / (line @ line), 1)]
    for size in 2 ** np.arange(1, int(np.log2(rows))):
        edges = np.arange(0, rows, size)
        sums, counts = np.add.reduceat(scores, edges), np.diff(edges, append=rows)
        explained.append((np.sum(sums**2 / counts[:, None], axis=0), len(edges) - 1))
    tails = [
        special.betainc((rows - 1 - freedom) / 2, freedom / 2, (1 - squares / total).clip(0))
        for squares, freedom in explained
    ]
    return min(1.0, float(np.min(tails) * np.size(tails)))


def normal_scores(values: np.ndarray) -> np.ndarray:
    """(rows, columns) with each column's ranks mapped to a standard normal. Ties share theirs."""
    return special.ndtri(pd.DataFrame(values).rank().to_numpy() / (len(values) + 1))


def _examine(x: np.ndarray, outcomes: np.ndarray, keys: np.ndarray, inputs: int) -> Serial:
    """Fit a cheap model, and test its errors. All arrays have their rows in the order to examine.

    In a random order, the errors of even a poor model are exchangeable, so the test keeps its size.

    Args:
        x: (rows, ...) the inputs.
        outcomes: (rows, few) the targets, as numbers.
        keys: (rows, columns) all that the table may have been sorted by, the `inputs` first.
    """
    if len(x) < MIN_ROWS:
        return Serial(False, False)
    sorting, sketch = _find_sorting(keys), Sketch.fit(x, PILOT_INPUTS).apply(x)
    errors = _pilot_errors(sketch, normal_scores(outcomes))
    series = np.hstack([errors, np.abs(errors)])
    is_by_inputs = max(sorting.keys, default=-1) < inputs
    if not sorting.keys:
        return Serial(chance_of_order(series) < FALSE_ALARMS, True)
    # Sorted parts, such as years by their day, must be alike, whatever the order within each.
    mixed = np.lexsort((np.random.default_rng(0).random(len(x)), sorting.part))
    is_dependent = sorting.part[-1] > 0 and chance_of_order(series[mixed]) < FALSE_ALARMS / 2
    if not sorting.is_complete:
        is_dependent |= chance_of_order(series, sorting.run) < FALSE_ALARMS / 2
    elif is_by_inputs:
        # Where time is an input, the other inputs move together too. After a mere sort they do not.
        others = np.delete(keys[:, :inputs], sorting.keys, axis=1)[:, :PILOT_INPUTS]
        if _wander(others, keys[:, sorting.keys]):
            is_dependent |= chance_of_order(series) < FALSE_ALARMS / 2
    return Serial(bool(is_dependent), bool(is_dependent and is_by_inputs))


def _stretches(rows: int, values_per_row: int) -> np.ndarray:
    """The places of the rows that stand for a table of this size."""
    count = int(np.clip(MOST_VALUES // (values_per_row * STRETCH_ROWS), 8, STRETCHES))
    if rows <= count * STRETCH_ROWS:
        return np.arange(rows)
    starts = np.linspace(0, rows - STRETCH_ROWS, count).astype(int)
    return (starts[:, None] + np.arange(STRETCH_ROWS)).ravel()


class Sorting(NamedTuple):
    """What a table was sorted by."""

    keys: list[int]  # columns, the outermost first
    run: np.ndarray  # (rows,) from 0, equal for adjacent rows that tie in all of them
    part: np.ndarray  # (rows,) from 0, and one more wherever the outermost starts again

    @property
    def is_complete(self) -> bool:
        """Whether it leaves the rows no order of their own."""
        return bool(self.keys) and len(self.run) < MIN_RUN * (self.run[-1] + 1)


def _find_sorting(columns: np.ndarray) -> Sorting:
    """From (rows, columns) in their order."""
    keys: list[int] = []
    is_tied, steps = np.ones(len(columns) - 1, bool), np.diff(columns, axis=0)
    while is_tied.sum() >= MIN_ROWS / 2:
        ups, downs = np.sum(steps[is_tied] > 0, axis=0), np.sum(steps[is_tied] < 0, axis=0)
        changes, against = ups + downs, np.minimum(ups, downs)
        is_sorted = (against < MOST_SORTED_PARTS) & (against <= changes / 10)
        if not keys:
            few = np.flatnonzero(changes < MOST_KINDS)
            is_sorted[few] |= changes[few] < [len(pd.unique(columns[:, c])) for c in few]
        if not len(found := np.flatnonzero(is_sorted & (changes > 0))):
            break
        keys.append(int(found[changes[found].argmin()]))
        is_tied &= ~(np.abs(steps[:, keys[-1]]) > 0)
    outer = steps[:, keys[0]] if keys else np.zeros(len(steps))
    is_restart = min(outer > 0, outer < 0, key=np.sum)
    if np.sum(is_restart) > np.sum(np.abs(outer) > 0) / 10:  # Those are kinds, in any order.
        is_restart[:] = False
    return Sorting(keys, *(np.append(0, np.cumsum(steps)) for steps in (~is_tied, is_restart)))


def _come_by_class(labels: np.ndarray) -> bool:
    """Whether the class changes between rows far more seldom than it would by chance."""
    by_chance = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2)
    return bool(np.mean(np.diff(labels) != 0) < by_chance / 10)


def _pilot_errors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of ridge regression on random features, too few to learn any stretch of rows by heart."""
    rng, x = np.random.default_rng(0), np.arcsinh(x, dtype=float)
    count = min(len(x) // 8, PILOT_FEATURES)
    directions = rng.normal(size=(x.shape[1], count)) * rng.uniform(0.3, 2, count)
    waves = x.astype(np.float32) @ (directions / x.shape[1] ** 0.5).astype(np.float32)
    waves += rng.uniform(0, 2 * np.pi, count)
    parts = np.ones(len(x)), x[:, : len(x) // 8], np.sin(waves, out=waves)
    features = np.column_stack([part.astype(np.float32, copy=False) for part in parts])
    fit = features[:: 1 + len(x) // PILOT_ROWS].astype(float)
    gram = fit.T @ fit + 0.01 * np.eye(fit.shape[1])
    weights = np.linalg.solve(gram, fit.T @ y[:: 1 + len(x) // PILOT_ROWS])
    return y - features @ weights.astype(np.float32)


def _wander(columns: np.ndarray, keys: np.ndarray) -> bool:
    """Whether any of (rows, columns) moves in small steps that the sort keys do not explain."""
    if not columns.size:
        return False
    scores, keys = (normal_scores(np.nan_to_num(values)) for values in (columns, keys))
    errors = _pilot_errors(keys, scores)
    variance, steps = errors.var(axis=0), np.mean(np.diff(errors, axis=0) ** 2, axis=0) / 2
    limit = min(0.5, 1 - 5 / len(errors) ** 0.5)
    return bool(np.any((variance > 0.2 * scores.var(axis=0)) & (steps < limit * variance)))
