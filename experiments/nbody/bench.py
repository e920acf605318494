"""What the parts of the study share: its sizes, the simulations and the emulator."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import uqflax as uq
from experiments.nbody.make_table import INPUT_RANGES, MAX_ENERGY_ERROR, inputs_at, simulate_rows
from experiments.study import Study

INPUTS = list(INPUT_RANGES)
TARGETS = ["log_core_radius", "log_half_mass_radius", "bound_fraction"]
LABELS = ["ln core radius", "ln half-mass radius", "bound fraction"]
# The first number of every seed. The bundled table has 0.
FRESH, REPEATS, LARGE, ADDED, OBSERVED = range(1, 6)


class Sizes(NamedTuple):
    methods: tuple[str, ...] = (
        "ensemble",
        "bootstrap",
        "dropout",
        "laplace",
        "swag",
        "variational",
        "mcmc",
    )
    folds: int = 5
    fresh_runs: int = 400
    repeated_inputs: int = 12
    repeats: int = 30
    large_clusters: int = 5
    star_counts: tuple[int, ...] = (1000, 1500, 2500, 5000)
    campaigns: int = 5
    first_runs: int = 40
    rounds: int = 2
    runs_a_round: int = 20


QUICK = Sizes(
    methods=("ensemble",),
    folds=2,
    fresh_runs=4,
    repeated_inputs=2,
    repeats=3,
    large_clusters=1,
    star_counts=(600, 1500),
    campaigns=1,
    rounds=1,
    runs_a_round=2,
)


def with_logs(runs: pd.DataFrame) -> pd.DataFrame:
    """The radii scatter by a share of their size, so their logarithms are nearer to normal."""
    return runs.assign(
        log_core_radius=np.log(runs.core_radius),
        log_half_mass_radius=np.log(runs.half_mass_radius),
    )


def at_random(count: int, *seed: int) -> pd.DataFrame:
    """Independent inputs, uniform over the ranges of the bundled table."""
    return inputs_at(np.random.default_rng(seed).spawn(1)[0].random((count, len(INPUTS))))


@dataclasses.dataclass
class Bench:
    study: Study

    @property
    def sizes(self) -> Sizes:
        return QUICK if self.study.is_quick else Sizes()

    @property
    def options(self) -> dict[str, Any]:
        """Of every fit."""
        tiny = {"network": uq.MLP(width=16, depth=1), "training": uq.Training(steps=400)}
        return {"likelihood": "full_covariance"} | (tiny if self.study.is_quick else {})

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return with_logs(pd.read_csv(uq.example_path("nbody")))

    @functools.cached_property
    def fresh(self) -> pd.DataFrame:
        """Runs that no fit sees."""
        return self.simulate(at_random(self.sizes.fresh_runs, FRESH), FRESH)

    @functools.cached_property
    def emulator(self) -> uq.Model:
        return self.fit(self.table)

    def fit(self, runs: pd.DataFrame, **options: Any) -> uq.Model:
        return uq.fit(runs[INPUTS], runs[TARGETS], **self.options | options)

    def simulate(self, inputs: pd.DataFrame, *seed: int) -> pd.DataFrame:
        """A step of its own, so that the runs outlive a change to the fits."""
        settings = inputs.to_numpy().tolist(), seed
        runs = self.study.step("runs", settings, lambda: simulate_rows(inputs, *seed))
        if not (runs.energy_error <= MAX_ENERGY_ERROR).all():
            raise SystemExit("A run lost energy. Lower MAX_STEP in simulator.py, and change --out.")
        return with_logs(runs)

    def save(self, figure: Figure, name: str) -> None:
        figure.savefig(self.study.directory / f"nbody_{name}.png", dpi=100)


def panels(columns: int = 3) -> tuple[Figure, np.ndarray]:
    figure = Figure((3.3 * columns, 3.2), layout="constrained")
    return figure, figure.subplots(1, columns)
