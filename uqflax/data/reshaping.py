"""What makes a table's inputs easier to learn from: bends for skew, and whitening for spectra."""

import numpy as np
from scipy.special import ndtri

from uqflax.data.scaling import Scaler

SAMPLE_ROWS = 5000  # are plenty for either
LEVELS = (np.arange(200) + 0.5) / 200
# A column is bent if so much of its normal quantile plot is off a line, and a bend halves that.
# Uniform values have 0.045, and lognormal ones with an sd of 0.4 in the logarithm have 0.08.
LEAST_MISFIT = 0.08
WIDTH_LEVELS = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9  # of the distances from a bend's centre
FAINT = 1e-3  # of a standardised column's variance. Whitening leaves fainter components small.
# Inputs are collinear if there are this many, and this share of the components is faint.
MANY_COLUMNS, MOSTLY = 10, 0.5
MOST_COLUMNS = 4096  # Components cost the cube of this.


def find_bends(sample: np.ndarray, skip: np.ndarray) -> np.ndarray | None:
    """(2, columns) centres and widths for `Scaler.bends`, from (rows, columns) values.

    A width is infinite for a column that is symmetric enough, or is marked in `skip`. None if all
    are.
    """
    bends = np.outer([0.0, 1.0], np.ones(sample.shape[1]))
    bends[1] = np.inf
    for column in np.flatnonzero(~skip):
        bends[:, column] = _best_bend(sample[~np.isnan(sample[:, column]), column])
    return bends if np.isfinite(bends[1]).any() else None


def _best_bend(values: np.ndarray) -> tuple[float, float]:
    """The centre and width with which asinh((values - centre) / width) is nearest to normal."""
    straight = 0.0, np.inf
    if len(values) == 0:
        return straight
    quantiles = np.quantile(values, LEVELS, method="inverted_cdf")
    if len(np.unique(quantiles)) < 5 or (misfit := _misfit(quantiles)) < LEAST_MISFIT:
        return straight
    if (least := values.min()) > 0 and _misfit(np.log(quantiles)) < min(LEAST_MISFIT, misfit / 2):
        return 0.0, least / 10  # A plain logarithm, which power laws need.
    bends = [
        (centre, width)
        for centre in quantiles[[0, len(LEVELS) // 2, -1]]
        for width in np.quantile(np.abs(quantiles - centre)[quantiles != centre], WIDTH_LEVELS)
    ]
    misfits = [_misfit(np.arcsinh((quantiles - centre) / width)) for centre, width in bends]
    return bends[np.argmin(misfits)] if min(misfits) < misfit / 2 else straight


def _misfit(quantiles: np.ndarray) -> float:
    on_unit_range = (quantiles - quantiles[0]) / np.ptp(quantiles)  # No square overflows.
    return 1 - np.corrcoef(on_unit_range, ndtri(LEVELS))[0, 1] ** 2


def find_whitening(standard: np.ndarray, skip: np.ndarray) -> np.ndarray:
    """(columns, columns) from standardised (rows, columns) values to their principal components.

    Each has an sd near 1, unless it is so faint that it may be noise. Columns in `skip` stay.
    """
    variances, axes = principal_components(standard[:, ~skip])
    whitening = np.eye(len(skip))
    whitening[np.ix_(~skip, ~skip)] = axes / np.sqrt(variances + FAINT)
    return whitening


def are_collinear(sample: np.ndarray) -> bool:
    """Whether (rows, columns) values move together, as a spectrum's do."""
    if not MANY_COLUMNS <= sample.shape[1] <= MOST_COLUMNS:
        return False
    standard = Scaler.fit(sample, np.arange(len(sample))).apply(sample)
    variances = principal_components(standard)[0][: len(standard) - 1]  # Few rows span no more.
    return bool(np.mean(variances < 10 * FAINT) > MOSTLY)


def principal_components(standard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(columns,) variances, the greatest first, and (columns, columns) axes in that order."""
    values = np.nan_to_num(standard).astype(float)
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])  # LAPACK's may vary.
    return np.maximum(variances, 0)[::-1], (axes * signs)[:, ::-1]
