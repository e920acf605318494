"""Find the few cells, such as a stray -9999, that lie far from all the others in their column.

A long tail holds no outliers: the gap must be far wider than the column's own tail would leave.
A far value counts once, however many rows repeat it. The targets then tell far values that mean
something, as those of a rare class or regime do, from mistakes.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.scaling import CHUNK_VALUES, extremes, nan_outside, row_chunks
from uqflax.tables.memory import concatenate
from uqflax.tables.shares import map_shares, over_shares

HANDFUL, SHARE = 10, 0.01  # The greater of these may be outliers at each end of a column...
MOST_SHARE = 0.05  # ...but never a greater share than this.
LEAST_SDS = 10  # from the median, in sds of the other values
LEAST_STEPS = 10  # past the last level of a column of levels
REPEATED_STEPS = 20  # for a value that many rows hold, which may be the last of a grid of decades
TAIL_LENGTHS = 7  # in typical gaps between the two furthest values, on a log scale
TAIL_ROWS = 5, 30  # the least and the most that measure a tail
TAIL_PART = 6  # They are this part of the rows on their side.
SAMPLE_ROWS = 4096
SAFETY = 2.5  # times the 41 rows that such a sample should have among the furthest 1%
LEAST_ROWS = 3  # that can show far values to be real
CHANCE = 1e-3  # that ordinary targets seem to stand apart
MILD = 5  # A network copes with a column whose sd the far values multiply by up to this.


class Outliers(NamedTuple):
    """The outlying cells of an array whose last axis holds the columns."""

    ordinary: np.ndarray  # (2, columns) the least and the greatest of the other values...
    has_outliers: np.ndarray  # (2, columns) ...and whether any cell lies past each of those
    is_real: np.ndarray  # (2, columns) whether those cells mean something: see `mark_real_outliers`
    rows: np.ndarray  # (cells,) in order; a row of images or sequences has one a column and end
    columns: np.ndarray
    values: np.ndarray

    @property
    def ends(self) -> np.ndarray:
        """(cells,) 0 for those below the other values, and 1 for those above."""
        return (self.values > self.ordinary[1, self.columns]).astype(int)

    def select(self, cells: np.ndarray) -> Self:
        """Just the cells that a (cells,) mask selects."""
        rows, columns, values = self.rows[cells], self.columns[cells], self.values[cells]
        return self._replace(rows=rows, columns=columns, values=values)

    def bounds(self, margin: float | np.ndarray = 0.0) -> np.ndarray:
        """(2, columns) the ordinary range, widened by this share; infinite where no outlier is."""
        reach = margin * np.nan_to_num(np.diff(self.ordinary, axis=0))
        return self.ordinary + np.array([[-1], [1]]) * np.where(self.has_outliers, reach, np.inf)


def find_outliers(values: np.ndarray) -> Outliers | None:
    """None if no cell of (rows, ..., columns) is an outlier. NaN never is."""
    most = most_outliers(len(values))
    if not most or values.dtype.itemsize == 1:  # Pixels have no room for outliers.
        return None
    ends = values[..., None] if values.ndim == 2 else map_shares(_ends_of_rows, values)
    ordinary = np.tile([[-np.inf], [np.inf]], values.shape[-1])
    has_outliers = np.zeros(ordinary.shape, bool)
    for column, (low, high) in _candidates(ends, most).items():
        counts = low.count_outliers(high, most), high.count_outliers(low, most)
        ordinary[:, column] = -low.top[counts[0]], high.top[counts[1]]
        has_outliers[:, column] = counts
    if not has_outliers.any():
        return None

    def cells_in(share: np.ndarray, span: slice) -> list[tuple]:
        return [
            (span.start + part.start + rows, columns, share[part][rows, columns, end])
            for part in row_chunks(len(share), share[0].size)
            for end, is_past in ((0, np.less), (-1, np.greater))
            for rows, columns in [np.nonzero(is_past(share[part, :, end], ordinary[end]))]
        ]

    cells = [cell for of_share in over_shares(cells_in, ends) for cell in of_share]
    rows, columns, found = map(np.concatenate, zip(*cells, strict=True))
    order = np.lexsort([found, columns, rows])
    is_real = np.zeros_like(has_outliers)
    return Outliers(ordinary, has_outliers, is_real, rows[order], columns[order], found[order])


def mark_real_outliers(
    outliers: Outliers, x: np.ndarray, y: np.ndarray, is_classification: bool
) -> Outliers | None:
    """Mark the ends of columns whose far values are real, and drop those that need no clipping.

    `y` is (rows, targets) or (rows, 1) class indices, with NaN where it is missing.
    """
    has_target, ends = ~np.isnan(y).any(axis=1), outliers.ends
    is_real, has_outliers = outliers.is_real.copy(), outliers.has_outliers.copy()
    ordered = np.sort(y[has_target], axis=0)
    for end, column in np.argwhere(outliers.has_outliers):
        cells = (ends == end) & (outliers.columns == column)
        rows, values = outliers.rows[cells], outliers.values[cells]
        # A code for a missing value may fill the target too.
        known = has_target[rows] & (y[rows] != values[:, None]).all(axis=1)
        targets = y[rows[known]]
        if len(targets) < LEAST_ROWS:
            continue
        chance = (_class_p_value if is_classification else _rank_p_value)(targets, ordered)
        if chance < CHANCE or not values.any():  # Zeros often stand beside large measurements.
            is_real[end, column] = True
            is_mild = _is_mild(values, x[..., column], outliers.ordinary[:, column])
            is_trend = _is_trend(values[known], targets, np.delete(y, rows, axis=0))
            has_outliers[end, column] = not (is_mild or is_trend)
    stays = has_outliers[ends, outliers.columns]
    judged = outliers._replace(has_outliers=has_outliers, is_real=is_real & has_outliers)
    return judged.select(stays) if stays.any() else None


def most_outliers(rows: int) -> int:
    """How many values may be outliers at one end of a column."""
    return int(min(max(HANDFUL, SHARE * rows), MOST_SHARE * rows))


class _End(NamedTuple):
    """One end of a column. The lower end is negated, so that both point up."""

    top: np.ndarray  # the furthest values, from the furthest on
    sample: np.ndarray  # sorted
    rows: float  # how many have a value

    def count_outliers(self, other: "_End", most: int) -> int:
        top, sample, rows = self
        far_side, median = sample[[len(sample) // 10, len(sample) // 2]]
        # The zeros of a sparse column do not make its other values few.
        most = int(min(most, rows * min(MOST_SHARE, 2 * MOST_SHARE * np.mean(sample != median))))
        spans = top[1 : most + 1] + other.top[most]
        gaps = top[:most] - top[1 : most + 1]
        for count in np.flatnonzero((gaps > spans) & (spans > 0))[::-1] + 1:
            nearest, edge = top[count - 1 : count + 1]
            rest = sample[(sample <= edge) & (sample >= -other.top[most])]
            if len(rest) < 2 or rest[0] == edge:
                continue
            step = edge - rest[rest < edge][-1] if top[count + 1] == edge else 0
            span = edge - rest[0]
            sd = span * np.std((rest - edge) / span)  # whose squares cannot overflow
            if (
                nearest - median > LEAST_SDS * sd
                and nearest - edge > LEAST_STEPS * step
                and _is_past_tail(nearest - far_side, top[count:] - far_side)
            ):
                return int(count)
        return 0


def _is_past_tail(distance: float, others: np.ndarray) -> bool:
    """Hill's (1975) estimate is the typical gap between the logs of the two furthest values."""
    logs = np.log(others[others > 0])
    if not len(logs):
        return True
    rows = int(np.clip(len(logs) // TAIL_PART, *TAIL_ROWS))
    if len(logs) <= rows:
        return False
    return bool(np.log(distance) - logs[0] > TAIL_LENGTHS * (logs[:rows].mean() - logs[rows]))


def _ends_of_rows(values: np.ndarray) -> np.ndarray:
    """(rows, columns, 2) each row's least and greatest value, over its pixels or steps."""
    parts = (values[part] for part in row_chunks(len(values), values[0].size))
    # NumPy reduces a contiguous last axis many times faster.
    flat = (part.reshape(len(part), -1, values.shape[-1]).swapaxes(1, 2).copy() for part in parts)
    size = 2 * len(values) * values.shape[-1] * values.itemsize
    return concatenate((np.dstack([a.min(axis=-1), a.max(axis=-1)]) for a in flat), size)


def _candidates(ends: np.ndarray, most: int) -> dict[int, tuple[_End, _End]]:
    """`_suspects`, with one row standing for all those that repeat a far value.

    `ends` is from `_ends_of_rows`, or is (rows, columns, 1) if a row has one value a column.
    """
    samples = _samples(ends)
    found = _suspects(ends, samples, most)
    has_ties = [(sample[:, 1:] == sample[:, :-1]).any(axis=1) for sample in samples]
    for column in np.flatnonzero(has_ties[0] | has_ties[1]).tolist():
        starts = [_repeated_from(sample[column]) for sample in samples]
        if min(starts) == np.inf:
            continue
        counted, own = np.ones(len(ends), bool), np.array(ends[:, column, None])
        for values, start in zip((-1.0 * own[:, 0, 0], own[:, 0, -1]), starts, strict=True):
            far = np.flatnonzero(values >= start)
            counted[np.delete(far, np.unique(values[far], return_index=True)[1])] = False
        own = own[counted]
        if len(own) > 2 * most + 1 and (alone := _suspects(own, _samples(own), most)):
            found[column] = alone[0]
    return found


def _repeated_from(sample: np.ndarray) -> float:
    """The least of the few values past a wide gap in a sorted sample, if rows repeat them."""
    sample = sample[~np.isnan(sample)]
    levels = np.unique(sample)[-HANDFUL - 2 :]
    if len(levels) < 3:
        return np.inf
    steps, reach = np.diff(levels), levels[1:-1] - sample[len(sample) // 2]
    is_gap = (reach >= 0) & (steps[1:] > reach) & (steps[1:] / REPEATED_STEPS > steps[:-1])
    far = levels[2:][np.logical_or.accumulate(is_gap)]
    return far[0] if len(far) and (sample >= far[0]).sum() > len(far) else np.inf


def _samples(ends: np.ndarray) -> list[np.ndarray]:
    """The sorted (columns, some rows) of each end, with the lower one negated."""
    rows = len(ends)
    chosen = np.sort(np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), replace=False))
    sample = ends[chosen].T.astype(float)
    return [np.sort(-sample[0]), np.sort(sample[-1])]


def _suspects(
    ends: np.ndarray, samples: list[np.ndarray], most: int
) -> dict[int, tuple[_End, _End]]:
    """The columns that reach far past the bulk of their values, each with its two ends."""
    (rows, width, _), (below, above) = ends.shape, samples
    known = np.count_nonzero(~np.isnan(above), axis=1)  # NaN is sorted last.
    # The sample's bulk must end short of the `most` furthest rows, whichever rows it has.
    beyond = np.minimum(MOST_SHARE * known, SAFETY * most * above.shape[1] / rows)
    inner = np.arange(width), np.maximum(known - 1 - beyond.astype(int), 0)
    low, high = -below[inner], above[inner]
    least, greatest = extremes(ends)[[0, 1], :, [0, -1]]
    is_far = (greatest - high > high - low) | (low - least > high - low)
    columns = np.flatnonzero(is_far & (MOST_SHARE * known >= 1))
    if not len(columns):
        return {}
    count = most + TAIL_PART * TAIL_ROWS[1]
    groups = (columns[group] for group in row_chunks(len(columns), count))
    bottoms, tops = np.hstack([_furthest(ends, group, count) for group in groups])

    def end(column: int, top: np.ndarray, samples: np.ndarray) -> _End:
        return _End(top, samples[column, : known[column]], rows * known[column] / above.shape[1])

    found = zip(columns.tolist(), bottoms, tops, strict=True)
    return {c: (end(c, bottom, below), end(c, top, above)) for c, bottom, top in found}


def _furthest(ends: np.ndarray, columns: np.ndarray, count: int) -> np.ndarray:
    """(2, columns, up to count) each end's furthest values, as an `_End` has them; then any NaN."""

    def of_share(share: np.ndarray, _: slice) -> np.ndarray:
        kept, size = np.empty((2, len(columns), 0)), max(4 * count, CHUNK_VALUES // len(columns))
        for start in range(0, len(share), size):
            chunk = share[start : start + size, columns].T.astype(float)
            kept = np.dstack([kept, [chunk[0], -chunk[-1]]])
            kept = np.partition(kept, min(count, kept.shape[-1]) - 1)[..., :count]
        return kept

    return -np.sort(np.dstack(over_shares(of_share, ends)))[..., :count]


def _class_p_value(targets: np.ndarray, ordered: np.ndarray) -> float:
    """That as many rows, drawn at random, would hold so many of one class."""
    totals = np.bincount(ordered[:, 0].astype(int))
    counts = np.bincount(targets[:, 0].astype(int), minlength=len(totals))
    return len(totals) * special.bdtrc(counts - 1, len(targets), totals / len(ordered)).min()


def _rank_p_value(targets: np.ndarray, ordered: np.ndarray) -> float:
    """That as many rows, drawn at random, would rank so high or low, or spread so far or little."""
    rng, rows, tails = np.random.default_rng(0), len(targets), []
    for values, column in zip(targets.T, ordered.T, strict=True):
        # Ties are broken at random, so the scores of ordinary rows are standard normal.
        ranks = rng.uniform(column.searchsorted(values), column.searchsorted(values, "right"))
        scores = special.ndtri(ranks / len(column))
        spread = special.chdtr(rows - 1, rows * scores.var())
        tails += [2 * special.ndtr(-abs(scores.mean()) * rows**0.5), 2 * min(spread, 1 - spread)]
    return len(tails) * min(tails)


def _is_mild(values: np.ndarray, column: np.ndarray, ordinary: np.ndarray) -> bool:
    others = nan_outside(column[:: 1 + len(column) // SAMPLE_ROWS].astype(float), ordinary)
    reach = np.hypot.reduce(values - np.nanmean(others))  # whose squares cannot overflow
    return bool(reach < MILD * np.nanstd(others) * len(column) ** 0.5)


def _is_trend(values: np.ndarray, targets: np.ndarray, others: np.ndarray) -> bool:
    """Whether a target follows the far values out of its own range, which clipping would hide."""
    middle = np.median(targets, axis=0)
    is_beyond = (middle < np.fmin.reduce(others)) | (middle > np.fmax.reduce(others))
    pairs = pd.DataFrame(np.column_stack([values, targets[:, is_beyond]]))
    return bool((pairs.corr("spearman").iloc[0, 1:].abs() > 0.5).any())
