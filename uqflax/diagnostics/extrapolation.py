"""Which inputs lie far from the training rows, by their own values or by a network's features."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from uqflax.data.scaling import row_chunks

REFERENCE_ROWS = 1024
THRESHOLD_ROWS = 4096
NEIGHBOURS = 5
FALSE_ALARMS = 0.01
MARGINS = 0.5, 2.0  # the least and the most, in units of a column's range

GAP_NEIGHBOURS = 16  # distinct values on each side, which say how many rows a gap should hold
LEAST_GAP_ROWS, LEAST_GAP_STEPS, LEAST_GAP_SHARE = 25, 4, 0.03  # The last is of the input's range.
ROWS_PER_GAP = 200  # A new row falls in each gap about as often as on one training row.
DIMMEST = 0.25  # of the contrast that all but 1% of training rows have
LEAST_RADIUS = 1e-3  # of the features' length. Nearer than that, two rows differ by rounding.


class Territory(NamedTuple):
    """Where the training rows lie, on the standardised scale."""

    reference: np.ndarray  # (up to 1024, inputs) distinct training rows
    radius: np.ndarray  # all but 1% of rows are this close to their fifth neighbour among those
    low: np.ndarray  # (inputs,)
    high: np.ndarray
    margin: np.ndarray  # how far past those a row may lie, in units of the range; or by input
    gaps: np.ndarray | None = None  # (gaps, 3) an input, and the ends of a stretch that it avoids
    least_contrast: np.ndarray | None = None  # (channels,) of an image or a sequence
    features: np.ndarray | None = None  # (rows, features) a network's, for some training rows
    feature_radius: np.ndarray | None = None  # the unit of distances from those

    @classmethod
    def from_sample(
        cls,
        sample: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        *,
        groups: np.ndarray | None = None,
        find_gaps: bool = True,
        channels: int | None = None,
    ) -> Self:
        """From a random sample of (rows, inputs) training rows, and the range of all of them.

        (rows,) integer `groups` are equal for rows that go together, where new rows will not.
        Give `channels` for flattened images or sequences, (..., channels), to flag faint ones too:
        pixels in [0, 1] are within the range of pixels up to 255, and near every dark image.
        """
        sample = sample[:THRESHOLD_ROWS]
        rows = np.array(list({row.tobytes(): i for i, row in enumerate(sample)}.values()))
        distinct, groups = sample[rows], rows if groups is None else groups[rows]
        reference = distinct[:REFERENCE_ROWS]
        radius = all_but_few(_spacings(distinct, groups))
        gaps = _gaps(distinct, groups) if find_gaps else None
        contrast = None if channels is None else _least_contrast(reference, channels)
        return cls(reference, np.asarray(radius), low, high, _margin(distinct), gaps, contrast)

    def with_features(self, features: np.ndarray, groups: np.ndarray) -> Self:
        """With a network's (rows, features) for some training rows, and their (rows,) `groups`.

        All but 1% of those rows lie within the radius of a row of another group. The network was
        trained on them, so new rows lie further out, and held-out ones should set it afresh.
        """
        features, rows = _shortened(features).astype(np.float32), slice(REFERENCE_ROWS)
        groups = groups if np.ptp(groups) else np.arange(len(features))
        spacings = _distance(features[rows], features, 1, groups[rows, None] == groups)
        least = LEAST_RADIUS * (np.linalg.norm(features, axis=1).mean() or 1)
        radius = np.asarray(max(all_but_few(np.nan_to_num(spacings, posinf=0)), least))
        return self._replace(features=features, feature_radius=radius)

    def feature_distance(self, features: np.ndarray) -> np.ndarray:
        """(rows,) the distance of a network's (rows, features) to the nearest known, in radii."""
        assert self.features is not None
        distance = _distance(_shortened(features), self.features, 1) / self.feature_radius
        return np.where(np.isfinite(features).all(axis=1), distance, np.inf)

    def distance(self, x: np.ndarray) -> np.ndarray:
        """(rows,) the distance of (rows, inputs) to their fifth neighbour, in radii."""
        return _distance(x, self.reference, NEIGHBOURS) / (self.radius + 1e-6)

    def is_outside(self, x: np.ndarray, distance: np.ndarray | None = None) -> np.ndarray:
        """(rows,) True for rows that are far from their neighbours, well out of range, or in a gap.

        Among many columns, one odd value hardly moves the distance; the other tests catch that.
        Give the rows' `distance` if it is known.
        """
        is_outside = _is_beyond(x, self.low, self.high, self.margin) | self._is_faint(x)
        if self.gaps is not None:
            columns, starts, ends = self.gaps.T
            values = x[:, columns.astype(int)]
            is_outside |= ((starts < values) & (values < ends)).any(axis=-1)
        return is_outside | ((self.distance(x) if distance is None else distance) > 1)

    def channel_range(self) -> np.ndarray:
        """(2, channels) the least and the greatest training value of images or sequences."""
        assert self.least_contrast is not None
        low, high = (end.reshape(-1, len(self.least_contrast)) for end in (self.low, self.high))
        return np.array([low.min(axis=0), high.max(axis=0)])

    def is_off_scale(self, x: np.ndarray) -> np.ndarray:
        """(rows,) True for images or sequences whose values seem to be in other units."""
        if self.least_contrast is None:
            return np.zeros(len(x), bool)
        by_channel = x.reshape(len(x), -1, len(self.least_contrast))
        low, high = self.channel_range()
        return _is_beyond(by_channel, low, high, self.margin).any(axis=-1) | self._is_faint(x)

    def _is_faint(self, x: np.ndarray) -> np.ndarray:
        if self.least_contrast is None:
            return np.zeros(len(x), bool)
        channels = len(self.least_contrast)
        contrast = _contrast(x, channels)
        is_faint = np.asarray((contrast <= self.least_contrast).all(axis=1))
        is_blank = ~contrast.any(axis=1)
        if is_blank.any() and not _contrast(self.reference, channels).any(axis=1).all():
            return is_faint & ~is_blank  # Some training rows are blank too.
        return is_faint


