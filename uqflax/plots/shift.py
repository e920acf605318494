"""Methods side by side: as the data shift, and as unsure rows are set aside."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from uqflax.errors import InputError
from uqflax.plots import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = (*style.PALETTE[:7], style.GREY)  # A yellow line is hard to see.
MARKERS = "osD^vP<X>"


def score_vs_severity(
    ax: Axes, table: pd.DataFrame, score: str, label: str = "", scale: float = 1
) -> str:
    """Each method's score at each severity of shift, with the test set at 0.

    Args:
        table: The rows of a comparison's table for one target. Several shifts are averaged.
        score: A column, such as "nll". It is multiplied by `scale`, and `label` names it.
    """
    if not has_common_severities(shifted := table[table.kind == "shifted"]):
        raise InputError("These shifts have no severities in common. Draw one at a time.")
    levels = {0: table[table.kind == "test"]} | dict(list(shifted.groupby("severity")))
    methods, keys = list(table.method.unique()), [score, f"{score}_se"]
    means = [mean_over_sets(own).reindex(index=methods, columns=keys) for own in levels.values()]
    x, estimates = list(levels), scale * np.array(means, float)  # (levels, methods, 2)
    for (values, errors), look in zip(estimates.transpose(1, 2, 0), _looks(), strict=False):
        ax.fill_between(x, values - errors, values + errors, color=look["color"], alpha=0.15, lw=0)
        style.curve(ax, x, values, lw=1.2, ms=3.5, **look)
    if len(x) < 12:
        ax.set_xticks(x, ["test", *(f"{level:g}" for level in x[1:])])
    style.finish(ax, "Severity", label or score, methods if len(methods) > 1 else ())
    shifts = shifted.dropna(subset="severity")["shift"].nunique()
    if shifts > 1:
        return f"The mean of {shifts} shifts. Bands are the mean of their standard errors."
    return "Bands are one standard error."


def risk_vs_coverage(ax: Axes, curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> str:
    """Each method's risk on the rows that it is surest of, from (coverage, risk) curves."""
    shown = np.linspace(0.05, 1, 96)  # Fewer rows give mostly noise.
    for (coverage, risk), look in zip(curves.values(), _looks(), strict=False):
        values = np.interp(shown, coverage, risk, left=np.nan)
        style.curve(ax, 100 * shown, values, lw=1.2, ms=3.5, markevery=19, **look)
    style.finish(ax, "Surest rows kept (%)", "Risk on those rows", list(curves))
    return "A method that knows when it is unsure stays low for longer. AURC is the area beneath."


def mean_over_sets(rows: pd.DataFrame) -> pd.DataFrame:
    """Each method's mean of every number, which is NaN unless the method has it for all sets.

    The mean of standard errors bounds that of the mean, however the sets are correlated.
    """
    by_method = rows.select_dtypes("number").groupby(rows.method, sort=False)
    return by_method.mean().where(by_method.count() == rows["set"].nunique())


def has_common_severities(shifted: pd.DataFrame) -> bool:
    """Whether there are severities, and every shift that has them has the same ones."""
    graded = shifted.dropna(subset="severity")
    return len({frozenset(own) for _, own in graded.groupby("shift").severity}) == 1


def _looks() -> Iterator[dict[str, Any]]:
    """Methods differ in shape as well as in colour."""
    for colour, marker in zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS), strict=False):
        yield {"color": colour, "marker": marker, "mew": 0}
