"""From a config and training rows to a task for the engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from uqflax.data.dataset import Dataset
from uqflax.data.names import find_columns, listing
from uqflax.data.scaling import Scaler, merged_columns
from uqflax.data.schema import Schema
from uqflax.engine.tasks import Recipe, Task
from uqflax.errors import InputError
from uqflax.model.config import Config
from uqflax.networks import apart_from_rate
from uqflax.networks.architecture import Architecture, Weights
from uqflax.predictive.mixture import Units

SAMPLE_ROWS = 1000
# How far past its column's range a wild cell is put, as a share of that. There a network can tell
# its row from the others; among them, the row would pass for noise and widen their error bars.
WILD_MARGIN = 0.5
REAL_MARGIN = 2.0  # for values that mean something, which a few rows must teach it
NO_LOG_TARGETS = "log_targets goes with neither classes nor known errors. Drop one."


class Prepared(NamedTuple):
    config: Config  # with every default resolved
    task: Task
    units: Units
    notes: list[str]


def prepare(
    data: Dataset, config: Config, rows: np.ndarray, stream: int = 0, start: Any = None
) -> Prepared:
    """Scale by these training rows alone, and settle the config for them."""
    config = config.for_data(data, len(rows))
    is_scaled, is_robust = config.scaling.standardise, config.scaling.robust
    x_scaler = scaler_for(data, rows, is_robust) if is_scaled else Scaler.identity(data.x.shape[-1])
    units = _units(data, config, rows)
    y, errors = standard_targets(data, rows, units)
    config = config.replace(likelihood=config.likelihood.adapted(y, units.scale))
    recipe = recipe_for(config, data.schema)
    check_likelihood(recipe, units.logged is not None, errors is not None)
    weights = None if start is None else _stacked(recipe.architecture, start)
    task = Task(recipe, rows, x_scaler, y, errors, config.seed, stream, weights)
    return Prepared(config, task, units, _merged_notes(data, rows, x_scaler, units))


def check_likelihood(recipe: Recipe, is_logged: bool, has_errors: bool) -> None:
    """Refuse now what could not be trained, or could not be reported after training."""
    if is_logged and has_errors:
        raise InputError(NO_LOG_TARGETS)

    def use(outputs: jax.Array) -> Any:
        p = recipe.distribution(outputs, outputs[: recipe.targets] if has_errors else None)
        return recipe.likelihood.exp_moments(p, outputs[:1]) if is_logged else p

    if is_logged or has_errors:
        jax.eval_shape(use, jax.ShapeDtypeStruct((recipe.architecture.width,), np.float32))


def scaler_for(data: Dataset, rows: np.ndarray, robust: bool = True) -> Scaler:
    """Indicators stay 0 or 1. If `robust`, the rows' wild cells set no scale, and are clipped."""
    skip = None if data.schema.shape else data.schema.indicators
    if not robust or data.wild is None or not np.isin(data.wild.rows, rows).any():
        return Scaler.fit(data.x, rows, skip)
    scaler = Scaler.fit(data.x, rows, skip, within=data.wild.bounds())
    return scaler.clipping(data.wild.bounds(np.where(data.wild.is_real, REAL_MARGIN, WILD_MARGIN)))


def standard_targets(data: Dataset, rows: np.ndarray, units: Units) -> tuple[np.ndarray, Any]:
    """A task's `y` and `errors`."""
    errors = None if data.errors is None else data.errors[rows] / units.scale
    return units.to_standard(data.y[rows], np), errors


def recipe_for(config: Config, schema: Schema) -> Recipe:
    targets, likelihood = len(schema.classes or schema.targets), config.likelihood
    input_shape = schema.shape or (len(schema.input_names),)
    sizes = likelihood.outputs(targets), likelihood.shared(targets)
    network, dropout = apart_from_rate(config.network)
    return Recipe(
        architecture=Architecture(network, input_shape, *sizes),
        targets=targets,
        likelihood=likelihood,
        training=config.training,
        method=config.method,
        dropout=dropout,
    )


def _units(data: Dataset, config: Config, rows: np.ndarray) -> Units:
    names, logs = data.schema.targets, config.scaling.log_targets
    units = Units(np.zeros(len(names)), np.ones(len(names)))
    if logs:
        if data.schema.classes or data.errors is not None:
            raise InputError(NO_LOG_TARGETS)
        units = units._replace(logged=np.isin(names, find_columns(logs, names)))
        check_positive(data, units)
    if data.schema.classes:
        return units
    y = units.to_standard(data.y[rows], np)
    if constant := [name for name, column in zip(names, y.T, strict=True) if np.ptp(column) == 0]:
        raise InputError(f"The target {listing(constant)} is the same in every training row.")
    if not config.scaling.standardise:
        return units
    scaler = Scaler.fit(y, np.arange(len(y)))
    return Units(scaler.shift, scaler.scale, units.logged)


def check_positive(data: Dataset, units: Units) -> None:
    if units.logged is not None and (bad := (data.y <= 0) & units.logged).any():
        row, target = np.argwhere(bad)[0]
        raise InputError(
            f"The log target {data.schema.targets[target]!r} is {data.y[row, target]:g} in "
            f"{data.table.where(row)}. It must be above 0: remove the row, or drop log_targets."
        )


def _stacked(architecture: Architecture, start: nnx.Module | Sequence[nnx.Module]) -> Weights:
    modules = [start] if isinstance(start, nnx.Module) else start
    each = [architecture.weights_of(module) for module in modules]
    for weights in each:
        architecture.check(weights.shapes, "start")
    return jax.tree.map(lambda *arrays: np.stack(arrays), *each)


def _merged_notes(data: Dataset, rows: np.ndarray, x_scaler: Scaler, units: Units) -> list[str]:
    sample, names = rows[:SAMPLE_ROWS], []
    if not data.schema.shape:
        names += np.array(data.schema.input_names)[
            merged_columns(data.x[sample], x_scaler)
        ].tolist()
    if units.logged is None:
        merged = merged_columns(data.y[sample], Scaler(units.shift, units.scale))
        names += np.array(data.schema.targets)[merged].tolist()
    return [
        f"Scaling merges many values of {name!r}, which spans too wide a range for float32. "
        "Look for an outlier, or take its logarithm."
        for name in names
    ]
