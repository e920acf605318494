"""Residuals on a common scale, and what the verdict and the pictures both compute from them."""

from collections.abc import Mapping

import numpy as np
from scipy import special

LEAST_TAIL = 2.0**-53  # the gap between 1 and the float below it
MAX_Z = float(-special.ndtri(LEAST_TAIL))


def z_scores(pit: np.ndarray) -> np.ndarray:
    """Φ⁻¹(PIT), standard normal if calibrated. It stops at ±8.2, where a PIT rounds to 0 or 1."""
    return special.ndtri(np.clip(np.asarray(pit, float), LEAST_TAIL, 1 - LEAST_TAIL))


def autocorrelation(z: np.ndarray, lags: int) -> np.ndarray:
    """(rows,) -> (lags,), from lag 1. By chance alone each has an sd of about 1/√rows."""
    if not np.ptp(z):
        return np.zeros(lags)
    size = 1 << (len(z) + lags).bit_length()
    products = np.fft.irfft(np.abs(np.fft.rfft(z - z.mean(), size)) ** 2)
    return products[1 : lags + 1] / products[0]


def leverage(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """(rows,) the hat values of a linear fit, with an intercept, to one or more (rows,) columns.

    They sum to the number of independent coefficients. A missing value counts as the mean.
    """
    x = np.array(list(inputs.values()), float)
    for column in x:
        is_known = np.isfinite(column)
        known = column[is_known]
        varies = known.size and np.ptp(known)
        column[:] = np.where(is_known, (column - known.mean()) / known.std(), 0) if varies else 0
    whitened = np.linalg.pinv(x @ x.T, rtol=1e-10, hermitian=True) @ x
    return 1 / x.shape[1] + np.einsum("ij,ij->j", x, whitened)
