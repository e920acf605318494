"""PSIS-LOO against a refit without each row, on a small network with one planted outlier."""

import functools
import itertools
import warnings

import numpy as np
import pandas as pd

import uqflax as uq
from experiments.study import Study, with_error

ROWS, NOISE_SD, OUTLIER_SDS, TABLES = 30, 0.3, (0, 4, 8), 5
K_HAT_BANDS = "Up to 0.5", "Higher, but not flagged", "Flagged"
METHODS = {"Default": uq.MCMC(), "5× as long": uq.MCMC(thin=40)}
QUICK = "Default", 12, 8, 0  # chains, rows, outlier and seed
MODEL = {  # With no scaling and no temperature, a fold is the same model with one row less.
    "network": uq.MLP(width=8, depth=1),
    "likelihood": uq.Gaussian(noise_sd=NOISE_SD),
    "training": uq.Training(steps=200, validation_fraction=0),
    "splits": uq.Splits(test_fraction=0, calibration_fraction=0),
    "scaling": uq.Scaling(standardise=False),
    "recalibration": "none",
}


def simulate(rows: int, outlier_sds: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row is moved by `outlier_sds` times the noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, rows)
    y = rng.normal(np.sin(2 * x), NOISE_SD)
    y[0] += outlier_sds * NOISE_SD
    return x, y


def estimates(rows: int, outlier_sds: float, seed: int, method: uq.MCMC) -> pd.DataFrame:
    """Each row's elpd, by every route."""
    x, y = simulate(rows, outlier_sds, seed)
    options = {**MODEL, "method": method, "seed": seed, "progress": False}
    with warnings.catch_warnings(action="ignore", category=uq.UqflaxWarning):
        model = uq.fit(x, y, **options)
        psis = uq.studies.loo(model, x, y)
        mended = uq.studies.loo(model, x, y, refit=True, progress=False)
        refits = uq.studies.kfold(x, y, folds=rows, **options)
    assert psis.waic
    return pd.DataFrame(
        {
            "outlier_sds": outlier_sds,
            "seed": seed,
            "chains": model.metrics["convergence"]["status"],
            "row": psis.rows,
            "k_hat": psis.pareto_k,
            "flagged": psis.pareto_k > psis.k_threshold,
            "refit": refits.log_prob[psis.rows],
            "WAIC": psis.waic.pointwise,
            "PSIS": psis.pointwise,
            "PSIS with refits": mended.pointwise,
        }
    )


def run(study: Study) -> pd.DataFrame:
    cases = itertools.product(METHODS, [ROWS], OUTLIER_SDS, range(TABLES))
    parts = []
    for length, *table in [QUICK] if study.is_quick else cases:
        case = *table, METHODS[length]
        rows = study.step("outlier", (case, MODEL), functools.partial(estimates, *case))
        parts.append(rows.assign(length=length))
    return pd.concat(parts, ignore_index=True)


def by_outlier(rows: pd.DataFrame) -> pd.DataFrame:
    def summary(length: str, sds: float, each: pd.DataFrame) -> dict:
        planted, others = each[each.row == 0], each[each.row != 0]
        totals = each.groupby("seed").sum(numeric_only=True)
        return {
            "Chains": length,
            "Outlier": f"{sds} sd",
            "Converged": f"{(planted.chains == 'pass').sum()} of {len(planted)}",
            "Outlier flagged": f"{planted.flagged.sum()} of {len(planted)}",
            "Others flagged": f"{others.flagged.sum()} of {len(others)}",
            "elpd by refits": with_error(totals.refit, 1),
        } | {
            f"Error of {name}": with_error(totals[name] - totals.refit)
            for name in ("WAIC", "PSIS", "PSIS with refits")
        }

    groups = rows.groupby(["length", "outlier_sds"], sort=False)
    return pd.DataFrame(summary(*key, each) for key, each in groups)


def by_k_hat(rows: pd.DataFrame) -> pd.DataFrame:
    """A flagged row has two independent refits, whose gap shows the noise of the reference."""

    def rms(errors: pd.Series) -> str:
        return f"{errors.pow(2).mean() ** 0.5:.2f}" if len(errors) else ""

    bands = pd.Categorical.from_codes(np.where(rows.flagged, 2, rows.k_hat > 0.5), K_HAT_BANDS)
    lengths = pd.Categorical(rows.length, list(METHODS))
    return pd.DataFrame(
        {
            "Chains": length,
            "k-hat": band,
            "Rows": len(each),
            "RMS error of PSIS": rms(each.PSIS - each.refit),
            "RMS gap between two refits": rms(
                (each["PSIS with refits"] - each.refit)[each.flagged]
            ),
        }
        for (length, band), each in rows.groupby([lengths, bands], observed=True)
    )


def tables(study: Study) -> dict[str, pd.DataFrame]:
    rows = run(study)
    return {"PSIS-LOO against refits": by_outlier(rows), "The same, row by row": by_k_hat(rows)}
