"""All the choices of one fit: how they read and split the data, and how their defaults follow."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from uqflax.calibration import check_recalibration
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import Dependence
from uqflax.data.inputs import Inputs
from uqflax.data.preprocessing import outlier_rows
from uqflax.data.reduction import MANY_TARGETS, PATTERNS
from uqflax.data.schema import Schema
from uqflax.data.splits import NO_ROWS, Split, Splits
from uqflax.engine.task import Recipe
from uqflax.engine.training import OPTAX, Training
from uqflax.errors import InputError
from uqflax.factories import Factory, choose, describe
from uqflax.likelihoods import LIKELIHOODS, Gaussian, Likelihood
from uqflax.likelihoods.censored import Censored
from uqflax.methods import METHODS, Method
from uqflax.model.candidates import candidates_for
from uqflax.model.overrides import CHOICES, flatten, full_name, override, short_name
from uqflax.model.stack import ALL_METHODS, Stack
from uqflax.model.supports import declarations, declared_supports
from uqflax.networks import NETWORKS, Architecture, as_network, split_dropout_rate
from uqflax.options import Options, option, saved_values
from uqflax.tables.containers import as_array
from uqflax.tables.names import find_all

# What a candidate of a stack has of its own. It shares all else with the fit.
OWN_GROUPS = "training", "scaling"
OWN_FIELDS = *CHOICES, *OWN_GROUPS


class Scaling(Options):
    """How inputs and targets are transformed. Results are always transformed back."""

    log_targets: tuple[str, ...] = option((), "Positive targets to model on a log scale.")
    support: tuple[str, ...] = option(
        (),
        "The values that targets can take, as in mass=0:, share=0:1, visits=counts, "
        "stars=1:5:whole or mass=none. With no name, it is for every target.",
        convert=declarations,
        omit_default=True,
    )
    clip: bool = option(
        False,
        "Train as if there were no support, and only clip predictions to it.",
        omit_default=True,
    )
    standardise: bool = option(True, "Scale inputs and targets by their training mean and sd.")
    robust: bool = option(True, "Keep a few outliers in an input from setting its scale.")
    unskew: bool = option(
        False,
        "Take a logarithm, or a curve like one, of each skewed or heavy-tailed input of a table.",
        omit_default=True,
    )
    whiten: bool = option(
        False,
        "Give the network the principal components of a table's inputs, as suits spectra.",
        omit_default=True,
    )
    reduce: int | None = option(
        None,
        "Train on this many principal components of the targets, as suits curves and fields.",
        at_least=1,
        omit_default=True,
    )

    @property
    def treats_outliers(self) -> bool:
        """Whether outliers among the inputs are clipped or left out."""
        return self.robust and self.standardise


class Config(Options):
    """A method, a network and a likelihood are independent choices."""

    method: Any = option(
        "ensemble",
        f"One of {', '.join(ALL_METHODS)}, or your own.",
        convert=lambda given: choose(given, Method, ALL_METHODS),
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
    noiseless: bool = option(
        False,
        "The same inputs always give the same targets, so all the error is epistemic.",
        omit_default=True,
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

    @property
    def is_stack(self) -> bool:
        return isinstance(self.method, Stack)

    @property
    def candidates(self) -> dict[str, Self]:
        """Those of a stack that is resolved, by name. Any other fit has none."""
        listed = (self.is_stack and self.method.candidates) or {}
        return listed if all(isinstance(each, Config) for each in listed.values()) else {}

    @property
    def parts(self) -> list[Self]:
        """What is trained: the candidates of a stack, or else this config itself."""
        return list(self.candidates.values()) if self.is_stack else [self]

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
        splits = self._resolved_splits(data, data.usable, dependence)
        splits = splits.replace(test_fraction=0.0) if has_test_set else splits
        return self.replace(splits=splits).split_rows(data, data.usable, dependence)

    def split_rows(self, data: Dataset, rows: np.ndarray, dependence: Dependence) -> Split:
        """Split some rows whose dependence is known, with folds only if set or for a stack."""
        splits = self._resolved_splits(data, rows, dependence) if self.is_stack else self.splits
        split = splits.divide(rows, self.seed, dependence).without(self.rows_left_out(data))
        has_one_label = not data.schema.positions and data.soft_labels is None
        if data.schema.classes and has_one_label and self.sets == "per_class":
            return split.oversampling_rare_classes(np.nan_to_num(data.y[:, 0]).astype(int))
        return split

    def _resolved_splits(self, data: Dataset, rows: np.ndarray, dependence: Dependence) -> Splits:
        wanted = self.method.folds if self.is_stack else None
        return self.splits.resolve(len(data.usable), dependence.block_count(rows), wanted)

    def rows_left_out(self, data: Dataset) -> np.ndarray:
        """The few with a stray outlier among their inputs."""
        return outlier_rows(data) if self.scaling.treats_outliers else NO_ROWS

    def with_choices(self, data: Dataset) -> Self:
        """This config with the network and the likelihood chosen, and checked against the data.

        A stack leaves both to its candidates.
        """
        if self.noiseless and data.schema.classes:
            raise InputError("noiseless is for numbers, and the target holds classes. Drop it.")
        if self.is_stack:
            for part in self.parts:
                part.replace(recalibration=self.recalibration).with_choices(data)
            return self
        has_classes, has_errors = data.schema.classes is not None, data.errors is not None
        likelihood = self.likelihood or LIKELIHOODS["categorical" if has_classes else "gaussian"]()
        if likelihood.is_classification != has_classes:
            raise InputError(
                f"The target holds {'classes' if has_classes else 'numbers'}, which "
                f"{type(likelihood).__name__} cannot model. Change the likelihood or the task."
            )
        if self.scaling.support and has_classes:
            raise InputError("The target holds classes. For a support, give --task=regression.")
        with_support = self.replace(likelihood=likelihood).likelihood_for(data.schema)
        check_recalibration(self.recalibration, with_support, has_errors)
        if self.scaling.log_targets and (has_classes or has_errors):
            raise InputError("log_targets goes with neither classes nor known errors. Drop one.")
        is_reshaped = self.scaling.unskew or self.scaling.whiten
        if is_reshaped and not (data.schema.is_table and self.scaling.standardise):
            raise InputError("unskew and whiten need a table, with standardise left on.")
        if self.scaling.reduce:
            self._check_reduction(with_support, data)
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

    def _check_reduction(self, likelihood: Likelihood, data: Dataset) -> None:
        is_plain = type(likelihood) is Gaussian and likelihood.noise_sd is None
        if not is_plain or self.method.kind != "members" or data.errors is not None:
            raise InputError(
                "reduce needs an ensemble, bootstrap or dropout with the gaussian likelihood, and "
                "no support, noise_sd or known errors."
            )
        data.schema.refuse_positions("reduce")
        targets, rows = len(data.schema.targets), len(data.usable)
        if targets < MANY_TARGETS or (self.scaling.reduce or 0) > min(targets, rows // 2):
            raise InputError(
                f"reduce needs {MANY_TARGETS} targets or more, and can keep as many components as "
                f"there are targets ({targets:,}), up to half of the rows ({rows:,})."
            )

    def likelihood_for(self, schema: Schema) -> Likelihood:
        """The likelihood that was chosen, within any supports that are declared."""
        supports = declared_supports(self.scaling.support, schema.targets)
        if all(each.is_real_line for each in supports) or isinstance(self.likelihood, Censored):
            return self.likelihood
        logged = find_all(self.scaling.log_targets, schema.targets)
        censored = Censored.around(self.likelihood, supports, [n in logged for n in schema.targets])
        return censored.replace(is_clipped=self.scaling.clip)

    def resolve(self, data: Dataset, splits: Sequence[Split]) -> Self:
        """This config with every default filled in, alike for these splits and all their folds.

        They can then share a program. The largest training set decides the defaults, and the
        smallest limits the batch size.
        """
        if self.is_stack:
            config = self.replace(splits=splits[0].options)
            inner, chosen = [s.for_weights()[0] for s in splits], config.chosen_candidates(data)
            resolved = {name: each.resolve(data, inner) for name, each in chosen.items()}
            stack = Stack(effort=self.method.chosen_effort, candidates=resolved)
            return config.replace(method=stack)
        sizes = [len(rows) for split in splits for rows in split.training_sets]
        training, method = self.training, self.method
        for rows in max(sizes), min(sizes):
            training = training.resolve(rows, data.schema.is_image, method.step_factor)
            training = method.training_for(training)
        return self.with_choices(data).replace(training=training, splits=splits[0].options)

    def chosen_candidates(self, data: Dataset) -> dict[str, Self]:
        """A stack's own and its effort's, each with its network and likelihood chosen."""
        if self.candidates:
            return {name: self._as_candidate(each) for name, each in self.candidates.items()}
        effort, listed = self.method.chosen_effort, self.method.candidates or {}
        given = _options_of({name: vars(self)[name] for name in OWN_FIELDS if name != "method"})
        blank = self._as_candidate(type(self)())
        chosen = _of_effort(effort, blank, data, given) if effort else {}
        unused = set() if effort else set(given)
        for name, own in listed.items():
            own = own if isinstance(own, Mapping) else {"method": own}
            try:
                own = _options_of(({"method": name} if name in METHODS else {}) | dict(own))
                chosen[name] = override(blank, data, given | own)
            except InputError as error:
                raise InputError(f"The candidate {name!r}: {error}") from None
            unused &= own.keys()
        if unused:
            raise InputError(
                f"Each candidate sets its own {min(unused)}. Do not give it to the fit."
            )
        return chosen

    def _as_candidate(self, config: Self) -> Self:
        """`config` with the seed, splits and calibration of this one."""
        return self.replace(**{name: vars(config)[name] for name in OWN_FIELDS})

    def program(self, schema: Schema) -> Hashable:
        """Equal for resolved configs that can be trained as one batch."""
        return tuple((jax.tree.structure(p.recipe(schema)), p.training.steps) for p in self.parts)

    def recipe(self, schema: Schema) -> Recipe:
        """What the engine needs of a resolved config."""
        targets, likelihood = len(schema.classes or schema.targets), self.likelihood_for(schema)
        targets = self.scaling.reduce + PATTERNS if self.scaling.reduce else targets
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
        own = {name: c for name, c in chosen.items() if type(c) not in CHOICES[name].values()}
        has_own = any(each.own_code() for each in self.candidates.values())
        return own | {"method": self.method} if has_own else own

    def in_words(self) -> dict[str, str]:
        """The three choices, each with the options that are set."""
        if self.is_stack:
            effort = self.method.chosen_effort
            return {"Method": f"stack(effort={effort!r})" if effort else "stack of own candidates"}
        return {n.capitalize(): describe(vars(self)[n], CHOICES[n], brief=True) for n in CHOICES}

    def to_json(self) -> dict[str, Any]:
        """Choices and factories become text that `from_json`, flags and config files all read."""
        saved: dict[str, Any] = {}
        for name, value in saved_values(self).items():
            if name in CHOICES:
                if isinstance(value, Stack):  # Its candidates are saved on their own.
                    value = Stack(effort=value.chosen_effort)
                saved[name] = value and describe(value, CHOICES[name])
            elif isinstance(value, Options):
                saved[name] = {key: _plain(item) for key, item in saved_values(value).items()}
            else:
                saved[name] = value
        if not isinstance(groups := self.splits.groups, str | None):
            numbers = pd.factorize(as_array(groups, "groups").ravel())[0]
            saved["splits"]["groups"] = f"<labels {hashlib.sha256(numbers).hexdigest()[:16]}>"
        for name, candidate in self.candidates.items():
            own = {key: value for key, value in candidate.to_json().items() if key in OWN_FIELDS}
            saved.setdefault("candidates", {})[name] = own
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Any entry may be an object in place of its saved form."""
        as_text = {name: group for name, group in _groups().items() if type(saved[name]) is dict}
        return cls(**saved | {name: group(**saved[name]) for name, group in as_text.items()})


