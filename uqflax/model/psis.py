"""Leave-one-out cross-validation of a fitted model, by importance sampling of its draws."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from uqflax import diagnostics
from uqflax.data.dataset import Dataset
from uqflax.diagnostics import Loo, Waic
from uqflax.diagnostics.convergence import too_short
from uqflax.errors import NotAssessableError, UqflaxWarning
from uqflax.model.model import Model
from uqflax.model.posterior import USE_KFOLD, Posterior, points_of


@dataclasses.dataclass(frozen=True, eq=False)
class ModelLoo(Loo):
    """`diagnostics.Loo` for a model's training rows, in the data's order."""

    rows: np.ndarray  # (points,) indices among the rows given to fit
    lines: np.ndarray  # (points,) each one's line in a text file, or else its number; from 1
    pit: np.ndarray | None  # (points, targets) uniform if calibrated; None for classes
    waic: Waic | None  # None for an approximation, since WAIC has no correction for it
    notes: tuple[str, ...] = ()  # why the estimate may not be believed

    @property
    def influential_lines(self) -> np.ndarray:
        """The lines of the rows whose estimate is unreliable, the highest k-hat first."""
        return self.lines[worst_first(self)]


def has_point_estimates(model: Model) -> bool:
    """Whether the rows shaped the model in a way that no weighting of its draws can undo."""
    recipe = model.predictor.recipe
    try:
        jax.eval_shape(lambda: recipe.method.draw_prior(recipe, jax.random.key(0)))
    except NotAssessableError:
        return True
    every = recipe.architecture.shapes.keys()
    return bool(every - model.report.get("weights", every))


def has_dependent_rows(model: Model, data: Dataset) -> bool:
    """Whether a row that is left out would leave its repeats or neighbours behind to train."""
    splits = model.config.splits
    return splits.groups is not None or splits.dependence(data).matters(model.rows.train)


def worst_first(result: Loo) -> np.ndarray:
    return result.influential[np.argsort(-result.pareto_k[result.influential], kind="stable")]


def by_importance(posterior: Posterior) -> ModelLoo:
    data, densities, loos, waics, pits = posterior.data, posterior.densities, [], [], []
    shows_efficiency = posterior.has_chains and not too_short(*posterior.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UqflaxWarning)  # A chunk's counts would mislead.
        for rows in posterior.chunks():
            log_lik = posterior.log_lik(rows)
            if not (is_finite := np.isfinite(log_lik).reshape(-1, len(rows)).all(axis=0)).all():
                place = data.table.where(rows[is_finite.argmin()])
                raise NotAssessableError(f"A draw gives {place} no likelihood, so {USE_KFOLD}.")
            r_eff = diagnostics.relative_efficiency(log_lik) if shows_efficiency else 1.0
            loos.append(diagnostics.loo(log_lik, r_eff, **densities))
            if posterior.has_chains:
                waics.append(diagnostics.waic(log_lik))
            if data.schema.classes is None:
                cdfs = np.moveaxis(posterior.cdf(rows), -1, 0)
                pits.append([diagnostics.loo_pit(log_lik, c, r_eff, **densities) for c in cdfs])

    def joined(parts: list, *names: str) -> dict[str, Any]:
        return {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}

    points = points_of(data, posterior.rows)
    return ModelLoo(
        **joined(loos, "pointwise", "in_sample", "pareto_k", "refitted"),
        k_threshold=loos[0].k_threshold,
        rows=posterior.rows,
        lines=data.table.lines[posterior.rows],
        points=points,
        pit=np.hstack(pits).T if pits else None,
        waic=Waic(**joined(waics, "pointwise", "penalty"), points=points) if waics else None,
    )
