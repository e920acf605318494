"""How many calibration rows a class needs for a threshold of its own, and how many it is given."""

import math
from collections.abc import Sequence

import numpy as np

from uqflax.tables.names import few

ROWS_A_MISS = 10  # at 90% coverage
STEADY_ROWS = 2 * ROWS_A_MISS - 1
# The most of a class that may calibrate: to have a threshold at all, and to have a steady one.
MOST_FOR_ANY, MOST_FOR_STEADY = 2 / 3, 1 / 2
MOST_MOVED = 0.03  # of all rows


def least_misses(classes: int) -> int:
    """A class's threshold is at most its r-th worst score: r is 1 up to 10 classes, 2 up to 100...

    One stray threshold puts its class in most sets. The chance of that falls geometrically with r,
    and must stay small when summed over the classes.
    """
    return max(math.ceil(math.log10(classes)), 1)


def least_rows(classes: int) -> int:
    """The calibration rows that one of this many classes needs for a threshold of its own."""
    return least_misses(classes) * ROWS_A_MISS - 1


def thin_note(classes: Sequence, coverage: float) -> list[str]:
    """A sentence on the classes that have too few rows for this coverage, if there are any."""
    names = few([repr(str(label)) for label in classes])
    why = f"Sets of {100 * coverage:g}% or more cover all rows together, but may not cover {names}"
    return [f"{why}: too few calibration rows."] if classes else []


def calibration_rows_for(class_counts: np.ndarray, share: float) -> np.ndarray:
    """(classes,) the fewest calibration rows that each class is to have; 0 leaves it to chance.

    `class_counts` are those of the rows that train or calibrate, of which `share` calibrate. The
    answers end in 9, since a 90% threshold then rounds nothing up. The rarest classes come first.
    """
    counts = np.asarray(class_counts)
    least = least_rows(len(counts))
    steady = max(least, STEADY_ROWS)
    fits = [steady <= MOST_FOR_STEADY * counts, least <= MOST_FOR_ANY * counts]
    is_rare = counts <= np.average(counts, weights=counts) / 2  # beside the class of a typical row
    wanted = np.select(fits, [steady, least]) * is_rare * (share > 0)
    order = np.argsort(counts, kind="stable")
    moved = np.maximum(wanted - share * counts, 0)[order].cumsum()
    wanted[order[moved > MOST_MOVED * counts.sum()]] = 0
    return wanted
