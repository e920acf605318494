"""From observed outputs, with their errors, to a posterior over a model's inputs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.schema import Schema
from uqflax.errors import InputError, warn
from uqflax.model.calibrate import recalibration_of_folds
from uqflax.model.misfit import Misfit, Observed
from uqflax.model.model import Model
from uqflax.options import Options, option
from uqflax.report import Report, render
from uqflax.studies.inversion import (
    CHAINS,
    LEAST_ESS,
    MOST_RHAT,
    Box,
    HeldOut,
    Inversion,
    measure_slip,
)
from uqflax.studies.observations import Observations, read_observations
from uqflax.studies.suggest import training_ranges, values_within
from uqflax.tables.names import few, find_columns, listing

MOST_INPUTS = 50  # that vary
MOST_DRAWN_VALUES = 1 << 28
CHANCE = 1e-4  # that an observation which the model could give is called unexplained
LEAST_COVERED, FALSE_ALARMS = 0.85, 0.01  # by 90% intervals
SLIP_ROWS = 300  # beside those of the check
CHECK_LENGTH = 50  # of a chain
MOST_PICTURES, MOST_DRAWN_INPUTS = 3, 8


class Inferring(Options):
    draws: int = option(800, "Posterior draws for each observation.", at_least=200, at_most=100_000)
    check_rows: int = option(
        100, "Held-out rows on which to check the coverage; 0 for none.", at_least=0, at_most=10_000
    )
    seed: int = option(0, "Sets the chains.", at_least=0, below=2**32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Inference:
    """What `infer` gives.

    Attributes:
        inputs: The names of those that were inferred.
        samples: (observations, draws, inputs), with a category as its index.
        diagnostics: For each observation, the worst `rhat` and `ess` of its inputs, whether it
            has `converged`, the `chi2` of its best fit, and whether it is `unexplained`.
        coverage: For each numeric input, the share of the held-out `rows` whose true value its
            90% interval `covers`, and their median `width`, as a share of the training range.
        notes: Reasons to doubt the posteriors.
    """

    inputs: tuple[str, ...]
    samples: np.ndarray
    diagnostics: pd.DataFrame
    coverage: pd.DataFrame
    notes: tuple[str, ...]
    _labels: dict[str, tuple[str, ...]]

    def __repr__(self) -> str:
        return f"Inference(observations={len(self.samples)}, inputs={self.inputs})"

    def draws(self, observation: int = 0) -> pd.DataFrame:
        """One observation's, by its position, chain after chain. `uqflax.plots.corner` takes it."""
        frame = pd.DataFrame(self.samples[observation], columns=list(self.inputs))
        labelled = {n: np.array(own)[frame[n].astype(int)] for n, own in self._labels.items()}
        return frame.assign(**labelled)

    def summary(self, coverage: float = 0.9) -> pd.DataFrame:
        """A row for each observation: each input's `mean`, `std`, `median`, and central interval
        from `lower` to `upper`, or each label's probability; and then the diagnostics."""
        if not 0 < coverage < 1:
            raise InputError(f"coverage must lie between 0 and 1, not {coverage}.")
        columns: dict[str, np.ndarray] = {}
        for name, values in zip(self.inputs, np.moveaxis(self.samples, -1, 0), strict=True):
            levels = np.quantile(values, [0.5, (1 - coverage) / 2, (1 + coverage) / 2], axis=1)
            own = {"mean": values.mean(axis=1), "std": values.std(axis=1)}
            own |= dict(zip(("median", "lower", "upper"), levels, strict=True))
            if labels := self._labels.get(name):
                own = {f"p_{label}": (values == k).mean(axis=1) for k, label in enumerate(labels)}
            columns |= {f"{name}_{part}": column for part, column in own.items()}
        return pd.DataFrame(columns | dict(self.diagnostics.items()), self.diagnostics.index)

    def report_html(self) -> str:
        """Corner plots of the first observations, and the check, as one self-contained page."""
        shown = range(min(len(self.samples), MOST_PICTURES))
        corners = {f"Observation {i + 1}": self.draws(i).iloc[:, :MOST_DRAWN_INPUTS] for i in shown}
        facts = {"Observations": f"{len(self.samples):,}", "Inputs": few(self.inputs, 30)}
        facts |= {"Convergence": self.convergence, "Coverage": self.check}
        return render(Report(title="Posterior", corners=corners, facts=facts, notes=self.notes))

    @property
    def convergence(self) -> str:
        """In a sentence."""
        found = self.diagnostics
        return (
            f"{found.converged.sum():,} of {len(found):,} converged. R-hat is at most "
            f"{found.rhat.max():.3f}, and the effective draws at least {found.ess.min():,.0f}."
        )

    @property
    def check(self) -> str:
        """The coverage, in a sentence."""
        if not len(found := self.coverage):
            return "Not checked on held-out rows."
        shares = [f"{name} {share:.0%}" for name, share in found.covers.items()]
        return (
            f"On {found.rows.iloc[0]:,} held-out rows with such errors and the default prior, "
            f"90% intervals cover {found.covers.mean():.0%} of the true inputs: {few(shares)}."
        )


