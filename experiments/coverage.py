"""What do an ensemble's cross-fitted intervals cover on fresh rows? Repeated small tables.

python -m experiments.coverage [--rows=40,200] [--tables=8]
"""

import numpy as np
from absl import app, flags

import uqflax as uq
from experiments.speed.timing import print_header, print_row

ROWS = flags.DEFINE_list("rows", "40,200", "Table sizes, below 500.")
TABLES = flags.DEFINE_integer("tables", 8, "Tables of each size.", lower_bound=2)
COVERAGE, FRESH_ROWS = 0.9, 2000


def simulate(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A curve of two inputs, with heavy-tailed noise that grows along the first."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (rows, 2))
    noise = (0.05 + 0.075 * (x[:, 0] + 3)) * rng.standard_t(5, rows)
    return x, np.sin(2 * x[:, 0]) + 0.3 * x[:, 1] + noise


def proven(rows: int, folds: int) -> float:
    """The CV+ bound (Barber et al. 2021, theorem 4)."""
    slack = min(2 * (1 - 1 / folds) / (rows / folds + 1), (1 - folds / rows) / (folds + 1))
    return 2 * COVERAGE - 1 - slack


def measure(rows: int, seed: int) -> tuple[float, float, float]:
    """For one table: the proven coverage, that on fresh rows, and that in `metrics.json`."""
    model = uq.fit(*simulate(rows, seed), method="ensemble", seed=seed, progress=False)
    x, y = simulate(FRESH_ROWS, seed=10_000 + seed)
    lower, upper = model.interval(x, COVERAGE)
    fresh = np.mean((lower <= y) & (y <= upper))
    return proven(rows, model.config.splits.folds), fresh, model.metrics["coverage"]


def main(_: list[str]) -> None:
    uq.use_all_cores()
    print_header(
        "Rows", "Proven", "Fresh rows: mean ± se", "Fresh rows: range", "Out of fold: range"
    )
    for rows in map(int, ROWS.value):
        bound, fresh, out_of_fold = np.transpose([measure(rows, s) for s in range(TABLES.value)])
        mean = f"{fresh.mean():.1%} ± {fresh.std(ddof=1) / len(fresh) ** 0.5:.1%}"
        ranges = [f"{each.min():.1%} to {each.max():.1%}" for each in (fresh, out_of_fold)]
        print_row([str(rows), f"{bound[0]:.1%}", mean, *ranges])


if __name__ == "__main__":
    app.run(main)
