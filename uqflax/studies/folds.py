"""Which rows each fit of a study may know, and which it is scored on."""

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, Dependence
from uqflax.data.npz import arrays_in
from uqflax.data.splits import DEFAULT_FOLDS, Splits
from uqflax.errors import InputError
from uqflax.model import Config
from uqflax.model.batches import Plan
from uqflax.model.wild_cells import without_wild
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

    def divide(self, data: Dataset, dependence: Dependence, config: Config) -> list[Split]:
        if self.test_rows is None:
            folds = DEFAULT_FOLDS if self.folds is None else self.folds
            return _into_folds(
                without_wild(data, data.usable, config), dependence, folds, config.seed
            )
        if self.folds is not None or dependence.is_time_ordered:
            raise InputError("test_rows sets the splits. Leave out folds and time_ordered.")
        return _as_given(data, self.test_rows)


def with_dependence(config: Config, groups: Any, time_ordered: bool) -> Config:
    """A study takes `groups` and `time_ordered` as arguments, or within its `Splits`."""
    splits: Splits = config.splits
    if groups is not None and splits.groups is not None and groups is not splits.groups:
        raise InputError("Give groups only once: as an argument, or in Splits.")
    groups = splits.groups if groups is None else groups
    time_ordered = time_ordered or splits.time_ordered
    return config.replace(splits=splits.replace(groups=groups, time_ordered=time_ordered))


def plans_for(
    data: Dataset, config: Config, splits: list[Split], dependence: Dependence = INDEPENDENT
) -> list[Plan]:
    """A plan for each split. None is told of its held-out rows, so none can learn from them."""
    inner = config.replace(splits=config.splits.replace(test_fraction=0.0))
    dependence = INDEPENDENT if config.splits.independent else dependence
    plans = [
        Plan.of(data, inner, known, dependence.for_inner_split(known), k)
        for k, (known, _) in enumerate(splits)
    ]
    config = config.for_tasks(data, [len(plan.rows.train) for plan in plans])
    return [plan._replace(config=config) for plan in plans]


def are_mixed(splits: list[Split], dependence: Dependence) -> bool:
    """Whether splits that were given part most of the blocks that they could, as random ones do."""
    if dependence.blocks is None or dependence.is_time_ordered:
        return False
    known, held_out = (dependence.blocks[rows] for rows in splits[0])
    is_parted = np.isin(held_out, known)
    return 2 * is_parted.sum() > np.sum(is_parted | pd.Series(held_out).duplicated(keep=False))


def _into_folds(rows: np.ndarray, dependence: Dependence, folds: int, seed: int) -> list[Split]:
    is_ordered = dependence.is_time_ordered
    block = dependence.moments(rows) if is_ordered else dependence.block_numbers(rows)
    most = block.max() + 1 - is_ordered
    if not 2 <= folds <= most:
        raise InputError(f"folds must be from 2 to {most:,} for these data, not {folds}.")
    # In time, the first of folds + 1 parts is never predicted.
    fold = block * (folds + 1) // (most + 1) - 1 if is_ordered else _at_random(block, folds, seed)
    return [
        Split(rows[fold < k if is_ordered else fold != k], rows[fold == k]) for k in range(folds)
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


def _at_random(group: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. Groups go to the emptiest fold, the largest first."""
    sizes, filled = np.bincount(group), np.zeros(folds, int)
    shuffled, fold = np.random.default_rng(seed).permutation(len(sizes)), np.empty_like(sizes)
    for g in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold[g] = filled.argmin()
        filled[fold[g]] += sizes[g]
    return fold[group]
