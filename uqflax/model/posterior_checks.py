"""Checks of a predictor's draws at the rows that trained it: R-hat, ESS and PSIS-LOO."""

import dataclasses
import math
import warnings
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from uqflax import diagnostics
from uqflax.data.dataset import Dataset
from uqflax.data.scaling import row_chunks
from uqflax.diagnostics import Convergence, Loo, Waic, check_chains, check_loo
from uqflax.diagnostics.chains import too_short
from uqflax.errors import NotAssessableError, UqflaxWarning
from uqflax.model.predictor import Predictor

USE_KFOLD = "score it by K-fold cross-validation, with uqflax.studies.kfold"
MAX_ROWS, MAX_PREDICTIONS = 100, 400  # that R-hat is computed for
MAX_LOO_ROWS = 20_000  # Past this, it would slow the fit; `studies.loo` has no limit.
LISTED_LINES = 20
SAMPLER_FIGURES = "step_size", "divergences"  # by chain, in the report of a method that has them


class PosteriorChecks(NamedTuple):
    """The fields of an `Evaluation` that are about the draws, and so outlast new test rows."""

    convergence: dict[str, Any] | None = None
    loo: dict[str, Any] | None = None
    chains: dict[str, np.ndarray] = {}  # noqa: RUF012
    pointwise_loo: Loo | None = None
    loo_lines: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ModelConvergence(Convergence):
    """The `Convergence` of a log density, and then of predictions. What is not known is None."""

    step_size: Any = None  # (chains,)
    divergences: Any = None  # (chains,)
    draws: Any = None  # (chains, draws, quantities)


@dataclasses.dataclass(frozen=True, eq=False)
class ModelLoo(Loo):
    """`diagnostics.Loo` for a model's training rows, in the data's order."""

    rows: np.ndarray  # (points,) indices among the rows given to fit
    lines: np.ndarray  # (points,) each one's line in a text file, or else its number; from 1
    pit: np.ndarray | None  # (points, targets) uniform if calibrated; None for classes or positions
    waic: Waic | None  # None for an approximation, since WAIC has no correction for it
    notes: tuple[str, ...] = ()  # why the estimate may not be believed

    @property
    def worst_first(self) -> np.ndarray:
        """The points whose estimate is unreliable, the highest k-hat first."""
        return self.influential[np.argsort(-self.pareto_k[self.influential], kind="stable")]

    @property
    def influential_lines(self) -> np.ndarray:
        """The lines of the rows whose estimate is unreliable, the highest k-hat first."""
        return self.lines[self.worst_first]


def check_posterior(predictor: Predictor, data: Dataset) -> PosteriorChecks:
    """All the checks that apply to these draws and are quick, given the data of the fit."""
    chains, traces = convergence_of(predictor, data), {}
    if chains.rhat is not None:
        traces["Log density"] = chains.draws[..., 0]
        if worst := np.nanargmax([-1, *chains.rhat[1:]]):
            traces["Worst prediction"] = chains.draws[..., worst]
    checks = PosteriorChecks(_convergence_figures(chains), chains=traces)
    if len(predictor.split.train) > MAX_LOO_ROWS or np.any(chains.stuck):
        return checks
    try:
        posterior = Posterior(predictor, data)
        if posterior.has_point_estimates or posterior.has_dependent_rows:
            return checks
        loo = posterior.loo()
    except NotAssessableError:
        return checks
    return checks._replace(loo=_loo_figures(loo), pointwise_loo=loo, loo_lines=loo.lines)


