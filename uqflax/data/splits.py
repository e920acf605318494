"""Which rows train, which calibrate and which test."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, MIN_TRAINING_ROWS, Dependence
from uqflax.data.rare_classes import calibration_rows_for
from uqflax.errors import InputError
from uqflax.options import Options, option

CROSS_FIT_BELOW, DEFAULT_FOLDS = 500, 5
CROSS_FIT_ROWS = 10_000  # Past this, few blocks of rows are not worth six times the work.
MAX_HELD_OUT_ROWS = 20_000  # gives coverage to ±0.2%, so further rows are better spent on training


class Rows(NamedTuple):
    """Disjoint row indices, each shuffled, but with the rows of a group or block adjacent."""

    train: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


class Splits(Options):
    """Which rows are kept from training. `for_rows` resolves whether to cross-fit."""

    test_fraction: float | None = option(
        None,
        "Share of rows for the scores. Default: a tenth, or up to a fifth to reach 100 rows.",
        at_least=0,
        below=1,
    )
    calibration_fraction: float | None = option(
        None,
        "Share of rows for the temperature and the conformal intervals, with the same default.",
        at_least=0,
        below=1,
    )
    folds: int | None = option(
        None,
        "Cross-fit with this many folds, so that every row trains, calibrates and is scored. "
        f"Default: {DEFAULT_FOLDS} below {CROSS_FIT_BELOW} rows or groups, "
        "unless a fraction is given.",
        at_least=0,
        at_most=100,
    )
    groups: Any = option(
        None,
        "A column whose equal values mark rows that belong together, such as one specimen's. "
        "Default: rows with equal or nearly equal inputs.",
    )
    time_ordered: bool = option(
        False, "Hold out the latest rows, by the one date column or else by the file's order."
    )
    independent: bool = option(
        False, "Take rows as independent: split at random, and look for no repeats or order."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds == 1:
            raise InputError("folds must be 2 or more, or 0 for a calibration split.")
        if self.folds and self.calibration_fraction:
            raise InputError("With folds, every row calibrates. Leave out calibration_fraction.")
        if self.independent and (self.groups is not None or self.time_ordered):
            raise InputError("Independent rows have no groups and no order. Leave out one side.")

    def dependence(self, data: Dataset) -> Dependence:
        """Which rows go together. It takes up to a second, so ask once."""
        if self.independent:
            return INDEPENDENT
        return Dependence.of(data, self.groups, self.time_ordered)

    def for_rows(self, count: int, blocks: int | None = None) -> Self:
        """These options with `folds` resolved, for so many rows in so many blocks or groups."""
        blocks = blocks or count
        is_open = self.test_fraction is None and self.calibration_fraction is None
        is_few = blocks < CROSS_FIT_BELOW and count <= CROSS_FIT_ROWS
        default = DEFAULT_FOLDS if is_open and is_few and not self.time_ordered else 0
        if blocks < count:
            default = min(default, max(blocks, 2))
        return self.replace(folds=default if self.folds is None else self.folds)

    def divide(self, rows: np.ndarray, seed: int, dependence: Dependence = INDEPENDENT) -> Rows:
        """Split row indices, and part no block. Folds are made of the training rows."""
        rng = np.random.default_rng(seed)
        if dependence.is_time_ordered:
            held_out = self._latest(dependence.moments(rows))
            parts = Rows(*(dependence.shuffled(rows[is_in], rng) for is_in in held_out))
        else:
            rows = dependence.shuffled(rows, rng)
            parts = Rows(*(rows[is_in] for is_in in self._first(dependence.block_numbers(rows))))
        folds = folds_of(parts.train, self.folds or 0, dependence)
        least = len(parts.train) - max(map(len, folds), default=0)
        if least < MIN_TRAINING_ROWS or not all(map(len, folds)):
            blocks = dependence.block_count(rows)
            within = f" in {blocks} group(s)" if blocks < len(rows) else ""
            raise InputError(
                f"Too few rows: {len(rows)}{within} leave {least} for training, which needs "
                f"{MIN_TRAINING_ROWS}, and one for each fold. Add rows, or hold fewer out."
            )
        return parts

    def _first(self, block: np.ndarray) -> list[np.ndarray]:
        """(rows,) masks in the order of `Rows`. The first blocks test, and the next calibrate."""
        sizes = np.bincount(block)
        # A group that is much of the table would be all of a small share, so it trains.
        can_go = sizes <= max(len(block) / 5, 3 * sizes.mean())
        wanted = self._held_out(len(sizes), most=max(MAX_HELD_OUT_ROWS / sizes.mean(), 1000))
        test, calibration = (max(round(w), w > 0 and len(sizes) < len(block)) for w in wanted)
        place = np.where(can_go, np.cumsum(can_go) - 1, len(sizes))[block]
        return _masks(place, test, calibration)

    def _latest(self, moment: np.ndarray) -> list[np.ndarray]:
        """As `_first`, from each row's rank in time. Shares count rows, and part no moment."""
        age, counts = moment.max() - moment, []
        sizes = np.bincount(age)
        for wanted in self._held_out(len(age), MAX_HELD_OUT_ROWS):
            middles = np.cumsum(sizes) - sizes / 2
            counts.append(max(int(np.sum(middles <= wanted)), wanted > 0))
            sizes = sizes[counts[-1] :]
        return _masks(age, *counts)

    def _held_out(self, count: int, most: float) -> list[float]:
        """How many of these rows or blocks are to test, and how many to calibrate."""
        default = 0 if self.folds else min(max(count / 10, min(count / 5, 100)), most)
        fractions = self.test_fraction, self.calibration_fraction
        return [default if fraction is None else fraction * count for fraction in fractions]


def _masks(place: np.ndarray, test: int, calibration: int) -> list[np.ndarray]:
    is_test, is_train = place < test, place >= test + calibration
    return [is_train, ~is_train & ~is_test, is_test]


def folds_of(train: np.ndarray, count: int, dependence: Dependence) -> list[np.ndarray]:
    """Shuffled training rows in `count` parts, which have about equally many blocks."""
    if not count or not len(train):
        return []
    block = dependence.block_numbers(train)
    lengths = [len(part) for part in np.array_split(np.arange(block[-1] + 1), count)]
    return np.split(train, block.searchsorted(np.cumsum(lengths)[:-1]))


def with_rare_classes(
    rows: Rows, labels: np.ndarray, dependence: Dependence
) -> tuple[Rows, np.ndarray]:
    """Move training rows to calibration where a class has too few there; and which were moved.

    `labels` are the class indices of all rows. Only a block that holds one class can move.
    """
    train, calibration, _ = rows
    if not len(calibration) or dependence.is_time_ordered:
        return rows, train[:0]
    counts = np.bincount(labels[np.concatenate([train, calibration])])
    wanted = calibration_rows_for(counts, len(calibration) / counts.sum())
    lacking = wanted - np.bincount(labels[calibration], minlength=len(counts))
    if (lacking <= 0).all():
        return rows, train[:0]
    block, own = dependence.block_numbers(train), labels[train]
    starts = np.flatnonzero(np.diff(block, prepend=-1))
    is_pure = (np.minimum.reduceat(own, starts) == np.maximum.reduceat(own, starts))[block]
    taken = pd.Series(is_pure).groupby(own).cumsum().to_numpy()
    is_moved = is_pure & (np.maximum.reduceat(taken, starts)[block] <= lacking[own])
    extra = train[is_moved]
    return rows._replace(train=train[~is_moved], calibration=np.append(calibration, extra)), extra
