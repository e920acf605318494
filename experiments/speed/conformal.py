"""Split-conformal intervals and sets against MAPIE's, on a million calibration and new rows each.

    python -m experiments.speed.conformal [--size=1000000]

Both sides calibrate and then predict. MAPIE's estimators only hand back stored predictions, so
neither side spends time in a model. The last columns show that both do the same job.
"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
from absl import app, flags
from mapie.classification import SplitConformalClassifier
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import uqflax as uq
from experiments.speed.timing import best_times, print_header, print_row

SIZE = flags.DEFINE_integer("size", 1_000_000, "Calibration rows, and new rows.")
CLASSES = 10

Job = tuple[str, Callable, Callable, Callable]  # name, MAPIE's, ours, and a result's coverage


class Column(RegressorMixin, BaseEstimator):
    def __init__(self, column: int = 0):
        self.column, self.fitted_ = column, True

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Column":
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.column]


class Probabilities(ClassifierMixin, BaseEstimator):
    def fit(self, x: np.ndarray, y: np.ndarray) -> "Probabilities":
        self.classes_, self.n_features_in_ = np.arange(CLASSES), CLASSES
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(axis=1)


def intervals(rng: np.random.Generator, rows: int) -> Iterator[Job]:
    means = rng.normal(size=(2, rows))
    y, truth = means + rng.normal(size=means.shape)
    old, new = (np.stack([mean - 1.5, mean + 1.5, mean]).T for mean in means)

    def coverage(bounds: tuple) -> float:
        return np.mean((bounds[0] <= truth) & (truth <= bounds[1]))

    def absolute() -> np.ndarray:
        peer = SplitConformalRegressor(Column(2)).conformalize(old, y)
        return peer.predict_interval(new)[1][..., 0].T

    def quantile() -> np.ndarray:
        peer = ConformalizedQuantileRegressor([Column(c) for c in range(3)], prefit=True)
        return (
            peer.conformalize(old, y).predict_interval(new, symmetric_correction=True)[1][..., 0].T
        )

    interval, ends = uq.conformal.interval, [(x[:, 0], x[:, 1]) for x in (new, old)]
    yield "absolute", absolute, lambda: interval(means[1], means[0], y, score="absolute"), coverage
    yield "quantile", quantile, lambda: interval(*ends, y, score="quantile"), coverage


def sets(rng: np.random.Generator, rows: int, score: str) -> Job:
    old, new = probs = rng.dirichlet(np.ones(CLASSES), (2, rows))
    y, truth = (probs.cumsum(axis=-1) < rng.random((2, rows, 1))).sum(axis=-1)
    # Randomised sets are the kind of APS that both have.
    options = {} if score == "lac" else {"include_last_label": "randomized"}

    def theirs() -> np.ndarray:
        peer = SplitConformalClassifier(Probabilities().fit(old, y), conformity_score=score)
        peer.conformalize(old, y)
        return peer.predict_set(new, conformity_score_params=options)[1][..., 0]

    def ours() -> np.ndarray:
        seed = 0 if options else None  # MAPIE's sets have one threshold for all classes.
        return uq.conformal.prediction_set(new, old, y, score=score, seed=seed, per_class=False)

    return score, theirs, ours, lambda found: found[np.arange(rows), truth].mean()


def main(_: list[str]) -> None:
    warnings.filterwarnings("ignore", module="mapie")
    rng, rows = np.random.default_rng(0), SIZE.value
    jobs = [*intervals(rng, rows), *(sets(rng, rows, score) for score in ("lac", "aps"))]
    print_header("Score", "MAPIE", "uqflax", "Speed-up", "MAPIE covers", "uqflax covers")
    for name, theirs, ours, coverage in jobs:
        times = best_times({call: call for call in (theirs, ours)})
        cells = [f"{1e3 * seconds:,.0f} ms" for seconds in times.values()]
        covered = [f"{coverage(call()):.2%}" for call in times]
        print_row([name, *cells, f"{times[theirs] / times[ours]:.1f}×", *covered])


if __name__ == "__main__":
    app.run(main)
