"""The third step of a fit: scale the training rows, and have the method fit them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx

from uqflax.data import preprocessing
from uqflax.data.dataset import Dataset
from uqflax.data.reduction import MANY_TARGETS, Reduction, steadied
from uqflax.data.scaling import Scaler
from uqflax.data.splits import Split
from uqflax.data.targets import observed
from uqflax.engine.hosts import devices_in_words
from uqflax.engine.loop import Runtime
from uqflax.engine.task import Task
from uqflax.errors import FitError, InputError
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.censored import Censored
from uqflax.methods import Draws, fit_tasks
from uqflax.model.config import Config
from uqflax.model.predictor import Predictor
from uqflax.model.remedies import ruled_out_by
from uqflax.model.stacking import stack
from uqflax.model.territory import territory_of, with_features
from uqflax.networks.architecture import Architecture, Arrays, Weights
from uqflax.networks.start import Start, read_start
from uqflax.tables.names import find_all, listing

FOLD_STREAMS = 1 << 24  # Studies number the streams of their fits below this.


def train(
    config: Config,
    data: Dataset,
    split: Split,
    runtime: Runtime | None = None,
    start: Start | None = None,
) -> Predictor:
    """Train on `split.train`, and also without each of its folds. `config` is resolved."""
    (predictor,) = train_batch(data, [(config, split)], runtime or Runtime(), start)
    if isinstance(predictor, FitError):
        raise predictor
    return predictor


def train_batch(
    data: Dataset,
    fits: Sequence[tuple[Config, Split]],
    runtime: Runtime,
    start: Start | None = None,
) -> list[Predictor | FitError]:
    """`train` for several fits at once. One that fails gives its error in place of a predictor."""
    inner = [split.for_weights()[0] if config.is_stack else split for config, split in fits]
    # Candidate by candidate, so that each program's first tasks are in the order of the fits.
    by_place = itertools.zip_longest(*(config.parts for config, _ in fits))
    parts = [(k, part) for each in by_place for k, part in enumerate(each) if part]
    begin = functools.cache(functools.partial(_begin, start=start))  # Fits share frozen weights.
    tasks = [tasks_for(part, data, inner[k], begin) for k, part in parts]
    sources = [tasks[_trained_as(place, parts, tasks, data)] for place in range(len(parts))]
    distinct = list(dict.fromkeys(itertools.chain(*sources)))
    fitted = dict(zip(distinct, fit_tasks(data.x, distinct, runtime), strict=True))
    trained: list[list[Predictor | FitError]] = [[] for _ in fits]
    for (k, part), of_part, source in zip(parts, tasks, sources, strict=True):
        draws, offsets = [fitted[task] for task in source], _logit_offsets(data, fits[k][1])
        trained[k].append(_predictor(part, data, inner[k], of_part, draws, offsets, runtime))
    return [
        stack(config, data, split, own) if config.is_stack else own[0]
        for (config, split), own in zip(fits, trained, strict=True)
    ]


def _trained_as(
    place: int, parts: list[tuple[int, Config]], tasks: list[list[Task]], data: Dataset
) -> int:
    """The place of the first part whose draws serve this one.

    A bound that only clips, or that no row lies on, changes no loss, so a candidate without it
    would train alike.
    """

    def essence(place: int) -> tuple:
        (k, part), likelihood = parts[place], tasks[place][0].recipe.likelihood
        supports: list = []
        if isinstance(likelihood, Censored):
            has_mass = likelihood.support.has_mass_at(observed(data.y)).any(axis=0)
            has_offset = likelihood.logged & [each.has_mass for each in likelihood.supports]
            matters = has_mass & bool(likelihood.piled) | has_offset
            supports = [(t, likelihood.supports[t]) for t in np.flatnonzero(matters)]
        clip = part.scaling.clip and bool(supports)
        return k, supports, part.replace(scaling=part.scaling.replace(support=(), clip=clip))

    if not isinstance(tasks[place][0].recipe.likelihood, Censored):
        return place
    own = essence(place)
    return next(i for i in range(place + 1) if parts[i][0] == own[0] and essence(i) == own)


def _begin(architecture: Architecture, start: Start | None = None) -> tuple[Arrays, Weights | None]:
    """The frozen weights, and any of their own that members start from."""
    own, frozen = (None, None) if start is None else read_start(architecture, start)
    return architecture.as_built(frozen).frozen, own


def tasks_for(config: Config, data: Dataset, split: Split, begin: Callable = _begin) -> list[Task]:
    """A task for each of `split.training_sets`, standardised by its own rows alone."""
    scaling, blocks = config.scaling, split.dependence.blocks
    chosen, logged = config.likelihood_for(data.schema), logged_targets(config, data)
    check_targets(chosen, logged, data)
    # Folds share these, and so a copy of x. They depend on no target.
    bends = preprocessing.fit_bends(data, split.train) if scaling.unskew else None

    def task_for(fold: int, rows: np.ndarray) -> Task:
        _check_varies(data, rows, chosen)
        y_scaler = chosen.target_scaler(data.y[rows], logged, scaling.standardise)
        if len(data.schema.targets) >= MANY_TARGETS and chosen.support.is_real_line:
            y_scaler = steadied(y_scaler, observed(data.y[rows]), bool(scaling.reduce))
        y, errors = scaled_targets(data, rows, y_scaler)
        reduction = Reduction.fit(y, scaling.reduce) if scaling.reduce else None
        y = y if reduction is None else reduction.coefficients(y)
        likelihood = chosen.for_training(
            y, y_scaler, standardise=scaling.standardise, has_errors=errors is not None
        )
        recipe = config.replace(likelihood=likelihood).recipe(data.schema)
        return Task(
            recipe=recipe,
            rows=rows,
            x_scaler=preprocessing.fit_x_scaler(
                data, rows, scaling.standardise, scaling.robust, bends, scaling.whiten
            ),
            y_scaler=y_scaler,
            reduction=reduction,
            y=y,
            errors=errors,
            seed=config.seed,
            stream=split.stream + fold * FOLD_STREAMS,
            groups=None if blocks is None else split.dependence.block_numbers(rows),
        )

    tasks = [task_for(fold, rows) for fold, rows in enumerate(split.training_sets)]
    frozen, start = begin(tasks[0].recipe.architecture)
    return [dataclasses.replace(t, recipe=t.recipe.with_frozen(frozen), start=start) for t in tasks]


def scaled_targets(
    data: Dataset, rows: np.ndarray, y_scaler: Scaler
) -> tuple[np.ndarray, np.ndarray | None]:
    """A task's (rows, targets) `y` and `errors`."""
    if data.soft_labels is not None:
        return data.soft_labels[rows], None
    errors = None if data.errors is None else data.errors[rows] / y_scaler.scale
    return y_scaler.apply(data.y[rows]), errors


