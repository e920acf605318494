"""Each score against the level of each shift."""

import itertools
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.images.scoring import COVERAGES, MODEL, PLACE, over_networks
from experiments.images.tables import METHODS

COLOURS = dict(zip(METHODS, ("#000000", "#E69F00", "#009E73", "#0072B2"), strict=True))
SHIFTS = {"rotation": "Rotation, degrees", "noise": "Noise sd / range of grey"}
PANELS = {
    "Accuracy": ["accuracy"],
    "NLL": ["nll"],
    "ECE": ["ece"],
    "Set size, 99% and 90%": [f"size {level}" for level in COVERAGES],
    "Coverage, 99% and 90%": [f"coverage {level}" for level in COVERAGES],
}


def draw(terms: pd.DataFrame, file: Path) -> None:
    by_place = over_networks(terms).groupby([*MODEL, *PLACE])
    means, errors = by_place.mean(), by_place.sem()
    figure = Figure(figsize=(11.5, 5), layout="constrained")
    grid = figure.subplots(len(SHIFTS), len(PANELS))
    for row, (shift, label) in zip(grid, SHIFTS.items(), strict=True):
        for axes, (title, scores) in zip(row, PANELS.items(), strict=True):
            for score, (method, colour) in itertools.product(scores, COLOURS.items()):
                for is_tempered, style in ((True, "-"), (False, ":")):
                    mean, error = (t[score][method, is_tempered, shift] for t in (means, errors))
                    axes.errorbar(mean.index, mean, error, color=colour, ls=style, lw=1.1)
            axes.set_title(title, size="medium")
            axes.set_xlabel(label)
            axes.spines[["top", "right"]].set_visible(False)
        for level in COVERAGES:
            row[-1].axhline(level, color="grey", lw=0.8, zorder=0)
    keys = [Line2D([], [], color=colour, label=method) for method, colour in COLOURS.items()]
    keys.append(Line2D([], [], color="grey", ls=":", label="without temperature"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.savefig(file, dpi=72)
