"""All the choices of one fit."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import pandas as pd

from uqflax.data.arrays import as_array
from uqflax.data.dataset import Dataset
from uqflax.data.splits import Splits
from uqflax.engine.training import OPTAX, Training
from uqflax.errors import InputError
from uqflax.factories import Factory, choose, describe
from uqflax.likelihoods import LIKELIHOODS, Categorical, Likelihood
from uqflax.methods import METHODS, Method
from uqflax.networks import NETWORKS, as_network
from uqflax.options import Options, option

CHOICES: dict[str, Any] = {"method": METHODS, "network": NETWORKS, "likelihood": LIKELIHOODS}


class Scaling(Options):
    """How inputs and targets are transformed. Results are always transformed back."""

    log_targets: tuple[str, ...] = option((), "Positive targets to model on a log scale.")
    standardise: bool = option(True, "Scale inputs and targets by their training mean and sd.")
    robust: bool = option(True, "Keep a few wild values of an input from setting its scale.")


class Config(Options):
    """A method, a network and a likelihood are independent choices."""

    method: Any = option(
        "ensemble",
        f"One of {', '.join(METHODS)}, or your own.",
        convert=lambda given: choose(given, Method, METHODS),
    )
    network: Any = option(
        None,
        f"One of {', '.join(NETWORKS)}, or your own, as in 'my_module.Net(layers=2)'. "
        "Default: an mlp of the size that suits the method; cnn for images.",
        convert=as_network,
    )
    likelihood: Any = option(
        None,
        f"One of {', '.join(LIKELIHOODS)}, or your own. Default: gaussian, or categorical.",
        convert=lambda given: choose(given, Likelihood, LIKELIHOODS),
    )
    recalibration: str = option(
        "temperature",
        "A temperature, or for numbers a smooth map of the CDF on top of it.",
        choices=("temperature", "cdf", "none"),
    )
    sets: str = option(
        "per_class",
        "Whether prediction sets cover each class that has enough rows, or only all rows together.",
        choices=("per_class", "marginal"),
    )
    seed: int = option(0, "Sets the split, the weights and all else.", at_least=0, below=2**32)
    training: Training = dataclasses.field(default_factory=Training)
    splits: Splits = dataclasses.field(default_factory=Splits)
    scaling: Scaling = dataclasses.field(default_factory=Scaling)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, group in _groups().items():
            if not isinstance(value := getattr(self, name), group):
                raise InputError(f"{name} must be uqflax.{group.__name__}(...), not {value!r}.")

    def with_choices(self, data: Dataset) -> Self:
        """This config with the network and the likelihood chosen, and checked against the data."""
        has_classes, has_images = data.schema.classes is not None, data.x.ndim == 4
        likelihood = self.likelihood or LIKELIHOODS["categorical" if has_classes else "gaussian"]()
        if isinstance(likelihood, Categorical) != has_classes:
            raise InputError(
                f"The target holds {'classes' if has_classes else 'numbers'}, which "
                f"{type(likelihood).__name__} cannot model. Change the likelihood or the task."
            )
        if self.recalibration == "cdf" and (has_classes or data.errors is not None):
            raise InputError("A CDF map suits neither classes nor known errors. Use temperature.")
        if (self.training.crop or self.training.flip) and not has_images:
            raise InputError("crop and flip need images of shape (rows, height, width, channels).")
        network = self.method.network_for(
            self.network or as_network("cnn" if has_images else self.method.default_network)
        )
        return self.replace(network=network, likelihood=likelihood)

    def for_data(self, data: Dataset, training_rows: int) -> Self:
        """This config with every default resolved."""
        training = self.training.for_rows(training_rows, data.x.ndim == 4, self.method.step_factor)
        return self.with_choices(data).replace(training=self.method.training_for(training))

    def for_tasks(self, data: Dataset, sizes: Sequence[int]) -> Self:
        """One set of defaults, with a batch that every task can fill, so all share a program."""
        return self.for_data(data, max(sizes)).for_data(data, min(sizes))

    def in_words(self) -> dict[str, str]:
        """The three choices, each with the options that are set."""
        return {n.capitalize(): describe(vars(self)[n], CHOICES[n], brief=True) for n in CHOICES}

    def flags_in_use(self) -> list[str]:
        """Those that the verdict might suggest, and should not."""
        saved = self.to_json()
        flags = [f"--{name}={saved[name].partition('(')[0]}" for name in CHOICES]
        switches = {"--folds": self.splits.folds, "--log_targets": self.scaling.log_targets}
        switches["--time_ordered"] = self.splits.time_ordered
        return flags + [flag for flag, value in switches.items() if value]

    def to_json(self) -> dict[str, Any]:
        """Choices and factories become text that `from_json`, flags and config files all read."""
        saved: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name in CHOICES:
                saved[name] = describe(value, CHOICES[name])
            elif isinstance(value, Options):
                saved[name] = {key: _plain(item) for key, item in vars(value).items()}
            else:
                saved[name] = value
        if not isinstance(groups := self.splits.groups, str | None):
            numbers = pd.factorize(as_array(groups, "groups").ravel())[0]
            saved["splits"]["groups"] = f"<labels {hashlib.sha256(numbers).hexdigest()[:16]}>"
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {name: group(**saved[name]) for name, group in _groups().items()})


def _groups() -> dict[str, Any]:
    """The fields of a config that hold further options, and their classes."""
    return {f.name: f.type for f in dataclasses.fields(Config) if "help" not in f.metadata}


def _plain(value: Any) -> Any:
    if isinstance(value, Factory):
        return value.text(OPTAX)
    return list(value) if isinstance(value, tuple) else value
