"""Train, calibrate and judge a batch of models at once. Folds are further tasks of the batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, Dependence
from uqflax.data.splits import Rows, folds_of, with_rare_classes
from uqflax.diagnostics.evidence import Evidence
from uqflax.diagnostics.extrapolation import Territory
from uqflax.engine.layout import Hardware
from uqflax.engine.progress import progress_bar
from uqflax.engine.runtime import Runtime
from uqflax.engine.streaming import data_for
from uqflax.engine.tasks import Task
from uqflax.errors import FitError
from uqflax.methods import Draws
from uqflax.model.calibrating import Conformal, Fold, recalibrated
from uqflax.model.config import Config
from uqflax.model.evaluation import evidence_of, supported_levels
from uqflax.model.model import Model
from uqflax.model.predictor import Predictor
from uqflax.model.preparation import Prepared, prepare
from uqflax.model.remedies import ruled_out_by
from uqflax.model.territory import territory_of
from uqflax.model.wild_cells import fit_notes, without_wild

FOLD_STREAMS = 1 << 24  # Plans number their own streams below this.


class Plan(NamedTuple):
    """One fit in a batch."""

    config: Config
    rows: Rows
    stream: int = 0  # Plans with one seed and one stream make the same random choices.
    start: Any = None  # see `fit`
    dependence: Dependence = INDEPENDENT
    extra: Any = ()  # calibration rows that were chosen for their rare class

    @classmethod
    def of(
        cls,
        data: Dataset,
        config: Config,
        rows: np.ndarray,
        dependence: Dependence,
        stream: int = 0,
    ) -> Self:
        """Split these rows of the data as the config says."""
        parts, extra = config.splits.divide(rows, config.seed, dependence), rows[:0]
        divided = Rows(*(without_wild(data, part, config) for part in parts))
        if data.schema.classes and config.sets == "per_class":
            labels = np.nan_to_num(data.y[:, 0]).astype(int)
            divided, extra = with_rare_classes(divided, labels, dependence)
        return cls(config, divided, stream, None, dependence, extra)

    @property
    def folds(self) -> list[np.ndarray]:
        """The rows that each fold holds out; none without cross-fitting."""
        return folds_of(self.rows.train, self.config.splits.folds or 0, self.dependence)

    def resolved(self, data: Dataset) -> Config:
        """The config that the model and its folds share."""
        rows = len(self.rows.train)
        return self.config.for_tasks(data, [rows, *(rows - len(fold) for fold in self.folds)])


def plan_for(data: Dataset, config: Config, has_test: bool) -> Plan:
    """The plan of one fit to all the rows. Test rows from elsewhere replace the test split."""
    dependence = config.splits.dependence(data)
    splits = config.splits.for_rows(len(data.usable), dependence.block_count(data.usable))
    splits = splits.replace(test_fraction=0.0) if has_test else splits
    return Plan.of(data, config.replace(splits=splits), data.usable, dependence)


def fit_many(
    data: Dataset, plans: Sequence[Plan], progress: bool = True, runtime: Runtime | None = None
) -> list[Model | FitError]:
    """Fit all plans, in one program for those that differ only in rows and in floats.

    Each gives what it would give alone. One that fails gives its error, and stops no other.
    """
    prepared = [_prepare(data, plan) for plan in plans]
    fitted = iter(
        fit_tasks(data.x, [part.task for parts in prepared for part in parts], progress, runtime)
    )

    hardware = (runtime or Runtime()).hardware

    def finish(plan: Plan, parts: list[Prepared]) -> Model | FitError:
        try:
            return _finish(data, plan, parts, [next(fitted) for _ in parts], hardware)
        except FitError as error:
            return error

    return list(map(finish, plans, prepared))


def fit_all(
    data: Dataset,
    plans: Sequence[Plan],
    name: Callable[[Plan], str],
    progress: bool,
    hardware: Hardware | None,
) -> list[Model]:
    """As `fit_many`, for a study that needs every fit. `name` says which one failed."""
    models, runtime = [], Runtime(hardware or Hardware())
    for plan, model in zip(plans, fit_many(data, plans, progress, runtime), strict=True):
        if isinstance(model, FitError):
            raise FitError(f"{name(plan)}: {model}")
        models.append(model)
    return models


def fit_tasks(
    x: np.ndarray, tasks: Sequence[Task], progress: bool, runtime: Runtime | None = None
) -> list[Draws]:
    """Run each task's method, on batches of the tasks that can share a program."""
    batches: dict[Any, list[Task]] = {}
    for task in tasks:
        batches.setdefault(jax.tree.structure((task.recipe, task.start)), []).append(task)
    fitted: dict[Task, Draws] = {}
    with progress_bar(progress) as report:
        runtime = dataclasses.replace(runtime or Runtime(), progress=report)
        for batch in batches.values():
            draws = batch[0].recipe.method.fit(data_for(x, batch, runtime.hardware), batch, runtime)
            fitted.update(zip(batch, draws, strict=True))
    return [fitted[task] for task in tasks]


