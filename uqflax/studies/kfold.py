"""K-fold cross-validation, which suits every method. All folds are one batch of tasks."""

import dataclasses
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.splits import DEFAULT_FOLDS
from uqflax.diagnostics import Elpd
from uqflax.engine.layout import Hardware
from uqflax.errors import warn
from uqflax.model import Config, Model
from uqflax.model.batches import fit_all
from uqflax.model.posterior import points_of
from uqflax.studies.folds import Folding, plans_for, with_dependence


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
    data = Dataset.of(x, y, task, errors, columns, reading, config.splits.groups)
    dependence, usable = config.splits.dependence(data), data.usable
    splits = Folding(folds=folds).divide(data, dependence, config)
    plans = plans_for(data, config, splits, dependence)
    models = fit_all(data, plans, lambda plan: f"Fold {plan.stream}", progress, hardware)
    warn([*dependence.notes, *(note for model in models for note in model.notes)])

    log_prob, fold = np.zeros(len(usable)), np.full(len(usable), -1)
    for k, (model, (_, held_out)) in enumerate(zip(models, splits, strict=True)):
        fold[usable.searchsorted(held_out)] = k
        p = model.predict_rows(data, held_out)
        log_prob[fold == k] = p.joint_log_prob(data.truth(held_out))

    rows, log_prob, fold = (a[fold >= 0] for a in (usable, log_prob, fold))
    group, points = dependence.clusters(rows), points_of(data, rows)
    totals: np.ndarray = log_prob
    if config.splits.groups is not None or dependence.matters(rows):
        points, totals = np.column_stack([points, group]), np.bincount(group, log_prob)
    return KFold(totals, rows, log_prob, fold, tuple(models), points=points)
