"""Runs chosen by `suggest`, against as many at random and from the Halton sequence."""

import functools

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import uqflax as uq
from experiments.nbody.bench import ADDED, INPUTS, LABELS, TARGETS, Bench, at_random, panels
from experiments.nbody.make_table import INPUT_RANGES
from experiments.study import print_table, with_error


def campaign(bench: Bench, number: int) -> pd.DataFrame:
    """Each design's scores on the fresh runs, with the suggested inputs as `attrs["picks"]`."""
    sizes = bench.sizes
    added = sizes.rounds * sizes.runs_a_round
    # Any stretch of a Halton sequence fills the space, so each campaign has rows of its own.
    halton = bench.table[number * (sizes.first_runs + added) :][: sizes.first_runs + added]
    suggested = first = halton[: sizes.first_runs]
    # Nothing is held out: only the means are scored, and no temperature changes the picks' order.
    splits = uq.Splits(test_fraction=0, calibration_fraction=0)
    fit = functools.partial(bench.fit, splits=splits, recalibration="none", seed=number)

    model = fit(first)
    models = {"none": model}
    for turn in range(sizes.rounds):
        grid = uq.studies.candidates_within(model, INPUT_RANGES, seed=number * sizes.rounds + turn)
        picks = grid.iloc[uq.studies.suggest(model, grid, sizes.runs_a_round)]
        suggested = pd.concat([suggested, bench.simulate(picks, ADDED, number, 1 + turn)])
        model = fit(suggested)
    random = bench.simulate(at_random(added, ADDED, number), ADDED, number, 0)
    models |= {"random": fit(pd.concat([first, random])), "Halton": fit(halton), "suggest": model}

    x, y = bench.fresh[INPUTS], bench.fresh[TARGETS].to_numpy()
    rmse = {name: np.sqrt(((m.predict(x).mean - y) ** 2).mean(0)) for name, m in models.items()}
    result = pd.DataFrame.from_dict(rmse, "index", columns=LABELS)
    result.attrs["picks"] = suggested[INPUTS][sizes.first_runs :].to_dict("list")
    return result


def picture(picks: pd.DataFrame) -> Figure:
    figure, axes = panels()
    for ax, name in zip(axes, INPUTS, strict=True):
        counts, *_ = ax.hist(picks[name], bins=10, range=INPUT_RANGES[name], label="suggest")
        ax.axhline(np.mean(counts), color="0.3", linestyle="--", label="uniform")
        ax.set(xlabel=name, ylabel="runs chosen")
    axes[0].legend(frameon=False)
    return figure


def report(bench: Bench) -> list[pd.DataFrame]:
    sizes = bench.sizes
    settings = bench.options, sizes.fresh_runs, sizes.first_runs, sizes.rounds, sizes.runs_a_round
    results = [
        bench.study.step(f"campaign-{i}", settings, functools.partial(campaign, bench, i))
        for i in range(sizes.campaigns)
    ]
    picks = pd.concat(pd.DataFrame(result.attrs["picks"]) for result in results)
    bench.save(picture(picks), "suggest")

    scores = {name: pd.DataFrame([r.loc[name] for r in results]) for name in results[0].index}
    for other in ("random", "Halton"):
        scores[f"suggest less {other}"] = scores["suggest"] - scores[other].to_numpy()
    lines = [
        {"Added runs": name} | {label: with_error(1000 * rmse[label], 1) for label in LABELS}
        for name, rmse in scores.items()
    ]
    print_table("Choosing runs: RMSE × 1,000 on the fresh runs", pd.DataFrame(lines))
    return results