def _prepare(data: Dataset, plan: Plan) -> list[Prepared]:
    """The model's own task, and then one without each fold."""
    config, train = plan.resolved(data), plan.rows.train
    each = [train, *(train[~np.isin(train, fold)] for fold in plan.folds)]
    parts = [
        prepare(data, config, rows, plan.stream + k * FOLD_STREAMS, plan.start)
        for k, rows in enumerate(each)
    ]
    if plan.dependence.blocks is None:
        return parts
    groups = map(plan.dependence.block_numbers, each)
    return [
        part._replace(task=dataclasses.replace(part.task, groups=own))
        for part, own in zip(parts, groups, strict=True)
    ]


def _finish(
    data: Dataset, plan: Plan, parts: list[Prepared], fitted: list[Draws], hardware: Hardware
) -> Model:
    for k, draws in enumerate(fitted):
        if draws.failure:
            raise FitError(f"In fold {k - 1}: {draws.failure}" if k else draws.failure)
    config, schema = parts[0].config, data.schema
    own, *others = (
        Predictor(schema, t.recipe, draws.arrays, t.x_scaler, units, data.is_flat, config.seed)
        for (_, t, units, _), draws in zip(parts, fitted, strict=True)
    )
    if len(plan.extra):
        own = own.allowing_for(data.y[plan.rows.train], data.y[plan.extra])
    pairs = zip(others or [own], plan.folds or [plan.rows.calibration], strict=True)
    held_out = [Fold.of(predictor, data, rows, plan.extra) for predictor, rows in pairs]
    predictor, note = recalibrated(own, config.recalibration, held_out)
    notes = *plan.dependence.notes, *fit_notes(data, config, own), *parts[0].notes, *fitted[0].notes
    model = Model(
        config=config,
        reading=data.reading,
        predictor=predictor,
        folds=tuple(fold for fold, _ in held_out),
        territory=_territory(data, plan, plan.rows.train, own),
        rows=plan.rows,
        row_hashes=data.row_hashes,
        unseen=fitted[0].unseen,
        history=pd.DataFrame(fitted[0].history),
        report=fitted[0].report,
        notes=tuple(filter(None, (*notes, note))),
        ruled_out=ruled_out_by(data, hardware, plan.dependence.block_count(data.usable)),
        metrics={},
        origin={},
    )
    if len(plan.rows.test):
        evidence = model.evidence_for(data, plan.rows.test)
        return model.judged(
            dataclasses.replace(evidence, **plan.dependence.of_rows(plan.rows.test))
        )
    return model.judged(_out_of_fold(model, data, plan, held_out) if others else None)


def _out_of_fold(model: Model, data: Dataset, plan: Plan, held_out: list) -> Evidence:
    """Every row, as predicted without its fold and calibrated by the other folds alone."""
    rows = plan.folds
    rests = [held_out[:k] + held_out[k + 1 :] for k in range(len(rows))]
    # Folds can differ vastly in confidence, so sets compare scores within one, as the model's do.
    peers = [[own] for own in held_out] if data.schema.classes else rests
    levels = min((supported_levels([fold for fold, _ in each], 0.9) for each in peers), key=len)
    parts = []
    for own_rows, (fold, p), rest in zip(rows, held_out, rests, strict=True):
        predictor, _ = recalibrated(fold.predictor, model.config.recalibration, rest)
        others = [other for other, _ in rest]
        if data.schema.classes:
            conformal = Conformal.within_fold(fold, p, others, model.config.sets)
        else:
            conformal = Conformal(others, fold.x, [p] * len(others))
        calibrated, train = predictor.calibrated(p), model.rows.train
        territory = _territory(data, plan, train[~np.isin(train, own_rows)], predictor)
        distance = territory.distance(predictor.standardised(fold.x))
        more = {"distance": distance, **plan.dependence.of_rows(own_rows)}
        parts.append(evidence_of(calibrated, conformal, levels, data, own_rows, **more))
    return type(parts[0]).joined(parts)


def _territory(data: Dataset, plan: Plan, rows: np.ndarray, predictor: Predictor) -> Territory:
    robust = plan.config.scaling.robust
    return territory_of(data, rows, predictor, robust, plan.dependence.clusters(rows))
