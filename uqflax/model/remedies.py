"""Which of the verdict's remedies are new to a fit, and would be accepted by it."""

from uqflax.data.dataset import Dataset
from uqflax.data.dependence import MIN_TRAINING_ROWS
from uqflax.data.splits import DEFAULT_FOLDS
from uqflax.diagnostics.findings import Setting
from uqflax.engine.feed import is_streamed
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError
from uqflax.factories import Factory
from uqflax.methods import METHODS, Method
from uqflax.model.config import CHOICES, Config
from uqflax.model.predictor import Predictor
from uqflax.networks import Network, as_network


def ruled_out_by(data: Dataset, hardware: Hardware, groups: int) -> tuple[str, ...]:
    """The flags that a fit's data rule out. A model keeps these, since it keeps no data.

    `groups` counts the sets of rows that a split must keep together.
    """
    flags = ["--log_targets"] if (data.y <= 0).any() else []
    flags += ["--folds"] if groups < DEFAULT_FOLDS else []
    if is_streamed(data.x, hardware):
        flags += [f"--method={name}" for name, method in METHODS.items() if not method.streams]
    return tuple(flags)


def accepts(predictor: Predictor, setting: Setting) -> bool:
    """By the checks that would refuse the fit. They trace the network, so ask only if need be."""
    config, schema, split = predictor.config, predictor.schema, predictor.split
    if setting.is_among(predictor.ruled_out) or _is_in_use(config, setting):
        return False
    rows = len(split.train)
    match setting:
        case ("folds", int(folds)):
            rows += len(split.calibration)
            if rows * (1 - 1 / folds) < MIN_TRAINING_ROWS:
                return False
        case ("time_ordered", _) if config.splits.groups is not None:
            return False  # Their rows may be interleaved.
        case ("likelihood" | "log_targets", _) if not config.likelihood.support.is_real_line:
            return False  # They would model values that cannot occur.
        case ("log_targets", _) if schema.errors:
            return False
    try:
        config = _changed(config, setting, schema.targets)
        config.likelihood.check_options(
            len(schema.targets), bool(config.scaling.log_targets), bool(schema.errors)
        )
        config.method.check_cost(config.recipe(schema), rows, 1 + (config.splits.folds or 0))
    except InputError:
        return False
    return True


def _is_in_use(config: Config, setting: Setting) -> bool:
    option, value = setting
    if option in CHOICES:
        return type(getattr(config, option)) is CHOICES[option][value]
    return bool((vars(config.splits) | vars(config.scaling))[option])


def _changed(config: Config, setting: Setting, targets: tuple[str, ...]) -> Config:
    option, value = setting
    if option == "log_targets":
        return config.replace(scaling=config.scaling.replace(log_targets=targets))
    if option not in CHOICES:
        return config.replace(splits=config.splits.replace(**{option: value}))
    changed = config.replace(**{option: value})
    if option == "method" and config.network == _default_network(config.method):
        return changed.replace(network=_default_network(changed.method))
    return changed


def _default_network(method: Method) -> Network | Factory:
    return method.network_for(as_network(method.default_network))
