"""Do default sets cover a class of one in 200, and what do they cost? Repeated simulated tables.

python -m experiments.rare_class [--tables=100] [--out=runs/studies] [--quick]
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from scipy.special import softmax

import uqflax as uq
from experiments.study import Study, print_table, with_error

TABLES = flags.DEFINE_integer("tables", 100, "Tables in all, dealt among the cases.", lower_bound=1)
COVERAGE, RARE_SHARE = 0.9, 1 / 200
FRESH_ROWS = 5000  # of each class


class Case(NamedTuple):
    """Each class is a unit normal. Class c > 0 lies `distance` from class 0; the last is rare."""

    rows: int
    classes: int
    inputs: int
    distance: float

    @property
    def shares(self) -> np.ndarray:
        common = self.classes - 1
        return np.append(np.full(common, (1 - RARE_SHARE) / common), RARE_SHARE)

    def centres(self, rng: np.random.Generator) -> np.ndarray:
        """(classes, inputs), in random directions at right angles."""
        directions = np.linalg.qr(rng.normal(size=(self.inputs, self.classes - 1)))[0].T
        return np.vstack([np.zeros(self.inputs), self.distance * directions])


CASES = [Case(11_000, 2, 3, 1.8), Case(10_200, 2, 6, 3.0), Case(10_200, 4, 5, 2.6)]
CASES += [Case(10_200, 2, 5, 2.1)]


def true_sets(case: Case, centres: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Per-class sets from the true probabilities, which cover these rows exactly as stated."""
    probs = softmax(x @ centres.T - (centres**2).sum(axis=1) / 2 + np.log(case.shares), axis=1)
    return probs >= [np.quantile(probs[y == c, c], 1 - COVERAGE) for c in range(case.classes)]


def measure(case: Case, seed: int, steps: int | None) -> pd.DataFrame:
    """One table and one fit. Fresh rows are drawn class by class, and weighted by its share."""
    rng = np.random.default_rng(seed)
    centres, y = case.centres(rng), rng.choice(case.classes, case.rows, p=case.shares)
    options = {"seed": seed, "training": uq.Training(steps=steps), "progress": False}
    model = uq.fit(rng.normal(centres[y]), y, task="classification", **options)

    y = np.arange(case.classes).repeat(FRESH_ROWS)
    x, is_rare = rng.normal(centres[y]), y == case.classes - 1
    mean = partial(np.average, weights=case.shares[y])
    sets = model.prediction_set(x, COVERAGE)
    marginal = model.prediction_set(x, COVERAGE, per_class=False)
    covered = sets[np.arange(len(y)), y]
    found = {
        "rare": covered[is_rare].mean(),
        "rare_if_marginal": marginal[is_rare, -1].mean(),
        "all": mean(covered),
        "size": mean(sets.sum(axis=1)) / mean(true_sets(case, centres, x, y).sum(axis=1)),
        "share": mean(model.predict(x).probs[:, -1]) / RARE_SHARE,
    }
    return pd.DataFrame([found])


def summary(found: pd.DataFrame) -> dict[str, object]:
    return {
        "Tables": len(found),
        "Rare class covered, %": with_error(100 * found.rare, 1),
        "By marginal sets, %": with_error(100 * found.rare_if_marginal, 1),
        "All rows covered, %": with_error(100 * found["all"], 1),
        "Size ÷ that from true probabilities": with_error(found["size"]),
        "Rare class's mean probability ÷ its share": with_error(found.share),
    }


def main(_: list[str]) -> None:
    uq.use_all_cores()
    study, rows, every = Study.from_flags("rare_class"), [], []
    tables, steps = (1, 100) if study.is_quick else (TABLES.value, None)
    for first, case in enumerate(CASES[:tables]):
        each = [(case, seed, steps) for seed in range(first, tables, len(CASES))]
        every.append(pd.concat(study.step("table", s, partial(measure, *s)) for s in each))
        label = "{:,} rows, {} classes, {} inputs, {} sd apart".format(*case)
        rows.append({"Case": label} | summary(every[-1]))
    rows.append({"Case": "All"} | summary(pd.concat(every)))
    print_table("90% sets on fresh rows, ± one standard error over tables", pd.DataFrame(rows))


if __name__ == "__main__":
    app.run(main)
