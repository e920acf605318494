"""How the targets' errors go together, as measured on held-out rows.

Those errors hold all that the draws would miss: what the members share, and what a reduction of
the targets has lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uqflax.calibration import Recalibration
from uqflax.data.reduction import MOST_ROWS, principal_axes
from uqflax.diagnostics.evidence import z_scores
from uqflax.predictive import RegressionPredictive
from uqflax.predictive.joint import Joint, evened

MOST_RANK = 128
PARTS = 5  # of the rows. Each in turn measures the variance along the axes of the others.
FLOOR = 1e-3  # No combination of the targets errs by less than this share of their own errors.
WILD = 6.0  # A row that errs by more than so many times the median row counts as one that does not.
MOST_VALUES = 1 << 21  # Of more errors, one part is enough.

Folds = Sequence[RegressionPredictive]


def fit_curve(p: Folds, y: Sequence[np.ndarray]) -> Recalibration:
    """The temperatures and the `Joint` of one normal for all (rows, targets), from folds."""
    centre, spread = map(_pooled, zip(*(fold.centre_and_spread for fold in p), strict=True))
    errors = on_modelled_scale(p[0], _pooled(y)) - centre
    profile = np.sqrt(np.square(spread / spread.max(axis=0)).mean(axis=0)) * spread.max(axis=0)

    def standardised(base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = errors / base
        sizes = np.maximum(np.sqrt(np.square(z).mean(axis=0)), FLOOR)
        return _tamed(z / sizes), sizes

    def nll(base: np.ndarray) -> float:
        z, sizes = standardised(base)
        return _spectrum(z, 1).log_sizes.min() + 2 * np.log(base * sizes).mean(axis=0).sum()

    even = evened(spread, profile)
    is_even = nll(even) < nll(spread)
    z, sizes = standardised(even if is_even else spread)
    factor, own = _low_rank(z)
    temperature = sizes * (total := np.sqrt(np.square(factor).sum(axis=1) + own**2))
    profile = profile * temperature if is_even else None
    return Recalibration(temperature, joint=Joint(factor / total[:, None], own / total, profile))


def fit_copula(p: Folds, y: Sequence[np.ndarray]) -> Joint | None:
    """For calibrated predictions of (rows, targets). None if the errors seem independent."""
    z = _pooled([z_scores(fold.pit(truth)) for fold, truth in zip(p, y, strict=True)])
    sizes = np.maximum(np.sqrt(np.square(z).mean(axis=0)), FLOOR)
    factor, own = _low_rank(z / sizes)
    if not factor.size:
        return None
    if p[0].errors is not None:  # Those are independent, and have diluted the correlation.
        known = _pooled([fold.measurement_std / fold.std for fold in p]) ** 2
        own = np.sqrt(np.maximum(own**2 - known.mean(axis=0), 0.01 * own**2))
    total = np.sqrt(np.square(factor).sum(axis=1) + own**2)
    return Joint(factor / total[:, None], own / total)


def on_modelled_scale(p: RegressionPredictive, y: np.ndarray) -> np.ndarray:
    """(rows, targets) as `centre_and_spread` has them."""
    return y if p.logged is None else np.log(y, y.copy(), where=p.logged)


class _Spectrum(NamedTuple):
    """Errors along the main axes of other rows' errors.

    Along their own axes they would seem larger in the first and far too small in the last.
    """

    parts: list[tuple[np.ndarray, np.ndarray]]  # each one's (rows, targets), and the others' axes
    variances: np.ndarray  # (most rank,)
    log_sizes: np.ndarray  # (most rank + 1,) the log determinant at each rank, with a penalty


def _spectrum(z: np.ndarray, count: int) -> _Spectrum:
    rows, targets = z.shape
    most = min(MOST_RANK, targets - 1, rows // 2)
    held_out = np.array_split(np.arange(rows), PARTS)[:count]  # A group's rows are adjacent.
    parts = [(z[own], principal_axes(np.delete(z, own, 0), most)[1]) for own in held_out]
    variances = np.square(np.vstack([own @ axes.T for own, axes in parts])).mean(axis=0)
    total = np.square(z[np.concatenate(held_out)]).mean(axis=0).sum()
    rank = np.arange(most + 1)
    rest = np.maximum(total - np.append(0, variances.cumsum()), 0) / (targets - rank)
    log_sizes = np.append(0, np.log(variances + FLOOR**2).cumsum())
    log_sizes += (targets - rank) * np.log(rest + FLOOR**2) + rank * np.log(rows) / rows
    return _Spectrum(parts, variances, log_sizes)


def _low_rank(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(targets, rank) and (targets,), as in `Joint`, for new rows like these (rows, targets)."""
    parts, variances, log_sizes = _spectrum(z, PARTS if z.size <= MOST_VALUES else 1)
    rank = int(log_sizes.argmin())
    rest = np.vstack([own - own @ axes[:rank].T @ axes[:rank] for own, axes in parts])
    axes = principal_axes(z, rank)[1].T
    kept = np.maximum(1 - np.square(axes).sum(axis=1), 0.05)  # of a target's own error, by the rest
    own = np.square(rest).mean(axis=0) / kept + FLOOR**2
    return axes * np.sqrt(np.maximum(variances[:rank] - own @ axes**2, 0)), np.sqrt(own)


def _tamed(z: np.ndarray) -> np.ndarray:
    """Whole rows are shrunk, since to clip single values would give errors new directions."""
    sizes = np.sqrt(np.square(z).mean(axis=1, keepdims=True)) + FLOOR
    return z * np.minimum(WILD * np.median(sizes) / sizes, 1)


def _pooled(by_fold: Sequence[np.ndarray]) -> np.ndarray:
    return np.vstack([values[: MOST_ROWS // len(by_fold)] for values in by_fold])
