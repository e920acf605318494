"""The pictures of a report. Where there are too many to draw, the most suspicious come first."""

import base64
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax import plots
from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics.chains import rhat, stuck_chains
from uqflax.diagnostics.elpd import Elpd, Loo, compare
from uqflax.diagnostics.evidence import ClassEvidence, RegressionEvidence
from uqflax.diagnostics.ranks import RankCheck
from uqflax.diagnostics.response import Response
from uqflax.diagnostics.verdict import Check
from uqflax.plots.convergence import LOSSES
from uqflax.plots.error_bars import has_sigma, is_finite
from uqflax.plots.residuals import MAX_NAMES, input_departures, target_departure
from uqflax.plots.shift import has_common_severities
from uqflax.plots.style import legend_rows
from uqflax.report.set_tables import MAIN, label_of, scale_of
from uqflax.tables.names import few

MAX_TARGETS = 3
MAX_INPUTS, MAX_INPUTS_OF_SEVERAL_TARGETS = 8, 4
MAX_GROUPS = 2
MAX_QUANTITIES = 6
MAX_SHIFTS, MAX_SHIFTS_IN_FULL = 24, 4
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

DPI = 192  # twice the browser's, so that pictures stay sharp on dense screens and on paper
COLOURS = 96


class Shape(NamedTuple):
    """The size of a picture and the margins around its axes, in inches."""

    width: float
    height: float
    left: float = 0.62
    right: float = 0.14
    bottom: float = 0.44
    top: float = 0.24


THIRD = Shape(3.7, 2.8)  # of the page's width
QUARTER = Shape(2.9, 2.5)


@dataclasses.dataclass(frozen=True)
class Picture:
    """A drawn plot."""

    title: str  # the same in every run, so that W&B can line up the runs' pictures
    caption: str
    png: bytes
    shape: Shape
    detail: str = ""  # what this run adds to the title, such as an R-hat

    @property
    def heading(self) -> str:
        return f"{self.title} · {self.detail}" if self.detail else self.title

    @property
    def description(self) -> str:
        return f"{self.heading}. {self.caption}"

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclasses.dataclass(frozen=True)
class Row:
    """Pictures of one shape, side by side."""

    heading: str
    pictures: Sequence[Picture]
    note: str = ""

    @property
    def shared_caption(self) -> str:
        """The caption of several pictures that all have the same one, and otherwise empty."""
        captions = {picture.caption for picture in self.pictures}
        return captions.pop() if len(captions) == 1 < len(self.pictures) else ""


@dataclasses.dataclass(frozen=True)
class Section:
    """The pictures under one heading of the page."""

    heading: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    target: str | None = None

    @property
    def is_empty(self) -> bool:
        return not any(self.notes) and not any(row.pictures for row in self.rows)


def regression_sections(evidence: RegressionEvidence, failed: Sequence[Check]) -> Iterator[Section]:
    """One for each of a few targets, after an overview if there are more."""
    names = evidence.names
    finite = [t for t in range(len(names)) if is_finite(evidence, t)]
    if broken := [name for t, name in enumerate(names) if t not in finite]:
        note = f"Some predictions are not finite, so there are no pictures of {few(broken)}."
        yield Section("Not drawn", [], [note])
    elif len(names) >= MANY_TARGETS:
        yield from _curve_sections(evidence, failed)
        return
    shown = finite
    if len(finite) > MAX_TARGETS:
        flagged = {check.target for check in failed}
        suspicion = {t: (names[t] in flagged, target_departure(evidence, t)) for t in finite}
        shown = sorted(finite, key=suspicion.__getitem__, reverse=True)[:MAX_TARGETS]
        shape = _shape_for_names(min(len(finite), MAX_NAMES))
        overview = draw("z by target", plots.target_overview, evidence, shape=shape)
        note = (
            f"The {MAX_TARGETS} most suspicious of the {len(names):,} targets have full pictures "
            f"below. Left out: {few([names[t] for t in finite if t not in shown])}."
        )
        yield Section("All targets", [Row("", [overview])], [note])
    max_inputs = MAX_INPUTS if len(shown) == 1 else MAX_INPUTS_OF_SEVERAL_TARGETS
    for t in shown:
        rows = [_calibration_row(evidence, t), *_residual_rows(evidence, t, max_inputs, failed)]
        yield Section(names[t], rows, [Z_NOTE, BANDS_NOTE] if t == shown[0] else [], names[t])


