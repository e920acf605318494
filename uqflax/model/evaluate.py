"""The last step of a fit: predict held-out rows, score the predictions, and judge them."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.conformal.thresholds import rows_needed, shortfall
from uqflax.data import preprocessing
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs
from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.splits import NO_ROWS, Split, Splits
from uqflax.diagnostics.combinations import weights_for
from uqflax.diagnostics.evaluation import Evaluation, score_evidence
from uqflax.diagnostics.evidence import (
    ClassEvidence,
    Columns,
    Evidence,
    RegressionEvidence,
    z_scores,
)
from uqflax.diagnostics.independence import find_independent_rows
from uqflax.diagnostics.terms import terms_of
from uqflax.diagnostics.verdict import Verdict, judge
from uqflax.errors import warn
from uqflax.likelihoods.censored import Censored
from uqflax.model.calibrate import Calibration, Conformal, Fold, most_positions, recalibrate_on
from uqflax.model.noise import repeats_among, z_of_parts
from uqflax.model.posterior_checks import PosteriorChecks
from uqflax.model.predictor import Flags, Predictor
from uqflax.model.remedies import accepts
from uqflax.model.train import check_targets
from uqflax.predictive import ClassPredictive
from uqflax.scores import Terms, diversity, joint_nll_terms, member_terms, uncertainty
from uqflax.tables.names import listing, match

LEVELS = (0.68, 0.9, 0.95, 0.99)  # of the conformal intervals and sets that are always scored
COVERAGE = 0.9
MOST_POSITIONS = 1_000_000  # that are scored. Of more, a random sample is.
UNDIVIDED = "not told from the mean's error; that takes --noiseless, or repeats and 2 members"


class Overlap(NamedTuple):
    """Rows that are given as new, but that the fit has used."""

    repeats: int
    rows: int
    by_chance: float  # the share of the training rows that repeat each other

    @property
    def is_most(self) -> bool:
        """With few distinct values, new rows repeat old ones as often as those do each other."""
        return bool(self.repeats / self.rows - self.by_chance > 0.5)


class Predicted(NamedTuple):
    """Some rows of a data set, after one pass of the network."""

    x: Inputs
    places: np.ndarray | None  # this and `y` come from `Dataset.sample_positions`
    y: np.ndarray
    p: Any
    flags: Flags


def evaluate(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    split: Split,
    posterior: PosteriorChecks | None = None,
    coverage: float = COVERAGE,
    overlap: Overlap | None = None,
    evidence: Evidence | None = None,
    all_terms: bool = False,
) -> Evaluation:
    """On `split.test`; if that is empty, on each of `split.folds` as predicted without it.

    `posterior` holds the checks of the draws, and a broken chain fails the verdict. The `evidence`
    of `split.test` may be given, so that they are not predicted again. `all_terms` asks for the
    evidence of `score_rows`.
    """
    if all_terms and len(split.test):
        evidence, _ = score_rows(predictor, calibration, data, split, coverage)
    elif evidence is None and len(split.test):
        evidence = evidence_for(predictor, calibration, data, split, coverage)
    elif evidence is None and split.folds:
        evidence = _out_of_fold_evidence(predictor, calibration, data, split)

    posterior = posterior or PosteriorChecks()
    chains = posterior.convergence or {}
    broken = [chains["summary"]] if chains.get("is_broken") else []
    if evidence is None:
        scores: dict[str, Any] = {"rows": 0}
        sentence = "No rows were held out to check it on. Evaluate it on new rows."
        status: Any = "fail" if broken else "too little data"
        verdict = Verdict(status, (*broken, sentence)[0], 0, (), ())
    else:
        scores, verdict = _score_and_judge(
            predictor, calibration, evidence, coverage, broken, overlap
        )
        if data.schema.positions:
            rows = split.test if len(split.test) else split.train
            unmasked = np.count_nonzero(~np.isnan(data.y[rows, ..., 0]))
            scores |= {"unmasked_positions": int(unmasked), "masks": list(data.schema.masks)}
        if data.soft_labels is not None:
            scores["labels_drawn"] = True
    return Evaluation(
        verdict=verdict,
        scores=scores,
        evidence=evidence,
        **posterior._asdict(),
        **describe_fit(predictor, calibration),
    )


def evaluate_new_rows(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    posterior: PosteriorChecks | None = None,
    coverage: float = COVERAGE,
    evidence: Evidence | None = None,
) -> Evaluation:
    """`evaluate` on all rows of further data, with a warning for any that the fit has seen."""
    overlap = check_new_rows(predictor, data, calibration.folds)
    split = split_of_new_rows(predictor.config.splits, data)
    return evaluate(predictor, calibration, data, split, posterior, coverage, overlap, evidence)


def split_of_new_rows(splits: Splits, data: Dataset) -> Split:
    """All rows test. What a fit was told of groups applies only if these rows have that column."""
    column = match(splits.groups, data.table.names) if isinstance(splits.groups, str) else None
    dependence = Splits(groups=column, independent=splits.independent).dependence(data)
    return Split(NO_ROWS, NO_ROWS, data.usable, splits, dependence)


def check_new_rows(predictor: Predictor, data: Dataset, folds: Sequence[Fold] = ()) -> Overlap:
    """Warn of what is odd about these rows, and count those that trained or are in the folds."""
    check_targets(predictor.recipe.likelihood, predictor.logged, data)
    scaling, notes = predictor.config.scaling, [*data.notes, *predictor.scale_notes(data.x)]
    if scaling.treats_outliers:
        notes += preprocessing.new_outlier_notes(data, predictor.x_scaler)
    if scaling.robust:
        notes += preprocessing.target_outlier_notes(data, predictor.on_log_scale)
    trained = predictor.row_hashes[predictor.split.train]
    seen = np.concatenate([trained, *(fold.hashes for fold in folds)])
    repeats, rows = int(np.isin(data.row_hashes[data.usable], seen).sum()), len(data.usable)
    if repeats:
        did = "trained or calibrated" if folds else "trained"
        notes.append(f"{repeats:,} of the {rows:,} rows also {did} this model, which flatters it.")
    warn(notes, stacklevel=4)
    by_chance = pd.Series(trained if len(trained) else predictor.row_hashes).duplicated(keep=False)
    return Overlap(repeats, rows, by_chance.mean())


def evidence_for(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    split: Split,
    coverage: float = COVERAGE,
) -> Evidence:
    """The rows of `split.test`, beside their calibrated predictions."""
    predicted = _predicted(predictor, calibration, data, split.test)
    return _test_evidence(predictor, calibration, data, split, predicted, coverage)


def score_rows(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    split: Split,
    coverage: float = COVERAGE,
) -> tuple[Evidence | None, Terms]:
    """`evidence_for`, and its `terms_of` with every score, from one pass of the network.

    Scores are (predictions, targets). The other terms, "row" and what `detection_terms` reads, are
    (predictions,). Data that have no targets give no evidence, and only the terms that need none.
    """
    _, places, y, p, flags = predicted = _predicted(predictor, calibration, data, split.test)
    row, spread = _row_of(places, data, split.test), diversity(p)
    terms = {
        "row": split.test[row],
        "uncertainty": uncertainty(p),
        "distance": flags.distance[row],
        "diversity": spread,
        "flagged": flags.is_extrapolating[row, None] * np.ones_like(spread),
    }
    if data.schema.classes:
        terms["information"] = p.mutual_information if p.draws > 1 else np.full(len(p), np.nan)
    if not data.schema.targets:
        return None, terms

    truth, raw = data.schema.truth(y), p.uncalibrated()
    terms |= member_terms(p, truth)
    terms["joint_nll"] = joint_nll_terms(p, truth)[:, None].repeat(y.shape[1], axis=1)
    terms["raw_nll"] = -raw.log_prob(truth).reshape(y.shape)
    if not data.schema.classes:
        terms["raw_mse"] = (y - raw.as_matrix(raw.mean)) ** 2
        terms["raw_crps"] = raw.as_matrix(raw.crps(y))
    evidence = _test_evidence(predictor, calibration, data, split, predicted, coverage)
    evidence = dataclasses.replace(evidence, terms=terms)
    return evidence, terms_of(evidence, coverage)


def describe_fit(predictor: Predictor, calibration: Calibration) -> dict[str, Any]:
    """The fields of an `Evaluation` that say what was fitted, whichever rows it is scored on."""
    config, split, history = (
        predictor.config,
        predictor.split,
        pd.DataFrame(predictor.draws.history),
    )
    temperature, cdf_map, note, joint, _, noise_basis = calibration.recalibration
    calibrates = f"{calibration.rows:,} to calibrate"
    if len(calibration.folds) > 1:
        calibrates = f"the same to calibrate by cross-fitting in {len(calibration.folds)} folds"
    tests = f", {len(split.test):,} to test" if len(split.test) else ""
    trains = f"{len(split.train):,} to train," if len(split.train) else "Trained elsewhere;"
    stack = predictor.draws.report if config.is_stack else None
    if held := stack and stack["held_back"]:
        trains = f"{len(split.train) - held:,} to train, {held:,} to weigh the candidates,"
    facts = config.in_words()
    if isinstance(likelihood := predictor.recipe.likelihood, Censored):
        facts["Support"] = _describe_support(likelihood, predictor)
    facts["Rows"] = f"{trains} {calibrates}{tests}"
    if positions := predictor.schema.positions:
        masks = " and ".join(predictor.schema.masks) or "nothing"
        used = sum(len(fold.y) for fold in calibration.folds)
        facts["Positions"] = f"{positions} in each row, masked by {masks}; {used:,} calibrate"
    if "kept" in history:
        kept = history.step[history.kept]
        span = " to ".join(f"{step:,}" for step in sorted({kept.min(), kept.max()}))
        most = max(part.config.training.steps or 0 for part in predictor.parts)
        facts["Trained"] = f"to step {span}, of at most {most:,}"
    if predictor.devices:
        facts["Devices"] = predictor.devices
    by_target = np.full(len(predictor.schema.targets), temperature)
    then = "" if cdf_map is None else ", then a map of the CDF"
    facts["Temperature"] = ", ".join(f"{value:.2f}" for value in by_target) + then
    if len(by_target) >= MANY_TARGETS:
        facts["Temperature"] = f"{np.median(by_target):.2f} for the median target{then}"
    if reduced := sorted({part.config.scaling.reduce or 0 for part in predictor.parts} - {0}):
        facts["Reduced"] = f"to {' or '.join(map(str, reduced))} principal components"
    if joint is not None:
        facts["Covariance"] = (
            f"of rank {joint.factor.shape[1]} and a diagonal, from held-out errors"
        )
    if not predictor.schema.classes:
        facts["Noise"] = noise_basis or UNDIVIDED
    return {
        "targets": predictor.schema.targets,
        "has_posterior": config.method.kind != "members",
        "history": history,
        "stack": stack,
        "facts": facts,
        "notes": (*predictor.notes, note) if note else predictor.notes,
    }


def _describe_support(likelihood: Censored, predictor: Predictor) -> str:
    """The candidates of a stack share their supports, but not their scales or objectives."""
    config, named = predictor.config, defaultdict(list)
    by_target = predictor.schema.targets, likelihood.supports, likelihood.logged
    for name, support, is_logged in zip(*by_target, strict=True):
        if not support.is_real_line:
            scale = ", on a log scale" if is_logged and not config.is_stack else ""
            named[f"{support}{scale}"].append(name)
    text = "; ".join(f"{listing(names, 3)}: {words}" for words, names in named.items())
    if config.is_stack:
        is_chosen = len({part.scaling.support for part in config.parts}) > 1
        return text + (" (assumed, since held-out rows score better so)" if is_chosen else "")
    is_replaced = likelihood.piled and likelihood.has_plain_objective
    return text + (" (trained on the NLL, since some rows have a mass)" if is_replaced else "")


def _predicted(
    predictor: Predictor, calibration: Calibration, data: Dataset, rows: np.ndarray
) -> Predicted:
    x = data.inputs_of(rows)
    places, y = data.sample_positions(rows, most_positions(predictor.schema, MOST_POSITIONS))
    p, flags = predictor.predict_and_flag(x, data.errors_of(rows))
    return Predicted(x, places, y, calibration.apply(p.take(places).kept()), flags)


def _row_of(places: np.ndarray | None, data: Dataset, rows: np.ndarray) -> np.ndarray:
    """(predictions,) which of these rows each is about."""
    return np.arange(len(rows)) if places is None else places // math.prod(data.schema.positions)


def _test_evidence(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    split: Split,
    predicted: Predicted,
    coverage: float,
) -> Evidence:
    rows, (x, places, _, p, _) = split.test, predicted
    conformal = calibration.conformal(x, data.errors_of(rows), p, places)
    levels = _levels(calibration.folds, coverage)
    evidence = _evidence(predictor, predicted, conformal, levels, data, split, rows)
    fitted_on = round(
        calibration.rows * len(evidence) / len(rows)
    )  # in positions, if there are any
    is_tempered = np.any(calibration.recalibration.temperature != 1)
    return dataclasses.replace(evidence, temperature_rows=fitted_on if is_tempered else None)


def _out_of_fold_evidence(
    predictor: Predictor, calibration: Calibration, data: Dataset, split: Split
) -> Evidence:
    """Every training row, as predicted without its fold and calibrated by the other folds alone."""
    folds, has_classes = calibration.folds, bool(data.schema.classes)
    flagged = [fold.predictor.predict_and_flag(fold.x, fold.errors) for fold in folds]
    predictions = [p.take(fold.places).kept() for fold, (p, _) in zip(folds, flagged, strict=True)]
    parts = []
    for k, (fold, p, rows) in enumerate(zip(folds, predictions, split.folds, strict=True)):
        others, of_others = folds[:k] + folds[k + 1 :], predictions[:k] + predictions[k + 1 :]
        recalibration = recalibrate_on(others, of_others, predictor.config)
        peers = others
        if has_classes:
            # Folds can differ vastly in confidence, so the overall threshold is this fold's alone.
            # A class's own threshold takes its rows from all folds, as the model's sets do.
            peers = fold, *(each._replace(is_extra=np.ones(len(each.y), bool)) for each in others)
        conformal = Conformal(peers, fold.x, [p] * len(peers))
        levels = _levels([fold] if has_classes else others)
        predicted = Predicted(fold.x, fold.places, fold.y, recalibration.apply(p), flagged[k][1])
        parts.append(_evidence(fold.predictor, predicted, conformal, levels, data, split, rows))
    return type(parts[0]).concatenate(parts)  # which keeps the levels that all folds have


def _levels(folds: Sequence[Fold], coverage: float = COVERAGE) -> list[float]:
    """Those that the rows of these folds can support."""
    rows = sum(fold.rows for fold in folds)
    return [level for level in sorted({*LEVELS, coverage}) if rows_needed(level) <= rows]


def _evidence(
    predictor: Predictor,
    predicted: Predicted,
    conformal: Conformal,
    levels: list[float],
    data: Dataset,
    split: Split,
    rows: np.ndarray,
) -> Evidence:
    """From the calibrated predictions for these rows of the data."""
    _, places, encoded, p, flags = predicted
    schema, y, uncalibrated = data.schema, data.schema.truth(encoded), p.uncalibrated()
    features = schema.frame(conformal.x) if schema.is_table else pd.DataFrame()
    labelled = [feature.name for feature in schema.features if feature.categories is not None]
    common = {
        "names": schema.targets,
        "lines": data.table.lines[rows],
        "joint_log_prob": p.joint_log_prob(y),
        "inputs": {name: features[name].to_numpy() for name in features if name not in labelled},
        "groups": {name: features[name].fillna("missing").to_numpy(str) for name in labelled},
        "distance": flags.distance,
        **split.dependence.evidence_fields(rows),
    }
    if places is not None:
        row = _row_of(places, data, rows)
        clusters = split.dependence.clusters(rows)
        units = rows[np.unique(clusters, return_index=True)[1]][clusters]  # unlike other folds'
        by_row = {"lines": common["lines"], "distance": common["distance"], "units": units}
        common |= {name: values[row] for name, values in by_row.items()}
        common |= {"times": None, "has_positions": True}
    if isinstance(p, ClassPredictive):
        return ClassEvidence(
            classes=p.classes,
            y=encoded[:, 0].astype(int),
            probs=p.probs,
            probs_before=uncalibrated.probs,
            mutual_information=p.mutual_information if p.draws > 1 else None,
            sets={level: conformal.sets(level) for level in levels},
            thin_classes={level: conformal.thin_classes(level) for level in levels},
            **common,
        )
    matrix, seed = p.as_matrix, (predictor.config.seed, int(rows[0]))
    bounds = {level: conformal.interval(level) for level in levels}
    pit, in_band = matrix(p.pit(y, seed)), None
    if p.targets >= MANY_TARGETS and COVERAGE in levels:
        lower, upper = conformal.interval(COVERAGE, joint=True)
        in_band = ((matrix(lower) <= y) & (y <= matrix(upper))).all(axis=1)
    return RegressionEvidence(
        in_band=in_band,
        combined=_combined(p, matrix(y), pit, conformal.x, data) if places is None else {},
        y=matrix(y),
        mean=matrix(p.mean),
        median=None if p.logged is None else matrix(p.quantile(0.5)),
        std=matrix(p.std),
        aleatoric_std=matrix(p.aleatoric_std),
        epistemic_std=matrix(p.epistemic_std) if p.has_epistemic else None,
        pit=pit,
        pit_before=matrix(uncalibrated.pit(y, seed)),
        log_prob=matrix(p.log_prob(y)),
        has_temperature=p.has_temperature,
        crps=matrix(p.crps(y)),
        lower={level: matrix(lower) for level, (lower, _) in bounds.items()},
        upper={level: matrix(upper) for level, (_, upper) in bounds.items()},
        **common,
    )


def _combined(p: Any, y: np.ndarray, pit: np.ndarray, x: Inputs, data: Dataset) -> Columns:
    """For the checks of whatever calibration has claimed about the targets, and about the noise."""
    found = {}
    if p.joint is not None and (varies := data.varies).sum() > 1:
        # In sds, so that the targets' units do not matter.
        z, std, (factor, own, _) = z_scores(pit), p.std, p.joint
        known = np.square(p.measurement_std / std) if p.errors is not None else np.zeros_like(z[:1])
        for name, weights in weights_for(varies).items():
            shared = [np.square(np.sqrt(1 - known) * w @ factor).sum(axis=1) for w in weights.T]
            variance = np.transpose(shared) + ((1 - known) * own**2 + known) @ weights**2
            found[name] = z @ weights / np.sqrt(variance)
    if p.noise_weight is not None:
        found["noise"], found["epistemic"] = z_of_parts(p, y, repeats_among(x, y))
    return found


def _score_and_judge(
    predictor: Predictor,
    calibration: Calibration,
    evidence: Evidence,
    coverage: float,
    broken: Sequence[str],
    overlap: Overlap | None,
) -> tuple[dict[str, Any], Verdict]:
    independent, splits = find_independent_rows(evidence), predictor.config.splits
    unscored = {level: _why_unscored(calibration.rows, level) for level in {*LEVELS, coverage}}
    scores = score_evidence(evidence, coverage, unscored, independent.units)
    if overlap:
        scores["rows_seen_in_fit"] = overlap.repeats
    if overlap and overlap.is_most and not broken:
        sentence = "Most of these rows trained or calibrated the model. Evaluate it on new rows."
        return scores, Verdict("too little data", sentence, scores["rows"], (), ())
    return scores, judge(
        evidence,
        broken,
        accepts=lambda setting: all(accepts(part, setting) for part in predictor.parts),
        is_later=splits.time_ordered and not splits.folds and overlap is None,
        independent=independent,
    )


def _why_unscored(calibration_rows: int, level: float) -> str:
    if calibration_rows < (needed := rows_needed(level)):
        return shortfall(calibration_rows, level)
    return (
        f"The model can give {100 * level:g}% coverage, but scoring that out of fold needs "
        f"{needed} rows to rank each row among."
    )
