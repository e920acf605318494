"""The status of a model's draws, which stands beside the verdict on its error bars."""

import dataclasses
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.diagnostics.convergence import check_loo
from uqflax.errors import NotAssessableError
from uqflax.model.convergence import SAMPLER_FIGURES, ModelConvergence, convergence
from uqflax.model.evaluation import finite
from uqflax.model.model import Model
from uqflax.model.posterior import Posterior
from uqflax.model.psis import by_importance, has_dependent_rows, has_point_estimates, worst_first

MAX_LOO_ROWS = 20_000  # Past this, it would slow the fit; `studies.loo` has no limit.
LISTED_LINES = 20


def with_convergence(model: Model, data: Dataset) -> Model:
    """The model with R-hat, ESS and k-hat in its metrics and report, as far as they apply."""
    chains = convergence(model, data)
    found: dict[str, Any] = {"convergence": _chain_metrics(chains)}
    parts: dict[str, Any] = {}
    if chains.rhat is not None:
        parts["chains"] = {"Log density": chains.draws[..., 0]}
        if worst := np.nanargmax([-1, *chains.rhat[1:]]):
            parts["chains"]["Worst prediction"] = chains.draws[..., worst]
    if loo := _loo(model, data, chains):
        status = check_loo(loo)
        found["loo"] = {"status": status.status, "summary": status.summary, "rows": len(loo.rows)}
        found["loo"] |= {name: float(getattr(loo, name)) for name in ("elpd", "se", "p_loo")}
        found["loo"]["influential_lines"] = loo.lines[worst_first(loo)[:LISTED_LINES]].tolist()
        parts |= {"loo": loo, "loo_lines": loo.lines}
    return dataclasses.replace(model, metrics=finite(found)).judged(model.evidence, **parts)


def _chain_metrics(chains: ModelConvergence) -> dict[str, Any]:
    metrics: dict[str, Any] = {"status": chains.status, "summary": chains.summary}
    if chains.draws is not None:
        metrics["is_broken"] = chains.stuck is not None and bool(chains.stuck.any())
    metrics |= {n: vars(chains)[n].tolist() for n in SAMPLER_FIGURES if vars(chains)[n] is not None}
    if chains.rhat is not None:
        metrics |= {"rhat": float(np.fmax.reduce(chains.rhat)), "rhat_limit": chains.rhat_limit}
        metrics |= {n: float(np.fmin.reduce(getattr(chains, n))) for n in ("ess_bulk", "ess_tail")}
    return metrics


def _loo(model: Model, data: Dataset, chains: ModelConvergence) -> Any:
    if len(model.rows.train) > MAX_LOO_ROWS or np.any(chains.stuck) or has_point_estimates(model):
        return None
    try:
        posterior = Posterior.of(model, data)
        return None if has_dependent_rows(model, data) else by_importance(posterior)
    except NotAssessableError:
        return None