def infer(
    model: Model,
    observed: Any,
    errors: Any = None,
    *,
    relative_error: float | None = None,
    bounds: Mapping[str, Any] | None = None,
    prior: Callable[[pd.DataFrame], Any] | None = None,
    known: str | Sequence[str] = (),
    draws: int = Inferring.draws,
    check_rows: int = Inferring.check_rows,
    seed: int = Inferring.seed,
) -> Inference:
    """The posterior of the inputs for each observation. The model's own covariance is part of the
    likelihood, and the prior is uniform over the training range.

    Args:
        observed: (targets,) or (observations, targets), or a table with the targets' names. NaN
            is a target that was not measured.
        errors: Independent measurement sds: one, one for each target or value, or the names of
            their columns. Default: columns such as "mass_err", for a target "mass".
        relative_error: A further sd, as a share of each true value.
        bounds: As for `candidates_within`: a feature's `(low, high)` or labels, or one value.
        prior: From a data frame of the features to each row's log density, within the bounds.
        known: Features whose values the table gives, and which are not inferred.
        check_rows: How many held-out rows get the same errors, to check the coverage.
    """
    options, schema = Inferring(draws=draws, check_rows=check_rows, seed=seed), model.schema
    if not schema.is_table or schema.classes or schema.positions:
        raise InputError("infer needs a model from the columns of a table to numbers.")
    given = read_observations(schema, observed, errors, relative_error, known)
    box, notes = _box(model, bounds or {}, given.known, len(given.y))
    if (size := len(given.y) * options.draws * len(schema.features)) > MOST_DRAWN_VALUES:
        raise InputError(f"The draws would take {8e-9 * size:,.0f} GB. Give fewer observations.")
    rng, length = np.random.default_rng(options.seed), -(-options.draws // CHAINS)
    misfit = Misfit(model.predictor, model.calibration.recalibration)
    held_out = _held_out(model, box, given, options.check_rows + SLIP_ROWS * misfit.is_frozen, rng)
    slip = measure_slip(held_out) if misfit.is_frozen and held_out else None
    inversion = Inversion(misfit, prior and _of_codes(prior, schema), length, rng, slip)
    found = inversion.run(box, given.as_observed(given.y))
    coverage, worst = _check(schema, held_out, options.check_rows, inversion)

    measured = np.count_nonzero(~np.isnan(given.y), axis=1)
    # An emulator's errors have heavier tails than the normal, so held-out rows may fit worse.
    is_unexplained = found.chi2 > np.maximum(
        special.chdtri(measured, CHANCE), 1.5 * worst * measured
    )
    columns = {"rhat": found.rhat, "ess": found.ess, "converged": found.has_converged}
    diagnostics = pd.DataFrame(columns | {"chi2": found.chi2, "unexplained": is_unexplained})
    notes += _doubts(model, diagnostics, coverage)
    warn(notes)
    free = [schema.features[i] for i in box.free]
    return Inference(
        tuple(feature.name for feature in free),
        found.codes[..., box.free].reshape(len(measured), -1, len(free)),
        diagnostics if given.labels is None else diagnostics.set_axis(given.labels),
        coverage,
        tuple(notes),
        {feature.name: feature.categories for feature in free if feature.categories},
    )


def _box(
    model: Model, bounds: Mapping[str, Any], known: Mapping[str, np.ndarray], count: int
) -> tuple[Box, list[str]]:
    """And a note of any bounds that go beyond the training range."""
    features, seen = model.schema.features, training_ranges(model)
    names = [feature.name for feature in features]
    given = dict(zip(find_columns(bounds, names), bounds.values(), strict=True))
    if both := given.keys() & known.keys():
        raise InputError(f"{min(both)!r} is known, so it takes no bounds.")
    seen = {name: tuple(map(float, ends)) for name, ends in seen.items()}  # Whole numbers blend.
    fixed, beyond = np.zeros((count, len(features))), []
    ranges: dict[int, tuple] = {}
    labels: dict[int, np.ndarray] = {}
    for i, feature in enumerate(features):
        if feature.name in known:
            values = known[feature.name]
        elif feature.categories:
            chosen = values_within(feature, given, seen, np.arange(4096) / 4096)
            values = np.unique(pd.Index(feature.categories).get_indexer(pd.Index(chosen)))
        else:
            values = values_within(feature, given, seen, np.array([0.0, 1.0]))
        if not feature.categories:
            low, high = seen[feature.name]
            is_far = np.abs(values - (low + high) / 2) > 0.6 * (high - low)
            beyond += [feature.name] * bool(is_far.any())
        fixed[:, i] = values if feature.name in known else values[0]
        if feature.name not in known and np.ptp(values):
            labels |= {len(ranges): values} if feature.categories else {}
            ranges[i] = values[0], 0 if feature.categories else np.ptp(values)
    if not 0 < len(ranges) <= MOST_INPUTS:
        raise InputError(
            f"From 1 to {MOST_INPUTS} inputs can be inferred, and {len(ranges)} vary. Change "
            "which are known, or fixed by their bounds."
        )
    note = f"The values of {listing(beyond, 6)} reach beyond the training range, where the model "
    note += "extrapolates and its error bars may be too narrow."
    low, span = np.array(list(ranges.values()), float).T
    return Box(np.array(list(ranges)), low, span, labels, fixed), [note] * bool(beyond)


def _of_codes(prior: Callable[[pd.DataFrame], Any], schema: Schema) -> Callable:
    def log_prior(codes: np.ndarray) -> np.ndarray:
        values = np.asarray(prior(schema.frame(schema.expand(codes))), float)
        if values.shape != (len(codes),) or not (values < np.inf).all():
            raise InputError("prior must give a log density, or minus infinity, for each row.")
        return values

    return log_prior


def _held_out(
    model: Model, box: Box, given: Observations, wanted: int, rng: np.random.Generator
) -> list[HeldOut]:
    """Up to so many rows, with errors like the observations'.

    Narrow bounds would hold none, so the box becomes the training range. A row keeps its own values
    of the inputs that are fixed.
    """
    seen, free = training_ranges(model), [model.schema.features[i] for i in box.free]
    low, high = np.array([seen.get(feature.name, (0, 0)) for feature in free], float).T
    labels = {i: np.arange(len(free[i].categories or ())) for i in box.labels}
    box, found = box._replace(low=low, span=high - low, labels=labels), []
    recalibration = recalibration_of_folds(model.predictor, model.calibration)
    for fold in model.calibration.folds:
        codes = model.schema.contract(fold.x)
        if len(rows := np.flatnonzero(~np.isnan(codes[:, box.free]).any(axis=1))[:wanted]):
            exact = given.as_observed(fold.y[rows], rng.integers(len(given.y), size=len(rows)))
            sds = np.hypot(np.nan_to_num(exact.errors, posinf=0), exact.relative * exact.y)
            errors = np.hypot(exact.errors, 0 if fold.errors is None else fold.errors[rows])
            misfit = Misfit(fold.predictor, recalibration)
            own = box._replace(fixed=codes[rows])
            found.append(
                HeldOut(misfit, own, Observed(rng.normal(exact.y, sds), errors, exact.relative))
            )
            wanted -= len(rows)
    return found


def _check(
    schema: Schema, held_out: Sequence[HeldOut], wanted: int, inversion: Inversion
) -> tuple[pd.DataFrame, float]:
    """The coverage on the first of those rows, and about the worst χ² a target."""
    parts = []
    for each in held_out:
        if not wanted:
            break
        misfit, box, observed = each.take(slice(wanted))
        own = dataclasses.replace(inversion, misfit=misfit, log_prior=None, length=CHECK_LENGTH)
        found, measured = own.run(box, observed, (1,)), np.isfinite(observed.errors).sum(axis=1)
        parts.append((found.codes, box.fixed, found.chi2 / measured))
        wanted -= len(measured)
    if not parts:
        return pd.DataFrame(columns=["covers", "width", "rows"]), 0.0
    draws, truth, chi2 = map(np.concatenate, zip(*parts, strict=True))
    numeric = box.span > 0
    columns = box.free[numeric]
    lower, upper = np.quantile(draws[..., columns], [0.05, 0.95], axis=(1, 2))
    covers = ((lower <= truth[:, columns]) & (truth[:, columns] <= upper)).mean(axis=0)
    width = np.median(upper - lower, axis=0) / box.span[numeric]
    names = pd.Index([schema.features[i].name for i in columns], name="input")
    table = pd.DataFrame({"covers": covers, "width": width, "rows": len(truth)}, names)
    return table, float(np.quantile(chi2, 0.99))


def _doubts(model: Model, diagnostics: pd.DataFrame, coverage: pd.DataFrame) -> list[str]:
    def which(is_marked: pd.Series) -> str:
        numbers = np.flatnonzero(is_marked) + 1
        return f"observation{'s' * (len(numbers) > 1)} {few(numbers)}"

    notes = []
    if diagnostics.unexplained.any():
        notes.append(
            f"No input within the bounds explains {which(diagnostics.unexplained)}, so do not use "
            "the posterior. Check the units and the errors, or widen the bounds."
        )
    if not diagnostics.converged.all():
        notes.append(
            f"The chains of {which(~diagnostics.converged)} have an R-hat above {MOST_RHAT}, or "
            f"fewer than {LEAST_ESS} effective draws. Ask for more draws, or fix an input."
        )
    if len(coverage):
        rows = int(coverage.rows.iloc[0])
        chances = special.bdtr((coverage.covers * rows).round().astype(int), rows, LEAST_COVERED)
        if narrow := coverage.index[chances < FALSE_ALARMS].tolist():
            notes.append(
                f"On held-out rows the intervals for {listing(narrow, 6)} are too narrow. Fit the "
                "model to more rows, or with a likelihood that suits its targets better."
            )
    if model.verdict.status == "fail":
        notes.append("The model's error bars failed their checks, so these may be off too.")
    return notes
