"""How often are rows flagged and cells called outliers, rightly and wrongly? And what do they cost?

python -m experiments.outlying_inputs [--tables=20] [--out=runs/studies] [--quick]
"""

import itertools
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from absl import app, flags

import uqflax as uq
from experiments.study import Study, print_table, with_error
from uqflax.data.outliers import find_outliers
from uqflax.diagnostics import Territory

TABLES = flags.DEFINE_integer("tables", 20, "Tables of each kind and size.", lower_bound=1)
FRESH_ROWS, COLUMNS = 1000, 50
GAP = 0.5  # The first input avoids (-GAP, GAP), a fifth of its range.

Draw = Callable[[np.random.Generator, tuple], np.ndarray]
KINDS: dict[str, Draw] = {
    "Uniform": lambda rng, shape: rng.uniform(-2, 2, shape),
    "Normal": lambda rng, shape: rng.normal(size=shape),
    "Two modes": lambda rng, shape: rng.normal(size=shape) + rng.choice([-4, 4], shape),
    "Lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "Student's t(3)": lambda rng, shape: rng.standard_t(3, shape),
    "Five levels": lambda rng, shape: rng.integers(5, size=shape).astype(float),
    "90% zeros": lambda rng, shape: (rng.random(shape) < 0.1) * rng.lognormal(size=shape),
}


def flag_rates(draw: Draw, rows: int, inputs: int, seed: int) -> dict[str, float]:
    """The share of fresh rows that are flagged: as they come, and when moved into the gap."""
    rng = np.random.default_rng(seed)
    x = draw(rng, (rows + FRESH_ROWS, inputs))
    x[:, 0] = rng.choice([-1, 1], len(x)) * rng.uniform(GAP, 5 * GAP, len(x))
    shift, scale = x[:rows].mean(axis=0), x[:rows].std(axis=0)
    train, fresh = np.split((x - shift) / scale, [rows])
    within = fresh.copy()
    within[:, 0] = (rng.uniform(-GAP, GAP, FRESH_ROWS) - shift[0]) / scale[0]
    known = Territory.from_sample(train, train.min(axis=0), train.max(axis=0))
    return {
        "Ordinary rows": known.is_outside(fresh).mean(),
        "Rows in the gap": known.is_outside(within).mean(),
        "The same, by distance alone": (known.distance(within) > 1).mean(),
    }


def outlier_rates(draw: Draw, rows: int, seed: int) -> dict[str, float]:
    """The share of columns in which a cell is an outlier: as they come, and with one planted."""
    x = draw(np.random.default_rng(seed), (rows, COLUMNS))

    def share(first_row: np.ndarray) -> float:
        found = find_outliers(np.vstack([first_row, x[1:]]))
        return 0.0 if found is None else found.has_outliers.any(axis=0).mean()

    far = x.mean(axis=0) + 20 * x.std(axis=0)
    return {"Nothing": share(x[0]), "20 sds": share(far), "−9999": share(np.full(COLUMNS, -9999))}


def cost(steps: int | None) -> pd.DataFrame:
    """Default fits to 2,000 rows of one function with noise of sd 0.1, scored on fresh rows."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (12_000, 4))
    y = rng.normal(np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + 0.3 * x[:, 3], 0.1)
    (x, fresh), (y, truth), results = np.split(x, [2000]), np.split(y, [2000]), []
    for cells, robust in (0, True), (5, True), (5, False):
        spoilt = x.copy()
        spoilt[np.arange(cells), np.arange(cells) % 2] = -9999
        options = {"scaling": uq.Scaling(robust=robust), "training": uq.Training(steps=steps)}
        with warnings.catch_warnings(action="ignore", category=uq.UqflaxWarning):
            model = uq.fit(spoilt, y, progress=False, **options)
        rmse = np.sqrt(np.mean((model.predict(fresh).mean - truth) ** 2))
        flagged = model.extrapolating(np.column_stack([np.full(len(fresh), 20), fresh[:, 1:]]))
        results.append((cells, str(robust), f"{rmse:.3f}", f"{flagged.mean():.0%}"))
    return pd.DataFrame(results, columns=["Cells of −9999", "robust", "RMSE", "20 is flagged"])


def rates(measure: Callable, tables: int, **sizes: list[int]) -> pd.DataFrame:
    """Percentages, with a row for each kind of input and each combination of the sizes."""
    results = []
    for (kind, draw), *size in itertools.product(KINDS.items(), *sizes.values()):
        each = pd.DataFrame([measure(draw, *size, seed) for seed in range(tables)])
        cells = {name: with_error(100 * values, 1) for name, values in each.items()}
        results.append({"Kind": kind, **dict(zip(sizes, size, strict=True)), **cells})
    return pd.DataFrame(results)


def main(_: list[str]) -> None:
    uq.use_all_cores()
    study = Study.from_flags("outlying_inputs")
    tables = 1 if study.is_quick else TABLES.value

    def show(name: str, title: str, compute: Callable[[], pd.DataFrame]) -> None:
        print_table(title, study.step(name, tables, compute))

    by_size = partial(rates, tables=tables, Rows=[200, 2000])
    show("flags", "Rows flagged, %", partial(by_size, flag_rates, Inputs=[3, 40]))
    show("cells", "Outlier columns, by the cell planted, %", partial(by_size, outlier_rates))
    show("cost", "What outliers cost", partial(cost, 50 if study.is_quick else None))


if __name__ == "__main__":
    app.run(main)