def classification_section(evidence: ClassEvidence) -> Section:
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


def response_section(
    responses: Sequence[Response], indices: Mapping[str, pd.DataFrame], notes: Sequence[str]
) -> Section:
    """Any targets' Sobol indices, and then a row of curves for each target."""
    shape = _shape_for_names(2 * max(map(len, indices.values()), default=0))
    bars = [
        draw(t, plots.sobol_bars, rows, shape=shape) for t, rows in indices.items() if len(rows)
    ]
    rows = [Row("Sobol indices", bars)]
    for target, own in itertools.groupby(responses, lambda response: response.target):
        curves = [draw(each.input, plots.response_curve, each, shape=QUARTER) for each in own]
        rows.append(Row(f"{target} along its main inputs", curves))
    return Section("Responses", rows, notes)


def corner_section(corners: Mapping[str, pd.DataFrame]) -> Section:
    """From the draws of each posterior, by its title."""
    side = 1.6 + 1.15 * max((draws.shape[1] for draws in corners.values()), default=0)
    shape = Shape(side, side, left=0.9, right=0.05, bottom=0.85, top=0.1)
    pictures = [draw(title, plots.corner, draws, shape=shape) for title, draws in corners.items()]
    return Section("Corner plots", [Row("", pictures)])


def shift_sections(sets: Mapping[str, pd.DataFrame]) -> Iterator[Section]:
    """For each of a few targets, from its scores with a row for each method and set of data."""
    for target, rows in list(sets.items())[:MAX_TARGETS]:
        heading = f"{target} under shift" if len(sets) > 1 else "Under shift"
        yield Section(heading, list(_shift_rows(rows)), target=target if len(sets) > 1 else None)


