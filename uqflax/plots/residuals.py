"""Do the error bars hold everywhere: along the prediction, the inputs, the groups and the file?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from uqflax.diagnostics.evidence import RegressionEvidence, autocorrelations, hat_values
from uqflax.errors import InputError, NotAssessableError
from uqflax.plots import chance, style
from uqflax.plots.chance import MAX_DOTS, Bins, sample, sample_note
from uqflax.plots.error_bars import Target, is_finite, target_index, target_z
from uqflax.tables.names import suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LAGS = 30
MAX_NAMES = 20
SCREENED_ROWS = 20_000  # enough to rank inputs and to find the range of leverage


def residuals_vs_prediction(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """z along the predicted mean."""
    t = target_index(evidence, target)
    label = f"Predicted {evidence.names[t]}"
    return _draw_z_along(ax, evidence.mean[:, t], target_z(evidence, t), label)


def residuals_vs_input(
    ax: Axes, evidence: RegressionEvidence, name: str, target: Target = 0
) -> str:
    """z along one numeric input."""
    x, is_known, label = _known_values(evidence, name)
    return _draw_z_along(ax, x, target_z(evidence, target)[is_known], label)


def residuals_vs_order(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """z in the order of the file, or of the rows' dates where those say otherwise."""
    style.whole_numbers(ax)
    z, order = target_z(evidence, target), _time_order(evidence)
    if order is None:
        caption = _draw_z_along(ax, evidence.lines, z, "Line in the file")
        return f"A trend shows drift over the file. {caption}"
    caption = _draw_z_along(ax, np.arange(len(z)), z[order], "Checked row, oldest first")
    return f"A trend shows drift over time. {caption}"


def residuals_by_group(
    ax: Axes, evidence: RegressionEvidence, name: str, target: Target = 0
) -> str:
    """The mean and spread of z for each label of a categorical input."""
    labels, group = np.unique(_input_column(evidence.groups, name), return_inverse=True)
    z, rows = target_z(evidence, target), np.bincount(group)
    mean, mean_square = np.bincount(group, z) / rows, np.bincount(group, z**2) / rows
    return _draw_z_by_name(ax, list(map(str, labels)), rows, mean, np.sqrt(mean_square))


def target_overview(ax: Axes, evidence: RegressionEvidence) -> str:
    """The mean and spread of z for each target whose predictions are finite."""
    targets = [t for t in range(len(evidence.names)) if is_finite(evidence, t)]
    mean, rms = np.transpose([_moments(target_z(evidence, t)) for t in targets])
    names = [evidence.names[t] for t in targets]
    return _draw_z_by_name(ax, names, np.full(len(names), len(evidence)), mean, rms)


