"""Leave-one-out cross-validation of a fitted model: by PSIS, and by refits where that fails."""

import dataclasses
import warnings
from typing import Any, cast

import numpy as np

from uqflax.engine.tasks import Task
from uqflax.errors import InputError, NotAssessableError, UqflaxWarning
from uqflax.model import Model
from uqflax.model.batches import fit_tasks
from uqflax.model.convergence import convergence
from uqflax.model.posterior import USE_KFOLD, Posterior, predict
from uqflax.model.preparation import standard_targets
from uqflax.model.psis import (
    ModelLoo,
    by_importance,
    has_dependent_rows,
    has_point_estimates,
    worst_first,
)


def loo(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    errors: Any = None,
    refit: bool = False,
    max_refits: int = 20,
    progress: bool = True,
) -> ModelLoo:
    """How well each training row is predicted from the others, given the data of the fit.

    With `refit`, the rows whose k-hat is too high are each left out of a fit of their own, up to
    `max_refits` of them. Raises `NotAssessableError` where PSIS does not apply.
    """
    if max_refits < 1:
        raise InputError(f"max_refits must be at least 1, not {max_refits}.")
    posterior = Posterior.of(model, x, y, errors)
    chains = convergence(model, posterior.data)
    if np.any(chains.stuck):
        raise NotAssessableError(f"{chains.summary} Fit again, or {USE_KFOLD}.")
    notes = [chains.summary] if chains.status == "fail" else []
    if has_point_estimates(model):
        why = "This model's prior or some of its weights were fitted to all rows and then fixed"
        if refit:
            raise NotAssessableError(f"{why}, so a refit would be another model: {USE_KFOLD}.")
        notes.append(f"{why}, so the elpd flatters it: {USE_KFOLD}.")
    if has_dependent_rows(model, posterior.data):
        why = "These rows depend on each other, so leaving out one at a time flatters the model"
        notes.append(f"{why}: {USE_KFOLD}.")
    result = by_importance(posterior)
    if refit and result.influential.size:
        result = _with_refits(posterior, result, worst_first(result)[:max_refits], progress)
    if count := result.influential.size:
        places = ", ".join(map(posterior.data.table.where, result.rows[worst_first(result)[:5]]))
        can_refit = count <= max_refits and not (refit or notes)
        notes.append(
            f"The elpd is unreliable: k-hat is above {result.k_threshold:.2f} for {count:,} of "
            f"{len(result.rows):,} rows, most of all for {places}. "
            f"{'Pass refit=True, or' if can_refit else 'Instead,'} {USE_KFOLD}."
        )
    for note in notes:
        warnings.warn(note, UqflaxWarning, stacklevel=2)
    return dataclasses.replace(result, notes=tuple(notes))


def _with_refits(
    posterior: Posterior, result: ModelLoo, points: np.ndarray, progress: bool
) -> ModelLoo:
    """Refit without each of these points, in one batch. One whose refit fails stays flagged."""
    model, data = posterior.model, posterior.data
    predictor, train = model.predictor, model.rows.train

    def without(row: int) -> Task:
        rows = train[train != row]
        y, errors = standard_targets(data, rows, predictor.units)
        return Task(predictor.recipe, rows, predictor.x_scaler, y, errors, model.config.seed, row)

    fitted = fit_tasks(data.x, [without(row) for row in result.rows[points]], progress)
    for point, draws in zip(points, fitted, strict=True):
        if not draws.failure:
            row = result.rows[[point]]
            p: Any = predict(model, data, row, arrays=draws.arrays)
            result = cast(ModelLoo, result.with_exact([point], p.joint_log_prob(data.truth(row))))
            if result.pit is not None:
                result.pit[point] = p.cdf(data.y[row])[0]
    return result
