"""Which rows train, which calibrate and which test."""

import math
from typing import NamedTuple, Self

import numpy as np

from uqflax.errors import InputError
from uqflax.options import Options, option

CROSS_FIT_BELOW, DEFAULT_FOLDS = 500, 5
MIN_TRAINING_ROWS = 10
MAX_HELD_OUT_ROWS = 20_000  # gives coverage to ±0.2%, so further rows are better spent on training


class Rows(NamedTuple):
    """Disjoint row indices, each in a shuffled order."""

    train: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


class Splits(Options):
    """Which rows are kept from training. `for_rows` settles whether to cross-fit."""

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
        f"Default: {DEFAULT_FOLDS} below {CROSS_FIT_BELOW} rows, unless a fraction is given.",
        at_least=0,
        at_most=100,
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

    def for_rows(self, count: int) -> Self:
        is_open = self.test_fraction is None and self.calibration_fraction is None
        default = DEFAULT_FOLDS if is_open and count < CROSS_FIT_BELOW else 0
        return self.replace(folds=default if self.folds is None else self.folds)

    def divide(self, rows: np.ndarray, seed: int) -> Rows:
        """Shuffle row indices once and split them. Folds are made of the training rows."""
        count = len(rows)
        default = 0 if self.folds else min(max(count / 10, min(count / 5, 100)), MAX_HELD_OUT_ROWS)
        fractions = self.test_fraction, self.calibration_fraction
        test, calibration = (round(default if f is None else f * count) for f in fractions)
        left = max(count - test - calibration, 0)
        least = left - math.ceil(left / self.folds) if self.folds else left
        if least < MIN_TRAINING_ROWS or left < (self.folds or 0):
            raise InputError(
                f"Too few rows: {count} leave {least} for training, which needs "
                f"{MIN_TRAINING_ROWS}, and one for each fold. Add rows, or hold fewer out."
            )
        shuffled = np.random.default_rng(seed).permutation(rows)
        return Rows(shuffled[count - left :], shuffled[test : count - left], shuffled[:test])
