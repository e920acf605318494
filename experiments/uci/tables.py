"""From test rows to tables. Each figure is a mean over splits, with its standard error."""

import math
from collections.abc import Iterable

import pandas as pd

from experiments.study import with_error
from experiments.uci.sets import OTHERS


def by_split(rows: pd.DataFrame) -> pd.DataFrame:
    means = rows.groupby("split").mean()
    return pd.DataFrame(
        {
            "NLL": means["nll"],
            "NLL, floored": means["floored_nll"],
            "NLL, no repeats": rows[~rows["is_repeat"]].groupby("split")["nll"].mean(),
            "RMSE": means["squared_error"] ** 0.5,
            "CRPS": means["crps"],
            "90% covers, %": 100 * means["is_covered"],
        }
    )


def details(results: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table's scores, from the test rows of each recipe."""
    scores = {name: by_split(rows) for name, rows in results.items()}
    least = min(each["CRPS"].mean() for each in scores.values())
    places = max(2, 1 - math.floor(math.log10(least)))
    digits = {"RMSE": places, "CRPS": places, "90% covers, %": 1}
    return pd.DataFrame(
        {"Recipe": name, "Splits": len(each)}
        | {score: with_error(values, digits.get(score, 2)) for score, values in each.items()}
        for name, each in scores.items()
    )


def gaps(results: dict[str, dict[str, pd.DataFrame]], recipes: Iterable[str]) -> pd.DataFrame:
    """Each with its paired standard error over rows. Every recipe has the first splits."""

    def gap(rows: pd.DataFrame, baseline: pd.DataFrame) -> str:
        count = min(len(rows), len(baseline))
        return with_error(
            rows.floored_nll.iloc[:count].array - baseline.floored_nll.iloc[:count].array
        )

    cells = {
        table: {name: gap(each[name], each["ensemble"]) for name in recipes if name in each}
        for table, each in results.items()
        if "ensemble" in each
    }
    return pd.DataFrame(cells).fillna("").rename_axis("Recipe").reset_index()


def summary(results: dict[str, dict[str, pd.DataFrame]]) -> pd.DataFrame:
    """The NLL of each recipe on each table, below those of others."""
    ours = {
        table: {name: with_error(by_split(rows)["NLL"]) for name, rows in each.items()}
        for table, each in results.items()
    }
    others = OTHERS.loc[list(results)].T.map(lambda nll: with_error([nll]))
    return pd.concat([others, pd.DataFrame(ours)]).fillna("").rename_axis("Recipe").reset_index()
