"""Scores of predictions against true values, in the target's units.

Each is a mean over rows, or a function of such means. `<name>_se` is its standard error.
`units` are (rows,) labels, equal for rows that depend on each other, such as repeats of one
setting. Standard errors then count units and not rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.axes import aligned
from uqflax.errors import InputError
from uqflax.tables.containers import (
    as_array,
    as_floats,
    column_names,
    require_same_rows,
    row_labels,
)

if TYPE_CHECKING:  # The diagnostics import this file, and must not import JAX.
    from uqflax.predictive import ClassPredictive, Predictive, RegressionPredictive

CALIBRATION_LEVELS = np.arange(1, 100) / 100
ECE_BINS = 15
RECALL = 0.95  # of unfamiliar rows, at which false positives are counted
JOINT_ROWS, JOINT_SHUFFLES = 10, 10  # the rows in a batch, and how many batches each row is in

Scores = dict[str, float]
Terms = dict[str, np.ndarray]  # for each score, (rows,) values whose mean it is


def regression_scores(p: "RegressionPredictive", y: Any, units: Any = None) -> list[Scores]:
    """RMSE, NLL, CRPS and the rest, as one dict for each target."""
    p.require_flat()
    require_same_rows(predictions=p.index, y=y, units=row_labels(units))
    y = p.as_matrix(y)
    if not np.isfinite(y).all():
        raise InputError("A value of y is missing or infinite. Leave its row out of the scores.")
    arrays = y, p.mean, p.std, p.log_prob(y), p.crps(y), p.pit(y)
    by_target = zip(*(array.reshape(y.shape).T for array in arrays), strict=True)
    return [of_numbers(*columns, units=units) for columns in by_target]


def class_scores(p: "ClassPredictive", y: Any, units: Any = None) -> Scores:
    """Accuracy, NLL, the Brier score summed over classes, and top-label ECE in 15 even bins."""
    require_same_rows(predictions=p.index, y=y, units=row_labels(units))
    return of_classes(p.indices(y), p.probs, p.log_prob(y), units)


def member_scores(p: "Predictive", y: Any, units: Any = None) -> list[Scores]:
    """The scores of one draw on average, before calibration, as one dict for each target.

    `diversity` is the share of pairs of draws that predict different classes, or the sd of the
    draws' means. It is NaN for a single draw.
    """
    terms = member_terms(p, y) | {"diversity": diversity(p)}
    return [
        estimates(with_roots({name: values[:, t] for name, values in terms.items()}), units)
        for t in range(terms["diversity"].shape[1])
    ]


def joint_nll(p: Any, y: Any = None, rows: int = JOINT_ROWS, units: Any = None) -> Scores:
    """The NLL of random batches of `rows` rows together, for each row (Osband et al. 2022).

    A batch's probability is the mixture over draws of the product over its rows. `p` is a
    `Predictive`; or, without `y`, each draw's (draws, rows) log probabilities of the truth.
    """
    return estimates({"joint_nll": joint_nll_terms(p, y, rows)}, units)


def risk_coverage(p: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) shares of the rows that are kept, most certain first, and the mean loss of those.

    Classes go by their top probability, and lose 1 for a mistake. One number goes by its sd, and
    loses its squared error. `p` and `y` may also be any (rows,) uncertainties and losses. Rows that
    tie share their losses.
    """
    doubt, loss = _doubt_and_loss(p, y)
    kept = np.arange(1, len(loss) + 1)
    return kept / len(loss), _shared_by_ties(loss, doubt)[np.argsort(doubt)].cumsum() / kept


def aurc(p: Any, y: Any, units: Any = None) -> Scores:
    """The area under `risk_coverage`: its mean risk (Geifman, Uziel and El-Yaniv 2019)."""
    return estimates({"aurc": aurc_terms(p, y)}, units)


def ood_scores(
    familiar: Any, unfamiliar: Any, units: Any = None, unfamiliar_units: Any = None
) -> Scores:
    """How well uncertainty tells unfamiliar rows, which are the positives, from familiar ones.

    Each side is a `Predictive`, whose `uncertainty` is taken, or (rows,) values that are higher
    for stranger rows. `auroc` counts a tie as half, and `aupr` is the average precision. `fpr95`
    is the share of familiar rows that reach the highest threshold that 95% of unfamiliar rows do.
    """
    return two_sided(ood_terms(familiar, unfamiliar), units, unfamiliar_units)


