"""Which inputs matter, and how a target responds to each."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from uqflax.plots import style

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from uqflax.diagnostics.response import Response

SINGLE_ROWS = 12


def response_curve(ax: Axes, response: Response) -> str:
    """The mean prediction along one input, with a band, and a few single rows behind it."""
    x, mean, (low, high) = response.values, response.mean, response.band
    rows, is_category = response.means[:, :SINGLE_ROWS], x.dtype.kind == "U"
    places = np.arange(len(x)) if is_category else x
    ax.plot(places, rows, color=style.GREY, lw=0.5, alpha=0.6)
    if is_category:
        ax.vlines(places, low, high, color=style.BLUE, lw=1.5, zorder=3)
        style.curve(ax, places, mean, marker="o", ms=4, ls="")
        style.name_columns(ax, x.tolist())
    else:
        ax.fill_between(x, low, high, color=style.BLUE, alpha=0.25, lw=0, zorder=2)
        style.curve(ax, x, mean, marker="o" if len(x) <= SINGLE_ROWS else "")
        style.log_if_skewed(ax, "x", x)
    if response.is_log:
        style.log_if_skewed(ax, "y", np.append(rows, high))
    style.finish(ax, response.input, response.target)
    return (
        f"Blue is the {'geometric ' * response.is_log}mean prediction for "
        f"{response.means.shape[1]} rows as this input moves and their others stay, ± twice their "
        "epistemic sd, without the noise. Grey lines are single rows: where they are not "
        "parallel, the input interacts with others."
    )


def sobol_bars(ax: Axes, indices: pd.DataFrame) -> str:
    """One target's rows of `Sensitivity.indices`."""
    kinds = ("first", "first-order", style.BLUE, -0.19), ("total", "total", style.ORANGE, 0.19)
    for column, label, color, shift in kinds:
        errors = {"xerr": 2 * indices[f"{column}_se"], "error_kw": {"lw": 0.8, "color": style.INK}}
        places = np.arange(len(indices)) + shift
        ax.barh(places, indices[column], 0.38, color=color, label=label, **errors)
    ax.set_xlim(0, min(ax.get_xlim()[1], 1))
    style.name_rows(ax, list(indices["input"]))
    style.finish(ax, "Share of the variance", "")
    return (
        "The first-order index is the share that an input explains alone, and the total adds its "
        "interactions. Lines are two standard errors."
    )
