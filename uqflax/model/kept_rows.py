"""The rows of its table that a model keeps, and how their features depend on each other."""

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.schema import Schema
from uqflax.model.calibrate import Calibration
from uqflax.model.predictor import Predictor
from uqflax.tables.names import listing

MOST_ROWS = 4096
MOST_REPEATS = 0.03  # a share of the rows
LEAST_EXPLAINED = 0.1  # of a feature's variance, by the others: a correlation of 0.32
FALSE_ALARMS = 0.01


def kept_rows(predictor: Predictor, calibration: Calibration) -> np.ndarray:
    """(rows, features) codes of rows like the training rows, in random order.

    Folds hold all of those. Otherwise the territory's sample serves. Its rows are distinct, so
    where the same inputs keep coming up, only the calibration rows know how common each is.
    """
    assert predictor.x_scaler is not None  # A table always has one.
    reference, folds = predictor.territory.reference, calibration.folds
    rows = np.vstack([f.x[f.is_random & np.isin(f.hashes, predictor.row_hashes)] for f in folds])
    if len(folds) == 1 and not _often_repeat(predictor, rows[:MOST_ROWS]):
        rows = predictor.x_scaler.undo(reference.astype(float))
    return predictor.schema.contract(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])


def correlation_note(schema: Schema, codes: np.ndarray) -> str:
    """A sentence on the features that the others predict, by a regression of ranks; or nothing."""
    ranks = pd.DataFrame(schema.expand(codes)).drop_duplicates().rank()
    ranks = ((ranks - ranks.mean()) / ranks.std()).fillna(0).to_numpy()
    (rows, columns), owners = ranks.shape, schema.input_features
    if rows <= columns + 1:
        return ""
    # A category's indicators add up to 1, hence the ridge.
    precision = np.linalg.inv(ranks.T @ ranks + 1e-6 * np.eye(columns))
    squares, explained = np.square(ranks).sum(axis=0), {}
    for i, feature in enumerate(schema.features):
        own = (owners == i) & (squares > 0)
        if not own.any() or not (others := np.count_nonzero(squares) - own.sum()):
            continue
        left = (np.linalg.inv(precision[np.ix_(own, own)]).diagonal() / squares[own]).min()
        chance = special.betainc((rows - 1 - others) / 2, others / 2, min(left, 1))
        share = 1 - left * (rows - 1) / (rows - 1 - others)
        if share > LEAST_EXPLAINED and chance < FALSE_ALARMS / columns:
            explained[feature.name] = share
    if not explained:
        return ""
    names = sorted(explained, key=explained.__getitem__, reverse=True)
    return (
        f"The inputs are correlated: in the training rows, the others explain up to "
        f"{explained[names[0]]:.0%} of the variance of {listing(names, 6)}. Varying one alone asks "
        "the model about rows that it has not seen, so their separate effects can mislead."
    )


def _often_repeat(predictor: Predictor, x: np.ndarray) -> bool:
    """Whether many of these rows have the inputs of a training row."""
    known = {row.tobytes() for row in predictor.territory.reference}
    standard = predictor.standardised(x) if len(x) else x
    return sum(row.tobytes() in known for row in standard) > MOST_REPEATS * len(x)