def uncertainty(p: Any) -> np.ndarray:
    """(rows,) what unfamiliar rows are told by.

    For classes it is the entropy. For numbers it is the epistemic sd over all standardised targets,
    or with a single draw the geometric mean of the targets' learned sds.
    """
    p.require_flat()
    if _has_classes(p):
        return p.entropy
    if p.draws > 1:
        return np.sqrt(p.epistemic_variance())
    return np.exp(np.log(p.as_matrix(p.aleatoric_std)).mean(axis=1))


def of_numbers(*columns: np.ndarray, units: Any = None) -> Scores:
    """From (rows,) y, mean, sd, log density, CRPS and PIT. R² is NaN where `y` does not vary."""
    given = dict(zip(("y", "mean", "std", "log_prob", "crps", "pit"), columns, strict=True))
    require_same_rows(**given, units=row_labels(units))
    y, mean, std, log_prob, crps, pit = aligned(**given)
    estimate = partial(_estimate, units=_numbered(units, len(y)))
    with np.errstate(divide="ignore", invalid="ignore"):
        squared, z = (y - mean) ** 2, (y - mean) / std
        rmse, variance = np.sqrt(squared.mean()), y.var() if np.ptp(y) > 0 else np.nan
        z_std = z.std(ddof=1) if len(z) > 1 else np.nan
        unexplained = (squared - rmse**2 * (y - y.mean()) ** 2 / variance) / variance
        return {
            **estimate("rmse", squared / (2 * rmse), rmse),
            **estimate("mae", np.abs(y - mean)),
            **estimate("r2", unexplained, 1 - rmse**2 / variance),
            **estimate("nll", -log_prob),
            **estimate("crps", crps),
            **estimate("calibration_error", coverage_gaps(pit)),
            **estimate("z_mean", z),
            **estimate("z_std", (z - z.mean()) ** 2 / (2 * z_std), z_std),
            **estimate("sigma_mean", std),
            "sigma_min": float(std.min()),
            "sigma_max": float(std.max()),
        }


def of_classes(
    indices: np.ndarray, probs: np.ndarray, log_prob: np.ndarray, units: Any = None
) -> Scores:
    """From (rows,) true class indices, (rows, classes) probabilities, and the truth's log one."""
    require_same_rows(indices=indices, probs=probs, log_prob=log_prob, units=row_labels(units))
    terms = class_terms(*_by_class(indices, probs, "probs"), as_floats(log_prob, "log_prob"))
    return estimates(terms, units)


def calibration_error(pit: np.ndarray) -> float:
    """The mean gap between the stated and the true coverage of central intervals, 1% to 99%."""
    return float(coverage_gaps(pit).mean())


def expected_calibration_error(probs: Any, happened: Any, bins: int = ECE_BINS) -> float:
    """The gap between (rows,) probabilities and how often their events happened, by bin."""
    return float(bin_gaps(probs, happened, bins).mean())


def interval_scores(
    lower: np.ndarray, upper: np.ndarray, y: np.ndarray, units: Any = None
) -> Scores:
    """Coverage and width, from (rows,) arrays. Crossed or NaN bounds miss, and have width 0."""
    require_same_rows(lower=lower, upper=upper, y=y, units=row_labels(units))
    lower, upper, y = aligned(lower=lower, upper=upper, y=y)
    _require_present(y=y)
    if not lower.shape == upper.shape == y.shape:
        raise InputError(f"y has shape {y.shape}, but the bounds {lower.shape} and {upper.shape}.")
    return estimates(interval_terms(lower, upper, y), units)


def set_scores(sets: np.ndarray, indices: np.ndarray, units: Any = None) -> Scores:
    """Coverage and size, from (rows, classes) sets and (rows,) true class indices."""
    require_same_rows(sets=sets, indices=indices, units=row_labels(units))
    indices, sets = _by_class(indices, sets, "sets")
    return estimates(set_terms(sets.astype(bool, copy=False), indices), units)


def worst_class(
    sets: np.ndarray, indices: np.ndarray, classes: Sequence, units: Any = None
) -> dict[str, Any]:
    """The class that the sets cover least, with its coverage and rows. Of equals, the largest."""
    require_same_rows(sets=sets, indices=indices, units=row_labels(units))
    indices, sets = _by_class(indices, sets, "sets")
    covered, rows = set_terms(sets, indices)["coverage"], np.bincount(indices)
    with np.errstate(invalid="ignore"):  # A class with no rows is NaN, which sorts last.
        worst = np.lexsort((-rows, np.bincount(indices, covered) / rows))[0]
    is_worst = indices == worst
    units = None if units is None else as_array(units, "units")[is_worst]
    found = estimates({"worst_class_coverage": covered[is_worst]}, units)
    return {"worst_class": classes[worst], **found, "worst_class_rows": int(rows[worst])}


