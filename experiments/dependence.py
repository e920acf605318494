"""Does an ensemble pass only where it covers, when rows depend on each other?

python -m experiments.dependence [--kinds=repeats,drift] [--tables=100] [--quick]
python -m experiments.dependence --timing
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from absl import app, flags
from scipy.signal import lfilter

import uqflax as uq
from experiments.study import Study, print_table
from uqflax.data.dataset import Dataset

TABLES = flags.DEFINE_integer("tables", 100, "Tables of each kind, dealt among its cases.")
KINDS = flags.DEFINE_list("kinds", None, "Default: all.")
TIMING = flags.DEFINE_bool("timing", False, "Time the search on a million rows, and fit nothing.")
COVERAGE, TOO_LOW = 0.9, 0.82
INPUTS, NOISE = ["a", "b", "c", "d"], 0.15
FUTURES, FRESH_ROWS = 40, 4000

Rng = np.random.Generator
Tables = tuple[pd.DataFrame, pd.DataFrame]  # to fit, and fresh


def table(rng: Rng, x: np.ndarray, error: np.ndarray | float = 0.0) -> pd.DataFrame:
    a, b, c, d = x.T
    y = np.cos(1.5 * a) + 0.4 * b * c - 0.25 * d**2 + error + rng.normal(0, NOISE, len(x))
    return pd.DataFrame(x, columns=INPUTS).assign(y=y)


def uniform(rng: Rng, rows: int) -> np.ndarray:
    return rng.uniform(-2, 2, (rows, len(INPUTS)))


def clusters(rng: Rng, groups: int, size: int, jitter: float = 0, offset: float = 0) -> Tables:
    """Shuffled rows in groups that share their inputs, up to the jitter, and an offset."""

    def draw(groups: int, size: int) -> pd.DataFrame:
        x = rng.normal(uniform(rng, groups).repeat(size, axis=0), jitter)
        return table(rng, x, rng.normal(0, offset, groups).repeat(size))

    return draw(groups, size).sample(frac=1, random_state=rng), draw(FRESH_ROWS, 1)


def drift(rng: Rng, rows: int, rise: float) -> Tables:
    """A straight drift in the file's order. Fresh rows come from the next quarter."""
    times = np.linspace(0, 1, rows), rng.uniform(1, 1.25, FRESH_ROWS)
    given, fresh = (table(rng, uniform(rng, len(time)), rise * time) for time in times)
    return given, fresh


