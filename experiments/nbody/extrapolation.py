"""What the flag and the error bars do for clusters far larger than any in the table."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.nbody.bench import INPUTS, LABELS, LARGE, TARGETS, Bench, panels
from experiments.nbody.make_table import INPUT_RANGES
from experiments.study import print_table

# Virial ratios and scale radii within the table's ranges. Compact clusters would cost far more.
CLUSTERS = [(0.9, 1.5), (0.5, 1.25), (0.7, 2.0), (1.1, 1.0), (1.35, 1.75)]


def predicted(bench: Bench, inputs: pd.DataFrame) -> pd.DataFrame:
    """A row for each row of `inputs` and each target."""
    model, x = bench.emulator, inputs[INPUTS]
    p, (lower, upper) = model.predict(x), model.interval(x, coverage=0.9)
    columns = {"mean": p.mean, "std": p.std, "lower": lower, "upper": upper}
    rows = x.assign(flagged=model.extrapolating(x)).merge(pd.Series(LABELS, name="target"), "cross")
    return rows.assign(**{name: np.ravel(values) for name, values in columns.items()})


def with_stars(counts: tuple[int, ...], clusters: list[tuple[float, float]]) -> pd.DataFrame:
    return pd.DataFrame([(n, *cluster) for cluster in clusters for n in counts], columns=INPUTS)


def measure(bench: Bench) -> pd.DataFrame:
    inputs = with_stars(bench.sizes.star_counts, CLUSTERS[: bench.sizes.large_clusters])
    runs = pd.concat(bench.simulate(inputs.loc[[i]], LARGE, i) for i in inputs.index)
    return predicted(bench, inputs).assign(truth=runs[TARGETS].to_numpy().ravel())


def picture(result: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    figure, axes = panels()
    for ax, target in zip(axes, LABELS, strict=True):
        for i, (ratio, curve) in enumerate(curves[curves.target == target].groupby("virial_ratio")):
            runs, colour = (
                result[(result.target == target) & (result.virial_ratio == ratio)],
                f"C{i}",
            )
            ax.fill_between(curve.n_stars, curve.lower, curve.upper, color=colour, alpha=0.15, lw=0)
            ax.plot(curve.n_stars, curve["mean"], color=colour, label=f"virial ratio {ratio}")
            ax.plot(runs.n_stars, runs.truth, "o", color=colour, markeredgecolor="black")
        ax.axvline(INPUT_RANGES["n_stars"][1], color="0.5", linestyle=":")
        ax.set(title=target, xlabel="stars")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def report(bench: Bench) -> pd.DataFrame:
    sizes = bench.sizes
    settings = bench.options, sizes.star_counts, CLUSTERS[: sizes.large_clusters]
    result = bench.study.step("extrapolation", settings, lambda: measure(bench))
    counts = tuple(range(100, max(sizes.star_counts) + 1, 50))
    along = with_stars(counts, CLUSTERS[: sizes.large_clusters][::2])
    curves = bench.study.step("curves", settings, lambda: predicted(bench, along))
    bench.save(picture(result, curves), "extrapolation")

    lines = []
    for stars, rows in result.groupby("n_stars"):
        flagged = rows.flagged[rows.target == LABELS[0]]
        line = {"Stars": f"{stars:,}", "Flagged": f"{flagged.sum()} of {len(flagged)}"}
        for target, own in rows.groupby("target", sort=False):
            error, sd = np.sqrt(((own["mean"] - own.truth) ** 2).mean()), own["std"].mean()
            inside = own.truth.between(own.lower, own.upper).sum()
            line[target] = f"{error:.3f}, {sd:.3f}, {inside} of {len(own)}"
        lines.append(line)
    print_table("Larger clusters: RMSE, mean sd, runs in the 90% interval", pd.DataFrame(lines))
    return result
