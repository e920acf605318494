"""K-fold cross-validation, which suits every method. `compare` and `enough` share its parts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, Dependence
from uqflax.data.inputs import first_matrix
from uqflax.data.splits import DEFAULT_FOLDS, NO_ROWS, Split
from uqflax.diagnostics import Elpd
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError, warn
from uqflax.model.config import Config
from uqflax.model.fit import fit_batch, read
from uqflax.model.model import Model
from uqflax.model.posterior_checks import points_of
from uqflax.options import Options, option
from uqflax.tables.reader import Reading, arrays_in
from uqflax.tables.roles import Columns


class Folding(Options):
    """How the rows are dealt into splits."""

    folds: int | None = option(
        None, f"Folds to cut the rows into. Default: {DEFAULT_FOLDS}, or none with --test_data."
    )
    test_rows: Any = option(
        None, "In place of folds: an NPZ file whose `test` has each split's row indices, from 0."
    )

    def divide(self, data: Dataset, dependence: Dependence, config: Config) -> list[Split]:
        """Each split's `test` rows, with all that its fit may know as `train`."""
        if self.test_rows is None:
            rows = np.setdiff1d(data.usable, config.rows_left_out(data))
            folds = DEFAULT_FOLDS if self.folds is None else self.folds
            return _into_folds(rows, dependence, folds, config.seed)
        if self.folds is not None or dependence.is_time_ordered:
            raise InputError("test_rows sets the splits. Leave out folds and time_ordered.")
        return _as_given(data, self.test_rows)


@dataclasses.dataclass(frozen=True, eq=False)
class KFold(Elpd):
    """The elpd that `kfold` gives.

    `pointwise` has one value for each row scored. With groups, given or found, it has their
    totals, since standard errors take points to be independent, and a group's rows are not.
    """

    rows: np.ndarray  # (scored,) indices among the rows given, in their order
    log_prob: np.ndarray  # (scored,) under the calibrated model that never saw the row
    fold: np.ndarray  # (scored,) which of `models` that is
    models: tuple[Model, ...]


def kfold(
    x: Any,
    y: Any = None,
    *,
    folds: int = DEFAULT_FOLDS,
    groups: Any = None,
    time_ordered: bool = False,
    task: str | None = None,
    errors: Any = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    hardware: Hardware | None = None,
    progress: bool = True,
    **options: Any,
) -> KFold:
    """Score each row by a model that was scaled, trained and calibrated without it.

    Args:
        x, y, task, errors, columns, reading, hardware, progress: As for `fit`.
        groups: A (rows,) array, or a column, which then is no feature. A group shares a fold.
            By default repeats do, and blocks of rows whose errors depend on their order.
        time_ordered: Cut the rows, oldest first, into `folds + 1` blocks, and predict each block
            but the first from those before it.
        options: `method`, `network`, `likelihood`, `training`, `splits`, `scaling` and `seed`.
    """
    config = with_dependence(Config(**options), groups, time_ordered)
    data = read(config, x, y, task=task, errors=errors, columns=columns, reading=reading)
    dependence, usable = config.splits.dependence(data), data.usable
    splits = Folding(folds=folds).divide(data, dependence, config)
    runtime = Runtime(hardware or Hardware(), progress=progress)
    fits = fits_within(config, data, splits, dependence)
    models = fit_all(data, fits, runtime, lambda _, split: f"Fold {split.stream}")
    warn([*dependence.notes, *(note for model in models for note in model.notes)])

    log_prob, fold = np.zeros(len(usable)), np.full(len(usable), -1)
    for k, (model, split) in enumerate(zip(models, splits, strict=True)):
        fold[usable.searchsorted(split.test)] = k
        p = model.predict_rows(data, split.test)
        log_prob[fold == k] = data.log_prob(p, split.test)

    rows, log_prob, fold = (a[fold >= 0] for a in (usable, log_prob, fold))
    group, points = dependence.clusters(rows), points_of(data, rows)
    totals: np.ndarray = log_prob
    if config.splits.groups is not None or dependence.matters(rows):
        points, totals = np.column_stack([points, group]), np.bincount(group, log_prob)
    return KFold(totals, rows, log_prob, fold, tuple(models), points=points)


def read_for_all(base: Config, networks: Sequence[Any], x: Any, y: Any, **how: Any) -> Dataset:
    """Read data once for fits of these networks. Only the user's own ones take a dict as it is."""
    configs = [base.replace(network=network) for network in networks]
    are_own = ["network" in config.own_code() for config in configs]
    if all(are_own):
        return read(configs[0], x, y, **how)
    if any(are_own) and first_matrix(x) is not None:
        raise InputError(
            "A network of your own would get this dict as it is, and a built-in one as a table. "
            "Give every fit a network of your own, or pass x as a table."
        )
    return read(configs[are_own.index(False)], x, y, **how)


def with_dependence(config: Config, groups: Any, time_ordered: bool) -> Config:
    """A study takes `groups` and `time_ordered` as arguments, or within its `Splits`."""
    splits = config.splits
    if groups is not None and splits.groups is not None and groups is not splits.groups:
        raise InputError("Give groups only once: as an argument, or in Splits.")
    groups = splits.groups if groups is None else groups
    time_ordered = time_ordered or splits.time_ordered
    return config.replace(splits=splits.replace(groups=groups, time_ordered=time_ordered))


def fits_within(
    config: Config, data: Dataset, splits: Sequence[Split], dependence: Dependence = INDEPENDENT
) -> list[tuple[Config, Split]]:
    """A fit for each split, which is never told of the test rows and so cannot learn from them."""
    config = config.replace(splits=config.splits.replace(test_fraction=0.0))
    dependence = INDEPENDENT if config.splits.independent else dependence
    inner = [
        config.split_rows(data, split.train, dependence.for_inner_split(split.train)).replace(
            stream=k
        )
        for k, split in enumerate(splits)
    ]
    config = config.resolve(data, inner)
    return [(config, split) for split in inner]


def fit_all(
    data: Dataset,
    fits: Sequence[tuple[Config, Split]],
    runtime: Runtime,
    name: Callable[[Config, Split], str],
) -> list[Model]:
    """`fit_batch`, for a study that needs every fit. `name` says which one failed."""
    models = []
    for fit, model in zip(fits, fit_batch(data, fits, runtime), strict=True):
        if isinstance(model, FitError):
            raise FitError(f"{name(*fit)}: {model}")
        models.append(model)
    return models


def _into_folds(rows: np.ndarray, dependence: Dependence, folds: int, seed: int) -> list[Split]:
    is_ordered = dependence.is_time_ordered
    block = dependence.moments(rows) if is_ordered else dependence.block_numbers(rows)
    most = block.max() + 1 - is_ordered
    if not 2 <= folds <= most:
        raise InputError(f"folds must be from 2 to {most:,} for these data, not {folds}.")
    # In time, the first of folds + 1 parts is never predicted.
    fold = block * (folds + 1) // (most + 1) - 1 if is_ordered else _at_random(block, folds, seed)
    return [
        Split(rows[fold < k if is_ordered else fold != k], NO_ROWS, rows[fold == k])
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
        if not (are_indices and np.isin(rows, np.arange(len(data))).all() and is_held.any()):
            raise InputError(
                f"The test rows of split {k} must be a list of indices from 0 to "
                f"{len(data) - 1:,}, with at least one row that has a target."
            )
        splits.append(Split(data.usable[~is_held], NO_ROWS, data.usable[is_held]))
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