def check_targets(likelihood: Likelihood, logged: np.ndarray | None, data: Dataset) -> None:
    """Refuse a target that the model could not have produced. `logged` marks the log targets."""

    def refuse_any(is_bad: np.ndarray, subject: str, problem: Callable[[int], str]) -> None:
        for cell in np.argwhere(is_bad)[:1]:
            name, where = names[cell[-1]], data.table.where(cell[0])
            raise InputError(
                f"{subject} {name!r} is {data.y[tuple(cell)]:.15g} in {where}{problem(cell[-1])}"
            )

    def outside(target: int) -> str:
        support = likelihood.support.by_target(len(names))[target]
        remedy = ", or fit with another --support" if isinstance(likelihood, Censored) else ""
        return f", but {likelihood.subject} takes only {support}. Correct it{remedy}."

    names = data.schema.targets
    if logged is not None:
        problem = (
            ". It must be above 0: remove the row, drop log_targets, or allow zeros with "
            "--support={}=0:"
        )
        refuse_any((data.y <= 0) & logged, "The log target", lambda t: problem.format(names[t]))
    refuse_any(likelihood.outside_support(data.y), "The target", outside)


def check_targets_for(config: Config, data: Dataset) -> None:
    """Refuse new rows that no part of this config could have produced."""
    refusals = []
    for part in (parts := config.with_choices(data).parts):
        try:
            check_targets(part.likelihood_for(data.schema), logged_targets(part, data), data)
        except InputError as error:
            refusals.append(error)
    if refusals and len(refusals) == len(parts):
        raise refusals[0]