def all_but_few(distances: np.ndarray, share: float = FALSE_ALARMS) -> float:
    """The distance that this share of new rows would exceed; the greatest, of too few rows."""
    return float(np.quantile(distances, 1 - share, method="weibull"))


def _shortened(features: np.ndarray) -> np.ndarray:
    """(rows, features) with each row scaled to the square root of its length.

    Unfamiliar rows may excite a network more or less than familiar ones. Plain distances miss the
    short rows, and the angles of Sun et al. (2022) miss the long ones.
    """
    features = np.where(np.isfinite(features), features, 0).astype(float)
    return features / (np.linalg.norm(features, axis=1, keepdims=True) ** 0.5 + 1e-30)


def _is_beyond(x: np.ndarray, low: np.ndarray, high: np.ndarray, margin: np.ndarray) -> np.ndarray:
    reach = margin * np.maximum(high - low, 1e-30) + 1e-6  # A margin may be infinite.
    return ((x < low - reach) | (x > high + reach)).any(axis=-1)


def _contrast(x: np.ndarray, channels: int) -> np.ndarray:
    """(rows, values) -> (rows, channels) the span of each row's values."""
    return np.column_stack([np.ptp(x[:, channel::channels], axis=1) for channel in range(channels)])


def _least_contrast(x: np.ndarray, channels: int) -> np.ndarray:
    """(channels,) below which a row is faint beside these, of which blank ones do not count."""
    contrast = _contrast(x, channels)
    contrast = contrast[contrast.any(axis=1)] if contrast.any() else contrast
    return DIMMEST * np.quantile(contrast, FALSE_ALARMS, axis=0)


