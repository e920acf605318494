"""Simulation-based calibration of each Bayesian method, on the default network of `uqflax sbc`."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import uqflax as uq
from experiments.study import Study, with_error

LOG_LIKELIHOOD = "log-likelihood"
FLOOR = 0.1
KNOWN, VARYING = uq.Gaussian(noise_sd=1), uq.Gaussian(noise="input")
NUTS = uq.MCMC(sampler="nuts", chains=1, warmup=200, draws=100)  # 1/7 of the default's steps


class FlooredGaussian(uq.Gaussian):
    """Rules out the nearly noiseless rows that the prior often gives, and changes nothing else."""

    def parameters(self, outputs: Any, targets: int) -> Any:
        p = super().parameters(outputs, targets)
        return p._replace(scale=p.scale + FLOOR)


class Case(NamedTuple):
    method: uq.Method
    likelihood: uq.Gaussian
    replicates: int


KNOWN_NOISE = {
    "Microcanonical Langevin": Case(uq.MCMC(), KNOWN, 500),
    "NUTS": Case(NUTS, KNOWN, 500),
    "Variational": Case(uq.Variational(), KNOWN, 500),
    "Laplace, last layer": Case(uq.Laplace(prior_scale=1), KNOWN, 500),
    "Laplace, diagonal": Case(uq.Laplace(prior_scale=1, curvature="diagonal"), KNOWN, 500),
}
VARYING_NOISE = {
    "Microcanonical Langevin": Case(uq.MCMC(), VARYING, 100),
    "The same, 10 times as long": Case(uq.MCMC(thin=80), VARYING, 100),
    "NUTS": Case(NUTS, VARYING, 100),
    f"Microcanonical Langevin, {FLOOR} added to each sd": Case(uq.MCMC(), FlooredGaussian(), 500),
    "Microcanonical Langevin, prior_scale=0.5": Case(uq.MCMC(prior_scale=0.5), VARYING, 500),
}
QUICK = {"Laplace, last layer": KNOWN_NOISE["Laplace, last layer"]._replace(replicates=50)}


def ranks_of(case: Case) -> pd.DataFrame:
    """(replicates, quantities), with the rest of the result as its `attrs`."""
    result = uq.studies.sbc(**case._asdict(), progress=False)
    ranks = pd.DataFrame(result.ranks, columns=list(result.shapes))
    ranks.attrs = result.to_json()
    return ranks


def summary(name: str, ranks: pd.DataFrame) -> dict:
    result = ranks.attrs
    shapes = pd.Series(result["shapes"])
    faults = shapes.drop(LOG_LIKELIHOOD).loc[lambda shape: shape != "uniform"].value_counts()
    return {
        "Method": name,
        "Fits that worked": f"{len(ranks)} of {len(ranks) + result['failed_fits']}",
        "Draws ranked": f"{result['draws']:,} of {result['drawn']:,}",
        "Status": result["status"],
        "Least p": f"{min(result['p_values'].values()):.1g}",
        "Faulty predictions": ", ".join(f"{n} {shape}" for shape, n in faults.items()) or "none",
        "Log-likelihood": shapes[LOG_LIKELIHOOD],
        "Its mean rank": with_error(ranks[LOG_LIKELIHOOD] / result["draws"]),
    }


def draw(results: dict[str, pd.DataFrame], file: Path) -> None:
    """A column for each method, and a row each for one prediction and for the log-likelihood."""
    figure = Figure((2.1 * len(results) + 0.5, 4.2), layout="constrained")
    axes = figure.subplots(2, len(results), sharex=True, squeeze=False)
    for column, (name, ranks) in zip(axes.T, results.items(), strict=True):
        check = uq.diagnostics.check_ranks(ranks, ranks.attrs["draws"], list(ranks))
        for ax, quantity in zip(column, (ranks.columns[0], LOG_LIKELIHOOD), strict=True):
            uq.plots.sbc_ecdf(ax, check, quantity)
            ax.set(xlabel="", ylabel="")
            ax.set_title(f"{name}\n{quantity}", fontsize=8.5)
    figure.supxlabel("Rank of the truth (share of draws)", fontsize=8.5)
    figure.supylabel("ECDF − uniform (% of replicates)", fontsize=8.5)
    figure.savefig(file, dpi=100)


def tables(study: Study) -> dict[str, pd.DataFrame]:
    groups = (
        {"known": QUICK} if study.is_quick else {"known": KNOWN_NOISE, "varying": VARYING_NOISE}
    )
    results = {
        noise: {
            name: study.step("sbc", case, functools.partial(ranks_of, case))
            for name, case in cases.items()
        }
        for noise, cases in groups.items()
    }
    draw(results["known"], study.directory / "diagnostics_sbc.png")
    return {
        f"SBC with {noise} noise": pd.DataFrame(summary(*each) for each in ranks.items())
        for noise, ranks in results.items()
    }
