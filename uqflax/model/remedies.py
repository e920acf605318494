"""Which of the verdict's flags `fit` would accept, with these data and the other options."""

from typing import Any

from uqflax.data.dataset import Dataset
from uqflax.data.schema import Schema
from uqflax.data.splits import DEFAULT_FOLDS, MIN_TRAINING_ROWS, Rows
from uqflax.engine.layout import Hardware
from uqflax.engine.streaming import is_streamed
from uqflax.errors import InputError
from uqflax.methods import METHODS
from uqflax.model.config import Config
from uqflax.model.preparation import check_likelihood, recipe_for
from uqflax.networks import as_network


def ruled_out_by(data: Dataset, hardware: Hardware, groups: int) -> tuple[str, ...]:
    """The flags that a fit's data rule out. A model keeps these, since it keeps no data.

    `groups` counts the sets of rows that no split may part.
    """
    flags = ["--log_targets"] if (data.y <= 0).any() else []
    flags += ["--folds"] if groups < DEFAULT_FOLDS else []
    if is_streamed(data.x, hardware):
        flags += [f"--method={name}" for name, method in METHODS.items() if not method.streams]
    return tuple(flags)


def is_accepted(flag: str, config: Config, schema: Schema, rows: Rows) -> bool:
    """Whether a fit with this resolved config would still start with a flag such as "--folds=5".

    It asks the checks that would refuse it. They trace the network, so ask only when needed.
    """
    name, _, value = flag.removeprefix("--").partition("=")
    training_rows = len(rows.train)
    if name == "folds":
        training_rows += len(rows.calibration)
        if training_rows * (1 - 1 / int(value)) < MIN_TRAINING_ROWS:
            return False
    if name == "time_ordered" and config.splits.groups is not None:
        return False  # Their rows may be interleaved.
    try:
        config = _changed(config, name, value, schema)
        recipe = recipe_for(config, schema)
        check_likelihood(recipe, bool(config.scaling.log_targets), bool(schema.errors))
        config.method.check_cost(recipe, training_rows, 1 + (config.splits.folds or 0))
    except InputError:
        return False
    return True


def _changed(config: Config, name: str, value: str, schema: Schema) -> Config:
    if name == "folds":
        return config.replace(splits=config.splits.replace(folds=int(value)))
    if name == "time_ordered":
        return config.replace(splits=config.splits.replace(time_ordered=True))
    if name == "log_targets":
        return config.replace(scaling=config.scaling.replace(log_targets=schema.targets))
    changed = config.replace(**{name: value})
    if name == "method" and config.network == _default_network(config.method):
        return changed.replace(network=_default_network(changed.method))
    return changed


def _default_network(method: Any) -> Any:
    return method.network_for(as_network(method.default_network))
