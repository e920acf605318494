"""Which inputs matter: Sobol indices of a fitted model, and its response to each input."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.data.inputs import take_rows
from uqflax.diagnostics.response import Response
from uqflax.diagnostics.sobol import BATCHES, Marginal, evened_if_uniform, points, sobol_indices
from uqflax.errors import InputError, warn
from uqflax.methods import Method
from uqflax.model.kept_rows import correlation_note, kept_rows
from uqflax.model.model import Model
from uqflax.model.predictor import Predictor
from uqflax.model.responses import (
    Curves,
    draw_shares,
    draw_values,
    evenly_spaced,
    mean_and_sd,
    target_names,
)
from uqflax.options import Options, option
from uqflax.predictive import ClassPredictive, Predictive
from uqflax.report import Report, render
from uqflax.studies.suggest import training_ranges, values_within
from uqflax.tables.names import find_all, find_columns, listing

LEAST_SAMPLES, MOST_SAMPLES = 512, 16_384  # by default
WORK = 1 << 28  # the values that a default run may compute
PASS_VALUES = 100  # cost about as much as one pass through a network
MOST_DRAWS = 32  # of a chain or an approximation. Their mean is off by a sixth of their spread.
ALIGNMENT = 0.25  # the correlation of a fit's error with an effect; see docs/results.md
GRID = 4096  # values that stand for a range
CURVE_ROWS = 128
FEW_ROWS = 512  # that measure the noise, and how many points extrapolate
MOST_FAR = 0.1  # of the points, that may extrapolate without a note
MOST_ERROR = 0.15  # of an index, likewise
MOST_TARGETS, MOST_BARS, MOST_CURVES = 6, 12, 8  # on the page


class Sampling(Options):
    samples: int | None = option(
        None,
        "Pairs of points. Default: 16,384, or down to 512 for a large model.",
        at_least=8 * BATCHES,
        at_most=1 << 22,
    )
    training_range: bool = option(False, "Take inputs without bounds as uniform over their range.")
    log: bool = option(False, "Give the indices of the logarithm of each target's mean.")
    seed: int = option(0, "Sets the points.", at_least=0, below=2**32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """What `sensitivity` gives.

    Attributes:
        indices: A row for each `target` and `input`, with `first`, `first_se`, `total` and
            `total_se`. Each class is a target, such as "grade=high".
        over: The distribution of the inputs, in words.
        notes: Reasons to doubt the indices.
    """

    indices: pd.DataFrame
    over: str
    notes: tuple[str, ...]
    _curves: Curves
    _marginals: list[Marginal]

    def __repr__(self) -> str:
        return f"Sensitivity over {self.over}\n{self.indices}"

    def response(self, target: str, input: str) -> Response:
        """The curve of one target along one input, for `uqflax.plots.response_curve`."""
        schema, marginals = self._curves.predictor.schema, self._marginals
        (column,) = _places([target], target_names(schema))
        (feature,) = _places([input], [feature.name for feature in schema.features])
        base = points(marginals, CURVE_ROWS, np.random.default_rng(0))
        return self._curves.along(base, feature, marginals[feature], [column])[0]

    def main_indices(self, targets: int, inputs: int) -> dict[str, pd.DataFrame]:
        """For that many evenly spaced targets at most, the rows with the greatest totals."""
        names = self.indices["target"].unique()
        return {
            name: self.indices[self.indices["target"] == name].dropna().nlargest(inputs, "total")
            for name in names[evenly_spaced(len(names), targets)]
        }

    def report_html(self) -> str:
        """The main indices and response curves of up to six targets, as one self-contained page."""
        shown, count = self.main_indices(MOST_TARGETS, MOST_BARS), self.indices["target"].nunique()
        responses = [
            self.response(target, name)
            for target, rows in shown.items()
            for name in rows["input"][rows["total"] > 0][:MOST_CURVES]
        ]
        notes = [f"Indices are taken over {self.over}.", *self.notes]
        if count > len(shown):
            notes.append(f"Of {count:,} targets, {len(shown)} are drawn. --target chooses others.")
        return render(
            Report(title="Sensitivity", indices=shown, responses=responses, response_notes=notes)
        )


def sensitivity(
    model: Model,
    bounds: Mapping[str, Any] | None = None,
    *,
    training_range: bool = False,
    targets: str | Sequence[str] = (),
    log: bool = False,
    samples: int | None = None,
    seed: int = 0,
) -> Sensitivity:
    """First-order and total Sobol indices of the predicted means, or of the class probabilities.

    The inputs vary independently, each as it does in the training rows. The errors include the
    disagreement of the model's draws, the Monte Carlo error, and that those rows are a sample.

    Args:
        bounds: As for `candidates_within`: a feature is uniform over its `(low, high)` or its
            labels, or fixed at one value.
        training_range: Whether the other features are uniform too, over their ranges or labels.
        targets: The names of those to give. Default: all.
        log: Whether to take the logarithm of each mean, as suits one that spans decades.
        samples: Pairs of points, which cost a prediction for each feature and two more. It is
            rounded up to a power of 2. Default: 16,384, or down to 512 for a large model.
    """
    sampling = Sampling(samples=samples, training_range=training_range, log=log, seed=seed)
    schema, predictor = model.schema, model.predictor
    if not schema.is_table:
        raise InputError(
            "Sensitivity needs a table, whose columns can vary one at a time. This model takes "
            "images, sequences or raw arrays."
        )
    schema.refuse_positions("sensitivity")
    names, features = target_names(schema), [feature.name for feature in schema.features]
    columns = _places([targets] if isinstance(targets, str) else targets, names) or slice(None)
    codes = kept_rows(predictor, model.calibration)
    marginals, over = _marginals(model, codes, bounds or {}, training_range)
    parts = list(map(_thinned, predictor.gathered().parts))

    def predict(codes: np.ndarray) -> Any:
        by_part = [part.predict(schema.expand(codes)) for part in parts]
        return model.calibration.apply(Predictive.mix(by_part, predictor.weights))

    def draws(codes: np.ndarray) -> np.ndarray:
        values = draw_values(predict(codes))[..., columns]
        if log and (is_bad := (values <= 0).any(axis=(0, 1))).any():
            raise InputError(
                f"Some predictions of {listing(chosen[is_bad].tolist(), 3)} are 0 or less, and "
                "have no logarithm. Leave out --log, or fit with --log_targets."
            )
        return np.log(values) if log else values

    typical = predict(codes[:FEW_ROWS])
    chosen, shares = np.array(names, object)[columns], draw_shares(typical)
    shared = _shared_error(typical, len(predictor.split.train) or math.inf, log)[columns]
    cost = (len(features) + 2) * len(shares) * (len(names) + PASS_VALUES)
    affordable = min(max(2 ** math.floor(math.log2(WORK / cost)), LEAST_SAMPLES), MOST_SAMPLES)
    over += ", for the logarithms of the targets" if log else ""
    found = sobol_indices(draws, shares, marginals, sampling.samples or affordable, shared, seed)
    index = pd.MultiIndex.from_product([chosen, features], names=["target", "input"])
    table = pd.DataFrame({name: a.ravel() for name, a in found._asdict().items()}, index)

    notes = [correlation_note(schema, codes), *_doubts(model, codes, marginals, len(shares))]
    if undefined := chosen[np.isnan(found.total).any(axis=1)].tolist():
        notes.append(f"Constant or not finite here, so without indices: {listing(undefined, 6)}.")
    if vague := chosen[(found.total_se > MOST_ERROR).any(axis=1)].tolist():
        notes.append(
            f"Errors are above {MOST_ERROR} for {listing(vague, 6)}. If a target spans decades, a "
            "few points decide its variance: try --log. Otherwise try more --samples, or more rows."
        )
    warn(notes := list(filter(None, notes)))
    curves = Curves(predictor, model.calibration, log=log)
    return Sensitivity(table.reset_index(), over, tuple(notes), curves, marginals)


def _places(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    return [names.index(name) for name in dict.fromkeys(find_all(map(str, wanted), names))]


def _marginals(
    model: Model, codes: np.ndarray, bounds: Mapping[str, Any], training_range: bool
) -> tuple[list[Marginal], str]:
    """Each feature's, as codes, and all of them in words."""
    features, seen = model.schema.features, training_ranges(model)
    names = find_columns(bounds, [feature.name for feature in features])
    given, marginals = dict(zip(names, bounds.values(), strict=True)), []
    for feature, column in zip(features, codes.T, strict=True):
        if feature.name not in given and not training_range:
            marginals.append(Marginal(evened_if_uniform(column), is_sample=True))
            continue
        values = values_within(feature, given, seen, (np.arange(GRID) + 0.5) / GRID)
        if feature.categories is not None:
            values = pd.Index(feature.categories).get_indexer(pd.Index(values))
        marginals.append(Marginal(values.astype(float)))

    usual = "uniform over its training range" if training_range else "as in the training rows"
    if not given:
        return marginals, f"independent inputs, each {usual}"
    others = f", and each other {usual}" if len(given) < len(features) else ""
    return marginals, f"independent inputs, with {listing(names, 6)} uniform within bounds{others}"


