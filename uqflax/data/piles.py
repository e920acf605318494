"""What a target's values suggest of its support: counts, a pile at a bound, or a long tail."""

from typing import NamedTuple

import numpy as np

LEAST_ROWS, LEAST_SHARE = 5, 0.01  # of a pile
TIMES_USUAL = 3  # A pile has this many times the rows of each of the values beside it...
NEIGHBOURS = 5  # ...of which these count.
MOST_WHOLE = 2**24  # float32 tells whole numbers apart up to here.
SKEWED = 1.0
COARSE = 0.1  # Rounding matters once the commonest value has this share of the rows.


class Pile(NamedTuple):
    support: str  # as `--support` takes it after the target's name
    words: str  # a noun phrase for such a target


def find_pile(values: np.ndarray) -> Pile | None:
    """From one target's (rows,) values. None unless single values have a probability that shows."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return None
    at_low, at_high = _is_piled(counts), _is_piled(counts[::-1])
    low, high = (repr(float(end)).removesuffix(".0") for end in distinct[[0, -1]])
    is_whole = not (distinct % 1).any() and np.abs(distinct).max() <= MOST_WHOLE
    is_coarse = counts.max() >= max(LEAST_ROWS, COARSE * len(values))
    if is_whole and is_coarse and np.diff(distinct).min() == 1:
        if distinct[0] >= 0 and not at_high and not (at_low and distinct[0]):
            return Pile("counts", "counts")
        low = low if at_low else "0" if distinct[0] >= 0 else ""
        return Pile(f"{low}:{high * at_high}:whole", "whole numbers")
    ends = [end for end, is_piled in ((low, at_low), (high, at_high)) if is_piled]
    words = f"a target that piles up at {' and at '.join(ends)}"
    return Pile(f"{low * at_low}:{high * at_high}", words) if ends else None


def has_long_tail(values: np.ndarray) -> bool:
    """Whether none is negative, and the positive ones are skewed enough to try a log scale."""
    positive = values[values > 0]
    if values.min() < 0 or len(positive) < LEAST_ROWS or not np.ptp(positive):
        return False
    positive = positive / positive.max()
    return bool(np.mean(((positive - positive.mean()) / positive.std()) ** 3) > SKEWED)


def _is_piled(counts: np.ndarray) -> bool:
    """Whether the first of the sorted values stands out. Rounding repeats its neighbours too."""
    usual = counts[1 : 1 + NEIGHBOURS].mean()
    return bool(counts[0] >= max(LEAST_ROWS, LEAST_SHARE * counts.sum(), TIMES_USUAL * usual))
