"""Which settings a sweep tries, and the config that each of them makes."""

import ast
import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.engine.training import Training
from uqflax.errors import InputError
from uqflax.model.config import CHOICES, Config, Scaling
from uqflax.model.overrides import (
    UnknownOptionError,
    flatten,
    full_name,
    option_types,
    override,
    short_name,
)
from uqflax.options import Options, option

Setting = dict[str, Any]  # values by the names of their flags

# Not the seed, the splits or the recalibration: all cells must be scored alike, on the same rows.
BARE_NAMES = {*CHOICES, *option_types(Training), *option_types(Scaling)}


def read_space(given: Any, what: str = "search") -> dict[str, Any]:
    """The values of each option, from a dict or its text. `what` names it in messages."""
    try:
        space = dict(ast.literal_eval(given) if isinstance(given, str) else given)
    except (SyntaxError, TypeError, ValueError):
        raise InputError(f"{what} must be a dict, such as {{'width': [32, 64]}}.") from None
    space = flatten(space)
    for name, values in space.items():
        if name not in BARE_NAMES and full_name(name).partition(".")[0] not in CHOICES:
            raise InputError(
                f"{name!r} cannot be searched. Choose options of the method, network, "
                "likelihood, training or scaling."
            )
        if not (
            _is_range(values) or (isinstance(values, list | tuple | np.ndarray) and len(values))
        ):
            raise InputError(
                f"Give {name} a list of values, or a range such as "
                "{'min': 0.001, 'max': 0.1, 'log': True}. A log range must be above 0."
            )
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in space.items()}


class Search(Options):
    search: Any = option(
        None,
        "Values for each option: a list, or a range such as {'min': 1e-3, 'max': 1, 'log': True}.",
        convert=read_space,
    )
    trials: int | None = option(
        None, "Settings to draw at random. Default: the whole grid.", at_least=1, at_most=100_000
    )
    selection_fraction: float = option(
        0.2, "Share of the training rows that scores the settings.", above=0, at_most=0.5
    )
    cells_at_once: int = option(16, "Most settings in a batch; a kill loses one batch.", at_least=1)

    def settings(self, seed: int, configure: Callable[[Setting], Config]) -> list[Setting]:
        """More trials, or more options, leave the earlier draws as they were."""
        space = self.search
        if not space:
            raise InputError("There is nothing to search. Give search={'width': [32, 64]}, say.")
        if self.trials:
            rngs = {n: np.random.default_rng([seed, zlib.crc32(n.encode())]) for n in space}
            trials = ({n: _draw(space[n], rngs[n]) for n in space} for _ in range(self.trials))
            return [_rounded(setting, space, configure) for setting in trials]
        if any(map(_is_range, space.values())):
            raise InputError("A grid takes lists. To draw from a range, set trials.")
        return [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]


def in_words(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def configured(config: Config, data: Dataset, setting: Setting) -> Config:
    try:
        return override(config, data, setting)
    except UnknownOptionError as error:
        choices = {name: value for name, value in setting.items() if name in CHOICES}
        chosen = ", ".join(override(config, data, choices).in_words().values())
        name = short_name(error.name)
        raise InputError(
            f"{name} is an option of none of {chosen}. Drop it from the search."
        ) from None


def _is_range(values: Any) -> bool:
    if not (isinstance(values, Mapping) and values.keys() - {"log"} == {"min", "max"}):
        return False
    are_numbers = all(isinstance(values[end], int | float) for end in ("min", "max"))
    return are_numbers and (0 if values.get("log") else -math.inf) < values["min"] < values["max"]


def _draw(values: Any, rng: np.random.Generator) -> Any:
    """A number has three digits, so that it can be typed again exactly."""
    if not _is_range(values):
        return values[rng.integers(len(values))]
    low, high, share = values["min"], values["max"], rng.random()
    value = low * (high / low) ** share if values.get("log") else low + (high - low) * share
    return min(max(float(f"{value:.3g}"), low), high)


def _rounded(
    setting: Setting, space: dict[str, Any], configure: Callable[[Setting], Config]
) -> Setting:
    """Round what a range gave for a whole-number option, or for an untyped one between two ints."""
    config = configure({name: setting[name] for name in CHOICES if name in setting})

    def is_whole(name: str) -> bool:
        choice, _, option = full_name(name).rpartition(".")
        kind = option_types(getattr(config, choice or "training")).get(option, Any)
        if kind is Any:
            return all(isinstance(space[name][end], int) for end in ("min", "max"))
        return kind in (int, int | None)

    ranges = [name for name in space if _is_range(space[name])]
    return setting | {name: round(setting[name]) for name in ranges if is_whole(name)}