def class_terms(indices: np.ndarray, probs: np.ndarray, log_prob: np.ndarray) -> Terms:
    """Each row's term in `of_classes`."""
    is_right = probs.argmax(axis=-1) == indices
    is_true = indices[:, None] == np.arange(probs.shape[1])
    return {
        "nll": -log_prob,
        "accuracy": is_right,
        "brier": ((probs - is_true) ** 2).sum(axis=-1),
        "ece": bin_gaps(probs.max(axis=-1), is_right, ECE_BINS),
    }


def interval_terms(lower: np.ndarray, upper: np.ndarray, y: np.ndarray) -> Terms:
    """Each row's term in `interval_scores`."""
    return {"coverage": (lower <= y) & (y <= upper), "width": np.fmax(upper - lower, 0)}


def set_terms(sets: np.ndarray, indices: np.ndarray) -> Terms:
    """Each row's term in `set_scores`."""
    return {"coverage": sets[np.arange(len(sets)), indices], "size": sets.sum(axis=-1)}


def member_terms(p: "Predictive", y: Any) -> Terms:
    """Each row's (rows, targets) term in `member_scores`, with `member_mse` for the RMSE."""
    p.require_flat()
    require_same_rows(predictions=p.index, y=y)
    _require_present(y=(y := p.as_matrix(y)))
    by_name = p.uncalibrated().evaluate("member_scores", y)
    return {f"member_{name}": values for name, values in by_name.items()}


def diversity(p: "Predictive") -> np.ndarray:
    """Each row's (rows, targets) term in the `diversity` of `member_scores`."""
    values = p.uncalibrated().evaluate("diversity")
    return values if p.draws > 1 else np.full_like(values, np.nan)


def with_roots(terms: Terms) -> Terms:
    """These terms, with those of an RMSE, to first order in each row, in place of each MSE's."""

    def root(squared: np.ndarray) -> np.ndarray:
        rmse = np.sqrt(squared.mean())
        return (rmse + squared / rmse) / 2 if rmse else squared

    return {
        name.replace("mse", "rmse"): root(values) if name.endswith("mse") else values
        for name, values in terms.items()
    }


