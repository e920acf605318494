"""Are error bars the right size and shape, and do class probabilities mean what they say?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from uqflax.diagnostics.evidence import ClassEvidence, RegressionEvidence, z_scores
from uqflax.errors import InputError, NotAssessableError
from uqflax.plots import chance, style
from uqflax.plots.chance import CUTS, MAX_DOTS, Bins, sample, sample_note
from uqflax.tables.names import suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Target = int | str  # an index or a name

MAX_BARS = 150
MAX_QUANTILES = 200
MAX_SIZE_BARS = 40
MAX_REJECTED = 0.9
SIMULATIONS = 4000
HATCHED: dict[str, Any] = {"hatch": "////", "fc": "white", "ec": style.ORANGE, "lw": 0.6}


def predicted_vs_true(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """Predicted means with bars of ±2σ, against the truth."""
    t = target_index(evidence, target)
    name, y, mean = evidence.names[t], evidence.y[:, t], evidence.mean[:, t]
    reach = 2 * target_sigma(evidence, t)
    misses, shown = np.abs(y - mean) > reach, sample(len(y), MAX_BARS)
    for rows, color in [(shown[~misses[shown]], style.BLUE), (shown[misses[shown]], style.ORANGE)]:
        low, high = mean[rows] - reach[rows], mean[rows] + reach[rows]
        ax.vlines(y[rows], low, high, color=color, lw=0.8, alpha=0.45)
    style.dots(ax, y[shown][~misses[shown]], mean[shown][~misses[shown]])
    style.flags(ax, y[shown][misses[shown]], mean[shown][misses[shown]], "bar misses the truth")
    style.diagonal(ax, y[shown].min(), y[shown].max())
    style.log_if_skewed(ax, "xy", np.r_[y[shown], mean[shown]])
    style.finish(ax, f"True {name}", f"Predicted {name}")
    note = f" A fixed random sample of {MAX_BARS} is drawn." if len(y) > MAX_BARS else ""
    return (
        "Bars span ±2σ, so with normal errors about 5% should miss the diagonal. "
        f"Here {misses.sum():,} of {len(y):,} ({misses.mean():.1%}) do.{note}"
    )


def error_vs_sigma(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The size of each residual against its predicted sd."""
    t = target_index(evidence, target)
    name, sigma = evidence.names[t], target_sigma(evidence, t)
    error, bins = np.abs(evidence.y[:, t] - evidence.mean[:, t]), Bins(sigma)
    low, high = chance.rms_band(bins.rows, len(bins))
    style.shade(ax, bins.centres, low * bins.centres, high * bins.centres)
    shown = sigma[sample(len(sigma))]
    is_log = style.log_if_skewed(ax, "xy", sigma)
    style.diagonal(ax, shown.min() if is_log else 0, shown.max())
    style.dots(ax, sigma, error, faint=True)
    typical = bins.rms(error / sigma) * bins.centres
    style.curve(ax, bins.centres, typical, style.INK, marker="o", label="rms in bins of σ")
    style.finish(ax, f"σ of {name}", f"|Residual| of {name}")
    return (
        "Errors should grow with σ, and their rms should follow the diagonal; above it, σ is too "
        f"small. Grey: simultaneous 95% band for normal errors.{sample_note(len(sigma))}"
    )


