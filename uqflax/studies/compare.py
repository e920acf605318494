"""Methods × folds × seeds on the same rows. Each method is one batch of tasks."""

import dataclasses
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import special

from uqflax import scores
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, Dependence
from uqflax.data.splits import Split
from uqflax.diagnostics import Elpd
from uqflax.diagnostics.evidence import ClassEvidence, Evidence
from uqflax.diagnostics.verdict import Verdict, judge
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError, warn
from uqflax.factories import describe
from uqflax.methods import METHODS
from uqflax.model.config import Config
from uqflax.model.evaluate import COVERAGE, evidence_for
from uqflax.model.model import Model
from uqflax.model.posterior_checks import convergence_of
from uqflax.options import Options, option
from uqflax.studies.kfold import Folding, fit_all, fits_within, read_for_all, with_dependence
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

MOST_NOTES = 5  # of the fits of one method, that are shown
FALSE_ALARMS = 0.05  # the chance of calling any of several equal methods worse
BEST, WORSE, TIED = "best", "worse", "cannot be told from noise"


def _by_name(methods: Any) -> dict[str, Any]:
    if isinstance(methods, str):  # Commas part methods, except within their brackets.
        methods = [each.strip() for each in re.split(r",(?![^()]*\))", methods) if each.strip()]
    if not isinstance(methods, Mapping):
        each = methods if isinstance(methods, list | tuple) else [methods]
        described = (describe(Config(method=m).method, METHODS, brief=True) for m in each)
        methods = {m if isinstance(m, str) else d: m for m, d in zip(each, described, strict=True)}
    if not methods:
        raise InputError(f"methods is empty. Choose from {', '.join(METHODS)}.")
    return dict(methods)


class Study(Options):
    methods: Any = option(
        "ensemble,dropout", "As in 'laplace,ensemble(members=5)'.", convert=_by_name
    )
    seeds: int = option(1, "Fits of each method to each fold.", at_least=1)


class Scored(NamedTuple):
    """What one method's fits gave."""

    models: list[Model]  # split by split, for each seed in turn
    evidence: Evidence  # all their predictions, by row, so a row may recur
    model: np.ndarray  # (predictions,) which of `models` made each
    verdict: Verdict  # on each row's first prediction alone
    train_seconds: float  # a fit's share of the batch, with compilation and calibration
    predict_seconds: np.ndarray  # (fits,) for each one's held-out rows, once compiled
    notes: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Compared:
    """What `compare` gives."""

    table: pd.DataFrame  # a row for each method and target, with the lowest NLL first
    scored: dict[str, Scored]  # in that order
    failures: dict[str, str]  # the other methods, each with the reason
    elpds: dict[str, Elpd]  # by row, or by group
    rows: np.ndarray  # the distinct rows scored, as indices among those given
    splits: list[Split]
    seeds: int


