"""Checks of regression. All read z = Φ⁻¹(PIT), so they hold for any likelihood, discrete too."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from uqflax.data.piles import find_pile, has_long_tail
from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics import combinations, findings
from uqflax.diagnostics.evidence import MAX_Z, RegressionEvidence, z_scores
from uqflax.diagnostics.findings import (
    LOG_TARGETS,
    MCMC,
    MIXTURE,
    STUDENT_T,
    SUPPORT,
    TOLERANCE,
    Finding,
    Remedy,
    Setting,
    SliceTest,
    Slicing,
)

FLAW = f"error bars {findings.MUST_CATCH}× too narrow or too wide"
LOCAL_TOLERANCE = 1.25  # as TOLERANCE, but at one level of coverage or in one slice
BIAS_TOLERANCE = 0.2  # in sds
PIT_TOLERANCE = 0.1  # the largest gap between the PIT's CDF and the diagonal
SHAPE_TOLERANCE = 0.15  # the root mean square gap from a straight QQ plot, in sds
CAP = 4.0  # on |z|, so that one outlier gets advice and does not decide the verdict
SKEWED = 0.7  # Heavier tails do not mend a skewness of z beyond this.
MOST_CHECKED = 8  # of many targets
SHAPIRO_ROWS = 5000  # the most for which its p-value holds
LEVELS = np.array([0.5, 0.8, 0.9, 0.95, 0.99, 0.999])
SLICE_LEVELS = np.array([0.5, 0.9])  # Wide error bars show at the first, narrow at the second.

WIDEN = Remedy(
    "recalibrating on rows like these, heavier tails or a fuller posterior", (STUDENT_T, MCMC)
)
NARROW = Remedy(
    "recalibrating on rows like these, or heavier tails if a few outliers widened them",
    (STUDENT_T,),
)
# In place of those two, for a likelihood that no temperature can recalibrate, as of counts.
DISPERSE = Remedy("a likelihood with a spread of its own to fit, or a fuller posterior", (MCMC,))
CENTRE = Remedy("training for longer, or on rows more like these")
HEAVY_TAILS = Remedy("a likelihood with heavier tails", (STUDENT_T,))
RESHAPE = Remedy("a more flexible likelihood or a transformed target", (MIXTURE, LOG_TARGETS))
UNSKEW = Remedy(RESHAPE.words, (LOG_TARGETS, MIXTURE))
LOCALISE = Remedy(
    "more training rows there, or a transformed target or fuller posterior", (LOG_TARGETS, MCMC)
)


def check(evidence: RegressionEvidence) -> Iterator[tuple[str, Finding]]:
    """Each target's findings, in the order in which their faults best explain a failure."""
    shared, noun = list(findings.slicings(evidence)), evidence.noun
    # With endless rows the band is the tolerance and the temperature's noise alone.
    low, high = _scale_band(findings.MAX_ROWS, evidence.temperature_rows, len(evidence.names))
    band = min(low, 1 / LOCAL_TOLERANCE), max(high, LOCAL_TOLERANCE)
    count = len(evidence.names)
    checked = evidence.suspects(MOST_CHECKED) if count >= MANY_TARGETS else range(count)
    for t in checked:
        name, y, std = evidence.names[t], evidence.y[:, t], evidence.std[:, t]
        z = z_scores(evidence.pit[:, t])
        size, ordered = np.abs(z), np.sort(z)
        overall = [_scale(z, evidence), _mean(z)]
        if 0 < np.mean(z**2) - 1 < 2 * z.mean() ** 2:  # A bias makes most of the excess.
            overall.reverse()
        shape = [_coverage(size, band, noun), _normality(ordered), _uniformity(ordered, band)]
        families = [("σ", [Slicing.by_size("σ", std)]), *shared] if np.ptp(std) else shared
        local = [_slice_coverage(size, band, noun, *family) for family in families]
        # A wrong shape shows in every slice, and a wrong slice in the shape, but less clearly.
        details = sorted(shape + local, key=lambda finding: finding.p_value)
        # If the target's own kind explains a wrong shape, that is the cause of the rest too.
        is_misshapen = details[0].p_value < findings.FALSE_ALARMS and evidence.has_temperature
        cure = _for_kind_of_target(name, y, z) if is_misshapen else None
        for finding in overall + details:
            remedy = _naming(cure or finding.remedy, name)
            # They were chosen among all the targets, so they share the false alarms of all.
            p_value = finding.p_value * count / len(checked)
            yield name, finding._replace(remedy=remedy, p_value=p_value)
    for finding in combinations.check(evidence):
        yield "", finding