def joint_nll_terms(p: Any, y: Any = None, rows: int = JOINT_ROWS) -> np.ndarray:
    """Each row's term in `joint_nll`: its NLL given the rest of its batches, up to a constant."""
    log_probs, log_weights = _by_draw(p, y)
    if not (isinstance(rows, int | np.integer) and rows >= 1):
        raise InputError(f"rows must be a whole number of 1 or more, not {rows!r}.")
    count, rng = log_probs.shape[1], np.random.default_rng(0)
    rows, alone = min(rows, count), special.logsumexp(log_probs + log_weights, axis=0)
    if not np.isfinite(alone).all():
        return -alone
    gain, given_rest = 0.0, np.zeros(count)
    for _ in range(JOINT_SHUFFLES):
        order = rng.permutation(count)
        batches = np.resize(order, (-(-count // rows), rows))  # The first rows fill the last.
        ratios = (log_probs - alone)[:, batches]
        # Sums from each end, since a draw's -inf could not be taken out of a total again.
        padded = np.pad(ratios, [(0, 0), (0, 0), (1, 1)])
        before, after = padded.cumsum(axis=-1), padded[..., ::-1].cumsum(axis=-1)[..., ::-1]
        whole = special.logsumexp(before[..., -1] + log_weights, axis=0)
        if not np.isfinite(whole).all():
            return np.full(count, np.inf)
        rest = special.logsumexp(before[..., :-2] + after[..., 2:] + log_weights[..., None], axis=0)
        gain += whole.mean() / rows / JOINT_SHUFFLES
        given_rest[order] += (whole[:, None] - rest).ravel()[:count] / JOINT_SHUFFLES
    return -alone - _with_mean(given_rest, gain)


def aurc_terms(p: Any, y: Any) -> np.ndarray:
    """Each row's term in `aurc`: its own loss, less that of the rows that it pushes back."""
    doubt, loss = _doubt_and_loss(p, y)
    order, inverse_ranks = np.argsort(doubt), 1 / np.arange(1, len(loss) + 1)

    def from_here_on(values: np.ndarray) -> np.ndarray:
        sums = np.empty(len(order))
        sums[order] = (values * inverse_ranks)[::-1].cumsum()[::-1]
        return _shared_by_ties(sums, doubt)

    own = loss * from_here_on(np.ones(len(loss)))
    return _with_mean(own - from_here_on(_shared_by_ties(loss, doubt)[order]), own.mean())


def ood_terms(familiar: Any, unfamiliar: Any) -> tuple[Terms, Terms]:
    """Each side's terms in `ood_scores`. Either side's mean is the score, and their variances add.

    Those of `auroc` are the placements of DeLong, DeLong and Clarke-Pearson (1988).
    """
    usual, odd = _uncertainties(familiar, "familiar"), _uncertainties(unfamiliar, "unfamiliar")
    usual_in_order, odd_in_order = np.sort(usual), np.sort(odd)

    def reaching(in_order: np.ndarray, thresholds: Any) -> np.ndarray:
        return len(in_order) - in_order.searchsorted(thresholds)

    def below(in_order: np.ndarray, values: np.ndarray) -> np.ndarray:
        ends = in_order.searchsorted(values) + in_order.searchsorted(values, "right")
        return ends / (2 * len(in_order))

    # A row moves the precision at each threshold that it reaches.
    true, false = reaching(odd_in_order, odd_in_order), reaching(usual_in_order, odd_in_order)
    up, down = (np.append(0, (each / (true + false) ** 2).cumsum()) for each in (false, true))
    precision = true / (true + false)
    raises = precision[odd_in_order.searchsorted(odd)] + up[odd_in_order.searchsorted(odd, "right")]
    lowers = down[odd_in_order.searchsorted(usual, "right")] * len(usual) / len(odd)

    # The unfamiliar rows move the threshold, along the slope of the ROC curve (Woodruff 1952).
    last = len(odd) - int(np.ceil(round(RECALL * len(odd), 6)))
    is_false = usual >= odd_in_order[last]
    reach = int(np.ceil(2 * np.sqrt(len(odd) * RECALL * (1 - RECALL))))
    ends = np.clip([last - reach, last + reach], 0, len(odd) - 1)
    slope = np.ptp(false[ends]) / len(usual) * len(odd) / max(np.ptp(ends), 1)
    is_lowest = _shared_by_ties(odd.argsort().argsort() <= last, odd)
    return {
        "auroc": 1 - below(odd_in_order, usual),
        "aupr": _with_mean(-lowers, precision.mean()),
        "fpr95": is_false.astype(float),
    }, {
        "auroc": below(usual_in_order, odd),
        "aupr": _with_mean(raises, precision.mean()),
        "fpr95": _with_mean(slope * is_lowest, is_false.mean()),
    }


def estimates(terms: Terms, units: Any = None) -> Scores:
    """The mean of each score's terms, and its standard error."""
    units = _numbered(units, len(next(iter(terms.values()))))
    pairs = (_estimate(name, values, units=units) for name, values in terms.items())
    return {key: value for pair in pairs for key, value in pair.items()}


def two_sided(sides: tuple[Terms, Terms], *units: Any) -> Scores:
    """`estimates` from `ood_terms`, given the `units` of each side."""
    familiar = sides[0] | {"fpr95": sides[0]["fpr95"] > 0}  # a share, which is never certain
    first, second = map(estimates, (familiar, sides[1]), units)
    return first | {n: float(np.hypot(first[n], second[n])) for n in first if n.endswith("_se")}


def by_unit(terms: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(units,) values with the mean of the terms, whose plain standard error is the clustered one.

    `units` count from 0, with no gaps. Where they are equally large, each is its own terms' mean.
    """
    totals = np.bincount(units, terms - terms.mean())
    return terms.mean() + totals * len(totals) / len(terms)


def _with_mean(values: np.ndarray, mean: float) -> np.ndarray:
    return values - values.mean() + mean


def _shared_by_ties(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each value replaced by the mean of those that have the same key."""
    tie = pd.factorize(keys)[0]
    return (np.bincount(tie, values) / np.bincount(tie))[tie]


def _is_predictive(p: Any) -> bool:
    return hasattr(p, "require_flat")


def _has_classes(p: "Predictive") -> bool:
    return hasattr(p, "classes")


def _one_a_row(values: Any, name: str) -> np.ndarray:
    values = as_floats(values, name)
    if values.ndim != 1 or not len(values):
        raise InputError(f"{name} has shape {values.shape}. Give one value for each row.")
    _require_present(**{name: values})
    return values


def _uncertainties(p: Any, name: str) -> np.ndarray:
    return _one_a_row(uncertainty(p) if _is_predictive(p) else p, name)


def _doubt_and_loss(p: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    if not _is_predictive(p):
        require_same_rows(uncertainty=p, loss=y)
        doubt, loss = _one_a_row(p, "uncertainty"), _one_a_row(y, "loss")
        if len(doubt) != len(loss):
            raise InputError(f"There are {len(doubt):,} uncertainties, but {len(loss):,} losses.")
        return doubt, loss
    p.require_flat()
    if _has_classes(p):
        return -p.probs.max(axis=1), (p.probs.argmax(axis=1) != p.indices(y)).astype(float)
    if p.targets > 1:
        raise InputError("Each target has its own risk. Pass one's sds and its squared errors.")
    return p.std.ravel(), _one_a_row(p.as_matrix(y).ravel() - p.mean.ravel(), "y") ** 2


def _by_draw(p: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """(draws, rows) log probabilities of the truth, and the draws' (draws, 1) log weights."""
    if not _is_predictive(p):
        log_probs = as_floats(p, "p")
        if y is not None or log_probs.ndim != 2 or not log_probs.size:
            raise InputError("Give a Predictive and y, or (draws, rows) log probabilities alone.")
        _require_present(p=log_probs)
        return log_probs, np.full((len(log_probs), 1), -np.log(len(log_probs)))
    p.require_flat()
    _require_present(y=p.as_matrix(y))
    if np.ptp(weights := p.draw_weights, axis=1).any():
        raise InputError("A joint prediction needs the same draws for every row.")
    return p.draw_log_probs(y), np.log(weights[:, :1])


def _by_class(indices: Any, table: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) class indices, and the (rows, classes) array that they point into."""
    if column_names(table, name):
        raise InputError(f"Class indices cannot be matched to the names of {name}. Pass an array.")
    indices, table = as_array(indices, "indices"), as_array(table, name)
    _require_present(indices=indices, **{name: table})
    return indices.astype(int, copy=False), table


def _require_present(**arrays: np.ndarray) -> None:
    for name, values in arrays.items():
        if pd.isna(values).any():
            raise InputError(f"A value of {name} is missing. Leave its row out of the scores.")


def _numbered(units: Any, rows: int) -> np.ndarray | None:
    if units is None:
        return None
    if (
        np.shape(units) != (rows,)
        or (numbers := pd.factorize(as_array(units, "units"))[0]).min() < 0
    ):
        raise InputError(f"units must hold a label for each of {rows:,} rows.")
    return numbers


def _estimate(
    name: str, terms: np.ndarray, value: float | None = None, *, units: np.ndarray | None
) -> Scores:
    """The mean of (rows,) terms; or a value whose first-order dependence on each row they are."""
    with np.errstate(invalid="ignore"):
        sample = terms if units is None else by_unit(terms, units)
        error = sample.std(ddof=1) / len(sample) ** 0.5 if len(sample) > 1 else np.nan
    if terms.dtype == bool and error == 0:
        # A share of 0 or 1 is not certain. This is the reach of Wilson's interval at one sd.
        error = 1 / (len(sample) + 1)
    return {name: float(terms.mean() if value is None else value), f"{name}_se": float(error)}


def coverage_gaps(pit: np.ndarray) -> np.ndarray:
    """(rows,) terms whose mean is the calibration error."""
    pit = as_floats(pit, "pit")
    first_covering = CALIBRATION_LEVELS.searchsorted(np.abs(2 * pit - 1))
    covered = np.bincount(first_covering, minlength=len(CALIBRATION_LEVELS) + 1).cumsum()[:-1]
    sign = np.sign(covered / len(pit) - CALIBRATION_LEVELS)
    from_level = np.append(sign[::-1].cumsum()[::-1], 0)
    gaps = (from_level[first_covering] - sign @ CALIBRATION_LEVELS) / len(CALIBRATION_LEVELS)
    return np.where(np.isnan(pit), np.nan, gaps)


def bin_gaps(probs: np.ndarray, happened: np.ndarray, bins: int) -> np.ndarray:
    """(rows,) terms whose mean is the expected calibration error."""
    probs, happened = aligned(probs=probs, happened=happened)
    _require_present(probs=probs, happened=happened)
    bin_of, gap = np.minimum((probs * bins).astype(int), bins - 1), happened - probs
    return np.sign(np.bincount(bin_of, gap))[bin_of] * gap
