"""From the loss of each test row to shares of the baseline's mean loss.

`rows` has the columns table, score, split, row, contender, loss and seconds.
"""

import numpy as np
import pandas as pd

from experiments.real_tables.contenders import BASELINE
from experiments.real_tables.suite import TUNING

OUTLYING = "tecator_fat"  # which alone moves a mean by several points


def by_table(rows: pd.DataFrame) -> pd.DataFrame:
    """For each table and contender: its share, that share's paired standard error, and seconds."""
    losses = rows.pivot(index=["table", "split", "row"], columns="contender", values="loss")
    baseline = losses[BASELINE].groupby("table").mean()
    gaps = losses.sub(losses[BASELINE], axis=0)
    # A row may test in several splits, so its deviations are summed before they are squared.
    deviations = (gaps - gaps.groupby("table").transform("mean")).groupby(["table", "row"]).sum()
    errors = ((deviations**2).groupby("table").sum() ** 0.5).div(gaps.groupby("table").count())
    columns = {
        "share": losses.groupby("table").mean().div(baseline, axis=0).stack(),
        "error": errors.div(baseline, axis=0).stack(),
    }
    first = rows.groupby(["table", "contender"]).agg({"score": "first", "seconds": "first"})
    return first.join(pd.DataFrame(columns)).reset_index()


def details(tables: pd.DataFrame) -> pd.DataFrame:
    """Each table's shares, from the result of `by_table`."""
    cell = "{0.share:.3f} ± {0.error:.3f}, {0.seconds:.0f} s".format
    cells = tables.assign(cell=[cell(each) for each in tables.itertuples()])
    return cells.pivot(index=["score", "table"], columns="contender", values="cell").reset_index()


def summary(tables: pd.DataFrame) -> pd.DataFrame:
    """Geometric means of the shares, the median cost, and the tables where it is clearly worse."""

    def of_contender(own: pd.DataFrame) -> pd.Series:
        crps, log_loss = (own[own.score == score] for score in ("CRPS", "log loss"))
        parts = {
            "CRPS": crps,
            f"CRPS without {OUTLYING}": crps[crps.table != OUTLYING],
            "Log loss": log_loss,
        }
        means = {name: np.exp(np.log(part.share).mean()) for name, part in parts.items()}
        return pd.Series(
            {name: "" if np.isnan(mean) else f"{mean:.3f}" for name, mean in means.items()}
            | {"Median CPU seconds": f"{own.seconds.median():.0f}"}
            | {"Worse by 2 errors on": ", ".join(own.table[own.share - 2 * own.error > 1])}
        )

    return tables.groupby("contender").apply(of_contender).reset_index()


def groups(tables: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Those of the three groups of tables that have any."""
    is_tuning = tables.table.isin(TUNING)
    found = {"Tuning": tables[is_tuning], "Other": tables[~is_tuning], "All": tables}
    return {name: group for name, group in found.items() if len(group)}