def rows_needed(evidence: RegressionEvidence, temperature_rows: int | None) -> int | None:
    """How many rows catch error bars that are MUST_CATCH times off, in any one target."""

    def is_enough(rows: int) -> bool:
        low, high = _scale_band(rows, temperature_rows, len(evidence.names))
        return _chance_if_flawed(rows, low, high) <= findings.MISSES

    return findings.least_rows(is_enough)


def _for_kind_of_target(name: str, y: np.ndarray, z: np.ndarray) -> Remedy | None:
    """The remedy for counts, a pile or skewed errors, from one target's (rows,) values and z."""
    centred = (capped := np.clip(z, -CAP, CAP)) - capped.mean()
    skew = np.mean(centred**3) / max(_rms(centred), 1e-9) ** 3
    if pile := find_pile(y):
        support = SUPPORT._replace(value=f"{name}={pile.support}")
        # Once the support is in use, the others are left.
        others = (LOG_TARGETS, MIXTURE) if has_long_tail(y) else (MIXTURE,)
        return Remedy(f"a likelihood that suits {pile.words}", (support, *others))
    return UNSKEW if skew > SKEWED else RESHAPE if skew < -SKEWED else None


def _naming(remedy: Remedy, target: str) -> Remedy:
    """With the target that any `--log_targets` needs."""
    named = Setting(LOG_TARGETS.option, target)
    return remedy._replace(
        settings=tuple(named if s == LOG_TARGETS else s for s in remedy.settings)
    )


def _scale_band(rows: int, temperature_rows: int | None, targets: int) -> tuple[float, float]:
    """The least and the greatest root mean square of z that `_scale` passes."""
    tail = findings.FALSE_ALARMS * findings.MAIN_SHARE / targets
    fitted_on = temperature_rows or findings.MAX_ROWS
    low, high = np.sqrt(special.fdtri(rows, fitted_on, [tail, 1 - tail]))
    return low / TOLERANCE, high * TOLERANCE


def _chance_if_flawed(rows: int, low: float, high: float) -> float:
    """That narrow error bars give a spread of z below `high`, or wide ones above `low`."""
    if_narrow = special.chdtr(rows, rows * (high / findings.MUST_CATCH) ** 2)
    if_wide = special.chdtrc(rows, rows * (low * findings.MUST_CATCH) ** 2)
    return max(if_narrow, if_wide)


def _scale(z: np.ndarray, evidence: RegressionEvidence) -> Finding:
    """Mean z² is a ratio of two variances, of these rows and the temperature's, so it follows F."""
    spread, capped = _rms(z), _rms(np.clip(z, -CAP, CAP))
    freedom = len(z), evidence.temperature_rows or findings.MAX_ROWS
    too_narrow = special.fdtrc(*freedom, (capped / TOLERANCE) ** 2)
    too_wide = special.fdtr(*freedom, (capped * TOLERANCE) ** 2)
    covered = np.mean(np.abs(z) <= _half_width(0.9))
    measured = f"90% intervals cover {covered:.1%} of {evidence.noun}, and the sd of z about 0 is "
    measured += f"{'at least ' if _is_saturated(z) else ''}{spread:#.3g} (ideal 1"
    measured += f"; {capped:#.3g} with z capped at ±{CAP:g})" if spread - capped > 0.01 else ")"
    word, remedy = ("over", WIDEN) if too_narrow < too_wide else ("under", NARROW)
    remedy = remedy if evidence.has_temperature else DISPERSE
    fault = f"the error bars are {word}confident"
    if_flawed = _chance_if_flawed(len(z), capped, capped)
    return Finding("scale", min(too_narrow, too_wide), measured, fault, remedy, if_flawed)


def _mean(z: np.ndarray) -> Finding:
    capped = np.clip(z, -CAP, CAP)
    sd = max(capped.std(ddof=1), 1e-12)  # Error bars that are too narrow magnify any bias.
    excess = abs(capped.mean()) - BIAS_TOLERANCE * max(sd, 1)
    p_value = 2 * special.stdtr(len(z) - 1, -excess * len(z) ** 0.5 / sd)
    measured = f"{np.mean(z > 0):.1%} of true values lie above the predicted median"
    if not _is_saturated(z):
        measured += f", and the mean of z is {z.mean():+.2f} (ideal 0)"
    fault = f"the predictions are too {'low' if capped.mean() > 0 else 'high'}"
    return Finding("mean", p_value, measured, fault, CENTRE)


