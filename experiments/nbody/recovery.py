"""Initial conditions recovered through the emulator, for clusters whose truth is known."""

import functools

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import qmc

import uqflax as uq
from experiments.nbody import posterior
from experiments.nbody.bench import INPUTS, OBSERVED, TARGETS, Bench, panels
from experiments.nbody.posterior import CHAINS, HIGH, LOW, MEASUREMENT_SD
from experiments.study import print_table

PRIOR_SD = (HIGH - LOW) / 12**0.5


def measurements(bench: Bench) -> np.ndarray:
    """(clusters, 3) the fresh runs' outputs, with measurement errors."""
    return np.random.default_rng(OBSERVED).normal(bench.fresh[TARGETS], MEASUREMENT_SD)


def sample(bench: Bench) -> pd.DataFrame:
    """A row for each cluster, chain and draw, in that order."""
    sizes, moments = bench.sizes, posterior.measurement(bench.emulator.as_function())
    run, parts = posterior.sampler(moments, sizes.warmup, sizes.draws), []
    for i, observed in enumerate(measurements(bench)[: sizes.sampled_clusters]):
        x, diverged = map(np.asarray, run(jax.random.key(i), observed))
        draws = pd.DataFrame(x.reshape(-1, len(INPUTS)), columns=INPUTS)
        parts.append(draws.assign(cluster=i, diverged=diverged.ravel()))
    return pd.concat(parts, ignore_index=True)


def summary(x: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> pd.DataFrame:
    """A row for each input, from weighted points (points, 3) of one posterior."""
    mean = weights @ x
    std, below = np.sqrt(weights @ (x - mean) ** 2), weights @ (x < truth)
    return pd.DataFrame({"input": INPUTS, "truth": truth, "mean": mean, "std": std, "below": below})


def integrate(bench: Bench, correlated: bool) -> pd.DataFrame:
    """Three inputs are few enough to weigh a grid, which all the clusters share."""
    moments = posterior.measurement(bench.emulator.as_function(), correlated)
    grid = qmc.scale(qmc.Sobol(len(INPUTS), seed=0).random(bench.sizes.grid_points), LOW, HIGH)
    truths, observed = bench.fresh[INPUTS].to_numpy(float), measurements(bench)
    on_grid, parts = posterior.log_likelihoods(moments, grid), []
    for i, at_truth in enumerate(posterior.log_likelihoods(moments, truths)(observed)):
        weights = softmax(log_likelihood := on_grid(observed[i]))
        whole = {"denser": weights @ (log_likelihood > at_truth), "ess": 1 / (weights @ weights)}
        parts.append(summary(grid, weights, truths[i]).assign(cluster=i, **whole))
    return pd.concat(parts, ignore_index=True)


def line(name: str, rows: pd.DataFrame) -> dict[str, str]:
    cells = {"Posterior": name, "Clusters": str(rows.cluster.nunique())}
    for prior_sd, (column, own) in zip(PRIOR_SD, rows.groupby("input", sort=False), strict=True):
        inside, width = own.below.between(0.05, 0.95).mean(), own["std"].median() / prior_sd
        cells[f"`{column}`"] = f"{inside:.1%}, {width:.2f}"
    return cells | {"All three": f"{(rows.denser < 0.9).mean():.1%}" if "denser" in rows else ""}


def picture(x: np.ndarray, truths: np.ndarray) -> Figure:
    """From draws (clusters, draws, 3)."""
    figure, axes = panels()
    lower, median, upper = np.quantile(x, [0.05, 0.5, 0.95], axis=1)
    for i, (ax, name) in enumerate(zip(axes, INPUTS, strict=True)):
        ax.plot([LOW[i], HIGH[i]], [LOW[i], HIGH[i]], color="0.5", linewidth=1)
        ax.vlines(truths[:, i], lower[:, i], upper[:, i], alpha=0.6)
        ax.plot(truths[:, i], median[:, i], "o", markersize=4)
        ax.set(title=name, xlabel="truth", ylabel="posterior median and 90%")
    return figure


def report(bench: Bench) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The summaries of the sampled clusters: by NUTS, and on the grid."""
    sizes, step = bench.sizes, bench.study.step
    shared = bench.options, sizes.fresh_runs, MEASUREMENT_SD
    settings = shared, sizes.sampled_clusters, sizes.warmup, sizes.draws
    draws = step("nuts", settings, lambda: sample(bench))
    full, diagonal = (
        step("grid", (shared, sizes.grid_points, kept), functools.partial(integrate, bench, kept))
        for kept in (True, False)
    )
    x = draws[INPUTS].to_numpy(float).reshape(sizes.sampled_clusters, -1, len(INPUTS))
    truths, equal = (
        bench.fresh[INPUTS].to_numpy(float)[: len(x)],
        np.full(x.shape[1], 1 / x.shape[1]),
    )
    each = (summary(x[i], equal, truths[i]).assign(cluster=i) for i in range(len(x)))
    nuts, same = pd.concat(each, ignore_index=True), full[full.cluster < len(x)]
    bench.save(picture(x, truths), "recovery")

    rows = {"NUTS": nuts, "grid": full, "grid, without the correlations": diagonal}
    table = pd.DataFrame([line(name, own) for name, own in rows.items()])
    print_table("Recovery: share of truths in the 90% interval, median sd / prior sd", table)
    chains = np.moveaxis(x.reshape(len(x), CHAINS, sizes.draws, -1), 0, 2)
    rhat, ess = uq.diagnostics.rhat(chains).max(axis=1), uq.diagnostics.ess_bulk(chains)
    shift, ratio = (nuts["mean"] - same["mean"]).abs() / same["std"], nuts["std"] / same["std"]
    print(
        f"\nNUTS: R-hat is below 1.01 for {np.sum(rhat < 1.01)} of {len(x)} clusters and at most "
        f"{rhat.max():.3f}, bulk ESS is at least {ess.min():.0f}, and {draws.diverged.sum()} of "
        f"{len(draws):,} steps diverged. Its means are within {shift.max():.2f} sd of the grid's, "
        f"and its sds {ratio.min():.2f} to {ratio.max():.2f} times the grid's. The grid's ESS has "
        f"a median of {full.ess.median():,.0f}, and is at least {full.ess.min():.0f}."
    )
    return nuts, same
