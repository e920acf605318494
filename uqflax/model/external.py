"""Networks that were trained elsewhere, as a predictor. Nothing here guesses, scales or trains."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, describe_raw, is_tensor, read_tensor, take_rows
from uqflax.data.scaling import Scaler
from uqflax.data.schema import Schema, are_names
from uqflax.data.splits import NO_ROWS, Split
from uqflax.engine.task import Draws
from uqflax.errors import InputError
from uqflax.factories import Factory
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.likelihood import MIN_SCALE, Floored
from uqflax.model.config import Config, Scaling
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import ROWS, TOLERANCE
from uqflax.model.territory import territory_of, with_features
from uqflax.model.train import check_targets, stacked_weights
from uqflax.networks.template import call_module, set_mode
from uqflax.tables.containers import as_array, column_names
from uqflax.tables.names import find_columns
from uqflax.tables.reader import GUESS, as_table
from uqflax.tables.roles import Feature

TEST_FRACTION = 0.5
LEAST_SD = 1e-9  # Cancelling MIN_SCALE in float32 leaves errors of a hundredth of this.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Blank(Factory):
    """Builds modules like one that exists, with zeros for weights. Its text names their class."""

    graph: Any = None
    shapes: Any = None

    @classmethod
    def like(cls, module: nnx.Module) -> Self:
        graph, state = nnx.split(_for_prediction(module))
        return cls(type(module), graph=graph, shapes=jax.eval_shape(lambda: state))

    def __call__(self, *args: Any, **defaults: Any) -> nnx.Module:
        return nnx.merge(self.graph, jax.tree.map(jnp.zeros_like, self.shapes), copy=True)

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(lambda rngs: None)

    def _identity(self) -> tuple:
        return (id(self),)


class Members(NamedTuple):
    """The networks, and all that is known of them before they see any rows."""

    networks: list[nnx.Module]
    config: Config
    classes: tuple | None  # in the order of the outputs

    @classmethod
    def of(cls, given: Any, classes: Any, **options: Any) -> Self:
        """`options` are those of a `Config`."""
        networks = given if isinstance(given, Sequence) else [given]
        if not networks or not all(isinstance(network, nnx.Module) for network in networks):
            raise InputError("Give the networks as a list of trained flax.nnx.Module objects.")
        config = Config(
            method=f"ensemble(members={len(networks)})",
            network=Blank.like(networks[0]),
            scaling=Scaling(standardise=False, robust=False),
            **options,
        )
        if config.likelihood is None:
            raise InputError("Give the likelihood, which says what the networks' outputs mean.")
        if config.splits.folds or config.splits.calibration_fraction is not None:
            raise InputError("All rows but test_fraction calibrate. Give no other share, or folds.")
        if classes is not None:
            classes = tuple(as_array(classes, "classes").ravel().tolist())
            if not config.likelihood.is_classification or len(set(classes)) < len(classes):
                raise InputError("classes must be distinct, and need a categorical likelihood.")
        return cls(list(map(_for_prediction, networks)), config, classes)

    def read(self, x: Any, y: Any, errors: Any = None, mask: Any = None) -> Dataset:
        if x is None or y is None:
            raise InputError("Give both x and y, the held-out rows and their targets.")
        schema = self.schema(x, y)
        if errors is not None:
            schema = schema.replace(errors=tuple(f"{name} sd" for name in schema.targets))
        return Dataset.read_like(schema, x, y, errors, mask)

    def schema(self, x: Any, y: Any = None) -> Schema:
        """The inputs as they are, and as many targets or classes as the outputs stand for."""
        likelihood, groups = self.config.likelihood, self.config.splits.groups
        columns = [y] if isinstance(y, str) else y if _are_columns(x, y) else []
        schema = _input_schema(x, others=[*columns, groups] if isinstance(groups, str) else columns)
        outputs = _own_outputs(self.networks[0], _first_rows(schema, schema.read_inputs(x)[0]))
        _, *positions, width = outputs.shape
        values: Any = None if columns else y
        has_axis = np.ndim(values) == outputs.ndim  # for the targets, or for soft labels
        if likelihood.is_classification:
            count, classes = 1, self._classes(outputs, values)
        else:
            count, classes = _count_targets(likelihood, width), None
            count = count if y is None else np.shape(y)[-1] if has_axis else len(columns) or 1
            _check_width(likelihood, count, width)
        named = columns or (() if values is None or positions else as_table(y, GUESS, "y").names)
        return schema.replace(
            targets=tuple(named) if len(named) == count else _target_names(count),
            classes=classes,
            numbered=classes is not None,
            positions=tuple(positions),
            is_flat=count == 1 and (classes is not None or not has_axis),
        )

    def split(self, data: Dataset) -> Split:
        """Rows to calibrate and rows to test, with those that depend on each other together."""
        splits = self.config.splits
        share = TEST_FRACTION if splits.test_fraction is None else splits.test_fraction
        splits = splits.replace(test_fraction=share, calibration_fraction=0.0, folds=0)
        split = splits.divide(data.usable, self.config.seed, splits.dependence(data))
        return split.replace(train=NO_ROWS, calibration=split.train)

    def predictor(self, schema: Schema, x: Inputs) -> Predictor:
        """One that knows no rows. The first rows of `x` check that it computes what they do."""
        count = len(schema.targets)
        likelihood = self.config.likelihood.adapted(np.empty((0, count)), np.ones(count))
        if isinstance(likelihood, Floored):  # Its least sd is meant for standardised targets.
            likelihood = likelihood.replace(floors=(-MIN_SCALE,) * count)
        config = self.config.replace(likelihood=likelihood)
        recipe = config.recipe(schema)
        if recipe.architecture.shared:
            raise InputError(
                f"{type(likelihood).__name__} has values of its own to train, which these networks "
                "lack. For one level of noise, give it: Gaussian(noise_sd=...)."
            )
        predictor = Predictor(
            config=config,
            schema=schema,
            recipe=recipe,
            draws=Draws(stacked_weights(recipe.architecture, self.networks)._asdict(), {}),
            x_scaler=None if schema.is_raw else Scaler.identity(x.shape[-1]),
            y_scaler=Scaler.identity(count),
            split=Split(NO_ROWS, NO_ROWS, NO_ROWS),
            row_hashes=np.empty(0, np.uint64),
            territory=None,  # type: ignore[arg-type]
            ruled_out=("--folds",),
        )
        self._check_alike(predictor, rows := _first_rows(schema, x))
        if isinstance(likelihood, Floored):
            p = recipe.distribution(jnp.asarray(_own_outputs(self.networks[0], rows)))
            if (np.median(likelihood.variance(p), axis=0) < LEAST_SD**2).any():
                raise InputError(
                    f"The networks give sds below {LEAST_SD:g}. Give the targets, and have them "
                    "predict, in smaller units."
                )
        return predictor

    def predictor_for(self, data: Dataset, split: Split) -> Predictor:
        """One whose territory is that of the calibration rows, or failing those of the others."""
        predictor = self.predictor(data.schema, data.x)
        config = predictor.config.replace(splits=split.options).with_choices(data)
        check_targets(config.likelihood, None, data)
        config.likelihood.for_training(  # for its checks
            data.y[data.usable], predictor.y_scaler, False, data.errors is not None
        )
        rows = split.calibration if len(split.calibration) else split.test
        clusters = split.dependence.clusters(rows)
        predictor = predictor.replace(
            config=config,
            split=split,
            row_hashes=data.row_hashes,
            territory=territory_of(data, rows, predictor.x_scaler, True, clusters),
            notes=(*data.notes, *split.dependence.notes),
        )
        # The networks never saw these rows, so their own spacing is the threshold.
        known = Split(rows, NO_ROWS, NO_ROWS, dependence=split.dependence)
        return with_features([predictor], data, known)[0]

    def _classes(self, outputs: np.ndarray, y: Any) -> tuple:
        width = outputs.shape[-1]
        if width < 2:
            raise InputError("The networks give one logit. For two classes, return (0, logit).")
        if (outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=0.01):
            raise InputError("The networks give probabilities. Return logits, or their logs.")
        if self.classes is None and y is not None and np.asarray(y).dtype.kind not in "biuf":
            raise InputError("Give the labels as classes=, in the order of the networks' outputs.")
        if self.classes is not None and len(self.classes) != width:
            raise InputError(f"There are {len(self.classes)} classes, but {width} logits.")
        return self.classes or tuple(range(width))

    def _check_alike(self, predictor: Predictor, x: Inputs) -> None:
        """Members share one structure, and some settings, such as an activation, have no shape."""
        architecture, stacked = predictor.recipe.architecture, predictor.draws.weights
        rebuilt = architecture.modules(stacked, predictor.default_key)
        for number, pair in enumerate(zip(self.networks, rebuilt, strict=True)):
            given, made = (_own_outputs(network, x) for network in pair)
            if not np.isfinite(given).all():
                raise InputError(f"Network {number} gives outputs that are not finite.")
            if not np.allclose(made, given, atol=TOLERANCE * np.abs(given).max()):
                raise InputError(
                    f"Network {number} differs from the first in more than its weights, as in an "
                    "activation. Give networks of one architecture."
                )


def _for_prediction(module: nnx.Module) -> nnx.Module:
    """A copy with dropout off and batch statistics fixed, less what earlier calls have sown."""
    copy = nnx.clone(module)
    nnx.pop(copy, nnx.Intermediate)
    set_mode(copy, "predict")
    return copy


def _own_outputs(network: nnx.Module, x: Inputs) -> np.ndarray:
    outputs = call_module(nnx.clone(network), x, jax.random.key(0), "predict")
    if getattr(outputs, "ndim", 0) < 2:
        found = getattr(outputs, "shape", type(outputs).__name__)
        raise InputError(f"The networks must return one array (rows, outputs), but gave {found}.")
    return np.asarray(outputs, np.float32)


def _first_rows(schema: Schema, x: Inputs) -> Inputs:
    rows = take_rows(x, slice(ROWS))
    return jax.tree.map(lambda a, spec: jnp.asarray(a, spec.dtype), rows, schema.input_spec)


def _input_schema(x: Any, others: Sequence[str]) -> Schema:
    """Unlike a fit's, it neither sorts, drops nor encodes a column. `others` are no inputs."""
    if isinstance(x, Mapping) or (hasattr(x, "dtype") and as_array(x, "x").dtype.kind in "biu"):
        return Schema((), (), raw=describe_raw(x))
    if is_tensor(x):
        return Schema((), (), shape=read_tensor(x).shape[1:])
    table = as_table(x, GUESS)
    left_out = find_columns(others, table.names)
    names = tuple(name for name in table.names if name not in left_out)
    return Schema(tuple(map(Feature, names)), (), unnamed=names)


def _are_columns(x: Any, y: Any) -> bool:
    return y is not None and are_names(y) and set(y) <= set(column_names(x, "x"))


def _target_names(count: int) -> tuple[str, ...]:
    return as_table(np.zeros((1, count)), GUESS, "y").names


def _count_targets(likelihood: Likelihood, width: int) -> int:
    return next((n for n in range(1, width) if likelihood.outputs(n) >= width), width)


def _check_width(likelihood: Likelihood, targets: int, width: int) -> None:
    if (wanted := likelihood.outputs(targets)) != width:
        raise InputError(
            f"The networks give {width} output(s), but {type(likelihood).__name__} takes {wanted} "
            f"for {targets} target(s). If they give only means, use Gaussian(noise_sd=...)."
        )
