"""SGHMC and SNGP, untuned, beside the ensemble on simulated tables.

python -m experiments.baselines [--rows=300 --rows=10000] [--methods="sghmc sngp"]

Scores are on 2,000 new rows, with no temperature. "Far" inputs lie 6 sds from the mean of the rows.
"""

import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from absl import app, flags

import uqflax as uq

ROWS = flags.DEFINE_multi_integer("rows", [300], "Training rows.")
METHODS = flags.DEFINE_spaceseplist("methods", "ensemble sghmc sngp", "Which methods to fit.")
TEST_ROWS, FAR_SDS = 2000, 6


def friedman(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Friedman's first function, with noise that grows with one input."""
    a, b, c, d, e, _ = x = rng.uniform(size=(6, rows))
    mean = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return x.T, rng.normal(mean, 0.2 + d)


def spirals(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Four classes that overlap, and an input that says nothing."""
    arm, radius = rng.integers(4, size=rows), rng.uniform(0, 4, rows)
    angle = radius + arm * np.pi / 2
    x = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), rng.normal(size=rows)])
    return rng.normal(x, 0.25), np.array(list("abcd"))[arm]


def score(simulate: Callable, rows: int, method: str) -> dict:
    rng = np.random.default_rng(1)
    (x, y), (new_x, new_y) = simulate(rows, rng), simulate(TEST_ROWS, rng)
    directions = rng.normal(size=new_x.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    splits, started = uq.Splits(test_fraction=0, calibration_fraction=0), time.perf_counter()
    model = uq.fit(x, y, method=method, splits=splits, recalibration="none", progress=False)
    seconds, near = time.perf_counter() - started, model.predict(new_x)
    far = model.predict(x.mean(axis=0) + FAR_SDS * x.std(axis=0) * directions)
    spread = "mutual_information" if model.schema.classes else "epistemic_std"
    return {
        "table": simulate.__name__,
        "rows": rows,
        "method": method,
        "NLL": -near.log_prob(new_y).mean(),
        "epistemic, near": np.median(getattr(near, spread)),
        "epistemic, far": np.median(getattr(far, spread)),
        "seconds": seconds,
    }


def main(_: list[str]) -> None:
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    cases = [(s, n, m) for s in (friedman, spirals) for n in ROWS.value for m in METHODS.value]
    print(pd.DataFrame([score(*case) for case in cases]).round(3).to_string(index=False))


if __name__ == "__main__":
    app.run(main)