def input_overview(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """For each numeric input, how far z in its worst bin strays from z overall."""
    worst = np.array(list(input_departures(evidence, target).values()))
    if not len(worst):
        raise InputError("No numeric input varies in this evidence, so there is nothing to draw.")
    positions = 1 + np.flatnonzero(list(map(_varies, evidence.inputs.values())))
    limit = chance.z_limit(len(worst))
    style.stripe(ax, 0, limit)
    style.dots(ax, positions[worst <= limit], worst[worst <= limit])
    style.flags(ax, positions[worst > limit], worst[worst > limit])
    style.whole_numbers(ax)
    style.finish(ax, "Numeric input, by position", "Departure of its worst bin (sds)")
    note = f" From a fixed random sample of {SCREENED_ROWS:,} rows."
    return (
        "One dot for each input: high ones have a range where the mean or spread of z differs from "
        f"the rest. Grey: simultaneous 95% band.{note if len(evidence) > SCREENED_ROWS else ''}"
    )


def autocorrelation(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The correlation of z between rows that lie near each other in time, or in the file."""
    z, order = target_z(evidence, target), _time_order(evidence)
    z = z[np.argsort(evidence.lines, kind="stable") if order is None else order]
    lags = np.arange(1, np.clip(len(z) // 4, 1, MAX_LAGS) + 1)
    correlation = autocorrelations(z, len(lags))
    limit = chance.z_limit(len(lags)) / np.sqrt(len(z))
    style.stripe(ax, -limit, limit)
    style.guide(ax, 0)
    ax.vlines(lags, 0, correlation, color=style.BLUE, lw=1)
    style.curve(ax, lags, correlation, ls="", marker="o")
    style.whole_numbers(ax)
    style.finish(ax, "Lag (checked rows)", "Autocorrelation of z")
    return (
        "Neighbouring rows should err independently; if they do not, they hold less evidence than "
        "their number suggests. Grey: approximate simultaneous 95% band."
    )


def leverage(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """z against how unusual each row's numeric inputs are."""
    if not evidence.inputs:
        raise InputError("Leverage needs numeric inputs, and this evidence holds none.")
    rows = sample(len(evidence), SCREENED_ROWS)
    hat = hat_values({name: x[rows] for name, x in evidence.inputs.items()})
    z, ratio, limit = target_z(evidence, target)[rows], hat / hat.mean(), chance.z_limit(len(rows))
    style.stripe(ax, -limit, limit)
    style.guide(ax, 0)
    style.dots(ax, ratio[np.abs(z) <= limit], z[np.abs(z) <= limit])
    style.flags(ax, ratio[np.abs(z) > limit], z[np.abs(z) > limit], "outside the band")
    style.finish(ax, "Leverage (multiples of the mean)", "z (sds)")
    note = (
        f" Of a fixed random {len(rows):,} rows," if len(rows) < len(evidence) else " Of all rows,"
    )
    note += f" all outside it and up to {MAX_DOTS:,} inside are drawn."
    return (
        "Rows to the right have unusual inputs. Large z there means that the error bars fail at "
        f"the edge of the data. Grey: simultaneous 95% band.{note if len(rows) > MAX_DOTS else ''}"
    )


def uncertainty_vs_input(
    ax: Axes, evidence: RegressionEvidence, name: str, target: Target = 0
) -> str:
    """The epistemic and aleatoric sd along one numeric input."""
    x, is_known, label = _known_values(evidence, name)
    _draw_sigma_parts(ax, evidence, target, x, is_known, label)
    return (
        "Epistemic σ is the model's own doubt, which more rows would shrink; aleatoric σ is the "
        f"noise it sees in the data. Lines are the rms in bins.{sample_note(len(x))}"
    )


def uncertainty_vs_distance(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The epistemic and aleatoric sd against the distance from the training rows."""
    if evidence.distance is None:
        raise NotAssessableError("This evidence holds no distances from the training rows.")
    ax.axvline(1, color=style.GREY, lw=0.7, zorder=1)
    is_known = np.isfinite(evidence.distance)
    label = "Distance (1 = extrapolating)"
    _draw_sigma_parts(ax, evidence, target, evidence.distance[is_known], is_known, label)
    return (
        "Epistemic σ should rise with the distance from the training rows. Rows beyond the line "
        f"are flagged as extrapolating.{sample_note(len(evidence))}"
    )


def input_departures(evidence: RegressionEvidence, target: Target = 0) -> dict[str, float]:
    """For each numeric input that varies, the departure of its worst bin, allowing for their
    number: by chance alone it is no larger than the size of a standard normal value."""
    rows = sample(len(evidence), SCREENED_ROWS)
    z, departures = target_z(evidence, target)[rows], {}
    z = (z - z.mean()) / (z.std() or 1)  # A fault in all rows would blame every input.
    for name, column in evidence.inputs.items():
        if _varies(column):
            is_known = np.isfinite(x := column[rows])
            bins = Bins(x[is_known])
            worst = _departure(bins.rows, bins.mean(z[is_known]), bins.rms(z[is_known])).max()
            log_tail = special.log_ndtr(-worst) + np.log(2 * len(bins))
            departures[name] = float(-special.ndtri_exp(min(log_tail, np.log(0.5))))
    return departures


def target_departure(evidence: RegressionEvidence, target: Target) -> float:
    """How far the mean or the spread of z is from standard normal, in sds."""
    return float(_departure(np.array(len(evidence)), *_moments(target_z(evidence, target))))


def _input_column(columns: dict[str, np.ndarray], name: str) -> np.ndarray:
    if name not in columns:
        advice = suggest(name, columns) if columns else "The evidence holds none."
        raise InputError(f"There is no input {name!r}. {advice}")
    return columns[name]


def _known_values(evidence: RegressionEvidence, name: str) -> tuple[np.ndarray, np.ndarray, str]:
    """An input where it is not missing, a mask of those rows, and its axis label."""
    x = _input_column(evidence.inputs, name)
    is_known = np.isfinite(x)
    if not is_known.any():
        raise InputError(f"{name!r} is missing in every row, so there is nothing to draw.")
    missing = np.count_nonzero(~is_known)
    return x[is_known], is_known, f"{name} ({missing:,} missing)" if missing else name


def _time_order(evidence: RegressionEvidence) -> np.ndarray | None:
    """The rows' indices, oldest first; None if that is the file's order."""
    times = evidence.times
    if times is None or (np.diff(times[np.argsort(evidence.lines)]) >= 0).all():
        return None
    return np.argsort(times, kind="stable")


def _varies(column: np.ndarray) -> bool:
    x = column[sample(len(column), SCREENED_ROWS)]
    return len(np.unique(x[np.isfinite(x)])) > 1


def _moments(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return z.mean(), np.sqrt(np.mean(z**2))


def _departure(rows: np.ndarray, mean: np.ndarray, rms: np.ndarray) -> np.ndarray:
    """The larger error of the two, in sds. Wilson and Hilferty's cube root makes χ² normal."""
    variance = 2 / (9 * rows)
    of_spread = (np.cbrt(rms**2) - 1 + variance) / np.sqrt(variance)
    return np.maximum(np.abs(mean) * np.sqrt(rows), np.abs(of_spread))


def _draw_z_along(ax: Axes, x: np.ndarray, z: np.ndarray, label: str) -> str:
    style.log_if_skewed(ax, "x", x)
    bins = Bins(x)
    among, spread = 2 * len(bins), 2 * bins.rms(z)
    bands = *chance.rms_band(bins.rows, among), *chance.mean_band(bins.rows, among)
    ends = x[sample(len(x))]
    span = np.r_[min(ends.min(), bins.centres[0]), bins.centres, max(ends.max(), bins.centres[-1])]
    low, high, lowest_mean, highest_mean = np.pad(bands, [(0, 0), (1, 1)], "edge")
    style.shade(ax, span, 2 * low, 2 * high)
    style.shade(ax, span, -2 * high, -2 * low)
    style.shade(ax, span, lowest_mean, highest_mean, style.CHANCE_OF_MEAN)
    for level in (-2, 0, 2):
        style.guide(ax, level)
    style.dots(ax, x, z, faint=True)
    style.curve(ax, bins.centres, bins.mean(z), style.INK, marker="o")
    for side in (spread, -spread):
        style.curve(ax, bins.centres, side, style.ORANGE, marker="s", ls="--", lw=1.2)
    style.finish(ax, label, "z (sds)")
    return (
        "The mean of z (solid) should stay at 0, and twice its rms (dashed) at ±2. "
        f"Grey: simultaneous 95% bands.{sample_note(len(x))}"
    )


def _draw_z_by_name(
    ax: Axes, names: Sequence[str], rows: np.ndarray, mean: np.ndarray, rms: np.ndarray
) -> str:
    shown = np.sort(np.argsort(-_departure(rows, mean, rms), kind="stable")[:MAX_NAMES])
    places, among = np.arange(len(shown)), 2 * len(names)
    low, high = chance.rms_band(rows[shown], among)
    ax.hlines(places, 2 * low, 2 * high, color=style.CHANCE, lw=8, zorder=0)
    mean_band = chance.mean_band(rows[shown], among)
    ax.hlines(places, *mean_band, color=style.CHANCE_OF_MEAN, lw=8, zorder=0)
    for level in (0, 2):
        ax.axvline(level, color=style.GREY, lw=0.7, zorder=1)
    style.curve(ax, mean[shown], places, style.INK, ls="", marker="o", ms=4, label="mean")
    style.curve(ax, 2 * rms[shown], places, style.ORANGE, ls="", marker="s", ms=4, label="2 × rms")
    style.name_rows(ax, [names[i] for i in shown])
    style.finish(ax, "z (sds)", "")
    note = f" The {MAX_NAMES} that stray most are drawn, of {len(names):,}."
    return (
        "The mean of z should be 0, and twice its rms 2: more means error bars that are too "
        f"narrow. Grey: simultaneous 95% bands.{note if len(names) > MAX_NAMES else ''}"
    )


def _draw_sigma_parts(
    ax: Axes,
    evidence: RegressionEvidence,
    target: Target,
    x: np.ndarray,
    is_known: np.ndarray,
    label: str,
) -> None:
    if evidence.epistemic_std is None or evidence.aleatoric_std is None:
        raise NotAssessableError("This evidence does not split σ into epistemic and aleatoric.")
    t, bins = target_index(evidence, target), Bins(x)
    for part, sigma, color, marker, line in [
        ("epistemic", evidence.epistemic_std[is_known, t], style.BLUE, "o", "-"),
        ("aleatoric", evidence.aleatoric_std[is_known, t], style.ORANGE, "s", "--"),
    ]:
        style.dots(ax, x, sigma, color, faint=True)
        style.curve(ax, bins.centres, bins.rms(sigma), color, marker=marker, ls=line, label=part)
    style.log_if_skewed(ax, "x", x)
    both = np.r_[evidence.epistemic_std[is_known, t], evidence.aleatoric_std[is_known, t]]
    if not style.log_if_skewed(ax, "y", both):
        ax.set_ylim(bottom=0)
    style.finish(ax, label, f"σ of {evidence.names[t]}")
