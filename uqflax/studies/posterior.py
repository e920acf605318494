"""A fitted model's posterior, given the data of its fit: convergence, leave-one-out, and ArviZ."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.engine.loop import Runtime
from uqflax.engine.task import Task
from uqflax.errors import InputError, NotAssessableError, UqflaxWarning, warn
from uqflax.methods import fit_tasks
from uqflax.model.model import Model
from uqflax.model.posterior_checks import (
    USE_KFOLD,
    ModelConvergence,
    ModelLoo,
    Posterior,
    convergence_of,
)
from uqflax.model.train import scaled_targets


def convergence(model: Model, x: Any, y: Any = None, *, errors: Any = None) -> ModelConvergence:
    """R-hat, ESS and each chain's health, given the data of the fit."""
    return convergence_of(model.predictor, _data_of_fit(model, x, y, errors))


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
    posterior = Posterior(model.predictor, _data_of_fit(model, x, y, errors))
    chains = convergence_of(model.predictor, posterior.data)
    if np.any(chains.stuck):
        raise NotAssessableError(f"{chains.summary} Fit again, or {USE_KFOLD}.")
    notes = [chains.summary] if chains.status == "fail" else []
    if posterior.has_point_estimates:
        why = "This model's prior or some of its weights were fitted to all rows and then fixed"
        if refit:
            raise NotAssessableError(f"{why}, so a refit would be another model: {USE_KFOLD}.")
        notes.append(f"{why}, so the elpd flatters it: {USE_KFOLD}.")
    if posterior.has_dependent_rows:
        why = "These rows depend on each other, so leaving out one at a time flatters the model"
        notes.append(f"{why}: {USE_KFOLD}.")
    result = posterior.loo()
    if refit and result.influential.size:
        result = _with_refits(posterior, result, result.worst_first[:max_refits], progress)
    if count := result.influential.size:
        places = ", ".join(map(posterior.data.table.where, result.rows[result.worst_first[:5]]))
        can_refit = count <= max_refits and not (refit or notes)
        notes.append(
            f"The elpd is unreliable: k-hat is above {result.k_threshold:.2f} for {count:,} of "
            f"{len(result.rows):,} rows, most of all for {places}. "
            f"{'Pass refit=True, or' if can_refit else 'Instead,'} {USE_KFOLD}."
        )
    warn(notes)
    return dataclasses.replace(result, notes=tuple(notes))


def to_arviz(model: Model, x: Any, y: Any = None, *, errors: Any = None) -> Any:
    """An `xarray.DataTree` of the draws at the training rows, given the data of the fit.

    Its posterior holds predictions, since weights are not identified. An approximation's draws
    become one chain. Raises `NotAssessableError` for draws that are no posterior.
    """
    model.schema.refuse_positions("to_arviz")
    posterior = Posterior(model.predictor, _data_of_fit(model, x, y, errors))
    try:
        from arviz_base import from_dict
    except ImportError:
        raise ImportError("to_arviz needs ArviZ: pip install 'arviz-stats[xarray]'") from None

    rows, schema = posterior.rows, model.schema
    drawn = {
        "posterior": posterior.predictions(rows),
        "log_likelihood": {"y": posterior.log_lik(rows)},
        "sample_stats": posterior.densities or {"lp": model.predictor.draws.arrays["log_density"]},
    }
    if posterior.has_chains and "step_size" in model.report:
        step_size = np.asarray(model.report["step_size"])[:, None]
        drawn["sample_stats"]["step_size"] = np.broadcast_to(step_size, posterior.shape)
    if not posterior.has_chains:
        drawn = {group: {n: a[None] for n, a in arrays.items()} for group, arrays in drawn.items()}
        advice = "use ArviZ's loo_approximate_posterior with log_p and log_q, and no R-hat"
        warnings.warn(f"The draws are approximate: {advice}.", UqflaxWarning, stacklevel=2)

    # ArviZ pairs observations with log-likelihoods by name and shape, and ours are by row.
    truth = posterior.data.truth(rows).reshape(len(rows), -1)
    observed = {"y": truth[:, 0]} if truth.shape[1] == 1 else {"targets": truth}
    by_target = {name: ["row", "target"] for name in ("mean", "sd", "targets")}
    tree = from_dict(
        drawn | {"observed_data": observed},
        sample_dims=["chain", "draw"],
        coords={"row": rows, "target": list(schema.targets), "class": list(schema.classes or ())},
        dims={"y": ["row"], "logit": ["row", "class"], **by_target},
    )
    if "divergences" in model.report:  # Only totals are kept, so no draw has its own `diverging`.
        tree["sample_stats"].attrs["divergences"] = list(model.report["divergences"])
    return tree


def _data_of_fit(model: Model, x: Any, y: Any, errors: Any) -> Dataset:
    """Read data as `fit` took them, and check that they are the same."""

    def unless_names(given: Any) -> Any:  # The model knows its columns' names.
        names = given if isinstance(given, list | tuple) else [given]
        is_few = len(names) == len(model.schema.targets)
        return None if is_few and all(isinstance(name, str) for name in names) else given

    data = Dataset.read_like(model.schema, x, unless_names(y), unless_names(errors))
    has_same_errors = model.provenance.get("data", data.fingerprint) == data.fingerprint
    if not (np.array_equal(data.row_hashes, model.predictor.row_hashes) and has_same_errors):
        raise InputError("These are not the data of the fit. Give all the same rows, in order.")
    return data


def _with_refits(
    posterior: Posterior, result: ModelLoo, points: np.ndarray, progress: bool
) -> ModelLoo:
    """Refit without each of these points, in one batch. One whose refit fails stays flagged."""
    predictor, data = posterior.predictor, posterior.data
    seed, train = predictor.config.seed, predictor.split.train

    def without(row: int) -> Task:
        rows = train[train != row]
        y, errors = scaled_targets(data, rows, predictor.y_scaler)
        return Task(predictor.recipe, rows, predictor.x_scaler, y, errors, seed, stream=row)

    tasks = [without(row) for row in result.rows[points]]
    for point, draws in zip(
        points, fit_tasks(data.x, tasks, Runtime(progress=progress)), strict=True
    ):
        if not draws.failure:
            row = result.rows[[point]]
            p = Posterior(predictor.replace(draws=draws), data).predict(row)
            result = result.with_exact([point], data.log_prob(p, row))
            if result.pit is not None:
                result.pit[point] = p.pit(data.y[row], int(row[0]))[0]
    return result
