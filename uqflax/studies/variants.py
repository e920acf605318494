"""The methods of a comparison by name, each crossed with the settings that apply to it."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from uqflax.errors import InputError
from uqflax.factories import ADDRESS, Factory, as_factory, describe
from uqflax.model.config import CHOICES, Config
from uqflax.model.overrides import flatten, full_name, option_types, short_name
from uqflax.model.stack import ALL_METHODS, split_at_commas
from uqflax.options import Options, option
from uqflax.studies.search import BARE_NAMES, Setting, in_words, read_space

# All methods are scored on the same rows, so none has a seed or test rows of its own.
OWN_NAMES = {*BARE_NAMES, "recalibration", "sets", "calibration_fraction"}
MOST_FITS = 100_000


class Variant(NamedTuple):
    """What has a row in the table."""

    method: Any  # as `fit` takes it, or a whole `Config`
    options: Setting  # its own, by their full names

    def leaves_open(self, name: str) -> bool:
        """Whether it has the option of this full name, and does not set it itself."""
        choice, _, own = name.partition(".")
        method = self.method.method if isinstance(self.method, Config) else self.method
        given = method if choice == "method" else self.options.get(choice)
        if name in self.options or given is None:
            return name not in self.options
        chosen = getattr(Config(**{choice: given}), choice)
        if isinstance(chosen, Factory):
            takes_any = any(each.kind is each.VAR_KEYWORD for each in chosen.parameters.values())
            return own not in chosen.arguments and (takes_any or own in option_types(chosen))
        if own not in option_types(chosen):
            return False
        if isinstance(given, str):
            return own not in as_factory(given, CHOICES[choice]).arguments
        return getattr(chosen, own) == getattr(type(chosen), own, None)  # which is its default


def _by_name(methods: Any) -> dict[str, Any]:
    methods = split_at_commas(methods) if isinstance(methods, str) else methods
    if not isinstance(methods, Mapping):
        each = methods if isinstance(methods, list | tuple) else [methods]
        described = (describe(Config(method=m).method, ALL_METHODS, brief=True) for m in each)
        methods = {m if isinstance(m, str) else d: m for m, d in zip(each, described, strict=True)}
    if not methods:
        raise InputError(f"methods is empty. Choose from {', '.join(ALL_METHODS)}.")
    return dict(methods)


def _grid(given: Any) -> Setting:
    grid = {full_name(name): values for name, values in read_space(given, "settings").items()}
    for name, values in grid.items():
        if name == "method" or isinstance(values, Mapping):
            raise InputError(
                "settings takes a list of values for each option, and methods go in methods."
            )
    return grid


class Study(Options):
    methods: Any = option(
        "ensemble,dropout", "As in 'laplace,ensemble(members=5)'.", convert=_by_name
    )
    settings: Any = option(
        None, "Values to try with each method, as in {'width': [32, 128]}.", convert=_grid
    )
    seeds: int = option(1, "Fits of each method to each split.", at_least=1, at_most=MOST_FITS)

    def variants(self) -> dict[str, Variant]:
        """Each method with each combination of those settings that it leaves open."""
        grid, variants, unused = self.settings or {}, {}, set(self.settings or ())
        for name, given in self.methods.items():
            variant = _variant(name, given)
            own = {option: values for option, values in grid.items() if variant.leaves_open(option)}
            unused -= own.keys()
            for values in itertools.product(*own.values()):
                setting = dict(zip(own, values, strict=True))
                label = _label(name, setting)
                if label in variants:
                    raise InputError(f"Two fits would be called {label!r}. Name each of them.")
                variants[label] = variant._replace(options=variant.options | setting)
                if len(variants) * self.seeds > MOST_FITS:
                    raise InputError(
                        f"A study has at most {MOST_FITS:,} fits. Give fewer settings."
                    )
        if unused:
            name = short_name(min(unused))
            raise InputError(f"The setting {name} applies to none of the methods. Drop it.")
        return variants


def _label(name: str, setting: Setting) -> str:
    """It names a folder, so it is the same in every process, also for a function."""
    values = {short_name(option): getattr(v, "__name__", v) for option, v in setting.items()}
    return f"{name}, {ADDRESS.sub('', in_words(values))}" if values else name


def _variant(name: Any, given: Any) -> Variant:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"The name of a method must be text, not {name!r}.")
    if not isinstance(given, Mapping):
        return Variant(given, {})
    options = {full_name(option): value for option, value in flatten(given).items()}
    for option_name in options:
        if option_name not in OWN_NAMES and option_name.partition(".")[0] not in CHOICES:
            raise InputError(
                f"{name} cannot set {option_name!r}. A method may have its own options of the "
                "method, network, likelihood, training, scaling and calibration."
            )
    if "method" not in options and name not in ALL_METHODS:
        raise InputError(f"Say which method {name} is, as in {{'method': 'ensemble', ...}}.")
    return Variant(options.pop("method", name), options)