def _of_effort(effort: str, blank: Any, data: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    """Its candidates with the user's options, less those that these rule out or make alike."""
    chosen: dict[str, Config] = {}
    refusals, schema = [], data.schema
    # By all rows, since a candidate is refused if any of them lies outside its support.
    settled = find_all(given.get("log_targets", ()), schema.targets)
    for name, own in candidates_for(effort, data, data.usable, blank.noiseless, settled).items():
        own = _options_of(own)
        if "support" in given:  # A logarithm needs a lower bound, which this may have removed.
            declared = declared_supports(given["support"], schema.targets)
            if "support" in own and all(each.is_real_line for each in declared):
                continue
            floors = dict(zip(schema.targets, (each.low for each in declared), strict=True))
            logged = tuple(n for n in own.get("log_targets", ()) if floors[n] > -np.inf)
            own |= {"log_targets": logged, "clip": False}
        for theirs, ours in (("schedule", "learning_rate"), ("optimizer", "weight_decay")):
            if theirs in given:
                own.pop(ours, None)
        try:
            config = _overridden(blank, data, own, given)
            is_logged, has_errors = bool(config.scaling.log_targets), bool(schema.errors)
            config.likelihood.check_options(len(schema.targets), is_logged, has_errors)
        except InputError as error:
            refusals.append(error)
            continue
        if config not in chosen.values():
            chosen[name] = config
    if not chosen:
        raise refusals[0]
    return chosen


def _overridden(blank: Any, data: Dataset, own: dict[str, Any], given: dict[str, Any]) -> Config:
    """A candidate gives up its reduction if the user's options do not go with one."""
    with contextlib.suppress(InputError):
        return override(blank, data, own | given)
    return override(blank, data, own | {"reduce": None} | given)


def _options_of(candidate: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, by their full names. A `Training` or `Scaling` gives all that it sets."""
    groups = {name: _groups()[name]() for name in OWN_GROUPS}
    options: dict[str, Any] = {}
    for name, value in flatten(candidate).items():
        if name in groups and type(value) is type(groups[name]):
            options |= {n: v for n, v in vars(value).items() if v != vars(groups[name])[n]}
        elif name in groups and isinstance(value, Mapping):
            options |= _options_of(value)
        elif name in CHOICES and value is None:
            continue
        elif full_name(name).partition(".")[0] in CHOICES or any(
            name in vars(group) for group in groups.values()
        ):
            options[full_name(name)] = value
        else:
            raise InputError(
                f"It cannot set {short_name(name)!r}. A candidate has its own options of the "
                "method, network, likelihood, training and scaling."
            )
    if Config(method=options.get("method", Config.method)).is_stack:
        raise InputError("A stack cannot be a candidate. List its candidates instead.")
    return options


def _groups() -> dict[str, Any]:
    """The fields of a config that hold further options, and their classes."""
    return {f.name: f.type for f in dataclasses.fields(Config) if "help" not in f.metadata}


def _plain(value: Any) -> Any:
    if isinstance(value, Factory):
        return value.text(OPTAX)
    return list(value) if isinstance(value, tuple) else value