def risk_section(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Section:
    title, shape = "Risk against coverage", _shape_for_legend(list(curves))
    pictures = [draw(title, plots.risk_vs_coverage, curves, shape=shape)] if curves else []
    return Section("Setting rows aside", [Row("", pictures)])


def training_section(history: pd.DataFrame) -> Section:
    columns = [name for name in LOSSES if name in history and history[name].notna().any()]
    pictures = [draw(LOSSES[name], plots.training_curves, history, name) for name in columns]
    return Section("Training", [Row("", pictures)])


def chains_section(chains: dict[str, np.ndarray]) -> Section:
    rhats = {name: float(rhat(draws)) for name, draws in chains.items()}

    def suspicion(name: str) -> tuple[bool, float]:
        return bool(stuck_chains(chains[name]).any()), float(np.nan_to_num(rhats[name]))

    shown = sorted(chains, key=suspicion, reverse=True)[:MAX_QUANTITIES]
    traces, ranks = [], []
    for name in shown:
        detail = f"R-hat {rhats[name]:.3f}" if np.isfinite(rhats[name]) else ""
        traces.append(draw(name, plots.trace, chains[name], name, detail=detail))
        if len(chains[name]) > 1 and np.isfinite(chains[name]).all():
            ranks.append(draw(name, plots.chain_ranks, chains[name]))
    note = _left_out(list(chains), shown, "with a stuck chain or the highest R-hat")
    return Section("Chains", [Row("Traces", traces), Row("Rank plots", ranks)], [note])


def elpd_section(loo: Loo | None, elpds: dict[str, Elpd], lines: np.ndarray | None) -> Section:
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


def ranks_section(check: RankCheck) -> Section:
    shown = sorted(check.p_values, key=check.p_values.__getitem__)[:MAX_QUANTITIES]
    rows = [
        Row(heading, [draw(name, plot, check, name, detail=check.shapes[name]) for name in shown])
        for heading, plot in [("ECDFs", plots.sbc_ecdf), ("Histograms", plots.sbc_histogram)]
    ]
    note = _left_out(list(check.shapes), shown, "with the smallest p-values")
    return Section("Simulation-based calibration", rows, [note])


def draw(
    title: str, plot: Callable[..., str], *args: Any, shape: Shape = THIRD, detail: str = ""
) -> Picture:
    """Turn `plot(ax, *args)` into a small PNG quickly: no pyplot, no layout engine, few colours."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

    width, height, left, right, bottom, top = shape
    inner_width, inner_height = width - left - right, height - bottom - top
    figure = Figure((width, height), DPI, facecolor="white")
    figure.set_layout_engine("none")
    box = left / width, bottom / height, inner_width / width, inner_height / height
    ax = figure.add_axes(box, facecolor="white")
    # Fixed places spare matplotlib from measuring every tick label three more times.
    ax.set_title("", y=1)
    ax.xaxis.set_label_coords(0.5, -0.25 / inner_height)
    ax.yaxis.set_label_coords(-0.45 / inner_width, 0.5)
    caption = plot(ax, *args)
    formatter = ax.xaxis.get_major_formatter()
    formatter.set_locs(list(ax.get_xticks()))
    if formatter.get_offset() and len(ax.get_xlabel()) > 8 * inner_width:
        # Leave the corner to the axis's multiplier, such as 1e-7.
        ax.xaxis.label.set(x=1 - 0.45 / inner_width, horizontalalignment="right")

    canvas, png = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
    image = image.convert("RGB").quantize(COLOURS, Image.Quantize.FASTOCTREE)
    # Quantising averages the white with its neighbours, which would show as a box on the page.
    image.putpalette([255 if value > 251 else value for value in image.getpalette() or []])
    image.save(png, "png", compress_level=3)
    return Picture(title, caption, png.getvalue(), shape, detail)


def _curve_sections(evidence: RegressionEvidence, failed: Sequence[Check]) -> Iterator[Section]:
    """Single rows, the whole length, and the one target that is most suspicious."""
    errors = (evidence.y - evidence.mean) / np.maximum(evidence.std.mean(axis=0), 1e-300)
    ranked = np.argsort(np.square(errors).mean(axis=1))
    shares = {"A good fit": 0.1, "The median fit": 0.5, "The worst fit": 1}
    chosen = {title: ranked[round(share * (len(ranked) - 1))] for title, share in shares.items()}

    def rows(less_mean: bool) -> list[Picture]:
        plot, lines = plots.curve_with_band, evidence.lines
        return [
            draw(
                f"{t}{', less its mean' * less_mean}",
                plot,
                evidence,
                r,
                less_mean,
                detail=f"line {lines[r]}",
            )
            for t, r in chosen.items()
        ]

    along = [
        draw("Error", plots.error_along_curve, evidence),
        draw("Coverage", plots.coverage_along_curve, evidence),
    ]
    if "sums" in evidence.combined:
        along.append(draw("Sums", plots.sums_histogram, evidence))
    held_out = Row("Held-out rows", rows(False) + rows(True))
    yield Section("Curves", [held_out, Row("Along the curve", along)])
    names = [check.target for check in failed if check.target]
    t = evidence.names.index(names[0]) if names else evidence.suspects(1)[0]
    kinds = {
        "Error against σ": plots.error_vs_sigma,
        "Reliability": plots.reliability,
        "QQ plot of z": plots.qq,
    }
    pictures = [draw(title, plot, evidence, t) for title, plot in kinds.items()]
    note = f"The most suspicious of the {len(evidence.names):,} targets."
    name = evidence.names[t]
    yield Section(name, [Row("", pictures)], [note, Z_NOTE, BANDS_NOTE], name)


def _calibration_row(evidence: RegressionEvidence, t: int) -> Row:
    from_sigma = {
        "Predicted against true": plots.predicted_vs_true,
        "Error against σ": plots.error_vs_sigma,
    }
    from_z = {
        "Reliability": plots.reliability,
        "QQ plot of z": plots.qq,
        "Histogram of z": plots.z_histogram,
        "PIT ECDF difference": plots.pit_ecdf,
    }
    kinds, note = from_sigma | from_z, ""
    if not has_sigma(evidence, t):
        kinds, note = from_z, "σ is not finite in every row, so its pictures are left out."
    pictures = [draw(title, plot, evidence, t) for title, plot in kinds.items()]
    return Row("Are the error bars the right size?", pictures, note)


def _residual_rows(
    evidence: RegressionEvidence, t: int, max_inputs: int, failed: Sequence[Check]
) -> Iterator[Row]:
    departures = input_departures(evidence, t)
    flagged = {check.column for check in failed if check.target == evidence.names[t]}
    inputs = list(departures)
    if len(inputs) > max_inputs:
        inputs.sort(key=lambda name: (name in flagged, departures[name]), reverse=True)
        inputs = inputs[:max_inputs]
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
    shapes = {
        g: _shape_for_names(min(len(np.unique(evidence.groups[g])), MAX_NAMES)) for g in groups
    }
    by_group = [draw(g, plots.residuals_by_group, evidence, g, t, shape=shapes[g]) for g in groups]
    note = _left_out(list(evidence.groups), groups, "that failed a check or come first")
    yield Row("Residuals in each group", by_group, note)

    if has_parts:
        parts = [draw(x, plots.uncertainty_vs_input, evidence, x, t, shape=QUARTER) for x in inputs]
        yield Row("Epistemic and aleatoric σ along each input", parts)


def _shift_rows(rows: pd.DataFrame) -> Iterator[Row]:
    """All the scores for the mean over shifts, and then the main ones or the NLL for each."""
    graded = rows[rows.kind == "shifted"].dropna(subset="severity")
    shifts, shape = list(graded["shift"].unique()), _shape_for_legend(list(rows.method.unique()))

    def pictures(keys: Sequence[str], shift: str | None = None, title: str = "") -> list[Picture]:
        own = rows if shift is None else rows[(rows.kind == "test") | (rows["shift"] == shift)]
        return [
            draw(
                title or f"{label_of(key)} against severity",
                plots.score_vs_severity,
                *(own, key, label_of(key), scale_of(key)),
                shape=shape,
            )
            for key in keys
            if key in graded and graded[key].notna().any()
        ]

    if has_mean := has_common_severities(graded):
        more = "raw_ece", "raw_calibration_error", "coverage", "flagged"
        yield Row(shifts[0] if len(shifts) == 1 else "All shifts", pictures([*MAIN, *more]))
    if has_mean < len(shifts) <= MAX_SHIFTS_IN_FULL:
        yield from (Row(shift, pictures(MAIN, shift)) for shift in shifts)
    elif len(shifts) > MAX_SHIFTS_IN_FULL:
        shown = shifts[:MAX_SHIFTS]
        each = [picture for shift in shown for picture in pictures(["nll"], shift, shift)]
        yield Row("Each shift", each, _left_out(shifts, shown, "that come first"))


def _shape_for_legend(names: Sequence[str]) -> Shape:
    """A third of the page, with room for names above."""
    more = 0.16 * max(legend_rows(names) - 1, 0)
    return THIRD._replace(height=THIRD.height + more, top=THIRD.top + more)


def _left_out(names: Sequence[str], shown: Sequence[str], which: str) -> str:
    rest = [name for name in names if name not in shown]
    note = f"Of {len(names):,}, the {len(shown)} {which} are drawn. Left out: {few(rest)}."
    return note if rest else ""


def _shape_for_names(count: int) -> Shape:
    """Half the page, with room for names down the side."""
    return Shape(5.6, 0.9 + 0.17 * max(count, 3), left=1.9)