def compare(
    x: Any,
    y: Any = None,
    *,
    methods: Any = Study.methods,
    folds: int | None = None,
    test_rows: Any = None,
    seeds: int = Study.seeds,
    groups: Any = None,
    time_ordered: bool = False,
    task: str | None = None,
    errors: Any = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    hardware: Hardware | None = None,
    progress: bool = True,
    **options: Any,
) -> Compared:
    """Score several methods on the same held-out rows, and pair their differences.

    Args:
        x, y, groups, time_ordered, task, errors, columns, reading, options: As for `kfold`.
        methods: Methods as `fit` takes them, or a dict of them by name. In a dict, a value may
            also be a whole `Config`.
        folds: How many to cut the rows into. Default: 5.
        test_rows: In place of folds, each split's row indices, or an NPZ file with them as `test`.
        seeds: Fits of each method to each split. They count up from `seed`.
    """
    if "method" in options or (base := Config(**options)).splits.test_fraction is not None:
        raise InputError("A comparison takes methods and folds, not method or test_fraction.")
    base = with_dependence(base, groups, time_ordered)
    configs = {
        name: method if isinstance(method, Config) else base.replace(method=method)
        for name, method in Study(methods=methods, seeds=seeds).methods.items()
    }
    networks = [config.network for config in configs.values()]
    data = read_for_all(
        base, networks, x, y, task=task, errors=errors, columns=columns, reading=reading
    )
    for name, config in configs.items():  # All are scored on the same splits.
        own = config.splits
        if own.time_ordered > base.splits.time_ordered or (
            own.groups is not None and base.splits.groups is None
        ):
            raise InputError(f"Give groups and time_ordered to compare, and not to {name}.")
    dependence = base.splits.dependence(data)
    splits = Folding(folds=folds, test_rows=test_rows).divide(data, dependence, base)
    if base.splits.groups is None and _parts_blocks(splits[0], dependence):
        dependence = INDEPENDENT  # The test rows say what new rows are like.
    warn(dependence.notes)

    scored, failures, runtime = {}, {}, Runtime(hardware or Hardware(), progress=progress)
    for name, config in configs.items():
        try:
            scored[name] = _score(data, config, splits, dependence, seeds, runtime)
        except (FitError, InputError, jax.errors.JaxRuntimeError) as error:
            failures[name] = error
    if not scored:
        name, first = next(iter(failures.items()))
        kind = InputError if isinstance(first, InputError) else FitError
        raise kind(f"Every method failed. {name}: {first}")
    warn(f"{name}: {note}" for name, each in scored.items() for note in each.notes)
    warn(f"{name} failed. {why}" for name, why in failures.items())

    first = next(iter(scored.values()))  # All predict the same rows, or positions, in one order.
    lines, place = np.unique(first.evidence.lines, return_inverse=True)
    scored_rows = data.table.lines.searchsorted(lines)
    point = dependence.clusters(scored_rows)[place]
    repeats = Repeats(point, first.model // len(splits))
    scored = dict(sorted(scored.items(), key=lambda item: -item[1].evidence.joint_log_prob.mean()))
    # An elpd is a sum over rows, or over their positions.
    size = _is_first(first.evidence, first.model).sum() / (point.max() + 1)
    elpds = {
        n: Elpd(size * repeats.pointwise(s.evidence.joint_log_prob)) for n, s in scored.items()
    }
    reasons = {name: str(error) for name, error in failures.items()}
    failed = [{"method": name, "failure": why} for name, why in reasons.items()]
    table = pd.DataFrame([*_table_rows(scored, repeats), *failed])
    return Compared(table, scored, reasons, elpds, scored_rows, splits, seeds)


def _parts_blocks(split: Split, dependence: Dependence) -> bool:
    """Whether a given split parts most of the blocks that it could, as a random one does."""
    if dependence.blocks is None or dependence.is_time_ordered:
        return False
    train, test = dependence.blocks[split.train], dependence.blocks[split.test]
    is_parted = np.isin(test, train)
    return 2 * is_parted.sum() > np.sum(is_parted | pd.Series(test).duplicated(keep=False))


def _score(
    data: Dataset,
    config: Config,
    splits: list[Split],
    dependence: Dependence,
    seeds: int,
    runtime: Runtime,
) -> Scored:
    """One failed fit fails the method, since the rest would be scored on other, easier rows."""
    configs = [config.replace(seed=config.seed + i) for i in range(seeds)]
    fits = [fit for each in configs for fit in fits_within(each, data, splits, dependence)]
    started = time.perf_counter()
    models = fit_all(data, fits, runtime, lambda c, split: f"Split {split.stream}, seed {c.seed}")
    train_seconds = (time.perf_counter() - started) / len(fits)

    parts, seconds = [], []
    for model, split in zip(models, splits * seeds, strict=True):
        split = split.replace(dependence=dependence)
        parts.append(evidence_for(model.predictor, model.calibration, data, split))
        started = time.perf_counter()
        p = model.predict_rows(data, split.test)
        _ = p.probs if data.schema.classes else (p.mean, p.std)
        seconds.append(time.perf_counter() - started)
    evidence = type(parts[0]).concatenate(parts)
    if not np.isfinite(evidence.joint_log_prob).all():
        raise FitError("It gave a held-out row a log density that is not finite.")

    chains = [
        convergence_of(model.predictor, data) for model in models if config.method.kind == "chains"
    ]
    broken = [each.summary for each in chains if np.any(each.stuck)]
    distinct = list(dict.fromkeys(note for model in models for note in model.notes))
    notes = [f"In one fit or more: {note}" for note in distinct[:MOST_NOTES]]
    if more := len(distinct[MOST_NOTES:]):
        notes.append(f"The fits have {more:,} more note(s), in each model's `notes`.")
    if doubts := [each.summary for each in chains if each.status != "pass"]:
        notes.append(f"Convergence is in doubt in {len(doubts)} of {len(chains)} fits. {doubts[0]}")
    order = np.argsort(np.concatenate([part.lines for part in parts]), kind="stable")
    made_by = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]
    first = np.flatnonzero(_is_first(evidence, made_by))  # No row may count twice.
    verdict = judge(evidence.take(first), broken[:1], own_fit=False)
    return Scored(models, evidence, made_by, verdict, train_seconds, np.array(seconds), notes)


