"""A posterior over several inputs."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from uqflax.plots import style

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

GAP = 0.12  # of a panel's side


def corner(ax: Axes, draws: pd.DataFrame) -> str:
    """Each column's histogram and each pair's scatter, in panels within the axes."""
    ax.set_axis_off()
    side = 1 / (count := draws.shape[1])
    is_label = {name: column.dtype.kind not in "fiu" for name, column in draws.items()}
    labels = {name: draws[name].astype("category").cat for name in draws if is_label[name]}
    values = [labels[n].codes.to_numpy() if n in labels else draws[n].to_numpy() for n in draws]
    for column, row in itertools.combinations_with_replacement(range(count), 2):
        size = side * (1 - GAP)
        panel = ax.inset_axes((column * side, 1 - (row + 1) * side, size, size))
        name, other = draws.columns[column], draws.columns[row]
        if row == column:
            heights, edges = np.histogram(values[row], 20)
            style.histogram(panel, edges, heights)
            panel.set_yticks([])
        else:
            style.dots(panel, values[column], values[row], faint=True)
        is_bottom, is_left = row == count - 1, column == 0 < row
        style.finish(panel, str(name) * is_bottom, str(other) * is_left)
        for axis, shown in ("x", name), ("y", other if row != column else None):
            if shown is not None and shown not in labels:
                panel.locator_params(axis, nbins=3)  # type: ignore[arg-type]
                panel.ticklabel_format(axis=axis, useOffset=False)  # type: ignore[arg-type]
        if name in labels:
            style.name_columns(panel, list(labels[name].categories))
        if other in labels and row != column:
            style.name_rows(panel, list(labels[other].categories))
        panel.tick_params(labelbottom=is_bottom, labelleft=is_left)
        panel.tick_params("x", labelrotation=45)
    return "Each input on the diagonal, and each pair below it. A slanted cloud is a trade-off."