def logged_targets(config: Config, data: Dataset) -> np.ndarray | None:
    """(targets,) which the scaler takes logs of; None if none. A `Censored` takes its own."""
    names, logged = data.schema.targets, config.scaling.log_targets
    if isinstance(config.likelihood_for(data.schema), Censored):
        return None
    return np.isin(names, find_all(logged, names)) if logged else None


def _check_varies(data: Dataset, rows: np.ndarray, likelihood: Likelihood) -> None:
    """A curve may have constant stretches."""
    is_constant = np.ptp(observed(data.y[rows]), axis=0) == 0
    is_curve = len(is_constant) >= MANY_TARGETS and likelihood.support.is_real_line
    if (is_constant.all() if is_curve else is_constant.any()) and not data.schema.classes:
        names = np.array(data.schema.targets)[is_constant].tolist()
        raise InputError(f"The target {listing(names)} is the same in every training row.")


def stacked_weights(architecture: Architecture, modules: Sequence[nnx.Module]) -> Weights:
    """(members, ...) the weights of whole networks."""
    members = [architecture.weights_of(module) for module in modules]
    for weights in members:
        architecture.check_shapes(weights.shapes, "a given network")
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


def _predictor(
    config: Config,
    data: Dataset,
    split: Split,
    tasks: list[Task],
    fitted: list[Draws],
    logit_offsets: np.ndarray | None,
    runtime: Runtime,
) -> Predictor | FitError:
    """From the draws for the training rows, followed by those without each fold."""
    for fold, draws in enumerate(fitted, start=-1):
        if draws.failure:
            return FitError(draws.failure if fold < 0 else f"In fold {fold}: {draws.failure}")

    def predictor_for(task: Task, draws: Draws) -> Predictor:
        assert task.y_scaler
        clusters = split.dependence.clusters(task.rows)
        fitted = task.recipe.likelihood
        return Predictor(
            config=config.replace(
                likelihood=fitted.base if isinstance(fitted, Censored) else fitted
            ),
            schema=data.schema,
            recipe=task.recipe,
            draws=draws,
            x_scaler=task.x_scaler,
            y_scaler=task.y_scaler,
            reduction=task.reduction,
            territory=territory_of(data, task.rows, task.x_scaler, config.scaling.robust, clusters),
            split=split,
            row_hashes=data.row_hashes,
            hardware=runtime.hardware,
        )

    predictor, *cross_fitted = with_features(list(map(predictor_for, tasks, fitted)), data, split)
    notes = *split.dependence.notes, *_scaling_notes(predictor, data), *predictor.draws.notes
    return predictor.replace(
        cross_fitted=tuple(cross_fitted),
        logit_offsets=logit_offsets,
        notes=notes,
        devices=devices_in_words(),
        ruled_out=ruled_out_by(
            data, runtime.hardware, split.dependence.block_count(data.usable), split.test
        ),
    )


def _logit_offsets(data: Dataset, split: Split) -> np.ndarray | None:
    """(classes,) what Bayes' rule adds for the rows of rare classes that calibration took."""
    if not len(split.oversampled):
        return None
    trained, taken = (
        np.bincount(data.y[rows, 0].astype(int), minlength=len(data.schema.classes or ()))
        for rows in (split.train, split.oversampled)
    )
    return np.log1p(taken / np.maximum(trained, 1), dtype=np.float32)


def _scaling_notes(predictor: Predictor, data: Dataset) -> list[str]:
    scaling, rows, notes = predictor.config.scaling, predictor.split.train, []
    if scaling.treats_outliers:
        notes += preprocessing.input_outlier_notes(data)
    if scaling.robust:
        notes += preprocessing.target_outlier_notes(data, predictor.on_log_scale)
    return notes + preprocessing.merged_value_notes(
        data, rows, predictor.x_scaler, predictor.y_scaler
    )