def reliability(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The true coverage of central intervals against the stated one."""
    t = target_index(evidence, target)
    low, high = chance.ecdf_band(len(evidence))
    style.shade(ax, 100 * CUTS, 100 * low, 100 * high)
    style.diagonal(ax, 0, 100)

    def covered(pit: np.ndarray) -> np.ndarray:
        return 100 * _ecdf(np.abs(2 * pit[:, t] - 1))

    if (before := evidence.pit_before) is not None:
        style.curve(ax, 100 * CUTS, covered(before), style.ORANGE, ls="--", label="before")
    label = None if before is None else "after calibration"
    style.curve(ax, 100 * CUTS, covered(evidence.pit), label=label)
    style.finish(ax, "Stated coverage (%)", "Rows covered (%)")
    return (
        "How often the central intervals of the predicted distribution hold the truth. Below the "
        "diagonal they are too narrow; above, too wide. Grey: simultaneous 95% band."
    )


def qq(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The quantiles of z against those of a standard normal."""
    z = np.sort(target_z(evidence, target))
    ranks, note = np.arange(1, len(z) + 1), ""
    if len(z) > MAX_DOTS:  # Evenly along the axis, which keeps every row of the far tails.
        end = -special.ndtri(1 / len(z))
        shares = special.ndtr(np.linspace(-end, end, MAX_QUANTILES))
        ranks = np.unique([1, *np.round(shares * (len(z) + 1)).astype(int).clip(1, len(z)), len(z)])
        note = f" {len(ranks)} quantiles are drawn, the extremes among them."
    expected = special.ndtri((ranks - 3 / 8) / (len(z) + 1 / 4))
    style.shade(ax, expected, *chance.order_band(ranks, len(z)))
    style.diagonal(ax, expected[0], expected[-1])
    style.dots(ax, expected, z[ranks - 1])
    style.finish(ax, "Normal quantile (sds)", "Sorted z (sds)")
    return (
        "A slope steeper than the diagonal means error bars that are too narrow; ends that bend "
        f"away mean wrong tails. Grey: pointwise 95% band, which a few dots may leave.{note}"
    )


def z_histogram(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The distribution of z beside a standard normal."""
    z = target_z(evidence, target)
    width = 1 if len(z) < 100 else 0.5 if len(z) < 2000 else 0.25
    end = max(4, np.ceil(np.abs(z).max()))
    edges = np.arange(-end, end + width / 2, width)
    low, high = chance.share_band(len(z), np.diff(special.ndtr(edges)), len(edges) - 1)
    grid = np.linspace(-end, end, 200)
    style.curve(ax, grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), style.GREY, lw=0.7)
    style.boxes(ax, edges, low / width, high / width)
    style.histogram(ax, edges, np.histogram(z, edges, density=True)[0])
    style.finish(ax, "z (sds)", "Density (per sd)")
    return (
        "z should follow the standard normal curve. Wider means overconfident, narrower means too "
        "cautious, and a shift means bias. Grey: simultaneous 95% band."
    )


def pit_ecdf(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The ECDF of the PIT values, less that of a uniform distribution."""
    low, high = chance.ecdf_band(len(evidence))
    style.shade(ax, CUTS, 100 * (low - CUTS), 100 * (high - CUTS))
    style.guide(ax, 0)
    style.curve(ax, CUTS, 100 * (_ecdf(evidence.pit[:, target_index(evidence, target)]) - CUTS))
    style.finish(ax, "PIT (predicted CDF at the truth)", "ECDF − uniform (% of rows)")
    return (
        "A hump and then a dip means too narrow, and the reverse too wide. A single hump means "
        "predictions that are too high; a single dip, too low. Grey: simultaneous 95% band."
    )


def class_reliability(ax: Axes, evidence: ClassEvidence) -> str:
    """How often the likeliest class is right, against its probability."""

    def binned(probs: np.ndarray) -> tuple[Bins, np.ndarray]:
        bins = Bins(probs.max(axis=1))
        return bins, 100 * bins.mean(probs.argmax(axis=1) == evidence.y)

    if (before := evidence.probs_before) is not None:
        bins, right = binned(before)
        style.curve(
            ax, 100 * bins.centres, right, style.ORANGE, ls="--", marker="s", label="before"
        )
    bins, right = binned(evidence.probs)
    # Unequal probabilities within a bin only make its count vary less than a binomial one.
    low, high = chance.share_band(bins.rows, bins.centres.clip(0, 1), len(bins))
    style.shade(ax, 100 * bins.centres, 100 * low, 100 * high)
    style.diagonal(ax, 100 * evidence.probs.max(axis=1).min(), 100)
    label = None if before is None else "after calibration"
    style.curve(ax, 100 * bins.centres, right, marker="o", label=label)
    style.finish(ax, "Confidence (%)", "Accuracy (%)")
    return (
        "Rows are binned by the probability of their likeliest class. Below the diagonal the model "
        "is overconfident; above, too cautious. Grey: simultaneous 95% band."
    )


def set_sizes(ax: Axes, evidence: ClassEvidence, coverage: float = 0.9) -> str:
    """How many classes the conformal sets hold."""
    if coverage not in evidence.sets:
        raise InputError(f"There are no sets at {coverage}, only at {sorted(evidence.sets)}.")
    sets = evidence.sets[coverage]
    sizes, holds = sets.sum(axis=1), sets[np.arange(len(sets)), evidence.y]
    width = sizes.max() // MAX_SIZE_BARS + 1
    held, missed = (100 * np.bincount(sizes // width, part) / len(sets) for part in (holds, ~holds))
    centres = np.arange(len(held)) * width + (width - 1) / 2
    ax.bar(centres, held, 0.85 * width, color=style.BLUE, label="holds the truth")
    ax.bar(centres, missed, 0.85 * width, held, label="misses it", **HATCHED)
    ax.set_ylim(0, 1.05 * (held + missed).max())
    style.whole_numbers(ax)
    style.finish(ax, f"Size of the {100 * coverage:g}% set (classes)", "Rows (%)")
    note = f" Each bar spans {width} sizes." if width > 1 else ""
    return (
        f"Smaller sets say more. These hold the truth in {holds.mean():.1%} of rows, with "
        f"{sizes.mean():.3g} of the {len(evidence.classes):,} classes on average.{note}"
    )


def accuracy_vs_rejection(ax: Axes, evidence: ClassEvidence) -> str:
    """The accuracy on the rows that remain as the least confident are set aside."""
    rows, rng = len(evidence), np.random.default_rng(0)
    # Ties fall at random, since the order of the file may follow the class.
    order = np.lexsort((rng.random(rows), -evidence.probs.max(axis=1)))
    right = np.cumsum((evidence.probs.argmax(axis=1) == evidence.y)[order])
    kept = np.unique(np.ceil(rows * np.linspace(1 - MAX_REJECTED, 1, 46)).astype(int))
    by_chance = rng.hypergeometric(right[-1], rows - right[-1], kept, (SIMULATIONS, len(kept)))
    band = np.quantile(
        by_chance, [chance.ALPHA / 2, 1 - chance.ALPHA / 2], axis=0, method="nearest"
    )
    rejected = 100 * (1 - kept / rows)
    style.shade(ax, rejected, *(100 * band / kept))
    style.guide(ax, 100 * right[-1] / rows)
    style.curve(ax, rejected, 100 * right[kept - 1] / kept)
    style.finish(ax, "Least confident rows set aside (%)", "Accuracy on the rest (%)")
    return (
        "If the model knows when it is unsure, accuracy climbs as those rows are set aside. "
        "Grey: pointwise 95% band for setting rows aside at random."
    )


def target_index(evidence: RegressionEvidence, target: Target) -> int:
    """The column of a target that can be drawn."""
    if isinstance(target, str) and target not in evidence.names:
        raise InputError(f"There is no target {target!r}. {suggest(target, evidence.names)}")
    t = evidence.names.index(target) if isinstance(target, str) else target
    if not is_finite(evidence, t):  # A picture of the other rows would flatter the model.
        raise InputError(f"Some predictions of {evidence.names[t]!r} are not finite. Fix the fit.")
    return t


def is_finite(evidence: RegressionEvidence, t: int) -> bool:
    return all(np.isfinite(a[:, t]).all() for a in (evidence.mean, evidence.pit))


def has_sigma(evidence: RegressionEvidence, t: int) -> bool:
    """A sound prediction with very heavy tails has a PIT but no finite sd."""
    return bool(np.isfinite(evidence.std[:, t]).all())


def target_sigma(evidence: RegressionEvidence, t: int) -> np.ndarray:
    if not has_sigma(evidence, t):
        raise NotAssessableError(f"σ of {evidence.names[t]!r} is not finite. Use a picture of z.")
    return evidence.std[:, t]


def target_z(evidence: RegressionEvidence, target: Target) -> np.ndarray:
    """(rows,) from the PIT: unlike error / σ, it is normal for any calibrated likelihood."""
    return z_scores(evidence.pit[:, target_index(evidence, target)])


def _ecdf(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), CUTS, side="right") / len(values)
