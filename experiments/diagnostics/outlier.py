"""PSIS-LOO against a refit without each row, on a small network with one planted outlier."""

import functools
import itertools
import warnings

import numpy as np
import pandas as pd

import uqflax as uq
from experiments.study import Study, with_error

ROWS, NOISE_SD, OUTLIER_SDS, TABLES = 30, 0.3, (0, 4, 8), 5
K_HAT_BANDS = {"Up to 0.5": 0.5, "0.5 to 0.7": 0.7, "0.7 to 1": 1, "Above 1": np.inf}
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
    rows, outliers, count = (
        (12, OUTLIER_SDS[-1:], 1) if study.is_quick else (ROWS, OUTLIER_SDS, TABLES)
    )
    cases = itertools.product([rows], outliers, range(count), [uq.MCMC()])
    return pd.concat(
        study.step("outlier", (case, MODEL), functools.partial(estimates, *case)) for case in cases
    )


def by_outlier(rows: pd.DataFrame) -> pd.DataFrame:
    def summary(sds: float, each: pd.DataFrame) -> dict:
        planted, others = each[each.row == 0], each[each.row != 0]
        totals = each.groupby("seed").sum(numeric_only=True)
        return {
            "Outlier": f"{sds} sd" if sds else "None",
            "Chains pass": f"{(planted.chains == 'pass').sum()} of {len(planted)}",
            "Its row flagged": f"{planted.flagged.sum()} of {len(planted)}",
            "Others flagged": f"{others.flagged.sum()} of {len(others)}",
            "elpd by refits": with_error(totals.refit, 1),
        } | {
            f"Error of {name}": with_error(totals[name] - totals.refit)
            for name in ("WAIC", "PSIS", "PSIS with refits")
        }

    return pd.DataFrame(summary(sds, each) for sds, each in rows.groupby("outlier_sds"))


def by_k_hat(rows: pd.DataFrame) -> pd.DataFrame:
    bands = pd.cut(rows.k_hat, [-np.inf, *K_HAT_BANDS.values()], labels=list(K_HAT_BANDS))
    return pd.DataFrame(
        {
            "k-hat": band,
            "Rows": len(errors),
            "RMS error of PSIS": f"{errors.pow(2).mean() ** 0.5:.2f}",
            "Largest": f"{errors.abs().max():.2f}",
        }
        for band, errors in (rows.PSIS - rows.refit).groupby(bands, observed=True)
    )


def tables(study: Study) -> dict[str, pd.DataFrame]:
    rows = run(study).reset_index(drop=True)
    return {
        "PSIS-LOO against refits: whole tables": by_outlier(rows),
        "Single rows": by_k_hat(rows),
    }