def _coverage(size: np.ndarray, band: tuple[float, float], noun: str) -> Finding:
    hits = np.array([np.count_nonzero(size <= limit) for limit in _half_width(LEVELS)])
    worst, p_value = findings.worst_count(hits, np.array(len(size)), *_allowed(LEVELS, band))
    level, covered = LEVELS[worst], hits[worst] / len(size)
    measured = f"{100 * level:g}% intervals cover {covered:.1%} of {noun}"
    is_heavy = (covered < level) == (level > 0.9)  # A sharp peak comes with heavy tails.
    fault = f"the intervals are too {'narrow' if covered < level else 'wide'} at some levels"
    return Finding("coverage", p_value, measured, fault, HEAVY_TAILS if is_heavy else RESHAPE)


def _normality(ordered: np.ndarray) -> Finding:
    """Shapiro-Wilk, on what is left of the QQ plot's bend once the tolerance is taken off."""
    from scipy import stats  # slow to import

    count, limit = min(len(ordered), SHAPIRO_ROWS), CAP * max(1, _rms(np.clip(ordered, -CAP, CAP)))
    shares = (np.arange(count) + 0.5) / count
    z = np.clip(ordered[(shares * len(ordered)).astype(int)], -limit, limit)
    fault = "the errors do not have the predicted shape"
    if np.ptp(z) < 1e-9:
        return Finding("normality", 1.0, "every row has the same z", fault, RESHAPE)
    z, straight = (z - z.mean()) / z.std(), special.ndtri(shares)
    straight *= (z @ straight) / (straight @ straight)
    beyond = 1 - SHAPE_TOLERANCE / max(_rms(z - straight), SHAPE_TOLERANCE)
    p_value = stats.shapiro(straight + beyond * (z - straight)).pvalue
    skew, kurtosis = np.mean(z**3), np.mean(z**4) - 3
    measured = (
        f"the Shapiro-Wilk W of z is {stats.shapiro(z).statistic:.3f} (ideal 1), with "
        f"skewness {skew:+.1f} and excess kurtosis {kurtosis:+.1f} once outliers are capped"
    )
    remedy = HEAVY_TAILS if kurtosis > 0 and abs(skew) < SKEWED else RESHAPE
    return Finding("normality", p_value, measured, fault, remedy)


def _uniformity(ordered: np.ndarray, band: tuple[float, float]) -> Finding:
    """The Kolmogorov-Smirnov distance, with the bound of Dvoretzky, Kiefer and Wolfowitz."""
    rows = len(ordered)
    gap = np.abs(special.ndtr(ordered) - (np.arange(rows) + 0.5) / rows).max() + 0.5 / rows
    tolerance = max(PIT_TOLERANCE, np.log(band[1]) / 4)  # A scale s opens a gap below ¼ |log s|.
    p_value = 2 * np.exp(-2 * rows * max(gap - tolerance, 0) ** 2)
    measured = f"the PIT's distribution is up to {gap:.1%} from uniform"
    return Finding("uniformity", p_value, measured, "the predicted quantiles are off", RESHAPE)


def _slice_coverage(
    size: np.ndarray, band: tuple[float, float], noun: str, family: str, slicings: list[Slicing]
) -> Finding:
    inside, tests = [size <= limit for limit in _half_width(SLICE_LEVELS)], []
    for slicing in slicings:
        rows, hits = slicing.sums(), np.column_stack([slicing.sums(mask) for mask in inside])
        worst, p_value = findings.worst_count(hits, rows[:, None], *_allowed(SLICE_LEVELS, band))
        part, level = divmod(worst, len(SLICE_LEVELS))
        measured = (
            f"where {slicing.describe(part)}, {SLICE_LEVELS[level]:.0%} intervals cover "
            f"{hits[part, level] / rows[part]:.1%} of {rows[part]:,} {noun}"
        )
        tests.append(SliceTest(p_value, measured, slicing.column))
    fault = "the error bars are wrong for some of the rows"
    return findings.worst_slice(f"coverage across {family}", tests, fault, LOCALISE)


def _allowed(levels: np.ndarray, band: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest true coverage of intervals whose scale is within the band."""
    low, high = (2 * special.ndtr(_half_width(levels) / scale) - 1 for scale in band[::-1])
    return low, high


def _half_width(level: np.ndarray | float) -> np.ndarray:
    return special.ndtri((1 + level) / 2)


def _is_saturated(z: np.ndarray) -> bool:
    return bool(np.abs(z).max() >= MAX_Z)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
