"""Each maps a `Problem` to (test rows, classes) probabilities, or to quantiles at `LEVELS`."""

import functools
import importlib
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from experiments.real_tables.suite import LEVELS, Problem

BASELINE = "ensemble"  # the default of the released version
FOLDS = 5


def ours(problem: Problem, method: str, is_quick: bool = False) -> np.ndarray:
    import uqflax as uq

    model = uq.fit(
        problem.x,
        pd.Series(problem.y, name="target"),
        method=method,
        task="classification" if problem.classes else "regression",
        training=uq.Training(steps=100) if is_quick else None,
        progress=False,
    )
    p = model.predict(problem.new)
    if not problem.classes:
        return p.quantile(LEVELS).T
    return _with_all_classes(p.probs, model.schema.classes, problem.classes)


def catboost(problem: Problem) -> np.ndarray:
    """The mean of five models, each stopped on a fold. For numbers, they predict a normal."""
    import catboost

    x, y, new, classes = problem
    options: dict[str, Any] = {
        "learning_rate": 0.06,
        "early_stopping_rounds": 50,
        "cat_features": list(x.select_dtypes("category")),
        "thread_count": 1,
        "verbose": False,
        "allow_writing_files": False,
    }
    shift, scale = (0, 1) if classes else (y.mean(), y.std())
    target, predictions = y if classes else (y - shift) / scale, []
    for fold in range(FOLDS):
        held = np.arange(len(y)) % FOLDS == fold
        if classes:
            model = catboost.CatBoostClassifier(one_hot_max_size=16, **options)
        else:
            model = catboost.CatBoostRegressor(loss_function="RMSEWithUncertainty", **options)
        model.fit(x[~held], target[~held], eval_set=(x[held], target[held]))
        if classes:
            predictions.append(_with_all_classes(model.predict_proba(new), model.classes_, classes))
        else:
            mean, variance = np.hsplit(model.predict(new), 2)
            predictions.append(shift + scale * (mean + np.sqrt(variance) * ndtri(LEVELS)))
    return np.mean(predictions, axis=0)


def extra_trees(problem: Problem) -> np.ndarray:
    """For numbers, a quantile forest (Meinshausen 2006)."""
    from quantile_forest import ExtraTreesQuantileRegressor
    from sklearn.ensemble import ExtraTreesClassifier

    x, new = (pd.get_dummies(part).to_numpy(float) for part in (problem.x, problem.new))
    if not problem.classes:
        forest = ExtraTreesQuantileRegressor(
            300, min_samples_leaf=3, max_samples_leaf=None, random_state=0
        )
        return forest.fit(x, problem.y).predict(new, quantiles=LEVELS.tolist())
    forest = ExtraTreesClassifier(300, max_features=0.5, min_samples_leaf=2, random_state=0)
    probs = forest.fit(x, problem.y).predict_proba(new)
    # Every tree can be wrong, and the log loss would make too much of that.
    probs = _with_all_classes(probs, forest.classes_, problem.classes)
    return 0.999 * probs + 0.001 / problem.classes


def realmlp(problem: Problem) -> np.ndarray:
    """One network with the tuned defaults of Holzmüller et al. 2024, trained on our own score."""
    import pytabkit

    options = {"device": "cpu", "n_threads": 1, "random_state": 0, "verbosity": 0}
    if problem.classes:
        model = pytabkit.RealMLP_TD_Classifier(
            val_metric_name="cross_entropy", use_ls=False, **options
        ).fit(problem.x, problem.y)
        return _with_all_classes(model.predict_proba(problem.new), model.classes_, problem.classes)
    pinball = f"multi_pinball({','.join(map(str, LEVELS))})"
    model = pytabkit.RealMLP_TD_Regressor(
        train_metric_name=pinball, val_metric_name=pinball, **options
    )
    return model.fit(problem.x, problem.y).predict(problem.new)


def _with_all_classes(probs: np.ndarray, seen: Any, classes: int) -> np.ndarray:
    """A class with no training row has no probability."""
    return probs @ np.eye(classes)[np.array(seen, int)]


class Contender(NamedTuple):
    module: str  # that it needs, and whose import is not timed
    predict: Callable[[Problem], np.ndarray]

    def timed(self, problem: Problem) -> tuple[np.ndarray, float]:
        """The prediction, and the CPU seconds of all threads. A new process has to compile."""
        importlib.import_module(self.module)
        with warnings.catch_warnings(action="ignore"):
            started = time.process_time()
            return self.predict(problem), time.process_time() - started


def contenders(is_quick: bool = False) -> dict[str, Contender]:
    efforts = {effort: f"stack(effort={effort!r})" for effort in ("quick", "standard", "best")}
    return {
        name: Contender("uqflax.model.fit", functools.partial(ours, method=m, is_quick=is_quick))
        for name, m in ({BASELINE: "ensemble"} | efforts).items()
    } | {
        "catboost": Contender("catboost", catboost),
        "extra-trees": Contender("quantile_forest", extra_trees),
        "realmlp": Contender("pytabkit", realmlp),
    }
