"""The candidates of a stack, weighed on held-out rows and mixed as one predictor.

No candidate has trained, scaled or stopped early on the rows that weigh it. With folds, the mixture
that predicts a fold takes its weights from the other folds, so they do not flatter its scores.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs
from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.splits import Split
from uqflax.diagnostics.evaluation import non_finite_to_none
from uqflax.engine.task import Draws
from uqflax.errors import FitError, InputError
from uqflax.likelihoods import Support
from uqflax.model.calibrate import MOST_POSITIONS, most_positions
from uqflax.model.config import Config
from uqflax.model.posterior_checks import convergence_of
from uqflax.model.predictor import Flags, Predictor
from uqflax.model.supports import kept_support
from uqflax.predictive import Predictive
from uqflax.scores import estimates

# A candidate is dropped if its weight is below the first, and it saves fewer nats a row than the
# second. It would cost time at each prediction, and a vague one would inflate every sd.
LEAST_WEIGHT, LEAST_GAIN = 0.03, 0.01
MOST_STEPS, PRECISION = 2000, 1e-6  # of the search for weights


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stacked(Predictor):
    """A weighted mixture of predictors, which take the same targets.

    Its scalers, recipe and territory are the first one's. Its `draws` hold only the history and the
    report, since the arrays are the candidates'.
    """

    candidates: dict[str, Predictor]  # those that were kept
    shares: tuple[float, ...]

    @classmethod
    def of(cls, candidates: dict[str, Predictor], shares: Any, **own: Any) -> Self:
        first = next(iter(candidates.values()))
        shared = {field.name: getattr(first, field.name) for field in dataclasses.fields(first)}
        own = {"draws": Draws({}, {}), "logit_offsets": None, "cross_fitted": ()} | own
        return cls(**shared | own, candidates=candidates, shares=tuple(map(float, shares)))

    @property
    def parts(self) -> tuple[Predictor, ...]:
        return tuple(self.candidates.values())

    @property
    def weights(self) -> tuple[float, ...]:
        return self.shares

    @property
    def spans_hosts(self) -> bool:
        return any(part.spans_hosts for part in self.parts)

    def gathered(self) -> Self:
        return self._with_each(Predictor.gathered)

    def with_passes(self, passes: int) -> Self:
        def has_passes(part: Predictor) -> bool:
            return "passes" in part.recipe.method.draw_axes

        if not any(map(has_passes, self.parts)):
            raise InputError("No candidate that this stack kept has passes to set.")
        return self._with_each(lambda part: part.with_passes(passes) if has_passes(part) else part)

    def predict(
        self, x: Inputs, errors: np.ndarray | None = None, key: jax.Array | None = None
    ) -> Predictive:
        return Predictive.mix([part.predict(x, errors, key) for part in self.parts], self.shares)

    def predict_and_flag(
        self, x: Inputs, errors: np.ndarray | None = None
    ) -> tuple[Predictive, Flags]:
        return self.predict(x, errors), self.flags(x)

    def features(self, x: Inputs) -> np.ndarray:
        return self.parts[0].features(x)

    def _with_each(self, change: Callable[[Predictor], Predictor]) -> Self:
        return self.replace(candidates={n: change(part) for n, part in self.candidates.items()})


class Scored(NamedTuple):
    """A candidate, with its uncalibrated predictions for each set of held-out rows."""

    predictor: Predictor
    predictions: list[Any]
    log_prob: np.ndarray  # (held-out rows,) or positions, of all sets in turn
    has_mass: np.ndarray  # (held-out rows, targets) where that is of a mass, and no density

    @property
    def support(self) -> Support:
        return self.predictions[0].support


def stack(
    config: Config, data: Dataset, split: Split, trained: Sequence[Predictor | FitError]
) -> Stacked | FitError:
    """From the result of each of `config.candidates`. It fails only if all of them have."""
    inner, held_out = split.for_weights()
    most = most_positions(data.schema, MOST_POSITIONS) // len(held_out)
    samples = [(rows, *data.sample_positions(rows, most)) for rows in held_out]
    scored, failures = {}, {}
    for name, predictor in zip(config.candidates, trained, strict=True):
        try:
            scored[name] = _scored(predictor, data, samples)
        except FitError as error:
            failures[name] = f"The candidate {name!r} failed. {error}"
    if not scored:
        return FitError(f"Every candidate failed. {next(iter(failures.values()))}")

    truths = [data.schema.truth(y) for *_, y in samples]
    weights = _of_best_support(scored, truths)
    kept = {name: scored[name].predictor for name in weights}
    log_probs = np.column_stack([scored[name].log_prob for name in kept])
    fold = np.repeat(np.arange(len(truths)), list(map(len, truths)))

    def without_fold(k: int) -> Stacked:
        parts = {name: part.cross_fitted[k] for name, part in kept.items()}
        return Stacked.of(parts, stacking_weights(log_probs[fold != k]), config=config)

    size = math.prod(data.schema.positions)
    rows = np.concatenate([r if at is None else r[at // size] for r, at, _ in samples])
    report = {
        "candidates": _table(config, scored, weights, split.dependence.clusters(rows)),
        "weighed_on": sum(map(len, held_out)),
        "held_back": len(split.train) - len(inner.train),  # Those rows trained nothing.
    }
    notes = dict.fromkeys(note for part in kept.values() for note in part.notes)
    return Stacked.of(
        {name: part.replace(cross_fitted=()) for name, part in kept.items()},
        weights.values(),
        config=config,
        split=split,
        draws=Draws({}, _history(config, kept), report=report),
        cross_fitted=tuple(map(without_fold, range(len(split.folds)))),
        notes=(*notes, *failures.values()),
    )


def stacking_weights(log_probs: np.ndarray) -> np.ndarray:
    """(candidates,) those under which the mixture best predicts (rows, candidates) `log_probs`.

    This is EM. One prior row for each candidate keeps its weight positive, and shares the weight
    evenly among those that the rows cannot tell apart.
    """
    likelihoods = softmax(log_probs[np.isfinite(log_probs).any(axis=1)], axis=1)
    rows, count = likelihoods.shape
    weights = np.full(count, 1 / count)
    for _ in range(MOST_STEPS):
        before = weights
        weights = (weights * ((1 / (likelihoods @ weights)) @ likelihoods) + 1) / (rows + count)
        if np.abs(weights - before).max() < PRECISION:
            break
    return weights


def _scored(predictor: Predictor | FitError, data: Dataset, samples: Sequence[tuple]) -> Scored:
    if isinstance(predictor, FitError):
        raise predictor
    # Held-out rows judge the draws of the folds, and would not show a fault in these.
    if np.any((chains := convergence_of(predictor, data)).stuck):
        raise FitError(chains.summary)
    predictions, log_probs = [], []
    # Many targets err together, so each row counts once, or it would go wholly to one candidate.
    per_row = targets if (targets := len(data.schema.targets)) >= MANY_TARGETS else 1
    for without_rows, (rows, places, y) in zip(
        predictor.cross_fitted or [predictor], samples, strict=True
    ):
        predictions.append(p := without_rows.predict_rows(data, rows).take(places))
        log_probs.append(p.joint_log_prob(data.schema.truth(y)) / per_row)
    log_prob = np.concatenate(log_probs)
    if not (log_prob < np.inf).all():
        raise FitError("It gave a held-out row a log density that is no number.")
    has_mass = p.support.has_mass_at(np.concatenate([y for *_, y in samples]))
    return Scored(predictor, predictions, log_prob, has_mass)


def _of_best_support(scored: dict[str, Scored], truths: Sequence[np.ndarray]) -> dict[str, float]:
    """The weights of the candidates to keep, which all allow the same values.

    So a bound holds for the whole mixture, and no mass is weighed against a density.
    """
    by_kind: dict[tuple[Support, bool], dict[str, np.ndarray]] = {}
    for name, each in scored.items():
        kind = each.support, each.predictor.config.scaling.clip and bool(each.has_mass.any())
        by_kind.setdefault(kind, {})[name] = each.log_prob
    mixtures = list(map(_pruned, by_kind.values()))

    def crps(weights: dict[str, float]) -> np.ndarray:
        by_set = zip(*(scored[name].predictions for name in weights), strict=True)
        mixed = (Predictive.mix(parts, list(weights.values())) for parts in by_set)
        return np.vstack([p.as_matrix(p.crps(y)) for p, y in zip(mixed, truths, strict=True)])

    if len(mixtures) == 1:
        return mixtures[0]
    supports, are_clipped = zip(*by_kind, strict=True)
    return mixtures[kept_support(supports, list(map(crps, mixtures)), np.flatnonzero(are_clipped))]


def _pruned(log_probs: dict[str, np.ndarray]) -> dict[str, float]:
    """The weights of those of these candidates that are worth keeping."""

    def weigh(names: Sequence[str]) -> dict[str, float]:
        found = stacking_weights(np.column_stack([log_probs[name] for name in names]))
        return dict(zip(names, found.tolist(), strict=True))

    weights = weigh(list(log_probs))
    for name in sorted(weights, key=weights.__getitem__)[:-1]:
        if weights[name] - 1 / len(log_probs[name]) < LEAST_WEIGHT:  # less the prior's share
            others = weigh([other for other in weights if other != name])
            if _nll(log_probs, others) <= _nll(log_probs, weights) + LEAST_GAIN:
                weights = others
    return weights


def _nll(log_probs: dict[str, np.ndarray], weights: dict[str, float]) -> float:
    terms = [log_probs[name] + np.log(weight) for name, weight in weights.items()]
    return -logsumexp(terms, axis=0).mean()


def _table(
    config: Config, scored: dict[str, Scored], weights: dict[str, float], units: np.ndarray
) -> list[dict[str, Any]]:
    """Each candidate's entry in the report. An NLL that is not like the stack's own is None."""
    has_mass, table = scored[next(iter(weights))].has_mass, []
    for name, candidate in config.candidates.items():
        entry = {"name": name, "weight": weights.get(name, 0.0), "nll": None, "nll_se": None}
        if (own := scored.get(name)) and np.array_equal(own.has_mass, has_mass):
            with np.errstate(invalid="ignore"):  # A row may be impossible.
                entry |= estimates({"nll": -own.log_prob}, units)
        entry["draws"] = own.predictions[0].draws if own and name in weights else 0
        entry["support"] = str(own.support) if own else None
        entry["fitted"] = ", ".join(candidate.in_words().values())
        table.append(entry)
    return non_finite_to_none(table)


def _history(config: Config, kept: dict[str, Predictor]) -> dict[str, np.ndarray]:
    """The candidates' own in turn, with the members numbered through all of them."""
    frames, members = [], 0
    for name, part in kept.items():
        if len(frame := pd.DataFrame(part.draws.history)):
            place = list(config.candidates).index(name)
            frames.append(frame.assign(member=frame.member + members, candidate=place))
            members = frames[-1].member.max() + 1
    history = pd.concat(frames) if frames else pd.DataFrame()
    if "kept" in history:
        history["kept"] = history.kept.eq(True)
    return {str(name): column.to_numpy() for name, column in history.items()}
