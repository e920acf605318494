"""Which rows each fit of a study may know, and which it is scored on."""

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.names import find_columns
from uqflax.data.npz import arrays_in
from uqflax.data.splits import DEFAULT_FOLDS
from uqflax.errors import InputError
from uqflax.model import Config
from uqflax.model.batches import Plan
from uqflax.options import Options, option


class Split(NamedTuple):
    """Indices among the rows given."""

    known: np.ndarray
    held_out: np.ndarray


class Folding(Options):
    """How the rows are dealt into splits."""

    folds: int | None = option(None, f"Folds to cut the rows into. Default: {DEFAULT_FOLDS}.")
    test_rows: Any = option(
        None, "In place of folds: an NPZ file whose `test` has each split's row indices, from 0."
    )
    groups: Any = option(None, "A column whose equal values share a fold.")
    time_ordered: bool = option(False, "Predict each block of rows from those before it.")

    def divide(self, data: Dataset, seed: int) -> tuple[list[Split], np.ndarray]:
        """The splits, and the (usable rows,) group numbers."""
        group = _group_numbers(data, self.groups)
        if self.test_rows is None:
            folds = DEFAULT_FOLDS if self.folds is None else self.folds
            return _into_folds(data, group, folds, self.time_ordered, seed), group
        if self.folds is not None or self.groups is not None or self.time_ordered:
            raise InputError("test_rows sets the splits. Leave out folds, groups and time_ordered.")
        return _as_given(data, self.test_rows), group


def plans_for(data: Dataset, config: Config, splits: list[Split]) -> list[Plan]:
    """A plan for each split. None is told of its held-out rows, so none can learn from them."""
    inner = config.splits.replace(test_fraction=0.0)
    divided = [inner.divide(split.known, config.seed) for split in splits]
    config = config.for_tasks(data, [len(rows.train) for rows in divided])
    return [Plan(config, rows, stream=k) for k, rows in enumerate(divided)]


def _into_folds(
    data: Dataset, group: np.ndarray, folds: int, time_ordered: bool, seed: int
) -> list[Split]:
    most = group.max() + 1 - time_ordered
    if not 2 <= folds <= most:
        raise InputError(f"folds must be from 2 to {most:,} for these data, not {folds}.")
    fold = _in_order(group, folds) if time_ordered else _at_random(group, folds, seed)
    return [
        Split(data.usable[fold < k if time_ordered else fold != k], data.usable[fold == k])
        for k in range(folds)
    ]


def _as_given(data: Dataset, test_rows: Any) -> list[Split]:
    """From each split's test rows, or an NPZ file with those as `test`. All others are known."""
    if isinstance(test_rows, str | os.PathLike):
        if "test" not in (arrays := arrays_in(test_rows) or {}):
            raise InputError(f"{test_rows} must be an NPZ file with an array `test`.")
        test_rows = np.atleast_2d(arrays["test"])
    splits = []
    for k, rows in enumerate(map(np.asarray, test_rows)):
        are_indices = rows.ndim == 1 and rows.dtype.kind in "iu"
        is_held = np.isin(data.usable, rows)
        if not (are_indices and np.isin(rows, np.arange(len(data.x))).all() and is_held.any()):
            raise InputError(
                f"The test rows of split {k} must be a list of indices from 0 to "
                f"{len(data.x) - 1:,}, with at least one row that has a target."
            )
        splits.append(Split(data.usable[~is_held], data.usable[is_held]))
    if not splits:
        raise InputError("test_rows holds no split. Give a list of row indices for each.")
    return splits


def _group_numbers(data: Dataset, groups: Any) -> np.ndarray:
    """(usable rows,) counted from 0 in order of appearance. With no groups, each row is one."""
    if groups is None:
        return np.arange(len(data.usable))
    if isinstance(groups, str):
        (name,) = find_columns([groups], data.table.names)
        if name in (feature.name for feature in data.schema.features):
            raise InputError(f"{name!r} sets the groups, so it cannot be a feature. Drop it.")
        codes = data.table.labels(name).codes
    elif np.shape(groups) == (len(data.x),):
        codes = pd.Series(groups).factorize()[0]
    else:
        raise InputError(f"groups has shape {np.shape(groups)}. Make it ({len(data.x)},).")
    if len(lost := data.usable[codes[data.usable] < 0]):
        raise InputError(f"The group is missing in {data.table.where(lost[0])}. Fill it in.")
    return pd.factorize(codes[data.usable])[0]


def _at_random(group: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. Groups go to the emptiest fold, the largest first."""
    sizes, filled = np.bincount(group), np.zeros(folds, int)
    shuffled, fold = np.random.default_rng(seed).permutation(len(sizes)), np.empty_like(sizes)
    for g in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold[g] = filled.argmin()
        filled[fold[g]] += sizes[g]
    return fold[group]


def _in_order(group: np.ndarray, folds: int) -> np.ndarray:
    """Each row's fold, which is -1 in the first block. Blocks have equally many groups."""
    if (np.diff(group) < 0).any():
        raise InputError("Time-ordered folds need each group's rows together. Sort them by time.")
    return group * (folds + 1) // (group.max() + 1) - 1