def _is_first(evidence: Evidence, model: np.ndarray) -> np.ndarray:
    """(predictions,) True for those of the first model that predicted each row."""
    _, first, row = np.unique(evidence.lines, return_index=True, return_inverse=True)
    return model == model[first][row]


def _table_rows(scored: dict[str, Scored], repeats: "Repeats") -> Iterator[dict[str, Any]]:
    best = next(iter(scored.values()))
    # Any method might have come first, so the risk is shared among all pairs.
    risk = FALSE_ALARMS / max(2 * math.comb(len(scored), 2), 1)
    for name, each in scored.items():
        gap = best.evidence.joint_log_prob - each.evidence.joint_log_prob
        is_worse, seconds = repeats.is_above_zero(gap, risk), pd.Series(each.predict_seconds)
        whole = repeats.estimate("gap", gap) | {
            "standing": BEST if each is best else WORSE if is_worse else TIED,
            "verdict": each.verdict.status,
            "train_seconds": each.train_seconds,
            "predict_seconds": seconds.mean(),
            "predict_seconds_se": seconds.sem(),
        }
        for t, target in enumerate(each.evidence.names):
            row: dict[str, Any] = {"method": name, "target": target}
            of_best = repeats.terms_of(best.evidence, t)
            for score, terms in repeats.terms_of(each.evidence, t).items():
                row |= repeats.estimate(score, terms)
                row |= repeats.estimate(f"{score}_difference", terms - of_best[score])
            yield row | whole


class Repeats(NamedTuple):
    """Where each prediction comes from. Only points are independent data."""

    point: np.ndarray  # (predictions,) its row, or its group of rows, counted from 0
    seed: np.ndarray  # (predictions,) counted from 0

    def pointwise(self, terms: np.ndarray) -> np.ndarray:
        return scores.by_unit(terms, self.point)

    def terms_of(self, evidence: Evidence, target: int) -> scores.Terms:
        """Each seed is scored alone: pooled, their errors of calibration would partly cancel."""
        rows = [np.flatnonzero(self.seed == seed) for seed in np.unique(self.seed)]
        each = [_terms_of(evidence.take(own), target) for own in rows]
        order = np.argsort(np.concatenate(rows))
        return {name: np.concatenate([terms[name] for terms in each])[order] for name in each[0]}

    def estimate(self, name: str, terms: np.ndarray) -> dict[str, float]:
        """The mean, with an error that adds the scatter of the seeds to that of the points."""
        variance = sum(part for part, _ in self._variances(terms))
        return {name: float(terms.mean()), f"{name}_se": math.sqrt(variance)}

    def is_above_zero(self, terms: np.ndarray, risk: float) -> bool:
        """A one-sided t test, with Welch's degrees of freedom: two seeds say little of seeds."""
        parts, freedoms = np.transpose(self._variances(terms))
        if not parts.sum() > 0:
            return False
        freedom = parts.sum() ** 2 / (parts**2 / freedoms).sum()
        return special.stdtr(freedom, -terms.mean() / math.sqrt(parts.sum())) < risk

    def _variances(self, terms: np.ndarray) -> list[tuple[float, int]]:
        """Of the mean, over points and over seeds if there are several; with degrees of freedom."""
        seeds = np.bincount(self.seed, terms) / np.bincount(self.seed)
        samples = [self.pointwise(terms), *([seeds] if len(seeds) > 1 else [])]
        return [(pd.Series(each).var(skipna=False) / len(each), len(each) - 1) for each in samples]


def _terms_of(e: Any, target: int) -> scores.Terms:
    """Of some evidence. Coverage and its extent are NaN if too few rows calibrated for them."""
    unknown = np.full(len(e), np.nan)
    if isinstance(e, ClassEvidence):
        terms = scores.class_terms(e.y, e.probs, e.joint_log_prob)
        terms |= {"coverage": unknown, "size": unknown}
        if COVERAGE in e.sets:
            terms |= scores.set_terms(e.sets[COVERAGE], e.y)
    else:
        squared = (e.y - e.mean)[:, target] ** 2
        rmse = np.sqrt(squared.mean())
        terms = {
            "nll": -e.log_prob[:, target],
            "rmse": (rmse + squared / rmse) / 2,  # to first order in each row
            "crps": e.crps[:, target],
            "calibration_error": scores.coverage_gaps(e.pit[:, target]),
            "coverage": unknown,
            "width": unknown,
        }
        if COVERAGE in e.lower:
            columns = (array[:, target] for array in (e.lower[COVERAGE], e.upper[COVERAGE], e.y))
            terms |= scores.interval_terms(*columns)
    return {name: values.astype(float) for name, values in terms.items()}
