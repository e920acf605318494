"""All the choices of one fit: how they read and split the data, and how their defaults follow."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from uqflax.calibration import check_recalibration
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import Dependence
from uqflax.data.inputs import Inputs
from uqflax.data.preprocessing import outlier_rows
from uqflax.data.schema import Schema
from uqflax.data.splits import NO_ROWS, Split, Splits
from uqflax.engine.task import Recipe
from uqflax.engine.training import OPTAX, Training
from uqflax.errors import InputError
from uqflax.factories import Factory, choose, describe
from uqflax.likelihoods import LIKELIHOODS, Likelihood
from uqflax.methods import METHODS, Method
from uqflax.networks import NETWORKS, Architecture, as_network, split_dropout_rate
from uqflax.options import Options, option, saved_values
from uqflax.tables.containers import as_array

CHOICES: dict[str, Any] = {"method": METHODS, "network": NETWORKS, "likelihood": LIKELIHOODS}


class Scaling(Options):
    """How inputs and targets are transformed. Results are always transformed back."""

    log_targets: tuple[str, ...] = option((), "Positive targets to model on a log scale.")
    standardise: bool = option(True, "Scale inputs and targets by their training mean and sd.")
    robust: bool = option(True, "Keep a few outliers in an input from setting its scale.")

    @property
    def treats_outliers(self) -> bool:
        """Whether outliers among the inputs are clipped or left out."""
        return self.robust and self.standardise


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

    def read(self, x: Any, y: Any = None, **how: Any) -> Dataset:
        """`Dataset.read`, with any groups. Only the user's own network can use raw inputs."""
        own_network = "network" in self.own_code()
        standardise = self.scaling.standardise or not own_network
        return Dataset.read(
            x,
            y,
            groups=self.splits.groups,
            standardise=standardise,
            own_network=own_network,
            has_classes=self.likelihood and self.likelihood.is_classification,
            output_shape=self._output_shape if own_network else None,
            **how,
        )

    def _output_shape(self, input_spec: Inputs, targets: int) -> tuple[int, ...]:
        """Of the network's outputs for one row, if it were built for this many targets."""
        outputs = (self.likelihood or LIKELIHOODS["gaussian"]()).outputs(targets)
        return Architecture(self.network, input_spec, outputs, positions=None).output_shape

    def split(self, data: Dataset, has_test_set: bool = False) -> Split:
        """Find which rows depend on each other, and split all of them. A test set replaces the
        test split."""
        dependence = self.splits.dependence(data)
        splits = self.splits.resolve(len(data.usable), dependence.block_count(data.usable))
        splits = splits.replace(test_fraction=0.0) if has_test_set else splits
        return self.replace(splits=splits).split_rows(data, data.usable, dependence)

    def split_rows(self, data: Dataset, rows: np.ndarray, dependence: Dependence) -> Split:
        """Split some rows whose dependence is known, with folds only if `folds` is set."""
        split = self.splits.divide(rows, self.seed, dependence).without(self.rows_left_out(data))
        has_one_label = not data.schema.positions and data.soft_labels is None
        if data.schema.classes and has_one_label and self.sets == "per_class":
            return split.oversampling_rare_classes(np.nan_to_num(data.y[:, 0]).astype(int))
        return split

    def rows_left_out(self, data: Dataset) -> np.ndarray:
        """The few with a stray outlier among their inputs."""
        return outlier_rows(data) if self.scaling.treats_outliers else NO_ROWS

    def with_choices(self, data: Dataset) -> Self:
        """This config with the network and the likelihood chosen, and checked against the data."""
        has_classes, has_errors = data.schema.classes is not None, data.errors is not None
        likelihood = self.likelihood or LIKELIHOODS["categorical" if has_classes else "gaussian"]()
        if likelihood.is_classification != has_classes:
            raise InputError(
                f"The target holds {'classes' if has_classes else 'numbers'}, which "
                f"{type(likelihood).__name__} cannot model. Change the likelihood or the task."
            )
        check_recalibration(self.recalibration, likelihood, has_errors)
        if self.scaling.log_targets and (has_classes or has_errors):
            raise InputError("log_targets goes with neither classes nor known errors. Drop one.")
        moves_pixels, schema = self.training.crop or self.training.flip, data.schema
        if moves_pixels and not schema.is_image:
            raise InputError("crop and flip need images of shape (rows, height, width, channels).")
        if moves_pixels and schema.positions not in ((), schema.shape[:2]):
            raise InputError(
                f"crop and flip cannot move {schema.positions} targets with {schema.shape[:2]} "
                "pixels. Move both with augment."
            )
        if self.training.label_smoothing is not None and not has_classes:
            raise InputError("label_smoothing needs classes, and the target holds numbers.")
        default = "cnn" if data.schema.is_image else self.method.default_network
        network = self.method.network_for(self.network or as_network(default))
        return self.replace(network=network, likelihood=likelihood)

    def resolve(self, data: Dataset, splits: Sequence[Split]) -> Self:
        """This config with every default filled in, alike for these splits and all their folds.

        They can then share a program. The largest training set decides the defaults, and the
        smallest limits the batch size.
        """
        sizes = [len(rows) for split in splits for rows in split.training_sets]
        training, method = self.training, self.method
        for rows in max(sizes), min(sizes):
            training = training.resolve(rows, data.schema.is_image, method.step_factor)
            training = method.training_for(training)
        return self.with_choices(data).replace(training=training, splits=splits[0].options)

    def recipe(self, schema: Schema) -> Recipe:
        """What the engine needs of a resolved config."""
        targets, likelihood = len(schema.classes or schema.targets), self.likelihood
        network, dropout = split_dropout_rate(self.network)
        sizes = likelihood.outputs(targets), likelihood.shared(targets)
        return Recipe(
            architecture=Architecture(
                network,
                schema.input_spec,
                *sizes,
                trainable=self.training.trainable,
                positions=schema.positions,
            ),
            targets=targets,
            likelihood=likelihood,
            training=self.training,
            method=self.method,
            dropout=dropout,
        )

    def own_code(self) -> dict[str, Any]:
        """Those of the method, the network and the likelihood that are not built in."""
        chosen = {name: vars(self)[name] for name in CHOICES if vars(self)[name] is not None}
        return {name: c for name, c in chosen.items() if type(c) not in CHOICES[name].values()}

    def in_words(self) -> dict[str, str]:
        """The three choices, each with the options that are set."""
        return {n.capitalize(): describe(vars(self)[n], CHOICES[n], brief=True) for n in CHOICES}

    def to_json(self) -> dict[str, Any]:
        """Choices and factories become text that `from_json`, flags and config files all read."""
        saved: dict[str, Any] = {}
        for name, value in saved_values(self).items():
            if name in CHOICES:
                saved[name] = describe(value, CHOICES[name])
            elif isinstance(value, Options):
                saved[name] = {key: _plain(item) for key, item in saved_values(value).items()}
            else:
                saved[name] = value
        if not isinstance(groups := self.splits.groups, str | None):
            numbers = pd.factorize(as_array(groups, "groups").ravel())[0]
            saved["splits"]["groups"] = f"<labels {hashlib.sha256(numbers).hexdigest()[:16]}>"
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Any entry may be an object in place of its saved form."""
        as_text = {name: group for name, group in _groups().items() if type(saved[name]) is dict}
        return cls(**saved | {name: group(**saved[name]) for name, group in as_text.items()})


def _groups() -> dict[str, Any]:
    """The fields of a config that hold further options, and their classes."""
    return {f.name: f.type for f in dataclasses.fields(Config) if "help" not in f.metadata}


def _plain(value: Any) -> Any:
    if isinstance(value, Factory):
        return value.text(OPTAX)
    return list(value) if isinstance(value, tuple) else value
