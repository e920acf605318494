"""Find the few cells, such as a stray -9999, that lie far from all the others in their column.

A long tail is not wild: the gap must be far wider than the column's own tail would leave.
A far value counts once, however many rows repeat it.
"""

from typing import NamedTuple, Self

import numpy as np

from uqflax.data.scaling import CHUNK_VALUES, row_chunks

HANDFUL, SHARE = 10, 0.01  # The greater of these may be wild at each end of a column...
MOST = 0.05  # ...but never a greater share than this.
LEAST_SDS = 10  # from the median, in sds of the other values
LEAST_STEPS = 10  # past the last level of a column of levels
REPEATED_STEPS = 20  # for a value that many rows hold, which may be the last of a grid of decades
TAIL_LENGTHS = 7  # in typical gaps between the two furthest values, on a log scale
TAIL_ROWS = 5, 30  # the least and the most that measure a tail
TAIL_PART = 6  # They are this part of the rows on their side.
SAMPLE_ROWS = 4096


class Wild(NamedTuple):
    """The wild cells of an array whose last axis holds the columns."""

    ordinary: np.ndarray  # (2, columns) the least and the greatest of the other values...
    has_wild: np.ndarray  # (2, columns) ...and whether any cell lies past each of those
    is_real: np.ndarray  # (2, columns) whether those cells mean something: see `with_regimes`
    rows: np.ndarray  # (cells,) in order; a row of images or sequences has one a column and end
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def find(cls, values: np.ndarray) -> Self | None:
        """None if no cell of (rows, ..., columns) is wild. NaN is never wild."""
        few = few_of(len(values))
        if not few or values.dtype.itemsize == 1:  # Pixels have no room to be wild.
            return None
        lows, highs = (_by_row(values, ufunc) for ufunc in (np.minimum, np.maximum))
        ordinary = np.tile([[-np.inf], [np.inf]], values.shape[-1])
        has_wild = np.zeros(ordinary.shape, bool)
        for column, (low, high) in _candidates(lows, highs, few).items():
            counts = low.count_wild(high, few), high.count_wild(low, few)
            ordinary[:, column] = -low.top[counts[0]], high.top[counts[1]]
            has_wild[:, column] = counts
        if not has_wild.any():
            return None
        cells = [
            (part.start + rows, columns, ends[part][rows, columns])
            for ends, is_past, edge in zip(
                (lows, highs), (np.less, np.greater), ordinary, strict=True
            )
            for part in row_chunks(len(ends), ends.shape[1])
            for rows, columns in [np.nonzero(is_past(ends[part], edge))]
        ]
        rows, columns, found = map(np.concatenate, zip(*cells, strict=True))
        order = np.lexsort([columns, rows])
        is_real = np.zeros_like(has_wild)
        return cls(ordinary, has_wild, is_real, rows[order], columns[order], found[order])

    @property
    def ends(self) -> np.ndarray:
        """(cells,) 0 for those below the other values, and 1 for those above."""
        return (self.values > self.ordinary[1, self.columns]).astype(int)

    def only(self, cells: np.ndarray) -> Self:
        """With just the cells that a (cells,) mask selects."""
        rows, columns, values = self.rows[cells], self.columns[cells], self.values[cells]
        return self._replace(rows=rows, columns=columns, values=values)

    def bounds(self, margin: float | np.ndarray = 0.0) -> np.ndarray:
        """(2, columns) the ordinary range, widened by this share; infinite where none is wild."""
        reach = margin * np.nan_to_num(np.diff(self.ordinary, axis=0))
        return self.ordinary + np.array([[-1], [1]]) * np.where(self.has_wild, reach, np.inf)


def few_of(rows: int) -> int:
    """How many values may be wild at one end of a column."""
    return int(min(max(HANDFUL, SHARE * rows), MOST * rows))


