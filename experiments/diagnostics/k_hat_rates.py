"""How often k-hat flags a row whose importance ratios have a known tail, and how wrong PSIS is."""

import functools
import warnings

import pandas as pd
from scipy.stats import norm

import uqflax as uq
from experiments.diagnostics import trials
from experiments.diagnostics.trials import Rng
from experiments.study import Study

LEVERAGES, DRAWS, RUNS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99), (100, 1000, 4000), 1000


def trial(rng: Rng, draws: int, leverage: float) -> dict:
    """One row of a linear model with unit noise. The true k of its ratios is its leverage.

    The other rows predict its target as N(0, 1 / (1 - leverage)), and it is drawn from that.
    """
    predicted_sd = (1 - leverage) ** -0.5
    y = rng.normal(0, predicted_sd)
    posterior_of_mean = rng.normal(leverage * y, leverage**0.5, (draws, 1))
    with warnings.catch_warnings(action="ignore", category=uq.UqflaxWarning):
        loo = uq.diagnostics.loo(norm.logpdf(y, posterior_of_mean))
    error = loo.elpd - norm.logpdf(y, 0, predicted_sd)
    return {"k_hat": loo.pareto_k[0], "flagged": bool(loo.influential.size), "error": error}


def tables(study: Study) -> dict[str, pd.DataFrame]:
    def cell(r: pd.DataFrame) -> str:
        return f"{trials.percentages(r.flagged)} / {r.error.pow(2).mean() ** 0.5:.2f}"

    cases = {f"k = {k}": functools.partial(trial, leverage=k) for k in LEVERAGES}
    runs = trials.run(study, "k-hat", cases, DRAWS, RUNS)
    title = "k-hat: % flagged / RMS error of the row's elpd"
    return {title: trials.tabulate(runs, cell, "draws")}
