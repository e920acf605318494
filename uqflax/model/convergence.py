"""Have a model's chains converged? Judged on predictions and log density, never on weights."""

import dataclasses
from typing import Any

import numpy as np

from uqflax.diagnostics.convergence import Convergence, check_chains, too_short
from uqflax.errors import NotAssessableError
from uqflax.model.model import Model
from uqflax.model.posterior import USE_KFOLD, Posterior, data_of_fit

MAX_ROWS, MAX_PREDICTIONS = 100, 400
SAMPLER_FIGURES = "step_size", "divergences"  # by chain, in the report of a method that has them


@dataclasses.dataclass(frozen=True, eq=False)
class ModelConvergence(Convergence):
    """The `Convergence` of a log density, and then of predictions. What is not known is None."""

    step_size: Any = None  # (chains,)
    divergences: Any = None  # (chains,)
    draws: Any = None  # (chains, draws, quantities)


def convergence(model: Model, x: Any, y: Any = None, *, errors: Any = None) -> ModelConvergence:
    """R-hat, ESS and each chain's health, given the data of the fit."""
    data, method = data_of_fit(model, x, y, errors), model.config.method
    if method.kind == "approximation":
        why = f"{type(method).__name__}'s draws are independent, so R-hat cannot judge them"
        return ModelConvergence("not assessable", f"{why}: {USE_KFOLD}.")
    try:
        posterior = Posterior.of(model, data)
    except NotAssessableError as error:
        return ModelConvergence("not assessable", str(error))
    by_name = posterior.predictions(model.rows.train[:MAX_ROWS])
    predictions = np.concatenate(list(by_name.values()), axis=-1).reshape(*posterior.shape, -1)
    # A known noise level is the same in every draw.
    varying = predictions[..., np.ptp(predictions, axis=(0, 1)) > 0]
    if varying.shape[-1] > MAX_PREDICTIONS:
        varying = np.random.default_rng(0).choice(varying, MAX_PREDICTIONS, replace=False, axis=2)
    draws = np.dstack([model.predictor.arrays["log_density"], varying])
    told: dict[str, Any] = {
        n: np.array(model.report[n]) for n in SAMPLER_FIGURES if n in model.report
    }
    if reason := too_short(*posterior.shape):  # `check_chains` might take them to be transposed.
        result = Convergence("not assessable", reason)
    else:
        diverged = int(np.sum(told.get("divergences", 0)))
        result = check_chains(draws, diverged, model.report.get("steps"))
    return ModelConvergence(**vars(result), **told, draws=draws)
