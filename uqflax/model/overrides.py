"""Options set by name, as flags, config files and sweeps set them.

An option of the method, the network or the likelihood is named as in `method.members`, whether the
class is built in or the user's own. Every other option goes by its bare name, such as `steps`.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from uqflax.data.dataset import Dataset
from uqflax.errors import InputError
from uqflax.factories import Factory
from uqflax.likelihoods import LIKELIHOODS
from uqflax.model.stack import ALL_METHODS
from uqflax.networks import NETWORKS
from uqflax.options import Options

Config = TypeVar("Config", bound=Any)  # not imported, since `config.py` imports this file
CHOICES: dict[str, Any] = {"method": ALL_METHODS, "network": NETWORKS, "likelihood": LIKELIHOODS}

# These may leave out their prefix. They are listed, and not derived from the classes, so that a
# new method's `steps` or `width` can neither take another owner's flag nor be hidden by it.
SHORT_NAMES = {
    "method": "effort candidates members prior_function passes chains draws prior_scale sampler "
    "warmup thin step_size curvature snapshots snapshot_every snapshot_rate",
    "network": "dropout width depth activation frequencies frequency_scale gates pieces "
    "stages channels dense_units layers widen",
    "likelihood": "noise noise_sd objective beta penalty components",
}
OWNERS = {name: choice for choice, names in SHORT_NAMES.items() for name in names.split()}


class UnknownOptionError(InputError):
    """The method, network or likelihood that was chosen has no option of this `name`."""

    def __init__(self, name: str, message: str):
        super().__init__(message)
        self.name = name


def override(config: Config, data: Dataset, values: Mapping[str, Any]) -> Config:
    """`config` with these values set, and with its network and likelihood chosen for the data."""
    values = {full_name(name): value for name, value in values.items()}
    bare = {name: value for name, value in values.items() if "." not in name}
    groups = {}
    for name, group in vars(config).items():
        if isinstance(group, Options) and name not in CHOICES:
            groups[name] = group.replace(**{n: bare.pop(n) for n in vars(group) if n in bare})
    config = config.replace(**groups, **bare).with_choices(data)
    for choice in CHOICES:
        prefix = f"{choice}."
        changes = {n.removeprefix(prefix): v for n, v in values.items() if n.startswith(prefix)}
        if changes and getattr(config, choice) is None:
            name = min(changes)
            raise UnknownOptionError(
                prefix + name,
                f"The candidates of a stack choose their own {choice}, so "
                f"--{short_name(prefix + name)} cannot apply. Name one for all with --{choice}.",
            )
        if changes:
            config = config.replace(**{choice: _changed(choice, getattr(config, choice), changes)})
    return config


def full_name(name: str) -> str:
    """`method.members` for `members`. A name that is no short one stays as it is."""
    return f"{OWNERS[name]}.{name}" if name in OWNERS else name


def short_name(name: str) -> str:
    """`members` for `method.members`. A name that has no short one stays as it is."""
    choice, _, option = name.partition(".")
    return option if OWNERS.get(option) == choice else name


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read {"method": {"name": m, "strength": s}} as {"method": m, "method.strength": s}.

    A `ConfigDict` allows no dot in a key, so config files nest these options.
    """
    pairs = []
    for key, value in values.items():
        if key in CHOICES and isinstance(value, Mapping):
            pairs += [(key if n == "name" else f"{key}.{n}", item) for n, item in value.items()]
        else:
            pairs.append((key, value))
    names = [full_name(key) for key, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is set twice, in two spellings. Keep one.")
    return dict(pairs)


def option_types(chosen: Options | type[Options] | Factory) -> dict[str, Any]:
    """The options of a method, network or likelihood, each with its declared type or else `Any`."""
    if not isinstance(chosen, Factory):
        return {f.name: f.type for f in dataclasses.fields(chosen) if "traced" not in f.metadata}
    return {
        name: Any if parameter.annotation is parameter.empty else parameter.annotation
        for name, parameter in chosen.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def _changed(choice: str, chosen: Options | Factory, changes: dict[str, Any]) -> Options | Factory:
    parameters = chosen.parameters.values() if isinstance(chosen, Factory) else ()
    takes_any = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters)
    for name in changes:
        if name not in option_types(chosen) and not takes_any:
            raise UnknownOptionError(f"{choice}.{name}", _why_unknown(choice, chosen, name))
    if isinstance(chosen, Factory):
        return Factory(chosen.function, {**chosen.arguments, **changes})
    return chosen.replace(**changes)


def _why_unknown(choice: str, chosen: Options | Factory, name: str) -> str:
    flag = short_name(f"{choice}.{name}")
    if others := [short for short, cls in CHOICES[choice].items() if name in option_types(cls)]:
        return f"--{flag} is for --{choice}={' or '.join(others)}. Drop one of the two."
    known = ", ".join(option_types(chosen)) or "none"
    return f"The {choice} has no option {name!r}, so --{flag} cannot apply. Its options: {known}."
