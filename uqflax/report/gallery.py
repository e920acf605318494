"""Which pictures a report shows. Where there are too many, the most suspicious come first."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from uqflax import plots
from uqflax.data.names import few
from uqflax.diagnostics.chains import rhat, stuck_chains
from uqflax.diagnostics.elpd import Elpd, compare
from uqflax.diagnostics.evidence import ClassEvidence, RegressionEvidence
from uqflax.diagnostics.loo import Loo
from uqflax.diagnostics.ranks import RankCheck
from uqflax.diagnostics.verdict import Check
from uqflax.plots.residuals import MAX_NAMES, input_departures, target_departure
from uqflax.plots.rows import has_sigma, is_finite
from uqflax.plots.uncertainty import CURVES
from uqflax.report.canvas import QUARTER, Picture, draw, named_rows

if TYPE_CHECKING:
    import pandas as pd

MAX_TARGETS = 3
MAX_INPUTS, MAX_INPUTS_OF_SEVERAL_TARGETS = 8, 4
MAX_GROUPS = 2
MAX_QUANTITIES = 6
BANDS_NOTE = (
    "Grey is what chance alone would give: a right model leaves a simultaneous 95% band in up to "
    "one picture of twenty. The verdict also allows for the number of checks, for the noise in a "
    "fitted temperature and for errors too small to matter, so it can pass where a curve "
    "lies outside."
)
Z_NOTE = (
    "z is a row's error in predicted sds, Φ⁻¹(PIT), and stops at ±8.2. It is positive where the "
    "truth lies above the prediction, and standard normal if the error bars are right."
)


@dataclasses.dataclass(frozen=True)
class Row:
    """Pictures of one shape, side by side."""

    heading: str
    pictures: Sequence[Picture]
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Section:
    heading: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    target: str | None = None

    @property
    def is_empty(self) -> bool:
        return not any(self.notes) and not any(row.pictures for row in self.rows)


def of_numbers(evidence: RegressionEvidence, failed: Sequence[Check]) -> Iterator[Section]:
    names = evidence.names
    finite = [t for t in range(len(names)) if is_finite(evidence, t)]
    if broken := [name for t, name in enumerate(names) if t not in finite]:
        note = f"Some predictions are not finite, so there are no pictures of {few(broken)}."
        yield Section("Not drawn", [], [note])
    shown = finite
    if len(finite) > MAX_TARGETS:
        blamed = {check.target for check in failed}
        suspicion = {t: (names[t] in blamed, target_departure(evidence, t)) for t in finite}
        shown = sorted(finite, key=suspicion.__getitem__, reverse=True)[:MAX_TARGETS]
        shape = named_rows(min(len(finite), MAX_NAMES))
        overview = draw("z by target", plots.target_overview, evidence, shape=shape)
        note = (
            f"The {MAX_TARGETS} most suspicious of the {len(names):,} targets have full pictures "
            f"below. Left out: {few([names[t] for t in finite if t not in shown])}."
        )
        yield Section("All targets", [Row("", [overview])], [note])
    most_inputs = MAX_INPUTS if len(shown) == 1 else MAX_INPUTS_OF_SEVERAL_TARGETS
    for t in shown:
        rows = [_calibration(evidence, t), *_residuals(evidence, t, most_inputs, failed)]
        yield Section(names[t], rows, [Z_NOTE, BANDS_NOTE] if t == shown[0] else [], names[t])


def of_classes(evidence: ClassEvidence) -> Section:
    if not np.isfinite(evidence.probs).all():
        return Section("Not drawn", [], ["Some probabilities are not finite."])
    pictures = [
        draw("Reliability", plots.class_reliability, evidence),
        draw("Accuracy against rejection", plots.accuracy_vs_rejection, evidence),
    ]
    if evidence.sets:
        coverage = min(evidence.sets, key=lambda level: abs(level - 0.9))
        pictures.append(draw("Set sizes", plots.set_sizes, evidence, coverage))
    return Section(evidence.names[0], [Row("", pictures)], [BANDS_NOTE], evidence.names[0])


def of_training(history: pd.DataFrame) -> Section:
    columns = [name for name in CURVES if name in history and history[name].notna().any()]
    pictures = [
        draw(CURVES[name].removesuffix(" (nats)"), plots.training_curves, history, name)
        for name in columns
    ]
    return Section("Training", [Row("", pictures)])


def of_chains(chains: dict[str, np.ndarray]) -> Section:
    rhats = {name: float(rhat(draws)) for name, draws in chains.items()}

    def suspicion(name: str) -> tuple[bool, float]:
        return bool(stuck_chains(chains[name]).any()), float(np.nan_to_num(rhats[name]))

    shown = sorted(chains, key=suspicion, reverse=True)[:MAX_QUANTITIES]
    traces, ranks = [], []
    for name in shown:
        title = name + (f" · R-hat {rhats[name]:.3f}" if np.isfinite(rhats[name]) else "")
        traces.append(draw(title, plots.trace, chains[name], name))
        if len(chains[name]) > 1 and np.isfinite(chains[name]).all():
            ranks.append(draw(name, plots.chain_ranks, chains[name]))
    note = _left_out(list(chains), shown, "with a stuck chain or the highest R-hat")
    return Section("Chains", [Row("Traces", traces), Row("Rank plots", ranks)], [note])


def of_held_out(loo: Loo | None, elpds: dict[str, Elpd], lines: np.ndarray | None) -> Section:
    pictures, notes = [], []
    if loo is not None:
        notes.append(f"Leave-one-out {loo}; {loo.p_loo:,.1f} effective parameters.")
        pictures.append(draw("k-hat by row", plots.pareto_k, loo, lines))
    if len(elpds) > 1:
        best, *others = compare(elpds)
        shown = others[:MAX_QUANTITIES]
        notes += [f"{best} has the highest elpd.", _left_out(others, shown, "closest to it")]
        pictures += [
            draw(f"{name} − {best}", plots.elpd_difference, elpds[name], elpds[best], lines)
            for name in shown
        ]
    return Section("Held-out predictions", [Row("", pictures)], notes)


def of_ranks(check: RankCheck) -> Section:
    shown = sorted(check.p_values, key=check.p_values.__getitem__)[:MAX_QUANTITIES]
    rows = [
        Row(heading, [draw(f"{name} · {check.shapes[name]}", plot, check, name) for name in shown])
        for heading, plot in [("ECDFs", plots.sbc_ecdf), ("Histograms", plots.sbc_histogram)]
    ]
    note = _left_out(list(check.shapes), shown, "with the smallest p-values")
    return Section("Simulation-based calibration", rows, [note])


def _calibration(evidence: RegressionEvidence, t: int) -> Row:
    of_sigma = {
        "Predicted against true": plots.predicted_vs_true,
        "Error against σ": plots.error_vs_sigma,
    }
    of_z = {
        "Reliability": plots.reliability,
        "QQ plot of z": plots.qq,
        "Histogram of z": plots.z_histogram,
        "PIT ECDF difference": plots.pit_ecdf,
    }
    kinds, note = of_sigma | of_z, ""
    if not has_sigma(evidence, t):
        kinds, note = of_z, "σ is not finite in every row, so its pictures are left out."
    pictures = [draw(title, plot, evidence, t) for title, plot in kinds.items()]
    return Row("Are the error bars the right size?", pictures, note)


def _residuals(
    evidence: RegressionEvidence, t: int, most_inputs: int, failed: Sequence[Check]
) -> Iterator[Row]:
    departures = input_departures(evidence, t)
    flagged = {check.column for check in failed if check.target == evidence.names[t]}
    inputs = list(departures)
    if len(inputs) > most_inputs:
        inputs.sort(key=lambda name: (name in flagged, departures[name]), reverse=True)
        inputs = inputs[:most_inputs]
    is_split = evidence.epistemic_std is not None and evidence.aleatoric_std is not None
    has_parts = is_split and has_sigma(evidence, t)
    has_distance = evidence.distance is not None and np.isfinite(evidence.distance).any()

    kinds = [
        ("Against the prediction", plots.residuals_vs_prediction, True),
        ("In the order of the rows", plots.residuals_vs_order, True),
        ("Autocorrelation", plots.autocorrelation, len(evidence) > 3),
        ("Leverage", plots.leverage, 0 < len(departures) < len(evidence) - 1),
        ("Every input", plots.input_overview, len(inputs) < len(departures)),
        ("σ against distance", plots.uncertainty_vs_distance, has_parts and has_distance),
    ]
    pictures = [draw(title, plot, evidence, t) for title, plot, applies in kinds if applies]
    yield Row("Do they hold everywhere?", pictures)

    note = _left_out(list(departures), inputs, "along which z strays most")
    if idle := [name for name in evidence.inputs if name not in departures]:
        note += f" Constant or nearly so, and not drawn: {few(idle)}."
    along = [draw(x, plots.residuals_vs_input, evidence, x, t, shape=QUARTER) for x in inputs]
    yield Row("Residuals along each input", along, note)

    groups = sorted(evidence.groups, key=lambda name: name not in flagged)[:MAX_GROUPS]
    shapes = {g: named_rows(min(len(np.unique(evidence.groups[g])), MAX_NAMES)) for g in groups}
    by_group = [draw(g, plots.residuals_by_group, evidence, g, t, shape=shapes[g]) for g in groups]
    note = _left_out(list(evidence.groups), groups, "that failed a check or come first")
    yield Row("Residuals in each group", by_group, note)

    if has_parts:
        parts = [draw(x, plots.uncertainty_vs_input, evidence, x, t, shape=QUARTER) for x in inputs]
        yield Row("Epistemic and aleatoric σ along each input", parts)


def _left_out(names: Sequence[str], shown: Sequence[str], which: str) -> str:
    rest = [name for name in names if name not in shown]
    note = f"Of {len(names):,}, the {len(shown)} {which} are drawn. Left out: {few(rest)}."
    return note if rest else ""
