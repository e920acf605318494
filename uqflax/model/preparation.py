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


class Prepared(NamedTuple):
    config: Config  # with every default settled
    task: Task
    units: Units
    notes: list[str]


def prepare(
    data: Dataset, config: Config, rows: np.ndarray, stream: int = 0, start: Any = None
) -> Prepared:
    """Scale by these training rows alone, and settle the config for them."""
    config = config.for_data(data, len(rows))
    is_scaled = config.scaling.standardise
    x_scaler = scaler_for(data, rows) if is_scaled else Scaler.identity(data.x.shape[-1])
    units = _units(data, config, rows)
    y, errors = standard_targets(data, rows, units)
    config = config.replace(likelihood=config.likelihood.adapted(y, units.scale))
    recipe = recipe_for(config, data.schema)
    if units.logged is not None:  # Refuse now what could not be reported after training.
        outputs = jax.ShapeDtypeStruct((recipe.architecture.width,), np.float32)
        jax.eval_shape(
            lambda o: recipe.likelihood.exp_moments(recipe.distribution(o), o[:1]), outputs
        )
    weights = None if start is None else _stacked(recipe.architecture, start)
    task = Task(recipe, rows, x_scaler, y, errors, config.seed, stream, weights)
    return Prepared(config, task, units, _merged_notes(data, rows, x_scaler, units))


def scaler_for(data: Dataset, rows: np.ndarray) -> Scaler:
    """Indicators stay 0 or 1."""
    return Scaler.fit(data.x, rows, None if data.schema.shape else data.schema.indicators)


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
    units = Units(*Scaler.identity(len(names)))
    if logs:
        if data.schema.classes or data.errors is not None:
            raise InputError("log_targets goes with neither classes nor known errors. Drop one.")
        units = units._replace(logged=np.isin(names, find_columns(logs, names)))
        check_positive(data, units)
    if data.schema.classes:
        return units
    y = units.to_standard(data.y[rows], np)
    if constant := [name for name, column in zip(names, y.T, strict=True) if np.ptp(column) == 0]:
        raise InputError(f"The target {listing(constant)} is the same in every training row.")
    if not config.scaling.standardise:
        return units
    return Units(*Scaler.fit(y, np.arange(len(y))), units.logged)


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
