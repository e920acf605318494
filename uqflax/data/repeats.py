"""Which rows have equal or nearly equal inputs: one setting run again, or one specimen reread."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.scaling import CACHED_VALUES, row_chunks
from uqflax.tables.kinds import MAX_CATEGORIES
from uqflax.tables.memory import concatenate
from uqflax.tables.shares import is_large_for_any, is_on_disk, map_shares

CHANCE_FACTOR = 4  # A combination may be this many times as common as its values make it.
COMMON_SHARE = 0.15  # of the rows. New rows will have a value as common as this too.
MIN_DESIGN_SETTINGS = 30  # A smaller grid lists all the cases that there are.
CELL_ROWS, CELL_LEVELS = 25, 12
SAMPLE_ROWS, QUERY_ROWS = 4096, 256
RADII = 1.3 ** np.arange(-52, 1.0)  # as shares of the usual distance between rows
WINDOW = 3  # of those radii. It spans over a factor of 2, so that no step of a lattice looks empty.
FLAT = 0.75  # Independent rows fill one dimension at least, so their slope is 1 or more.
TIGHT, VERY_TIGHT, MANY_CLUSTERS = 0.25, 0.09, 20  # Few clusters may be kinds, and not specimens.
# How far apart a cluster's rows may be, against any two rows: in every input, and in some target.
INPUTS_APART, TARGETS_APART = 0.35, 0.9
MOST_PASSES = 12
MOST_PATTERN_ROWS = 500_000  # clusters × patterns of gaps that are searched, the commonest first
SKETCH_ROWS = 512  # that set the scale of each column
SKETCH_LIMIT = 1e6  # in sds. Rows that are further out are no nearer to anything.


class Features(NamedTuple):
    """A table's features, before categories became indicators."""

    codes: Callable[[np.ndarray], np.ndarray]  # row indices -> (rows, features) numbers or indices
    is_label: np.ndarray  # (features,) True for those whose codes are indices of categories


def find_repeats(
    x: np.ndarray,
    rows: np.ndarray,
    hashes: np.ndarray,
    outcomes: np.ndarray,
    features: Features | None,
    has_distances: bool = True,
) -> tuple[np.ndarray, bool]:
    """(rows,) group numbers from 0, and whether they join inputs that are only nearly equal.

    Inputs that new rows must repeat, as when there are few combinations, make no group.

    Args:
        x, hashes: (all rows, ...) the inputs, and (all rows,) equal for equal ones.
        rows: The indices of those to group.
        outcomes: (rows, few) their targets, as numbers.
        features: None for images and sequences.
        has_distances: False where only equal inputs are alike, as with token ids.
    """
    setting, first = numbered(hashes[rows])
    distinct = first if len(first) < len(rows) else slice(None)  # which copies nothing
    cluster = _near_rows(x, rows[distinct], outcomes[distinct], features) if has_distances else None
    if cluster is not None:
        return cluster[setting], True
    if features is None or len(first) == len(rows) or _are_too_many(x, first):
        return setting, False
    recurs = _bound_to_recur(features.codes(rows[first]), np.bincount(setting), features.is_label)
    return numbered(np.where(recurs[setting], -1 - np.arange(len(rows)), setting))[0], False


def numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's number from 0, in order of appearance; and the row where each first appears."""
    numbers = pd.factorize(values, use_na_sentinel=False)[0]
    return numbers, np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def hash_rows(values: np.ndarray) -> np.ndarray:
    """(rows,) uint64, equal for equal rows."""
    return np.asarray(map_shares(_hashes, values))


def _hashes(values: np.ndarray) -> np.ndarray:
    width = values[0].size
    odd = np.cumprod(np.full(width, 0x9E3779B97F4A7C15, np.uint64))
    hashes = np.empty(len(values), np.uint64)
    for part in row_chunks(len(values), width, CACHED_VALUES):
        plain = values[part].reshape(-1, width).astype(float) + 0.0
        if not np.isfinite(plain).all():
            plain = np.nan_to_num(plain, nan=np.inf)
        bits = plain.view(np.uint64)
        mixed = (bits ^ (bits >> 32)) * odd
        hashes[part] = ((mixed ^ (mixed >> 29)) * odd).sum(axis=1)
    return hashes


