"""Response curves: a table's predictions as one feature moves, and the others stay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from uqflax.data.schema import Schema
from uqflax.data.splits import Split
from uqflax.diagnostics.response import Response
from uqflax.diagnostics.sobol import Marginal
from uqflax.errors import FitError
from uqflax.model.calibrate import Calibration
from uqflax.model.kept_rows import correlation_note, kept_rows
from uqflax.model.predictor import Predictor
from uqflax.predictive import ClassPredictive, padded
from uqflax.predictive.distribution import MAX_PADDED

POINTS, MOST_LABELS = 32, 12  # along a number, and of a category
MOST_CURVES, MOST_INPUTS, CURVE_ROWS = 16, 4, 32  # in a fit's report
MOST_TARGETS, OF_MANY_TARGETS = 8, 2
SCREEN_ROWS = 4096  # that find the main inputs, all together
CALL_VALUES = 1 << 21  # rows × targets


class Curves(NamedTuple):
    """Traces them for one model. Features and targets go by index, and rows are codes."""

    predictor: Predictor
    calibration: Calibration
    rows: int = 512  # Calls are padded as one for so many rows is, and so share its program.
    log: bool = False  # whether all targets are averaged as logarithms, as a log target is

    @property
    def chunk(self) -> int:
        size, most = 8, min(MAX_PADDED, CALL_VALUES // len(target_names(self.predictor.schema)))
        while size < self.rows and 4 * size <= most:
            size *= 4
        return size

    @property
    def logged(self) -> np.ndarray:
        """(targets,)"""
        own, count = self.predictor.on_log_scale, len(target_names(self.predictor.schema))
        return np.full(count, self.log) | (False if own is None else own)

    def along(
        self, base: np.ndarray, feature: int, marginal: Marginal, targets: Sequence[int]
    ) -> list[Response]:
        """For each target, over the marginal's range, from (rows, features) `base`."""
        schema = self.predictor.schema
        grid, labels = _grid(marginal, schema.features[feature].categories)
        values = np.repeat(grid, len(base))
        found = self._moved(base, np.full(len(values), feature), values, targets)
        means, stds = found.reshape(2, len(targets), len(grid), len(base))
        names, name = target_names(schema), schema.features[feature].name
        logged = self.logged[list(targets)].tolist()
        return [
            Response(names[t], name, labels, np.exp(m) if log else m, std.mean(axis=1), log)
            for t, m, std, log in zip(targets, means, stds, logged, strict=True)
        ]

    def along_main_inputs(self, codes: np.ndarray, targets: Sequence[int]) -> list[Response]:
        """For each target in turn, along those features that move it most among these rows."""
        effects = self._effects(codes, targets)
        ranked = np.argsort(-effects, kind="stable")[
            :, : min(MOST_INPUTS, MOST_CURVES // len(targets))
        ]
        main = [(k, i) for k, own in enumerate(ranked) for i in own if effects[k, i] > 0]
        by_feature = {
            i: self.along(codes[:CURVE_ROWS], i, Marginal(codes[:, i]), targets)
            for i in {i for _, i in main}
        }
        return [by_feature[i][k] for k, i in main]

    def _effects(self, codes: np.ndarray, targets: Sequence[int]) -> np.ndarray:
        """(targets, features) the mean square change as a few rows take the next one's value."""
        count = codes.shape[1]
        base = codes[: np.clip(SCREEN_ROWS // count, 8, 64)]
        values = np.append(base[:, 0], np.roll(base, 1, axis=0).T)  # first, the rows as they are
        features = np.repeat([0, *range(count)], len(base))
        means = self._moved(base, features, values, targets)[0].reshape(len(targets), -1, len(base))
        return np.square(means[:, 1:] - means[:, :1]).mean(axis=-1)

    def _moved(
        self, base: np.ndarray, features: np.ndarray, values: np.ndarray, targets: Sequence[int]
    ) -> np.ndarray:
        """(2, targets, moves) means and sds, as the rows of `base` in turn take each move.

        They are those of the logarithm where that is `logged`.
        """
        schema, chunk, found = self.predictor.schema, self.chunk, []
        has_errors = self.calibration.folds[0].errors is not None  # as the fit's programs had
        errors = np.zeros((chunk, len(schema.targets))) if has_errors else None
        for start in range(0, len(values), chunk):
            moves = padded(np.arange(start, min(start + chunk, len(values))), chunk)
            codes = base[moves % len(base)]
            codes[np.arange(chunk), features[moves]] = values[moves]
            p = self.calibration.apply(self.predictor.predict(schema.expand(codes), errors))
            found.append([each.T[list(targets)] for each in mean_and_sd(p)])
        means, stds = both = np.concatenate(found, axis=-1)[..., : len(values)]
        logged = self.logged[list(targets)]
        positive = np.maximum(means[logged], np.finfo(float).tiny)
        with np.errstate(invalid="ignore"):  # Far from the data both may be infinite.
            means[logged], stds[logged] = np.log(positive), np.log1p(stds[logged] / positive)
        return both


def main_responses(predictor: Predictor, calibration: Calibration, split: Split) -> dict[str, Any]:
    """The fields of an `Evaluation` that show a few targets along their main inputs.

    Calls are as large as those that predicted the held-out rows of `split`, and compile nothing.
    """
    held_out = len(split.test) or (len(split.folds[0]) if split.folds else 0)
    if not predictor.schema.is_table or predictor.schema.positions or not held_out:
        return {}
    codes, count = kept_rows(predictor, calibration), len(target_names(predictor.schema))
    targets, notes = list(range(count)), [correlation_note(predictor.schema, codes)]
    if count > MOST_TARGETS:
        targets = evenly_spaced(count, OF_MANY_TARGETS + 2)[1:-1]
        notes.append(f"Of {count:,} targets, {len(targets)} evenly spaced ones are drawn.")
    elif len(predictor.schema.classes or ()) == 2:  # One probability mirrors the other.
        targets = [1]
    try:
        responses = Curves(predictor, calibration, held_out).along_main_inputs(codes, targets)
    except FitError:  # These rows are made up, so they must not cost the fit.
        responses, notes = [], ["Some predictions along the inputs are not finite."]
    return {"responses": tuple(responses), "response_notes": tuple(notes)}


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def target_names(schema: Schema) -> list[str]:
    """The targets, or a name such as "grade=high" for each class's probability."""
    labels = schema.classes or ()
    return [f"{schema.targets[0]}={label}" for label in labels] or list(schema.targets)


def draw_values(p: Any) -> np.ndarray:
    """(rows, draws, targets) each draw's mean or probabilities, as far apart as calibrated."""
    if not isinstance(p, ClassPredictive):
        return p.evaluate("draw_means")
    logits = [part.outputs.read(slice(None)) / np.float64(part.temperature) for part in p.parts]
    return softmax(np.concatenate(logits) / p.temperature, axis=-1).swapaxes(0, 1)


def draw_shares(p: Any) -> np.ndarray:
    """(draws,) the weight of each."""
    counts = [part.outputs.shape[0] for part in p.parts]
    return np.repeat(np.divide(p.weights, counts), counts)


def mean_and_sd(p: Any) -> tuple[np.ndarray, np.ndarray]:
    """(rows, targets) each. The sd is the epistemic one."""
    if isinstance(p, ClassPredictive):
        probs, shares = draw_values(p), draw_shares(p)
        mean = shares @ probs
        return mean, np.sqrt(shares @ (probs - mean[:, None]) ** 2)
    mean = p.mean.reshape(len(p), -1)
    return mean, p.epistemic_std.reshape(mean.shape) if p.has_epistemic else np.zeros_like(mean)


def _grid(marginal: Marginal, categories: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    """The codes that a curve passes through, and those as numbers or labels."""
    levels, counts = np.unique(marginal.values, return_counts=True)
    if categories is not None:
        levels = np.sort(levels[np.argsort(-counts, kind="stable")[:MOST_LABELS]])
        labels = np.array([*categories, "missing"])
        return levels, labels[np.nan_to_num(levels, nan=-1).astype(int)]
    levels = levels[~np.isnan(levels)]
    if len(levels) > POINTS:  # Quantiles suit a skewed input, and leave out its few wild values.
        levels = np.quantile(levels, np.linspace(0.005, 0.995, POINTS))
    return levels, levels