class _End(NamedTuple):
    """One end of a column. The lower end is negated, so that both point up."""

    top: np.ndarray  # the furthest values, from the furthest on
    sample: np.ndarray  # sorted
    rows: float  # how many have a value

    def count_wild(self, other: "_End", few: int) -> int:
        top, sample, rows = self
        far_side, median = sample[[len(sample) // 10, len(sample) // 2]]
        # The zeros of a sparse column do not make its other values few.
        few = int(min(few, rows * min(MOST, 2 * MOST * np.mean(sample != median))))
        spans = top[1 : few + 1] + other.top[few]
        gaps = top[:few] - top[1 : few + 1]
        for count in np.flatnonzero((gaps > spans) & (spans > 0))[::-1] + 1:
            nearest, edge = top[count - 1 : count + 1]
            rest = sample[(sample <= edge) & (sample >= -other.top[few])]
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


def _by_row(values: np.ndarray, ufunc: np.ufunc) -> np.ndarray:
    """(rows, columns) each row's extreme, over the pixels or steps that it may have."""
    if values.ndim == 2:
        return values
    parts = (values[part] for part in row_chunks(len(values), values[0].size))
    # NumPy reduces a contiguous last axis many times faster.
    flat = (part.reshape(len(part), -1, values.shape[-1]).swapaxes(1, 2).copy() for part in parts)
    return np.concatenate([ufunc.reduce(part, axis=-1) for part in flat])


def _candidates(lows: np.ndarray, highs: np.ndarray, few: int) -> dict[int, tuple[_End, _End]]:
    """`_suspects`, with one row standing for all those that repeat a far value."""
    samples = _samples(lows, highs)
    found = _suspects(lows, highs, samples, few)
    has_ties = [(sample[:, 1:] == sample[:, :-1]).any(axis=1) for sample in samples]
    for column in np.flatnonzero(has_ties[0] | has_ties[1]).tolist():
        starts = [_repeated_from(sample[column]) for sample in samples]
        if min(starts) == np.inf:
            continue
        counted = np.ones(len(lows), bool)
        for values, start in zip((-1.0 * lows[:, column], highs[:, column]), starts, strict=True):
            far = np.flatnonzero(values >= start)
            counted[np.delete(far, np.unique(values[far], return_index=True)[1])] = False
        if counted.sum() > 2 * few + 1:
            ends = lows[counted, column, None], highs[counted, column, None]
            if alone := _suspects(*ends, _samples(*ends), few):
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


def _samples(lows: np.ndarray, highs: np.ndarray) -> list[np.ndarray]:
    """The sorted (columns, some rows) of each end, with the lower one negated."""
    rows = len(lows)
    chosen = np.sort(np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), replace=False))
    return [np.sort(ends.T.astype(float)) for ends in (-1.0 * lows[chosen], highs[chosen])]


def _suspects(
    lows: np.ndarray, highs: np.ndarray, samples: list[np.ndarray], few: int
) -> dict[int, tuple[_End, _End]]:
    """The columns that reach far past their middle nine tenths, each with its two ends."""
    (rows, width), (below, above) = lows.shape, samples
    known = np.count_nonzero(~np.isnan(above), axis=1)  # NaN is sorted last.
    inner = np.arange(width), np.maximum(known - 1 - (MOST * known).astype(int), 0)
    low, high = -below[inner], above[inner]
    least, greatest = np.fmin.reduce(lows), np.fmax.reduce(highs)
    is_far = (greatest - high > high - low) | (low - least > high - low)
    columns = np.flatnonzero(is_far & (MOST * known >= 1))
    if not len(columns):
        return {}
    count = few + TAIL_PART * TAIL_ROWS[1]
    bottoms, tops = _greatest(lows, columns, -1, count), _greatest(highs, columns, 1, count)

    def end(column: int, top: np.ndarray, samples: np.ndarray) -> _End:
        return _End(top, samples[column, : known[column]], rows * known[column] / above.shape[1])

    ends = zip(columns.tolist(), bottoms, tops, strict=True)
    return {c: (end(c, bottom, below), end(c, top, above)) for c, bottom, top in ends}


def _greatest(values: np.ndarray, columns: np.ndarray, sign: int, count: int) -> np.ndarray:
    """(columns, up to count) the greatest of `sign * values`, in falling order; then any NaN."""
    kept, size = np.empty((len(columns), 0)), max(4 * count, CHUNK_VALUES // len(columns))
    for start in range(0, len(values), size):
        kept = np.hstack([kept, -sign * values[start : start + size, columns].T.astype(float)])
        kept = np.partition(kept, min(count, kept.shape[1]) - 1)[:, :count]
    return -np.sort(kept)
