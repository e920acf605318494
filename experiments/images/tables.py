"""The study's tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from experiments.images.fits import ENSEMBLE, ONE_NETWORK
from experiments.images.predictions import ALL_NETWORKS
from experiments.images.scoring import MODEL, PLACE, Predictions, auroc, over_networks
from experiments.images.sets import CALIBRATION, LEVELS
from experiments.study import with_error

METHODS = (ONE_NETWORK, "dropout", "Laplace", ENSEMBLE)
# Each score's heading, its factor and its digits.
COLUMNS = {
    "accuracy": ("Accuracy, %", 100, 1),
    "nll": ("NLL", 1, 3),
    "ece": ("ECE", 1, 3),
    "size 0.9": ("90% sets: size", 1, 3),
    "coverage 0.9": ("90% sets cover, %", 100, 1),
    "size 0.99": ("99% sets: size", 1, 2),
    "coverage 0.99": ("99% sets cover, %", 100, 1),
}


def tables(predictions: Predictions, terms: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each with its title."""
    for (name, level), rows in over_networks(terms).groupby(PLACE, sort=False):
        yield f"Scores: {_place(name, level)}", _scores(rows, predictions)
    yield "NLL less that of one network, both with a temperature", _gains(terms)
    yield "AUROC, out of distribution against test images", _detection(predictions)
    yield "Flagged as extrapolating", _flags(predictions[ENSEMBLE, ALL_NETWORKS])


def _models(predictions: Predictions) -> Iterator[tuple[tuple[str, bool], dict, list]]:
    """For each method, without and with temperature: its first cells, and each network's rows."""
    for method in METHODS:
        own = [frame for (name, _), frame in predictions.items() if name == method]
        for is_tempered in (False, True):
            frames = [frame[frame.is_tempered == is_tempered] for frame in own]
            mean = np.mean([frame.temperature.iloc[0] for frame in frames])
            cells = {"Method": method, "Temperature": f"{mean:.2f}" if is_tempered else "none"}
            yield (method, is_tempered), cells, frames


def _scores(terms: pd.DataFrame, predictions: Predictions) -> pd.DataFrame:
    by_model = terms.groupby(MODEL)
    return pd.DataFrame(
        cells
        | {
            heading: with_error(factor * by_model.get_group(model)[score], digits)
            for score, (heading, factor, digits) in COLUMNS.items()
        }
        for model, cells, _ in _models(predictions)
    )


def _gains(terms: pd.DataFrame) -> pd.DataFrame:
    """Paired by image and by network. The ensemble is set against each of its members."""
    rows = []
    for (name, level), nll in terms.nll.xs(True, level="is_tempered").groupby(PLACE, sort=False):
        by_method = {method: nll[method].unstack("network").to_numpy() for method in METHODS}
        single = by_method.pop(ONE_NETWORK)  # (images, networks)
        cells = {
            method: with_error((own - single).mean(axis=1), 4) + _span((own - single).mean(axis=0))
            for method, own in by_method.items()
        }
        itself = with_error(single.mean(axis=1), 3) + _span(single.mean(axis=0))
        rows.append({"Images": _place(name, level), "One network's NLL": itself} | cells)
    return pd.DataFrame(rows)


def _detection(predictions: Predictions) -> pd.DataFrame:
    def cell(frames: list[pd.DataFrame], column: str) -> str:
        if frames[0][column].isna().all():
            return ""
        each, error = auroc(frames, column)
        return f"{each.mean():.3f} ± {error:.3f}{_span(each)}"

    columns = {"Entropy": "entropy", "Mutual information": "mutual_information"}
    return pd.DataFrame(
        cells | {heading: cell(frames, column) for heading, column in columns.items()}
        for _, cells, frames in _models(predictions)
    )


def _flags(frame: pd.DataFrame) -> pd.DataFrame:
    groups = frame[~frame.is_tempered & (frame.set != CALIBRATION)].groupby(PLACE, sort=False)
    return pd.DataFrame(
        {"Images": _place(*place), "Flagged, %": with_error(100 * flags, 1)}
        for place, flags in groups.extrapolating
    )


def _place(name: str, level: float) -> str:
    return f"{name} {level:g}" if name in LEVELS else name


def _span(by_network: Any) -> str:
    span = f" ({min(by_network):z.3f} to {max(by_network):z.3f})".replace("-", "−")
    return span if len(by_network) > 1 else ""
