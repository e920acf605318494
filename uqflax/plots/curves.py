"""Many targets as one curve: single rows, and errors and coverage along it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from uqflax.diagnostics.evidence import z_scores
from uqflax.plots import chance, style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from uqflax.diagnostics.evidence import RegressionEvidence

ALONG = "Target, in order"
REACH = special.ndtri(0.95)


def curve_with_band(
    ax: Axes, evidence: RegressionEvidence, row: int, less_mean: bool = False
) -> str:
    """One row's true values over its prediction, or their difference from it."""
    mean, places = evidence.mean[row], np.arange(len(evidence.names))
    low, high = mean - REACH * evidence.std[row], mean + REACH * evidence.std[row]
    if 0.9 in evidence.lower:
        low, high = evidence.lower[0.9][row], evidence.upper[0.9][row]
    zero = mean if less_mean else 0
    ax.fill_between(places, low - zero, high - zero, color=style.BLUE, alpha=0.25, lw=0)
    style.curve(ax, places, mean - zero, label="predicted")
    style.curve(ax, places, evidence.y[row] - zero, style.ORANGE, lw=0.8, label="true")
    if not less_mean:
        style.log_if_skewed(ax, "y", np.append(low, evidence.y[row]))
    style.finish(ax, ALONG, "True − predicted" if less_mean else "Value")
    return "The band holds each target's true value in 90% of rows."


def error_along_curve(ax: Axes, evidence: RegressionEvidence) -> str:
    """Each target's RMSE, beside the sd that was predicted."""
    places, varies = np.arange(len(evidence.names)), np.ptp(evidence.y, axis=0) > 0
    unit = np.where(varies, evidence.y.std(axis=0), np.nan) / 100
    sizes = {"error": evidence.y - evidence.mean, "predicted sd": evidence.std}
    for (label, values), color in zip(sizes.items(), (style.ORANGE, style.BLUE), strict=True):
        rms = np.sqrt(np.square(values / unit).mean(axis=0))
        style.curve(ax, places, rms, color, lw=1, label=label)
    ax.set_ylim(bottom=0)
    style.finish(ax, ALONG, "% of the target's sd")
    return "Root mean squares over the rows. The two should lie together."


def coverage_along_curve(ax: Axes, evidence: RegressionEvidence) -> str:
    """How often each target lies within the middle 90% of its predicted distribution."""
    covered = (np.abs(z_scores(evidence.pit)) <= REACH).mean(axis=0)
    covered[np.ptp(evidence.y, axis=0) == 0] = np.nan
    low, high = chance.share_band(np.array([len(evidence)]), 0.9, len(covered))
    style.stripe(ax, 100 * low.item(), 100 * high.item())
    style.curve(ax, np.arange(len(covered)), 100 * covered, lw=1)
    style.guide(ax, 90)
    style.finish(ax, ALONG, "90% intervals cover, %")
    return "Of the predicted distribution's own intervals. Grey is what chance alone would give."


def sums_histogram(ax: Axes, evidence: RegressionEvidence) -> str:
    """The errors of sums over stretches of targets, which only a right covariance predicts."""
    edges = np.linspace(-4, 4, 33)
    style.histogram(
        ax, edges, np.histogram(evidence.combined["sums"].clip(-4, 4), edges, density=True)[0]
    )
    style.curve(ax, edges, np.exp(-(edges**2) / 2) / (2 * np.pi) ** 0.5, style.GREY, lw=1)
    style.finish(ax, "z of a sum of neighbours", "Density")
    return "Grey is the standard normal. A covariance that is too small makes blue wider."
