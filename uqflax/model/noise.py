"""How much of a prediction's variance is noise, where rows with the same inputs can tell.

Two such rows share the error of the mean and not their noise. So the product of their errors
measures the one, and their difference the other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uqflax.data.inputs import Inputs
from uqflax.data.repeats import hash_rows

LEAST_SETTINGS = 10  # that repeat
RESOLVED = 2.5  # standard errors, at which the root of an estimate is within a factor of 1.5
LEAST_SHARE = 1e-6


class Repeats(NamedTuple):
    """Held-out rows whose inputs repeat."""

    rows: np.ndarray
    settings: np.ndarray  # (rows,) numbers from 0, equal for equal inputs

    @property
    def counts(self) -> np.ndarray:
        """(settings, 1)"""
        return np.bincount(self.settings)[:, None]

    def means(self, values: np.ndarray) -> np.ndarray:
        """(rows, targets) -> (settings, targets)"""
        return pd.DataFrame(values).groupby(self.settings).mean().to_numpy()


def repeats_among(x: Inputs, y: np.ndarray) -> Repeats:
    """Among some rows with (rows, targets) `y`, less those that seem to be copies of one run."""
    inputs = hash_rows(np.column_stack([hash_rows(a) >> 11 for a in jax.tree.leaves(x)]))
    frame = pd.DataFrame({"x": inputs, "y": hash_rows(y)})
    is_repeat = frame.duplicated("x", keep=False)
    is_varied = frame.groupby("x")["y"].transform("nunique") > 1
    # Counts and ratings agree by chance, at values that other settings have too.
    is_chance = frame.groupby("y")["x"].transform("nunique") > 1
    is_chance &= 2 * is_varied.sum() > is_repeat.sum()
    rows = np.flatnonzero(is_repeat & (is_varied | is_chance))
    return Repeats(rows, pd.factorize(inputs[rows])[0])


def measure_noise(
    p: Sequence[Any], y: Sequence[np.ndarray], repeats: Sequence[Repeats]
) -> tuple[np.ndarray, str]:
    """(targets,) the `noise_weight` for folds of calibrated predictions, and its basis in words."""
    by_fold = [_by_setting(*each) for each in zip(p, y, repeats, strict=True) if len(each[2].rows)]
    shared, noise, claimed = np.nan_to_num(np.concatenate(by_fold, axis=1), posinf=0, neginf=0)
    total = np.maximum(shared.mean(axis=0) + noise.mean(axis=0), LEAST_SHARE)
    share = shared.mean(axis=0) / total
    error = ((1 - share) * shared - share * noise).std(axis=0) / total / len(shared) ** 0.5
    is_resolved = share > RESOLVED * error
    bounded = np.clip(claimed.mean(axis=0), share - 2 * error, share + 2 * error)
    wanted = np.where(is_resolved, share, bounded).clip(LEAST_SHARE, 1 - LEAST_SHARE)
    log_weight = np.zeros_like(wanted)
    for step in 8 * 0.5 ** np.arange(24):  # The mean share falls as the weight grows.
        found = claimed / (claimed + (1 - claimed) * np.exp(2 * log_weight))
        log_weight += np.where(found.mean(axis=0) > wanted, step, -step)
    basis = f"measured at {len(shared):,} repeated inputs"
    if is_resolved.mean() >= 0.5:
        words = f"{basis}: it is {1 - wanted.mean():.0%} of the variance"
    else:
        words = f"{basis}, which are too few to show the mean's own error beneath it"
    return np.exp(log_weight), words


def z_of_parts(p: Any, y: np.ndarray, repeats: Repeats) -> tuple[np.ndarray, np.ndarray]:
    """(rows, targets) each row's distance from its repeats, and that of their mean from the
    prediction, in predicted sds. Both are NaN for a row that has no repeats."""
    z, (rows, settings) = np.full((2, *y.shape), np.nan), repeats
    counts, mean = repeats.counts[settings], repeats.means(y[rows])[settings]
    predicted, std, epistemic = (p.as_matrix(a)[rows] for a in (p.mean, p.std, p.epistemic_std))
    noise = np.square(p.as_matrix(p.aleatoric_std)[rows] / std)
    noise += np.square(p.as_matrix(p.measurement_std)[rows] / std)
    of_mean = repeats.means(noise)[settings] / counts
    apart = np.sqrt(np.maximum(noise * (1 - 2 / counts) + of_mean, LEAST_SHARE**2))
    z[0, rows] = (y[rows] - mean) / std / apart
    z[1, rows] = (mean - predicted) / std / np.sqrt(np.square(epistemic / std) + of_mean)
    return z[0], z[1]


def _by_setting(p: Any, y: np.ndarray, repeats: Repeats) -> np.ndarray:
    """(3, settings, targets) the mean's squared error, the noise's variance, and the epistemic
    variance that is claimed, as shares of the learned variance."""
    parts = p.mean, p.epistemic_std, p.aleatoric_std, p.measurement_std
    mean, epistemic, aleatoric, known = (p.as_matrix(a)[repeats.rows] for a in parts)
    learned, counts = np.hypot(epistemic, aleatoric), repeats.counts
    z = (y[repeats.rows] - mean) / learned
    centre, squares, known, claimed = map(
        repeats.means, (z, z**2, (known / learned) ** 2, (epistemic / learned) ** 2)
    )
    scatter = (squares - centre**2) * counts / (counts - 1)
    return np.array([centre**2 - scatter / counts, scatter - known, claimed])