def series(rng: Rng, rows: int, memory: float, sd: float, inputs: bool = True) -> Tables:
    """An AR(1) error, and inputs too. Each future goes on from the last row for a quarter more."""

    def go_on(last: np.ndarray, steps: int) -> np.ndarray:
        shocks = rng.normal(0, np.sqrt(1 - memory**2), (steps, len(last)))
        return lfilter([1], [1, -memory], shocks, axis=0, zi=memory * last[None])[0]

    past = go_on(rng.normal(size=len(INPUTS) + 1), rows)
    future = np.vstack([go_on(past[-1], rows // 4) for _ in range(FUTURES)])
    given, fresh = (
        table(rng, each[:, 1:] if inputs else uniform(rng, len(each)), sd * each[:, 0])
        for each in (past, rng.choice(future, FRESH_ROWS))
    )
    return given, fresh


def dated(rng: Rng, days: int, size: int, step: float) -> Tables:
    """Shuffled rows with a date, two inputs that change by day, and a random walk by day."""
    x, walk = uniform(rng, days * size), rng.normal(0, step, days).cumsum()
    x[:, :2] = x[::size, :2].repeat(size, axis=0)
    dates = pd.date_range("2024-01-01", periods=days).strftime("%Y-%m-%d").repeat(size)
    given = table(rng, x, walk.repeat(size)).assign(date=dates).sample(frac=1, random_state=rng)
    later = walk[-1] + rng.normal(0, step * np.sqrt(rng.integers(1, days // 4, FRESH_ROWS)))
    return given, table(rng, uniform(rng, FRESH_ROWS), later)


def independent(rng: Rng, rows: int, sort: str | None = None, levels: int = 0) -> Tables:
    """With `levels`, each input has only so many values."""
    given, fresh = (
        table(rng, rng.integers(levels, size=(n, len(INPUTS))) if levels else uniform(rng, n))
        for n in (rows, FRESH_ROWS)
    )
    return given.sort_values(sort) if sort else given, fresh


class Case(NamedTuple):
    name: str
    simulate: Callable[[Rng], Tables]


CASES = {
    "repeats": [
        Case("55 settings × 8", partial(clusters, groups=55, size=8)),
        Case("120 × 4", partial(clusters, groups=120, size=4)),
        Case("1,000 × 2", partial(clusters, groups=1000, size=2)),
        Case("1,000 × 2, offset 0.3", partial(clusters, groups=1000, size=2, offset=0.3)),
    ],
    "clusters": [
        Case("75 × 6", partial(clusters, groups=75, size=6, jitter=0.02, offset=0.5)),
        Case("160 × 3", partial(clusters, groups=160, size=3, jitter=0.04, offset=0.2)),
        Case("1,000 × 2", partial(clusters, groups=1000, size=2, jitter=0.005, offset=0.4)),
        Case("1,100 × 3", partial(clusters, groups=1100, size=3, jitter=0.02, offset=0.25)),
    ],
    "drift": [
        Case("400 rows, by 1.5", partial(drift, rows=400, rise=1.5)),
        Case("480, by 0.3", partial(drift, rows=480, rise=0.3)),
        Case("700, by 0.2", partial(drift, rows=700, rise=0.2)),
        Case("900, by 0.12", partial(drift, rows=900, rise=0.12)),
    ],
    "autocorrelation": [
        Case("480 rows, 0.98", partial(series, rows=480, memory=0.98, sd=0.4)),
        Case("500, 0.8", partial(series, rows=500, memory=0.8, sd=0.2)),
        Case("60 days × 8", partial(dated, days=60, size=8, step=0.06)),
        Case("10,500, 0.6", partial(series, rows=10_500, memory=0.6, sd=0.25)),
    ],
    "independent": [
        Case("600 rows", partial(independent, rows=600)),
        Case("1,500", partial(independent, rows=1500)),
    ],
    "sorted": [
        Case("700, by an input", partial(independent, rows=700, sort="a")),
        Case("700, by the target", partial(independent, rows=700, sort="y")),
        Case("1,500, by the target", partial(independent, rows=1500, sort="y")),
        Case("1,500 in 81 cells, by an input", partial(independent, rows=1500, sort="b", levels=3)),
    ],
}
MILLION = [
    Case("Independent", partial(independent, rows=10**6)),
    Case("Sorted by the target", partial(independent, rows=10**6, sort="y")),
    Case("100,000 settings × 10", partial(clusters, groups=10**5, size=10)),
    Case("100,000 clusters × 10", partial(clusters, groups=10**5, size=10, jitter=0.003, offset=1)),
    Case("500,000 clusters × 2", partial(clusters, groups=500_000, size=2, jitter=0.001, offset=1)),
    Case("AR(1) at 0.99", partial(series, rows=10**6, memory=0.99, sd=0.3)),
    Case("2,000 days × 500, shuffled", partial(dated, days=2000, size=500, step=0.05)),
]


def measure(case: Case, seed: int, steps: int | None) -> pd.DataFrame:
    given, fresh = case.simulate(np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore", category=uq.UqflaxWarning):
        model = uq.fit(given, "y", seed=seed, training=uq.Training(steps=steps), progress=False)
    lower, upper = model.interval(fresh[INPUTS], COVERAGE)
    found = {
        "status": model.verdict.status,
        "coverage": np.mean((lower <= fresh.y) & (fresh.y <= upper)),
        "is_found": any("--independent" in note for note in model.notes),
    }
    return pd.DataFrame([found])


def summary(found: pd.DataFrame) -> dict[str, object]:
    passes = found.status == "pass"
    shares = {
        "Found": found.is_found,
        "Pass": passes,
        "Fail": found.status == "fail",
        f"Pass, and cover under {TOO_LOW:.0%}": passes & (found.coverage < TOO_LOW),
        "Mean fresh coverage": found.coverage,
    }
    return {"Tables": len(found)} | {name: f"{each.mean():.0%}" for name, each in shares.items()}


def time_search() -> None:
    rows = []
    for case in MILLION:
        given, seconds = case.simulate(np.random.default_rng(0))[0], []
        for _ in range(3):
            data = Dataset.read(given, "y")
            started = time.perf_counter()
            found = uq.Splits().dependence(data)
            seconds.append(time.perf_counter() - started)
        blocks = found.block_count(data.usable)
        rows.append({"Rows": case.name, "Parts": f"{blocks:,}", "s": f"{np.median(seconds):.2f}"})
    print_table("A million rows", pd.DataFrame(rows))


def main(_: list[str]) -> None:
    if TIMING.value:
        return time_search()
    uq.use_all_cores()
    study, rows = Study.from_flags("dependence"), []
    tables, steps = (1, 100) if study.is_quick else (TABLES.value, None)
    for kind in KINDS.value or CASES:
        cases, found = CASES[kind], []
        for seed in range(tables):
            case = cases[seed % len(cases)]
            result = study.step(kind, (case.name, seed), partial(measure, case, seed, steps))
            if seed % 25 == 24:  # A process can map only so many compiled programs.
                jax.clear_caches()
            found.append(result.assign(case=case.name))
        every = pd.concat(found)
        for name, own in [*every.groupby("case", sort=False), ("all", every)]:
            rows.append({"Kind": kind, "Case": name} | summary(own))
    return print_table("Default fits", pd.DataFrame(rows))


if __name__ == "__main__":
    app.run(main)
