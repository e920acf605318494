"""Initial conditions recovered through the emulator, for clusters whose truth is known."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import uqflax as uq
from experiments.nbody.bench import INPUTS, OBSERVED, TARGETS, Bench, panels
from experiments.nbody.make_table import INPUT_RANGES
from experiments.study import print_table

MEASUREMENT_SD = np.array([0.02, 0.02, 0.01])  # 2% on each radius
DRAWN_CLUSTERS = 20


def recover(bench: Bench) -> pd.DataFrame:
    """A row for each fresh run, as measured with errors. The prior drew their inputs."""
    observed = np.random.default_rng(OBSERVED).normal(bench.fresh[TARGETS], MEASUREMENT_SD)
    found = uq.studies.infer(bench.emulator, observed, MEASUREMENT_SD, bounds=INPUT_RANGES)
    return found.summary().join(bench.fresh[INPUTS].reset_index(drop=True))


def picture(rows: pd.DataFrame) -> Figure:
    figure, axes = panels()
    for ax, (name, ends) in zip(axes, INPUT_RANGES.items(), strict=True):
        ax.plot(ends, ends, color="0.5", linewidth=1)
        ax.vlines(rows[name], rows[f"{name}_lower"], rows[f"{name}_upper"], alpha=0.6)
        ax.plot(rows[name], rows[f"{name}_median"], "o", markersize=4)
        ax.set(title=name, xlabel="truth", ylabel="posterior median and 90%")
    return figure


def report(bench: Bench) -> pd.DataFrame:
    settings = bench.options, bench.sizes.fresh_runs, MEASUREMENT_SD
    rows, lines = bench.study.step("recovery", settings, lambda: recover(bench)), []
    bench.save(picture(rows[:DRAWN_CLUSTERS]), "recovery")
    for name, ends in INPUT_RANGES.items():
        inside = rows[name].between(rows[f"{name}_lower"], rows[f"{name}_upper"]).mean()
        width = rows[f"{name}_std"].median() / (np.ptp(ends) / 12**0.5)
        lines.append({"Input": f"`{name}`", "Covers": f"{inside:.1%}", "Width": f"{width:.2f}"})
    print_table("Recovery: 90% intervals, and the median sd over the prior's", pd.DataFrame(lines))
    print(
        f"\nOf {len(rows)} clusters, {rows.converged.sum()} converged and {rows.unexplained.sum()} "
        f"are unexplained. R-hat is at most {rows.rhat.max():.3f}."
    )
    return rows