def _thinned(part: Predictor) -> Predictor:
    """With evenly spaced draws, if it has many and each is one set of weights."""
    if type(part.recipe.method).outputs is not Method.outputs:
        return part
    weights = part.draws.weights
    if (count := len(next(iter(weights.params.values())))) <= MOST_DRAWS:
        return part
    arrays = take_rows(weights._asdict(), np.array(evenly_spaced(count, MOST_DRAWS)))
    return part.replace(draws=dataclasses.replace(part.draws, arrays=arrays))


def _shared_error(p: Any, rows: float, log: bool) -> np.ndarray:
    """(targets,) for `sobol_indices`. All draws fit the noise of the same rows, as a regression
    would, and all flatten the weaker effects, by more where they disagree more."""
    mean, epistemic = mean_and_sd(p)
    total = mean * (1 - mean) if isinstance(p, ClassPredictive) else p.as_matrix(p.std) ** 2
    variances = np.array([total, epistemic**2])
    with np.errstate(divide="ignore", invalid="ignore"):
        noise, doubt = (np.log1p(variances / mean**2) if log else variances).mean(axis=1)
    return noise / rows + ALIGNMENT**2 * doubt


def _doubts(
    model: Model, codes: np.ndarray, marginals: Sequence[Marginal], draws: int
) -> list[str]:
    """What the errors cannot allow for."""
    samples, notes = (points(marginals, FEW_ROWS, np.random.default_rng(0)), codes[:FEW_ROWS]), []
    far, usual = (model.predictor.is_extrapolating(model.schema.expand(x)).mean() for x in samples)
    if far - usual > MOST_FAR:
        notes.append(
            f"{far:.0%} of the points lie far from the training rows, where the model is "
            "extrapolating, so the indices can mislead."
        )
    if draws == 1:
        notes.append("With one member, the errors leave out the model's own uncertainty.")
    if model.verdict.status == "fail":
        notes.append("The model's error bars failed their checks, so these errors may be off too.")
    return notes