class Sketch(NamedTuple):
    """Inputs of any width as a few columns on one scale, in which distances stay about the same.

    It standardises, and then projects at random (Johnson and Lindenstrauss 1984).
    """

    centre: np.ndarray  # (values,) which also stands for a missing one
    matrix: np.ndarray  # (values, columns)

    @classmethod
    def fit(cls, x: np.ndarray, columns: int = 12) -> Self:
        """From (rows, ...). Quantiles set the scale of a table's columns, so no outlier does."""
        rng = np.random.default_rng(0)
        rows = np.sort(rng.choice(len(x), min(len(x), SKETCH_ROWS), replace=False))
        sample = np.sort(x[rows].reshape(len(rows), -1).astype(float), axis=0)  # NaN goes last.
        last = np.maximum(np.sum(~np.isnan(sample), axis=0) - 1, 0)
        least, low, centre, high, most = np.nan_to_num(
            np.take_along_axis(sample, np.outer([0, 0.05, 0.5, 0.95, 1], last).astype(int), 0)
        )
        scale = np.where(high > low, high - low, most - least) / 3
        scale = scale if x.ndim == 2 else np.full_like(scale, scale.max())
        inverse = 1 / np.where(scale > 0, scale, np.inf)
        if len(inverse) <= columns:
            return cls(centre, np.diag(inverse))
        return cls(
            centre, inverse[:, None] * rng.normal(size=(len(inverse), columns)) / columns**0.5
        )

    def apply(self, x: np.ndarray) -> np.ndarray:
        """(rows, ...) -> (rows, columns) float32."""

        def project(chunk: np.ndarray) -> np.ndarray:
            centred = chunk.reshape(-1, len(self.centre)) - self.centre
            centred[np.isnan(centred)] = 0
            return np.clip(centred @ self.matrix, -SKETCH_LIMIT, SKETCH_LIMIT).astype(np.float32)

        parts = row_chunks(len(x), 8 * len(self.centre))  # small enough to stay in cache
        size = 4 * len(x) * self.matrix.shape[1]
        return concatenate((project(x[part]) for part in parts), size)


def _are_too_many(x: np.ndarray, rows: np.ndarray) -> bool:
    """Whether these rows of inputs that are on disk must stay there."""
    return is_on_disk(x) and is_large_for_any(x, 4 * 8 * len(rows) * x[0].size)  # in a few copies


