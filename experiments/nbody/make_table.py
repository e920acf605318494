"""Simulate star clusters across a space-filling design and write one CSV row for each.

python -m experiments.nbody.make_table --output=runs/nbody.csv
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from rich.progress import track
from scipy.stats import qmc

from experiments.nbody.simulator import simulate

INPUT_RANGES = {"n_stars": (100, 1000), "virial_ratio": (0.4, 1.5), "scale_radius": (0.5, 2.0)}
MAX_ENERGY_ERROR = 1e-3


def design(n_runs: int, seed: int) -> pd.DataFrame:
    """Inputs from a scrambled Halton sequence, whose first rows do not depend on `n_runs`."""
    return inputs_at(qmc.Halton(len(INPUT_RANGES), seed=seed).random(n_runs))


def inputs_at(points: np.ndarray) -> pd.DataFrame:
    """From points (runs, 3) of the unit cube."""
    lows, highs = zip(*INPUT_RANGES.values(), strict=True)
    inputs = pd.DataFrame(qmc.scale(points, lows, highs), columns=list(INPUT_RANGES))
    # Rounded before simulating, so that the table holds exactly the inputs that were run.
    decimals = {"n_stars": 0, "virial_ratio": 4, "scale_radius": 4}
    return inputs.round(decimals).astype({"n_stars": int})


def simulate_rows(inputs: pd.DataFrame, *seed: int) -> pd.DataFrame:
    """The inputs and the `Outcome` of each run. Row i draws its stars with seed (*`seed`, i)."""
    inputs = inputs.reset_index(drop=True)
    progress = {"total": len(inputs), "transient": True, "disable": not sys.stdout.isatty()}
    outcomes = [
        simulate(run.n_stars, run.virial_ratio, run.scale_radius, seed=(*seed, run.Index))
        for run in track(inputs.itertuples(), "Simulating", **progress)
    ]
    return inputs.join(pd.DataFrame(outcomes))


def write_table(output: Path, n_runs: int, seed: int, overwrite: bool = False) -> None:
    """Simulate and write the table, unless any run fails to conserve energy."""
    if output.exists() and not overwrite:
        raise SystemExit(f"{output} exists. Choose another --output, or pass --overwrite.")
    output.parent.mkdir(parents=True, exist_ok=True)

    started = time.perf_counter()
    table = simulate_rows(design(n_runs, seed), seed)
    errors = table.pop("energy_error")
    failed = ~(errors <= MAX_ENERGY_ERROR)  # negated so that NaN fails too
    if failed.any():
        raise SystemExit(
            f"Nothing was written: the energy error is above {MAX_ENERGY_ERROR:g} in rows "
            f"{table.index[failed].tolist()}. Lower MAX_STEP in simulator.py."
        )
    table.to_csv(output, index=False, float_format="%.5g")
    print(f"Wrote {n_runs} runs to {output} in {time.perf_counter() - started:.0f} s.")
    print(f"Energy error: median {errors.median():.1e}, worst {errors.max():.1e}.")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    options = flags.FLAGS
    write_table(Path(options.output), options.runs, options.seed, options.overwrite)


if __name__ == "__main__":
    # Flags are global, so defining them on import would clash with any importer's --seed.
    flags.DEFINE_string("output", None, "The CSV file to write.", required=True)
    flags.DEFINE_bool("overwrite", False, "Replace the output file if it exists.")
    flags.DEFINE_integer("runs", 600, "How many clusters to simulate.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Seeds the design and the stars.", lower_bound=0)
    app.run(main)
