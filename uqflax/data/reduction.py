"""Many targets, as of a curve or a field, as the few coefficients that a network learns."""

from typing import NamedTuple, Self

import numpy as np

from uqflax.data.scaling import Array, Scaler

MANY_TARGETS = 16  # So many are taken as one curve. docs/emulators.md says what that changes.
LEAST_COMPONENTS, MOST_COMPONENTS = 16, 64  # by default; the networks are no wider than the second
PATTERNS = 4  # of how the size of the remainder varies between rows
PATTERN_SIZE = 0.1  # the sd of their coefficients, which must not distract the network
PRECISION = 3e-4  # of a target's sd: a tenth of the error that a network is left with
LEAST_REST = 1e-6  # float32 rounds the coefficients by about so much.
MOST_NOISE = 0.3  # A larger share of the variance in a flat spectrum may well be no noise.
MOST_ROWS = 4000


class Reduction(NamedTuple):
    """Principal components of scaled targets, and those of the size of what they leave."""

    loadings: Array  # (components, targets), orthogonal
    rest: Array  # (targets,) the root mean square of the remainder
    patterns: Array  # (PATTERNS, targets), orthogonal: a row's remainder is larger by this share

    @classmethod
    def fit(cls, scaled: np.ndarray, components: int) -> Self:
        """From (rows, targets) in a shuffled order.

        A coefficient's sd goes as the root of its component's. If they were all alike, the faint
        ones, which are the hardest to learn, would triple the error of the curve.
        """
        scaled = scaled[:MOST_ROWS]
        sds, axes = principal_axes(scaled, components)
        rest = scaled - (scaled @ axes.T) @ axes
        rms = np.sqrt(np.square(rest).mean(axis=0) + LEAST_REST**2)
        spreads, patterns = principal_axes(_excess(rest, rms), PATTERNS)
        sizes = np.sqrt(np.maximum(sds, LEAST_REST * sds[0]) * sds[0])
        return cls(sizes[:, None] * axes, rms, (spreads[0] or 1) / PATTERN_SIZE * patterns)

    def coefficients(self, scaled: np.ndarray) -> np.ndarray:
        """(rows, targets) -> (rows, components + PATTERNS)"""
        of_curve = _along(self.loadings, scaled)
        excess = _excess(scaled - of_curve @ self.loadings, self.rest)
        return np.hstack([of_curve, _along(self.patterns, excess)])


def components_for(scaled: np.ndarray) -> int:
    """As many as stand out of the noise in (rows, targets), or as make the remainder negligible."""
    rows, targets = (scaled := scaled[:MOST_ROWS]).shape
    most = min(MOST_COMPONENTS, targets, max(rows // 2, 1))
    variances = principal_axes(scaled, most)[0] ** 2
    left = np.square(scaled).mean() - np.cumsum(variances) / targets
    enough = min(int(np.sum(left > PRECISION**2)) + 1, most)
    if targets == most:
        return enough
    noise = left[-1] / ((1 - most / rows) * (1 - most / targets))
    edge = noise * (1 + (targets / rows) ** 0.5) ** 2  # of Marchenko and Pastur's law
    clear = min(max(int(np.sum(variances > 1.2 * edge)), LEAST_COMPONENTS), enough)
    return enough if left[clear - 1] > MOST_NOISE else clear


def steadied(scaler: Scaler, y: np.ndarray, is_reduced: bool) -> Scaler:
    """The scaler of many (rows, targets), with the usual scale for those that lack one.

    A curve may start from a constant. In the far tail of a pulse a few rows set the sd, and each
    would take a component to itself.
    """
    is_odd = np.isinf(scaler.scale)
    if is_reduced:
        scaled = scaler.apply(y[:MOST_ROWS])
        is_odd |= np.square(np.square(scaled)).mean(axis=0) > 10
    known = scaler.scale[np.isfinite(scaler.scale) if is_odd.all() else ~is_odd]
    least = np.maximum(np.where(np.isinf(scaler.scale), 0, scaler.scale), np.median(known))
    return scaler._replace(scale=np.where(is_odd, least, scaler.scale))


def principal_axes(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(count,) root mean squares of (rows, columns) along their (count, columns) main axes.

    The time grows only with the size of `values` (Halko, Martinsson and Tropp 2011).
    """
    sketch = values
    if (size := count + 12) < min(values.shape):
        span = values @ np.random.default_rng(0).standard_normal((values.shape[1], size))
        span = values @ np.linalg.qr(values.T @ np.linalg.qr(span)[0])[0]
        sketch = np.linalg.qr(span)[0].T @ values
    _, sizes, axes = np.linalg.svd(sketch, full_matrices=False)
    return sizes[:count] / len(values) ** 0.5, axes[:count]


def _along(directions: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values @ directions.T / np.square(directions).sum(axis=1)


def _excess(rest: np.ndarray, rms: np.ndarray) -> np.ndarray:
    """Its mean is 0 for normal noise of the usual size."""
    return np.minimum(np.abs(rest) / rms * (np.pi / 2) ** 0.5 - 1, 10)
