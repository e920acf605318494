"""Are the Sobol indices of a default fit right, and do their errors cover the true ones?

python -m experiments.sobol_indices [--seeds=4] [--out=runs/studies]
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags, logging

import uqflax as uq
from experiments.study import Study, print_table

SEEDS = flags.DEFINE_integer("seeds", 4, "Data sets, and fits, for each row of the table.")
G_CONSTANTS = np.array([0, 1, 4.5, 9, 99, 99])


class Problem(NamedTuple):
    function: Callable[[np.ndarray], np.ndarray]
    bounds: tuple[float, float]  # of every input
    first: np.ndarray
    total: np.ndarray


def ishigami(a: float = 7, b: float = 0.1) -> Problem:
    def function(x: np.ndarray) -> np.ndarray:
        return np.sin(x[:, 0]) * (1 + b * x[:, 2] ** 4) + a * np.sin(x[:, 1]) ** 2

    alone = np.array([(1 + b * np.pi**4 / 5) ** 2 / 2, a**2 / 8, 0])
    shared = 8 * b**2 * np.pi**8 / 225
    variance, total = alone.sum() + shared, alone + shared * np.array([1, 0, 1])
    return Problem(function, (-np.pi, np.pi), alone / variance, total / variance)


def sobol_g() -> Problem:
    def function(x: np.ndarray) -> np.ndarray:
        return ((np.abs(4 * x - 2) + G_CONSTANTS) / (1 + G_CONSTANTS)).prod(axis=1)

    alone = 1 / (3 * (1 + G_CONSTANTS) ** 2)
    product = (1 + alone).prod()
    total = alone * product / (1 + alone)
    return Problem(function, (0.0, 1.0), alone / (product - 1), total / (product - 1))


PROBLEMS = {"Ishigami": ishigami(), "Sobol's g": sobol_g()}
CASES = ("Ishigami", 1500, 0.0), ("Ishigami", 200, 1.0), ("Sobol's g", 200, 0.0)  # runs, noise sd


def errors(study: Study, name: str, runs: int, noise: float, seed: int) -> pd.DataFrame:
    """A row for each index, under the default distribution and under the true bounds."""
    problem, rng = PROBLEMS[name], np.random.default_rng(seed)
    x = rng.uniform(*problem.bounds, (runs, len(problem.first)))
    y = problem.function(x) + noise * rng.normal(size=runs)
    training = uq.Training(steps=100) if study.is_quick else None
    workdir = study.directory / f"{name[:5]}-{runs}-{seed}"
    model = uq.fit(x, y, seed=seed, training=training, workdir=workdir, progress=False)
    frames, true = [], {feature.name: problem.bounds for feature in model.schema.features}
    for inputs, bounds in ("default", None), ("bounds", true):
        found = uq.studies.sensitivity(model, bounds, seed=seed).indices
        for kind, truth in ("first", problem.first), ("total", problem.total):
            columns = {"truth": truth, "error": found[kind] - truth, "se": found[f"{kind}_se"]}
            frames.append(pd.DataFrame(columns).assign(inputs=inputs))
    return pd.concat(frames)


def main(_: list[str]) -> None:
    uq.use_all_cores()
    logging.set_verbosity(logging.WARNING)  # Orbax logs every step of a save.
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    study, rows = Study.from_flags("sobol_indices"), []
    for name, runs, noise in CASES:
        found = pd.concat(errors(study, name, runs, noise, seed) for seed in range(SEEDS.value))
        for inputs, own in found.groupby("inputs", sort=False):
            size, is_covered = own.error.abs(), own.error.abs() <= 2 * own.se
            rows.append(
                {
                    "Function": name,
                    "Runs": f"{runs:,}",
                    "Noise sd": f"{noise:g}",
                    "Inputs": inputs,
                    "Largest error": f"{size.max():.3f}",
                    "RMS error": f"{(size**2).mean() ** 0.5:.3f}",
                    "RMS se": f"{(own.se**2).mean() ** 0.5:.3f}",
                    "Within 2 se": f"{is_covered.sum()} of {len(own)}",
                    "Largest miss": f"{size[~is_covered].max():.4f}".replace("nan", ""),
                }
            )
    print_table("Sobol indices against their closed forms", pd.DataFrame(rows))


if __name__ == "__main__":
    app.run(main)