def convergence_of(predictor: Predictor, data: Dataset) -> ModelConvergence:
    """R-hat and ESS of the log density and of predictions, since weights have symmetries."""
    method, report = predictor.config.method, predictor.draws.report
    if method.kind == "approximation":
        why = f"{type(method).__name__}'s draws are independent, so R-hat cannot judge them"
        return ModelConvergence("not assessable", f"{why}: {USE_KFOLD}.")
    try:
        posterior = Posterior(predictor, data)
    except NotAssessableError as error:
        return ModelConvergence("not assessable", str(error))
    by_name = posterior.predictions(predictor.split.train[:MAX_ROWS])
    predictions = np.concatenate(list(by_name.values()), axis=-1).reshape(*posterior.shape, -1)
    # A known noise level is the same in every draw.
    varying = predictions[..., np.ptp(predictions, axis=(0, 1)) > 0]
    if varying.shape[-1] > MAX_PREDICTIONS:
        varying = np.random.default_rng(0).choice(varying, MAX_PREDICTIONS, replace=False, axis=2)
    draws = np.dstack([predictor.draws.arrays["log_density"], varying])
    figures: dict[str, Any] = {n: np.array(report[n]) for n in SAMPLER_FIGURES if n in report}
    if reason := too_short(*posterior.shape):  # `check_chains` might take them to be transposed.
        result = Convergence("not assessable", reason)
    else:
        result = check_chains(
            draws, int(np.sum(figures.get("divergences", 0))), report.get("steps")
        )
    return ModelConvergence(**vars(result), **figures, draws=draws)


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """A predictor's draws one by one, with the data of its fit. It refuses draws of no posterior.

    Methods take indices of the data's rows, and give (*shape, rows, ...) in float64.
    """

    predictor: Predictor
    data: Dataset

    def __post_init__(self) -> None:
        method, arrays = self.predictor.config.method, self.predictor.draws.arrays
        name = type(method).__name__
        if method.kind == "members":
            raise NotAssessableError(f"{name} gives no posterior draws, so {USE_KFOLD}.")
        if method.kind == "approximation" and not {"log_q", "log_prior"} <= arrays.keys():
            raise NotAssessableError(f"{name}'s draws have no known density, so {USE_KFOLD}.")

    @property
    def has_chains(self) -> bool:
        return self.predictor.config.method.kind == "chains"

    @property
    def has_point_estimates(self) -> bool:
        """Whether the rows shaped the model in a way that no weighting of its draws can undo."""
        recipe = self.predictor.recipe
        try:
            jax.eval_shape(lambda: recipe.method.draw_prior(recipe, jax.random.key(0)))
        except NotAssessableError:
            return True
        weights = recipe.architecture.shapes.keys()
        return bool(weights - self.predictor.draws.report.get("weights", weights))

    @property
    def has_dependent_rows(self) -> bool:
        """Whether a row that is left out would leave its repeats or neighbours behind to train."""
        splits = self.predictor.config.splits
        if splits.groups is not None:
            return True
        return splits.dependence(self.data).matters(self.predictor.split.train)

    @property
    def shape(self) -> tuple[int, ...]:
        """(chains, draws), or (draws,) for an approximation."""
        return np.shape(self.predictor.draws.arrays["log_density" if self.has_chains else "log_q"])

    @property
    def rows(self) -> np.ndarray:
        """The training rows, in the data's order."""
        return np.sort(self.predictor.split.train)

    @cached_property
    def densities(self) -> dict[str, Any]:
        """For an approximation, each draw's `log_q`, and its unnormalised log posterior `log_p`."""
        if self.has_chains:
            return {}
        arrays = self.predictor.draws.arrays
        log_lik = sum(self.log_lik(rows).sum(axis=-1) for rows in self._chunks())
        return {"log_p": log_lik + np.asarray(arrays["log_prior"]), "log_q": arrays["log_q"]}

    def predict(self, rows: np.ndarray) -> Any:
        """The `Predictive` of the draws as they were fitted, with no logit offsets."""
        return self.predictor.replace(logit_offsets=None).predict_rows(self.data, rows)

    def log_lik(self, rows: np.ndarray) -> np.ndarray:
        """The log-likelihood of all of a row's targets together, in their own units."""
        if self.data.soft_labels is not None:
            raise NotAssessableError(
                f"Soft labels have no likelihood of their own, so {USE_KFOLD}."
            )
        log_lik = self.predict(rows).draw_log_probs(self.data.truth(rows))
        return self._by_chain(self.data.sum_by_row(log_lik, rows))

    def pit(self, rows: np.ndarray) -> np.ndarray:
        """That of each target. Classes have none."""
        return self._by_chain(self.predict(rows).draw_pit(self.data.y[rows], int(rows[0])))

    def predictions(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Means and sds in the targets' units, or those of a log target's logarithm; or logits."""
        places, _ = self.data.sample_positions(rows, len(rows))
        return jax.tree.map(self._by_chain, self.predict(rows).take(places).draw_summaries())

    def loo(self) -> ModelLoo:
        """Leave-one-out cross-validation by importance sampling."""
        data, densities, loos, waics, pits = self.data, self.densities, [], [], []
        shows_efficiency = self.has_chains and not too_short(*self.shape)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UqflaxWarning)  # A chunk's counts would mislead.
            for rows in self._chunks():
                log_lik = self.log_lik(rows)
                is_finite = np.isfinite(log_lik).reshape(-1, len(rows)).all(axis=0)
                if not is_finite.all():
                    place = data.table.where(rows[is_finite.argmin()])
                    raise NotAssessableError(f"A draw gives {place} no likelihood, so {USE_KFOLD}.")
                r_eff = diagnostics.relative_efficiency(log_lik) if shows_efficiency else 1.0
                loos.append(diagnostics.loo(log_lik, r_eff, **densities))
                if self.has_chains:
                    waics.append(diagnostics.waic(log_lik))
                if not (data.schema.classes or data.schema.positions):
                    cdfs = np.moveaxis(self.pit(rows), -1, 0)
                    pits.append([diagnostics.loo_pit(log_lik, c, r_eff, **densities) for c in cdfs])

        def joined(parts: list, *names: str) -> dict[str, Any]:
            return {name: np.concatenate([getattr(p, name) for p in parts]) for name in names}

        points = points_of(data, self.rows)
        return ModelLoo(
            **joined(loos, "pointwise", "in_sample", "pareto_k", "refitted"),
            k_threshold=loos[0].k_threshold,
            rows=self.rows,
            lines=data.table.lines[self.rows],
            points=points,
            pit=np.hstack(pits).T if pits else None,
            waic=Waic(**joined(waics, "pointwise", "penalty"), points=points) if waics else None,
        )

    def _chunks(self) -> list[np.ndarray]:
        """The training rows, in parts whose outputs fit in memory."""
        rows, width = self.rows, self.predictor.recipe.architecture.width
        width *= math.prod(self.data.schema.positions)
        return [rows[part] for part in row_chunks(len(rows), math.prod(self.shape) * width)]

    def _by_chain(self, by_draw: np.ndarray) -> np.ndarray:
        return by_draw.reshape(*self.shape, *by_draw.shape[1:])


def points_of(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """What two elpds must share to be compared: rows and targets, though not features."""
    return np.column_stack([rows, data.y_by_row[rows]])


def _convergence_figures(chains: ModelConvergence) -> dict[str, Any]:
    figures: dict[str, Any] = {"status": chains.status, "summary": chains.summary}
    if chains.draws is not None:
        figures["is_broken"] = chains.stuck is not None and bool(chains.stuck.any())
    figures |= {n: vars(chains)[n].tolist() for n in SAMPLER_FIGURES if vars(chains)[n] is not None}
    if chains.rhat is not None:
        figures |= {"rhat": float(np.fmax.reduce(chains.rhat)), "rhat_limit": chains.rhat_limit}
        figures |= {n: float(np.fmin.reduce(getattr(chains, n))) for n in ("ess_bulk", "ess_tail")}
    return figures


def _loo_figures(loo: ModelLoo) -> dict[str, Any]:
    check = check_loo(loo)
    return {
        "status": check.status,
        "summary": check.summary,
        "rows": len(loo.rows),
        **{name: float(getattr(loo, name)) for name in ("elpd", "se", "p_loo")},
        "influential_lines": loo.influential_lines[:LISTED_LINES].tolist(),
    }
