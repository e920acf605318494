"""Scores from the kept predictions.

Each is the mean of a term for each image. Terms are averaged over networks first, so a standard
error is over images alone, and takes the networks as given.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import rankdata

import uqflax as uq
from experiments.images.sets import CALIBRATION, TEST, UNSEEN

COVERAGES, ECE_BINS = (0.9, 0.99), 15
MODEL, PLACE = ["method", "is_tempered"], ["set", "level"]

Predictions = dict[tuple[str, int], pd.DataFrame]


def terms_of(predictions: Predictions) -> pd.DataFrame:
    """The scores' terms as columns, indexed by method, temperature, network, set and image."""
    frames = [
        terms.assign(method=method, network=network)
        for (method, network), frame in predictions.items()
        for terms in _terms(frame)
    ]
    return pd.concat(frames).set_index([*MODEL, "network", *PLACE, "image"])


def _terms(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    # As in `Model.prediction_set`, sets are made before the temperature.
    calibration = frame[(frame.set == CALIBRATION) & ~frame.is_tempered]
    ranked = _probs(calibration), calibration.label.to_numpy()
    for _, both in frame[~frame.set.isin([CALIBRATION, UNSEEN])].groupby(PLACE, sort=False):
        plain, tempered = both[~both.is_tempered], both[both.is_tempered]
        labels = plain.label.to_numpy()
        truth = np.arange(len(labels)), labels
        of_sets: dict[str, np.ndarray] = {}
        for level in COVERAGES:
            sets = uq.conformal.prediction_set(_probs(plain), *ranked, level, per_class=False)
            of_sets |= {f"size {level}": sets.sum(axis=1), f"coverage {level}": sets[truth]}
        for rows in (plain, tempered):
            probs = _probs(rows)
            is_right = probs.argmax(axis=1) == labels
            yield rows[["is_tempered", *PLACE, "image"]].assign(
                accuracy=is_right,
                nll=-np.log(probs[truth]),
                ece=uq.scores.bin_gaps(probs.max(axis=1), is_right, ECE_BINS),
                **of_sets,
            )


def _probs(rows: pd.DataFrame) -> np.ndarray:
    return rows.filter(regex=r"^p_\d+$").to_numpy()


def over_networks(terms: pd.DataFrame) -> pd.DataFrame:
    return terms.groupby([*MODEL, *PLACE, "image"], sort=False).mean()


def placements(usual: np.ndarray, unseen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the share of its pairs in which the unseen one is higher; a tie is half.

    Either array's mean is the AUROC (DeLong, DeLong and Clarke-Pearson 1988).
    """
    ranks = np.split(rankdata(np.concatenate([usual, unseen])), [len(usual)])
    unseen_below, usual_below = ranks[0] - rankdata(usual), ranks[1] - rankdata(unseen)
    return 1 - unseen_below / len(unseen), usual_below / len(usual)


def auroc(frames: list[pd.DataFrame], column: str) -> tuple[np.ndarray, float]:
    """Each network's AUROC for telling unseen from test images, and the error of their mean."""
    each = [
        placements(*(frame[column][frame.set == name].to_numpy() for name in (TEST, UNSEEN)))
        for frame in frames
    ]
    usual, unseen = map(np.array, zip(*each, strict=True))
    errors = (pd.Series(terms.mean(axis=0)).sem() for terms in (usual, unseen))
    return usual.mean(axis=1), float(np.hypot(*errors))