def _near_rows(
    x: np.ndarray, rows: np.ndarray, outcomes: np.ndarray, features: Features | None
) -> np.ndarray | None:
    """(rows,) numbers of the clusters of repeats among these distinct rows, if there are any."""
    sketch, is_complete = Sketch.fit(x), np.ones(len(rows), bool)
    if features is not None:
        has_gap = np.asarray(map_shares(lambda share: np.isnan(share.sum(axis=1)), x))[rows]
        is_complete = ~has_gap if has_gap.mean() < 0.8 else is_complete
    complete = rows if is_complete.all() else rows[is_complete]
    points = np.asarray(map_shares(sketch.apply, x))
    found = _clusters(points if len(complete) == len(x) else points[complete])
    if found is None or not _are_repeats(x, complete, outcomes[is_complete], found[0], features):
        return None
    cluster = -1 - np.arange(len(rows))
    cluster[is_complete], reach = found
    if is_complete.all() or _are_too_many(x, rows):
        return cluster

    from scipy.spatial import KDTree  # slow to import

    # A row with gaps joins the cluster that it is near in the inputs that it has.
    leaders, lacking = x[complete[numbered(found[0])[1]]], np.flatnonzero(~is_complete)
    gaps = np.isnan(x[rows[lacking]])
    pattern, first = numbered(gaps @ np.random.default_rng(0).random(gaps.shape[1]))
    for kind in np.argsort(-np.bincount(pattern))[: MOST_PATTERN_ROWS // len(leaders) + 1]:
        members, masked = lacking[pattern == kind], np.where(gaps[first[kind]], np.nan, leaders)
        tree = KDTree(sketch.apply(masked), balanced_tree=False)
        distance, nearest = tree.query(points[rows[members]], distance_upper_bound=reach)
        cluster[members] = np.where(np.isfinite(distance), nearest, cluster[members])
    return numbered(cluster)[0]


def _clusters(x: np.ndarray) -> tuple[np.ndarray, float] | None:
    """(rows,) numbers of tight clusters among (rows, columns) of a `Sketch`, and their reach."""
    rng = np.random.default_rng(0)
    sample = x[rng.choice(len(x), min(len(x), SAMPLE_ROWS), replace=False)]
    usual = np.median(np.linalg.norm(sample - np.roll(sample, 1, axis=0), axis=1))
    if len(x) < 2 * MANY_CLUSTERS or not usual > 0:
        return None
    # A sample shows large clusters, and all the rows of one small region show small ones.
    reach = _cluster_reach(sample / usual)
    if reach is None and len(x) > SAMPLE_ROWS:
        reach = _cluster_reach(rng.permutation(_region(x, rng)) / usual)
    if reach is None:
        return None
    cluster = numbered(_leaders(x, reach * usual, rng))[0]
    sizes = np.bincount(cluster).astype(float)
    clusters = np.sum(sizes * (sizes - 1)) / sizes.max() ** 2  # as if all were like the largest
    if clusters < 3 or (len(sizes) < MANY_CLUSTERS and reach > VERY_TIGHT):
        return None
    return cluster, reach * usual


def _cluster_reach(x: np.ndarray) -> float | None:
    """A radius that holds a row's own cluster and little else, if there is one.

    The log count of neighbours against the log radius has the rows' dimension for its slope
    (Grassberger and Procaccia 1983). Between clusters it is flat.
    """
    x = x - np.median(x, axis=0).astype(float)
    queries, norms = x[:QUERY_ROWS], np.vecdot(x, x)
    squared = norms[:QUERY_ROWS, None] - 2 * queries @ x.T + norms
    np.fill_diagonal(squared, np.inf)
    pairs = np.sort(squared[squared < 1]).searchsorted(RADII**2)
    slopes = np.log(pairs[WINDOW:].clip(1) / pairs[:-WINDOW].clip(1)) / np.log(1.3**WINDOW)
    later = np.maximum.accumulate(slopes[::-1])[::-1]
    is_open = (pairs[:-WINDOW] >= max(len(queries) / 10, 20)) & (RADII[:-WINDOW] < TIGHT)
    # Along a line, a pair within the outer radius is within the inner one by this chance.
    inner, outer, chance = pairs[:-WINDOW], pairs[WINDOW:], 1.3**-WINDOW
    is_open &= inner - chance * outer > 3.5 * np.sqrt(outer / 2)
    is_gap = is_open & (slopes < FLAT) & (2 * slopes < np.maximum(later, 1))
    if not is_gap.any():
        return None
    # The first gap that is as flat as any: a later one would part kinds of specimens.
    start = np.flatnonzero(is_gap & (slopes < slopes[is_gap].min() + 0.1))[0]
    return float(RADII[start + WINDOW])


def _region(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All the rows in a box that holds few enough, found by halving."""
    while len(x) > SAMPLE_ROWS:
        along = x @ rng.standard_normal(x.shape[1], np.float32)
        is_kept = along < np.median(along[:: len(x) // 1000])
        x = x[is_kept] if is_kept.any() else x[::2]
    return x


def _leaders(x: np.ndarray, reach: float, rng: np.random.Generator) -> np.ndarray:
    """(rows,) the row that each follows: the first within reach in its cell of some random grid.

    Only leaders go on to the next grid, so the work shrinks, and no chain joins far rows.
    """
    leader, free, idle = np.arange(len(x)), np.arange(len(x)), 0
    width = reach * np.sqrt(x.shape[1])
    for _ in range(MOST_PASSES):
        cells = np.floor(x / np.float32(width) + rng.random(x.shape[1], np.float32))
        later, first = _later_equals(np.einsum("rc,c->r", cells, rng.random(x.shape[1])))
        gaps = x.take(later, axis=0) - x.take(first, axis=0)
        is_near = np.einsum("rc,rc->r", gaps, gaps) < reach**2
        later, first = later[is_near], first[is_near]
        leader[free[later]] = free[first]
        stays = np.delete(np.arange(len(x)), later)
        free, x = free[stays], x.take(stays, axis=0)
        if (idle := idle + (len(later) < len(free) // 1000)) == 3:  # The few left matter little.
            break
    while ((above := leader[leader]) != leader).any():
        leader = above
    return leader


def _later_equals(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of floats that equal an earlier one, and of the first of those.

    A hash shares each word with its index, since sorting words is far faster than `argsort`.
    """
    bits = len(values).bit_length()
    hashes = (values.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> bits << bits
    words = np.sort(hashes | np.arange(len(values), dtype=np.uint64))
    index = (words % (1 << bits)).astype(int)
    is_later = np.append(False, np.diff(words >> bits) == 0)
    start = np.maximum.accumulate(np.where(is_later, 0, np.arange(len(words))))
    return index[is_later], index[start[is_later]]


def _are_repeats(
    x: np.ndarray,
    rows: np.ndarray,
    outcomes: np.ndarray,
    cluster: np.ndarray,
    features: Features | None,
) -> bool:
    """Whether clusters are alike in every input and in a target, and have no label."""
    rng, leaders = np.random.default_rng(0), numbered(cluster)[1]
    later = np.delete(np.arange(len(cluster)), leaders)
    later = rng.choice(later, min(len(later), SAMPLE_ROWS), replace=False)
    pairs = later, leaders[cluster[later]], rng.integers(len(cluster), size=len(later))

    def apart(follower: np.ndarray, leader: np.ndarray, stranger: np.ndarray) -> np.ndarray:
        within, between = (np.nan_to_num(np.abs(follower - other)) for other in (leader, stranger))
        most = np.quantile(between, 0.95, axis=0)  # so that no outlier decides
        within, between = np.minimum(within, most), np.minimum(between, most)
        return within.mean(axis=0) / between.mean(axis=0).clip(1e-300)

    if apart(*(outcomes[side] for side in pairs)).min() > TARGETS_APART:
        return False
    if features is None:
        return True
    is_close = apart(*(x[rows[side]] for side in pairs)).max() < INPUTS_APART
    if len(leaders) > 2 * (MAX_CATEGORIES + 1):  # No label has enough values to name them.
        return is_close
    return is_close and not _labels_decide(features.codes(rows[leaders])[:, features.is_label])


def _bound_to_recur(settings: np.ndarray, counts: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    """Which (settings, features) are as common as drawing each feature on its own makes them."""
    settings, is_label = _join_dummies(settings, is_label)
    numbers = np.nan_to_num(settings[:, ~is_label])
    is_balanced, are_integers = np.mean(counts == counts.max()) > 0.8, not (numbers % 1).any()
    if _labels_decide(settings[:, is_label]):
        return np.ones(len(counts), bool)
    if is_balanced and len(counts) >= MIN_DESIGN_SETTINGS and not are_integers:
        return np.zeros(len(counts), bool)  # A designed grid, which new rows will fall between.
    is_design = is_balanced and any(len(pd.unique(column)) > CELL_LEVELS for column in numbers.T)
    if are_integers and counts.mean() >= CELL_ROWS and not is_design:
        return np.ones(len(counts), bool)  # Cells, whose inputs may determine each other.
    expected = np.full(len(counts), float(counts.sum()))
    for column, holds_labels in zip(settings.T, is_label, strict=True):
        level, first = numbered(column)
        share = np.bincount(level, counts) / counts.sum()
        filled = 1.0 if holds_labels else _share_of_lattice(column[first])
        expected *= np.where(share < COMMON_SHARE, filled * share, share)[level]
        if expected.max() * CHANCE_FACTOR < 2:
            break
    return CHANCE_FACTOR * expected >= np.maximum(counts - CHANCE_FACTOR, 2)


def _join_dummies(codes: np.ndarray, is_label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adjacent 0/1 columns that are never 1 together become one label."""
    is_dummy = ((codes == 0) | (codes == 1)).all(axis=0)
    codes, is_label, kept = codes.copy(), is_label.copy(), [0]
    for c in range(1, codes.shape[1]):
        if is_dummy[c - 1] and is_dummy[c] and not codes[:, c] @ codes[:, kept[-1]]:
            codes[:, kept[-1]] += (c + 1) * codes[:, c]
            is_label[kept[-1]] = True
        else:
            kept.append(c)
    return codes[:, kept], is_label[kept]


def _labels_decide(labels: np.ndarray) -> bool:
    """Whether one of the (groups, features) labels all but names the group.

    A model refuses a label that it has not seen, so new rows then belong to these groups.
    """
    return any(2 * len(pd.unique(column)) > len(column) for column in labels.T)


def _share_of_lattice(levels: np.ndarray) -> float:
    """Of the values that the spacing allows between the quartiles, those that occur."""
    ordered = np.sort(levels[~np.isnan(levels)])
    if len(ordered) <= 1 / COMMON_SHARE:
        return 1.0
    quarter = len(ordered) // 4
    return float(np.diff(ordered).min() / np.diff(ordered[quarter:-quarter]).mean())
