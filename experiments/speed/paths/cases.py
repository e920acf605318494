"""What is timed on what."""

from typing import Any, NamedTuple

import numpy as np

import uqflax as uq

STEPS = 200  # Training is timed elsewhere. This looks for what else is slow.
METHODS = ("ensemble", "bootstrap", "dropout", "laplace", "variational", "swag", "mcmc")
SMALL, MEDIUM, LARGE = 100, 10_000, 1_000_000


class Shape(NamedTuple):
    features: int = 8
    targets: int = 1
    classes: int = 0


SHAPES = {
    "plain": Shape(),
    "200_features": Shape(features=200),
    "30_targets": Shape(targets=30),
    "10_classes": Shape(classes=10),
    "1000_classes": Shape(classes=1000),
}


class Case(NamedTuple):
    group: str
    method: str = "ensemble"
    rows: int = MEDIUM
    shape: str = "plain"

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        features, targets, classes = SHAPES[self.shape]
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.rows, features))
        y = np.sin(x[:, :4] @ rng.normal(0, 0.5, (4, targets)))
        y += rng.normal(0, 0.1, y.shape)
        if classes:  # of equal size
            return x, y[:, 0].argsort().argsort() * classes // self.rows
        return x, y if targets > 1 else y[:, 0]

    @property
    def task(self) -> str:
        return "classification" if SHAPES[self.shape].classes else "regression"

    @property
    def capped_method(self) -> str:
        """Short chains keep their 1,000 draws. At a million rows, MCMC is left to refuse."""
        is_capped = self.method == "mcmc" and self.rows < LARGE
        return "mcmc(warmup=100, thin=1)" if is_capped else self.method

    def options(self) -> dict[str, Any]:
        """For `fit`, and the studies that take its options."""
        return {"training": uq.Training(steps=STEPS), "task": self.task, "progress": False}


# Each costs 10 s or more, mostly in compilation, so the other combinations are left to the flags.
DEFAULT_CASES = [
    *(Case("model", method) for method in METHODS),
    Case("model", rows=SMALL),
    *(Case("model", method, LARGE) for method in ("ensemble", "laplace", "mcmc")),
    Case("model", "ensemble(members=37)", shape="200_features"),
    Case("model", "ensemble(members=7)", shape="30_targets"),
    Case("model", "ensemble(members=3)", shape="1000_classes"),
    Case("studies", rows=1000),
    *(Case("arrays", rows=rows) for rows in (MEDIUM, LARGE)),
    Case("commands"),
]
