"""Which of the verdict's remedies are new to a fit, and would be accepted by it."""

import numpy as np

from uqflax.calibration import check_recalibration
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import MIN_TRAINING_ROWS
from uqflax.data.piles import find_pile
from uqflax.data.splits import DEFAULT_FOLDS, NO_ROWS
from uqflax.data.targets import observed
from uqflax.diagnostics.findings import Setting
from uqflax.engine.feed import is_streamed
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError
from uqflax.factories import Factory
from uqflax.likelihoods import Support
from uqflax.methods import METHODS, Method
from uqflax.model.config import CHOICES, Config
from uqflax.model.predictor import Predictor
from uqflax.model.supports import declared_supports
from uqflax.networks import Network, as_network
from uqflax.tables.names import find_all


def ruled_out_by(
    data: Dataset, hardware: Hardware, groups: int, tested: np.ndarray = NO_ROWS
) -> tuple[str, ...]:
    """The flags that a fit's data rule out. A model keeps these, since it keeps no data.

    `groups` counts the sets of rows that a split must keep together. The verdict sees only the
    rows that are `tested`, and the others may lie outside the support that those suggest.
    """
    flags = [] if data.schema.classes else _ruled_out_by_targets(data, tested)
    flags += ["--folds"] if groups < DEFAULT_FOLDS else []
    if is_streamed(data.x, hardware):
        flags += [f"--method={name}" for name, method in METHODS.items() if not method.streams]
    return tuple(flags)


def accepts(predictor: Predictor, setting: Setting) -> bool:
    """By the checks that would refuse the fit. They trace the network, so ask only if need be."""
    config, schema, split = predictor.config, predictor.schema, predictor.split
    supports = declared_supports(config.scaling.support, schema.targets)
    by_name = dict(zip(schema.targets, supports, strict=True))
    ruled_out = predictor.ruled_out
    match setting:
        case ("support", str(value)) if not by_name[value.rpartition("=")[0]].is_real_line:
            return False  # One is declared already.
        case ("log_targets", str(name)) if by_name[name].low > -np.inf:
            if by_name[name].discrete and by_name[name].high == np.inf:
                return False  # Counts are on a log scale already.
            ruled_out = ()  # It starts from that bound.
    if setting.is_among(ruled_out) or _is_in_use(config, setting, schema.targets):
        return False
    rows = len(split.train)
    match setting:
        case ("folds", int(folds)):
            rows += len(split.calibration)
            if rows * (1 - 1 / folds) < MIN_TRAINING_ROWS:
                return False
        case ("time_ordered", _) if config.splits.groups is not None:
            return False  # Their rows may be interleaved.
        case ("likelihood" | "log_targets" | "support", _) if (
            not config.likelihood.support.is_real_line
        ):
            return False  # They would model values that cannot occur.
        case ("likelihood" | "method" | "support" | "log_targets", _) if config.scaling.reduce:
            return False  # A reduction takes none of the first three, and one scale for all.
        case ("log_targets", _) if schema.errors:
            return False
    try:
        config = _changed(config, setting)
        likelihood, has_errors = config.likelihood_for(schema), bool(schema.errors)
        likelihood.check_options(
            predictor.recipe.targets, bool(config.scaling.log_targets), has_errors
        )
        check_recalibration(config.recalibration, likelihood, has_errors)
        config.method.check_cost(config.recipe(schema), rows, 1 + (config.splits.folds or 0))
    except InputError:
        return False
    return True


def _ruled_out_by_targets(data: Dataset, tested: np.ndarray) -> list[str]:
    names, y = data.schema.targets, observed(data.y)
    unlogged = [Setting("log_targets", names[t]) for t in np.flatnonzero((y <= 0).any(axis=0))]
    settings = [Setting("log_targets")] if len(unlogged) == len(names) else unlogged
    for name, values, seen in zip(names, y.T, observed(data.y[tested]).T, strict=True):
        pile = find_pile(seen)
        if pile and not Support.declared(pile.support).contains(values[~np.isnan(values)]).all():
            settings.append(Setting("support", f"{name}={pile.support}"))
    return [setting.flag for setting in settings]


def _is_in_use(config: Config, setting: Setting, targets: tuple[str, ...]) -> bool:
    option, value = setting
    if option in CHOICES:
        return type(getattr(config, option)) is CHOICES[option][value]
    if option == "log_targets":
        return value in find_all(config.scaling.log_targets, targets)
    return option != "support" and bool(vars(config.splits)[option])


def _changed(config: Config, setting: Setting) -> Config:
    option, value = setting
    if (listed := vars(config.scaling).get(option)) is not None:
        return config.replace(scaling=config.scaling.replace(**{option: (*listed, value)}))
    if option not in CHOICES:
        return config.replace(splits=config.splits.replace(**{option: value}))
    changed = config.replace(**{option: value})
    if option == "method" and config.network == _default_network(config.method):
        return changed.replace(network=_default_network(changed.method))
    return changed


def _default_network(method: Method) -> Network | Factory:
    return method.network_for(as_network(method.default_network))
