"""Fit a recipe or a peer to some splits, and keep what it predicted for each test row."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

import uqflax as uq
from experiments.uci.recipes import Recipe
from experiments.uci.sets import Table


def fit_recipe(table: Table, splits: Sequence[int], recipe: Recipe) -> pd.DataFrame:
    """All the splits are one batch. A fit that fails stops the study."""
    options = {name: value for name, value in recipe.items() if name != "method"}
    with warnings.catch_warnings(record=True, action="always", category=uq.UqflaxWarning) as caught:
        compared = uq.studies.compare(
            table.x,
            table.y,
            methods={"only": recipe["method"]},
            test_rows=table.test[splits],
            task="regression",
            **options,
        )
    pairs = zip(splits, compared.scored["only"].models, strict=True)
    rows = pd.concat(_scored(table, k, model.predict(table.x[table.test[k]])) for k, model in pairs)
    rows.attrs["notes"] = [str(warning.message) for warning in caught]
    return rows


def fit_peer(table: Table, splits: Sequence[int], peer: Callable) -> pd.DataFrame:
    parts = []
    for split in splits:
        x, y = table.x[table.train(split)], table.y[table.train(split)]
        standard, new = StandardScaler().fit(x).transform, table.x[table.test[split]]
        mean, sd = peer(standard(x), (y - y.mean()) / y.std(), standard(new))
        p = uq.RegressionPredictive.from_normals([y.mean() + y.std() * mean], [y.std() * sd])
        parts.append(_scored(table, split, p))
    return pd.concat(parts)


def _scored(table: Table, split: int, p: uq.RegressionPredictive) -> pd.DataFrame:
    y = table.y[table.test[split]]
    return pd.DataFrame(
        {
            "split": split,
            "is_repeat": table.repeats(split),
            "nll": -p.log_prob(y),
            "floored_nll": -p.floored(table.resolution).log_prob(y),
            "squared_error": (p.mean - y) ** 2,
            "crps": p.crps(y),
            "is_covered": np.abs(p.cdf(y) - 0.5) <= 0.45,
        }
    )