def _spacings(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(rows,) each row's distance to the reference rows, as if it were new, and its group too."""
    reference, others = x[:REFERENCE_ROWS], x[REFERENCE_ROWS:]
    sizes = np.unique(groups[:REFERENCE_ROWS], return_counts=True)[1]
    if len(np.unique(groups)) < len(x) and len(reference) - sizes.max() >= NEIGHBOURS:
        return _distance(x, reference, NEIGHBOURS, groups[:, None] == groups[:REFERENCE_ROWS])
    within = _distance(reference, reference, NEIGHBOURS + 1)  # The nearest is the row itself.
    return np.concatenate([within, _distance(others, reference, NEIGHBOURS)])


def _gaps(x: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """The sharpest gaps of all inputs: few enough that new rows seldom fall in one by chance."""
    count = len(np.unique(groups))
    found = [
        (column, *gap)
        for column, values in enumerate(x.T.astype(float))
        for gap in _gaps_along(values if count == len(x) else _thinned(values, groups))
    ]
    ranked = []
    for column, start, end, sides in found:
        # The true ends lie past the last rows seen. The more gaps, the surer each end must be.
        before, after = (
            max(3 * side.per_row, np.log(len(found)) * side.tail, 1e-3 * (end - start))
            for side in sides
        )
        if (lost := (before + after) / (end - start)) < 1:
            ranked.append((lost, column, start + before, end - after))
    kept = sorted(ranked)[: max(3, count // ROWS_PER_GAP)]
    return np.array(kept)[:, 1:] if kept else None


def _thinned(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Values that are close within one group count once, or gaps would open between all groups."""
    width = LEAST_GAP_SHARE * np.ptp(np.quantile(values, [0.01, 0.99])) or 1.0
    order = np.lexsort([values, groups])
    values, groups = values[order], groups[order]
    first = values[groups.searchsorted(groups)]
    bins = (values - first) // width
    return values[np.append(True, (np.diff(groups) != 0) | (np.diff(bins) != 0))]


def _gaps_along(values: np.ndarray) -> Iterator[tuple[float, float, list["_Side"]]]:
    """The ends and the sides of each stretch that lacks many rows, even by its sparser side.

    A thin tail has wide steps, and so have the levels of a grid; neither is a gap.
    """
    levels, counts = np.unique(values, return_counts=True)
    steps, rows_up_to = np.diff(levels), counts.cumsum()
    if len(steps) < LEAST_GAP_STEPS:
        return
    low, high = levels[rows_up_to.searchsorted(np.array([0.01, 0.99]) * len(values))]
    is_inner = np.minimum(rows_up_to, len(values) - rows_up_to)[:-1] >= NEIGHBOURS
    least = max(LEAST_GAP_SHARE * (high - low), LEAST_GAP_STEPS * np.quantile(steps, 0.25))
    for i in np.flatnonzero(is_inner & (steps > least)):
        outward = (steps[:i][::-1], counts[1 : i + 1][::-1]), (steps[i + 1 :], counts[i + 1 :])
        sides = [_Side.from_steps(*side) for side in outward]
        step, per_row, _ = map(max, *sides)
        if i in (0, len(steps) - 1):  # A geometric grid's last step is its widest, but not by much.
            step = max(step, steps[i - 1 if i else 1])
        if steps[i] > max(LEAST_GAP_STEPS * step, LEAST_GAP_ROWS * per_row):
            yield levels[i], levels[i + 1], sides


class _Side(NamedTuple):
    """The rows beside a gap. Medians keep a stray row or two within it from hiding it."""

    step: float = 0.0  # between distinct values
    per_row: float = 0.0
    tail: float = 0.0  # the length over which new rows would fade out within the gap

    @classmethod
    def from_steps(cls, steps: np.ndarray, counts: np.ndarray) -> Self:
        """From the steps that lead away from the gap, and the rows at each."""
        if not len(steps):
            return cls()
        widths, rows = steps[:GAP_NEIGHBOURS].tolist(), median(counts[:GAP_NEIGHBOURS].tolist())
        usual, near = median(widths), median(widths[:NEIGHBOURS])
        # Rows that thin out towards a gap go on into it. Those that stop short do not.
        thinning = max(near / median(widths[NEIGHBOURS:] or widths), 1)
        return cls(usual, usual / rows, near * thinning / rows)


def _margin(x: np.ndarray) -> np.ndarray:
    """How far all but 1% of rows overstep the others' range: far, among many long-tailed inputs."""
    overstep = np.zeros(len(x))
    for values in (x, -x) if len(x) > 1 else ():
        second, first = np.partition(values, -2, axis=0)[-2:]
        span = second - values.min(axis=0)
        np.maximum.at(overstep, values.argmax(0), (first - second) / np.where(span, span, np.inf))
    return np.asarray(np.clip(np.quantile(overstep, 1 - FALSE_ALARMS, method="lower"), *MARGINS))


def _distance(
    x: np.ndarray, reference: np.ndarray, neighbour: int, skip: np.ndarray | None = None
) -> np.ndarray:
    """(rows,) to that neighbour, less the pairs that (rows, reference rows) `skip` marks."""
    reference, nth = reference.astype(float), min(neighbour, len(reference)) - 1
    lifted = np.vstack([-2 * reference.T, (reference**2).sum(axis=-1)])
    squared = np.empty(len(x))
    # Few large products, since on a busy machine each one waits for all the threads of BLAS.
    for part in row_chunks(len(x), max(reference.shape)):
        rows = x[part].astype(float)
        less_row_norm = np.column_stack([rows, np.ones(len(rows))]) @ lifted
        if skip is not None:
            less_row_norm[skip[part]] = np.inf
        if nth:
            less_row_norm.partition(nth, axis=-1)
        nearest = less_row_norm[:, nth] if nth else less_row_norm.min(axis=-1)
        squared[part] = nearest + (rows**2).sum(axis=-1)
    return np.sqrt(np.maximum(squared, 0))
