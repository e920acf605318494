"""Which rows train, which calibrate and which test."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, MIN_TRAINING_ROWS, Dependence, find_dependence
from uqflax.data.rare_classes import calibration_rows_for
from uqflax.errors import InputError
from uqflax.options import Options, option

CROSS_FIT_BELOW, DEFAULT_FOLDS = 500, 5
CROSS_FIT_ROWS = 10_000  # Past this, few blocks of rows are not worth six times the work.
MAX_HELD_OUT_ROWS = 20_000  # gives coverage to ±0.2%, so further rows are better spent on training
MAX_WEIGHING_ROWS = 2000  # are plenty for the few weights of a stack

NO_ROWS = np.empty(0, int)


class Splits(Options):
    """Which rows are kept from training."""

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
        "unless a fraction is given. "
        f"A stack cross-fits up to {CROSS_FIT_ROWS:,} rows.",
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
        return find_dependence(data, self.groups, self.time_ordered)

    def resolve(self, count: int, blocks: int | None = None, wanted: int | None = None) -> Self:
        """These options with `folds` resolved, for so many rows in so many blocks or groups.

        `wanted` folds are the default wherever they are affordable, and no rows calibrate.
        """
        blocks = blocks or count
        is_open = (wanted or self.test_fraction is None) and self.calibration_fraction is None
        is_few = (wanted or blocks < CROSS_FIT_BELOW) and count <= CROSS_FIT_ROWS
        default = (wanted or DEFAULT_FOLDS) if is_open and is_few and not self.time_ordered else 0
        if blocks < count:
            default = min(default, max(blocks, 2))
        return self.replace(folds=default if self.folds is None else self.folds)

    def divide(self, rows: np.ndarray, seed: int, dependence: Dependence = INDEPENDENT) -> "Split":
        """Split these row indices, keeping each group or block of rows in one part."""
        rng = np.random.default_rng(seed)
        if dependence.is_time_ordered:
            masks = self._hold_out_latest(dependence.moments(rows))
            train, calibration, test = (dependence.shuffled(rows[mask], rng) for mask in masks)
        else:
            rows = dependence.shuffled(rows, rng)
            masks = self._hold_out_first(dependence.block_numbers(rows))
            train, calibration, test = (rows[mask] for mask in masks)
        split = Split(train, calibration, test, self, dependence)
        least = min(map(len, split.training_sets))
        if least < MIN_TRAINING_ROWS or not all(map(len, split.folds)):
            blocks = dependence.block_count(rows)
            within = f" in {blocks} group(s)" if blocks < len(rows) else ""
            raise InputError(
                f"Too few rows: {len(rows)}{within} leave {least} for training, which needs "
                f"{MIN_TRAINING_ROWS}, and one for each fold. Add rows, or hold fewer out."
            )
        return split

    def _hold_out_first(self, block: np.ndarray) -> list[np.ndarray]:
        """(rows,) masks of the training, calibration and test rows, from their blocks."""
        sizes = np.bincount(block)
        # A group that is much of the table would be all of a small share, so it trains.
        can_go = sizes <= max(len(block) / 5, 3 * sizes.mean())
        wanted = self._held_out(len(sizes), most=max(MAX_HELD_OUT_ROWS / sizes.mean(), 1000))
        test, calibration = (max(round(w), w > 0 and len(sizes) < len(block)) for w in wanted)
        place = np.where(can_go, np.cumsum(can_go) - 1, len(sizes))[block]
        return _masks(place, test, calibration)

    def _hold_out_latest(self, moment: np.ndarray) -> list[np.ndarray]:
        """The same from each row's rank in time. Rows of equal rank stay together."""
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


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Sequence):
    """Three disjoint sets of row indices. Each is shuffled, but with a group's rows adjacent."""

    train: np.ndarray
    calibration: np.ndarray
    test: np.ndarray
    options: Splits = dataclasses.field(default_factory=Splits)  # that made it, resolved
    dependence: Dependence = INDEPENDENT
    # The calibration rows that were chosen for their rare class, and not at random.
    oversampled: np.ndarray = dataclasses.field(default_factory=NO_ROWS.copy)
    stream: int = 0  # Fits with one seed and one stream make the same random choices.

    def __getitem__(self, index: Any) -> Any:
        return (self.train, self.calibration, self.test)[index]

    def __len__(self) -> int:
        return 3

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def folds(self) -> list[np.ndarray]:
        """For cross-fitting, the training rows in parts that have about equally many blocks."""
        if not self.options.folds or not len(self.train):
            return []
        block = self.dependence.block_numbers(self.train)
        blocks = np.arange(block[-1] + 1)
        lengths = [len(part) for part in np.array_split(blocks, self.options.folds)]
        return np.split(self.train, block.searchsorted(np.cumsum(lengths)[:-1]))

    @property
    def training_sets(self) -> list[np.ndarray]:
        """The training rows, and then the same without each fold."""
        return [self.train, *(self.train[~np.isin(self.train, fold)] for fold in self.folds)]

    def for_weights(self) -> tuple[Self, list[np.ndarray]]:
        """The split that the candidates of a stack train on, and the rows that weigh them.

        Those are the folds, or else training rows that are held back. Calibration rows would no
        longer be like new ones if they had set the weights.
        """
        if folds := self.folds:
            return self, folds
        train, options = self.train, Splits(test_fraction=0.0)
        fraction = options._held_out(len(train), MAX_WEIGHING_ROWS)[1] / len(train)
        options = options.replace(calibration_fraction=fraction)
        held = options.divide(train, 0, self.dependence.for_inner_split(train)).calibration
        return self.replace(train=train[~np.isin(train, held)]), [held]

    def without(self, rows: np.ndarray) -> Self:
        train, calibration, test = (part[~np.isin(part, rows)] for part in self)
        return self.replace(train=train, calibration=calibration, test=test)

    def oversampling_rare_classes(self, labels: np.ndarray) -> Self:
        """Move training rows to calibration where a class has too few there for its own threshold.

        `labels` are the class indices of all rows. Only a block that holds one class can move.
        """
        train, calibration, _ = self
        if not len(calibration) or self.dependence.is_time_ordered:
            return self
        counts = np.bincount(labels[np.concatenate([train, calibration])])
        wanted = calibration_rows_for(counts, len(calibration) / counts.sum())
        lacking = wanted - np.bincount(labels[calibration], minlength=len(counts))
        if (lacking <= 0).all():
            return self
        block, label = self.dependence.block_numbers(train), labels[train]
        starts = np.flatnonzero(np.diff(block, prepend=-1))
        is_pure = (np.minimum.reduceat(label, starts) == np.maximum.reduceat(label, starts))[block]
        taken = pd.Series(is_pure).groupby(label).cumsum().to_numpy()
        is_moved = is_pure & (np.maximum.reduceat(taken, starts)[block] <= lacking[label])
        moved = train[is_moved]
        return self.replace(
            train=train[~is_moved], calibration=np.append(calibration, moved), oversampled=moved
        )
