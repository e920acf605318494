"""The emulator's two sds against repeated simulations at the same inputs."""

import numpy as np
import pandas as pd
from scipy import stats

from experiments.nbody.bench import INPUTS, LABELS, REPEATS, TARGETS, Bench, panels
from experiments.nbody.make_table import design
from experiments.study import print_table


def measure(bench: Bench) -> pd.DataFrame:
    """A row for each repeated input and target."""
    inputs, repeats = design(bench.sizes.repeated_inputs, REPEATS), bench.sizes.repeats
    runs = bench.simulate(inputs.loc[inputs.index.repeat(repeats)], REPEATS)
    y = runs[TARGETS].to_numpy().reshape(len(inputs), repeats, len(TARGETS))
    p = bench.emulator.predict(inputs[INPUTS])
    columns = {
        "target": np.tile(LABELS, len(inputs)),
        "measured_mean": y.mean(axis=1),
        "measured_std": y.std(axis=1, ddof=1),
        "mean": p.mean,
        "aleatoric_std": p.aleatoric_std,
        "epistemic_std": p.epistemic_std,
    }
    return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})


def chance_band(repeats: int) -> np.ndarray:
    """(2,) the central 95% of a normal sample's sd over the true one."""
    return np.sqrt(stats.chi2.ppf([0.025, 0.975], repeats - 1) / (repeats - 1))


def report(bench: Bench) -> pd.DataFrame:
    sizes = bench.sizes
    settings = bench.options, sizes.repeated_inputs, sizes.repeats
    result = bench.study.step("scatter", settings, lambda: measure(bench))
    band, lines = chance_band(sizes.repeats), []
    figure, axes = panels()
    for ax, (target, rows) in zip(axes, result.groupby("target", sort=False), strict=True):
        ratio = rows.measured_std / rows.aleatoric_std
        # The repeats' mean is itself uncertain.
        expected = np.hypot(rows.epistemic_std, rows.measured_std / sizes.repeats**0.5)
        z = (rows.measured_mean - rows["mean"]) / expected
        lines.append(
            {
                "Target": target,
                "Measured sd": f"{rows.measured_std.min():.3f} to {rows.measured_std.max():.3f}",
                "Measured / aleatoric sd: median": f"{ratio.median():.2f}",
                "Range": f"{ratio.min():.2f} to {ratio.max():.2f}",
                "Within chance": f"{ratio.between(*band).sum()} of {len(rows)}",
                "RMS z of the mean": f"{np.sqrt(np.mean(z**2)):.2f}",
            }
        )
        ends = np.array([0, 1.1 * rows.aleatoric_std.max()])
        ax.fill_between(ends, *np.outer(band, ends), color="0.88", label="chance, 95%")
        ax.plot(ends, ends, color="0.5", linewidth=1)
        ax.plot(rows.aleatoric_std, rows.measured_std, "o", label="one input")
        ax.set(title=target, xlabel="aleatoric sd", ylabel=f"sd of {sizes.repeats} runs")
    axes[0].legend(frameon=False)
    bench.save(figure, "scatter")
    print_table("Repeated runs. Chance: {:.2f} to {:.2f}".format(*band), pd.DataFrame(lines))
    return result
