"""A model's scores on named sets: once it is fitted, and while it trains."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from uqflax import scores
from uqflax.data.dataset import Dataset
from uqflax.data.splits import Split, Splits
from uqflax.diagnostics.evaluation import Evaluation, Scores, non_finite_to_none
from uqflax.diagnostics.independence import find_independent_rows
from uqflax.diagnostics.terms import detection_terms, terms_of
from uqflax.engine.callbacks import Scorer
from uqflax.engine.mesh import Hardware
from uqflax.engine.task import Draws, Recipe, Task
from uqflax.errors import FitError, InputError, warn
from uqflax.methods import Method
from uqflax.model.calibrate import Calibration, most_positions
from uqflax.model.config import Config
from uqflax.model.evaluate import MOST_POSITIONS, score_rows
from uqflax.model.named_sets import TEST, NamedSet, blaming
from uqflax.model.predictor import Predictor
from uqflax.model.train import FOLD_STREAMS
from uqflax.networks.architecture import Weights
from uqflax.options import Options, option, traced

SHARES = "accuracy", "raw_accuracy", "coverage", "flagged"
FOLLOWED = "nll", "accuracy", "ece", "rmse", "calibration_error"  # during training


class Scoring(Options):
    score_every: int = option(
        0,
        "Steps between logged scores of the test rows and the named sets during training.",
        at_least=0,
    )


def require_test_rows(split: Split, sets: Sequence[NamedSet], score_every: int = 0) -> None:
    """Refuse what starts from test rows, or is compared with them, if there are none."""
    needy = [f"The set {each.name!r}" for each in sets if each.is_built_in or each.kind == "ood"]
    if not len(split.test) and (needy := needy + ["score_every"] * bool(score_every and not sets)):
        raise InputError(
            f"{needy[0]} needs test rows, and this fit holds none out. Give test data, or a "
            "test_fraction."
        )


def score_sets(
    predictor: Predictor,
    calibration: Calibration,
    evaluation: Evaluation,
    data: Dataset,
    split: Split,
    sets: Sequence[NamedSet],
) -> Evaluation:
    """The evaluation with these sets' scores added. It is of `split.test`, with `all_terms`."""
    if not sets:
        return evaluation
    coverage, found, test, units = evaluation.scores.get("level", 0.9), {}, {}, None
    if len(split.test) and (evidence := evaluation.evidence) is not None:
        test, units = terms_of(evidence, coverage), find_independent_rows(evidence).units
        found[TEST] = {"kind": TEST, "shift": None, "severity": None}
        found[TEST] |= _summary(evaluation.targets, test, units)
    for named in sets:
        with blaming(named.kind, named.name):
            own, rows = named.open(data, split)
            warn(named.doubts(predictor, own))
            evidence, terms = score_rows(predictor, calibration, own, rows, coverage)
        if evidence is not None:
            summary = _summary(evaluation.targets, terms, find_independent_rows(evidence).units)
        else:
            detection = scores.two_sided(detection_terms(test, terms), units, terms["row"])
            summary = _summary(evaluation.targets, terms, terms["row"], detection)
        keys = "kind", "shift", "severity", "digest"
        found[named.name] = {key: getattr(named, key) for key in keys} | summary
    return dataclasses.replace(evaluation, sets=non_finite_to_none(evaluation.sets | found))


def _summary(
    targets: Sequence[str], terms: scores.Terms, units: Any, shared: Scores | None = None
) -> Scores:
    """Each target's scores, and at the top level too if there is only one."""

    def column(name: str, values: np.ndarray) -> np.ndarray:
        return values.astype(bool) if name in SHARES and not np.isnan(values).any() else values

    by_target = {
        target: (shared or {})
        | scores.estimates({n: column(n, v[:, t]) for n, v in terms.items() if v.ndim > 1}, units)
        for t, target in enumerate(targets)
    }
    top = by_target[targets[0]] if len(targets) == 1 else shared or {}
    return {"rows": len(np.unique(terms["row"])), **top, "targets": by_target}


@dataclasses.dataclass(eq=False)
class SetScorer(Scorer):
    """Scores the mixture of the networks that are being trained, with no calibration.

    Dropout is off, and no posterior exists yet. It goes among a runtime's `watchers`.
    """

    networks_every: int = dataclasses.field()
    data: Dataset  # which holds the test rows
    held_out: Callable[[Task], Split]  # the split whose `test` rows are those of a task
    sets: Sequence[NamedSet]
    hardware: Hardware

    def score(self, task: Task, weights: Weights) -> dict[str, float]:
        if task.stream >= FOLD_STREAMS:  # It only calibrates another.
            return {}
        split, recipe = self.held_out(task), task.recipe
        whole = getattr(recipe.architecture, "whole", recipe.architecture)  # with any frozen trunk
        unused: Any = dict.fromkeys(("row_hashes", "territory"))
        predictor = Predictor(
            config=Config(seed=task.seed),
            schema=self.data.schema,
            recipe=recipe.replace(architecture=whole, method=_AsTrained(method=recipe.method)),
            draws=Draws(weights._asdict(), {}),
            x_scaler=task.x_scaler,
            y_scaler=task.y_scaler,  # type: ignore[arg-type]
            reduction=task.reduction,
            hardware=self.hardware,
            split=split,
            **unused,
        )
        try:
            return dict(self._scores(predictor, split.replace(options=Splits(independent=True))))
        except FitError:  # Training reports a member that has diverged.
            return {}

    def _scores(self, predictor: Predictor, split: Split) -> Iterator[tuple[str, float]]:
        schema = predictor.schema

        def predict(data: Dataset, split: Split) -> tuple[Any, np.ndarray]:
            places, y = data.sample_positions(split.test, most_positions(schema, MOST_POSITIONS))
            return predictor.predict_rows(data, split.test).take(places).kept(), y

        def labelled(name: str, p: Any, y: np.ndarray) -> Iterator[tuple[str, float]]:
            y = schema.truth(y)
            each = [scores.class_scores(p, y)] if schema.classes else scores.regression_scores(p, y)
            for target, own in zip(schema.targets, each, strict=True):
                end = f"/{target}" if len(each) > 1 else ""
                yield from ((f"{name}/{key}{end}", own[key]) for key in FOLLOWED if key in own)

        if len(split.test):
            familiar, y = predict(self.data, split)
            yield from labelled(TEST, familiar, y)
        for named in self.sets:
            p, y = predict(*named.open(self.data, split))
            if named.kind == "ood":
                yield f"{named.name}/auroc", scores.ood_scores(familiar, p)["auroc"]
            else:
                yield from labelled(named.name, p, y)


class _AsTrained(Method):
    """A method's networks as its validation runs them, one draw each."""

    method: Method = traced()

    def apply(self, recipe: Recipe, *arguments: Any) -> Any:
        return self.method.apply(recipe.replace(method=self.method), *arguments)
