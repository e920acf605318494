"""What tells one run from another: its options and data, and a few outputs of the user's own code.

A run holds only the name of such code, and two lambdas or two edits of a class share a name.
"""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.conformal.intervals import Band
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.data.schema import Schema
from uqflax.engine.hosts import fetch
from uqflax.engine.mesh import Hardware, place
from uqflax.engine.task import Batch
from uqflax.factories import ADDRESS
from uqflax.likelihoods import Categorical
from uqflax.model.calibrate import Fold
from uqflax.model.config import OWN_FIELDS, Config
from uqflax.model.predictor import Predictor
from uqflax.model.run_files import digest_of
from uqflax.networks import Architecture
from uqflax.networks.start import start_bytes

Provenance = dict[str, Any]
Probe = dict[str, Any]  # inputs "x", the "values" predicted for them, and the "scale" of those

ROWS, MOST_VALUES = 8, 64
# Of the outputs' own scale. Devices round differently, and far more so in 16-bit floats.
TOLERANCE, TOLERANCE_16_BIT = 1e-3, 5e-2


def provenance_of(config: Config, data: Dataset, test: Dataset | None, start: Any) -> Provenance:
    """All that decides a run's results, in the form that JSON gives back. `config` is resolved."""
    provenance = {
        "data": data.fingerprint,
        "test data": None if test is None else test.fingerprint,
        "start": None if start is None else digest_of(start_bytes(start)),
        "columns": {k: v for k, v in data.schema.to_json().items() if k != "left_out"},
    }
    provenance |= _options_of(config, data)
    for candidate, own in config.candidates.items():
        options = _options_of(own, data, only=OWN_FIELDS)
        provenance |= {f"{name} of {candidate}": value for name, value in options.items()}
    return json.loads(json.dumps(provenance))


def _options_of(config: Config, data: Dataset, only: Collection[str] = ()) -> Provenance:
    options: Provenance = {}
    for name, value in config.to_json().items():
        if name == "candidates":
            options[name] = list(value)
        elif not only or name in only:
            options |= value if isinstance(value, dict) else {name: value}
    if config.training.augment and not config.is_stack:
        options["traced augment"] = _digest_of_augment(config, data)
    return options


def first_outputs(config: Config, schema: Schema, hardware: Hardware) -> list[float] | None:
    """Those of the user's own networks before training; None for built-in ones."""
    found = []
    for built in _own_networks(config, schema):
        outputs = _untrained_outputs(place(built, hardware, built.partitioning), hardware)
        found += np.asarray(fetch(outputs), float).tolist()
    return found or None


def _own_networks(config: Config, schema: Schema) -> Iterator[Architecture]:
    own = (part for part in config.parts if "network" in part.own_code())
    return (part.recipe(schema).architecture.as_built() for part in own)


def starts_as_before(
    config: Config, schema: Schema, hardware: Hardware, before: list[float] | None
) -> bool:
    if before is None or (now := first_outputs(config, schema, hardware)) is None:
        return True

    def program() -> list[jax.Array]:
        return [_untrained_outputs(built, hardware) for built in _own_networks(config, schema)]

    scale = np.abs(np.nan_to_num(before, posinf=0, neginf=0)).max()
    return _agree(np.array(now), np.array(before), scale, program)


def probe(predictor: Predictor, x: Inputs) -> Probe:
    """The predictions for the first rows of `x`, or for random ones if it has none."""
    if num_rows(x):
        x = take_rows(x, slice(ROWS))
    else:
        x = _random_rows(predictor.recipe.architecture)
        x = x if predictor.x_scaler is None else predictor.x_scaler.undo(x)
    p: Any = predictor.predict(x)
    if predictor.schema.classes:  # Logs, since a sure model's probabilities would hide a change.
        values = np.log(p.probs + 1e-30)
        return {"x": x, "values": values, "scale": 1 + np.abs(values).max(axis=1, keepdims=True)}
    return {"x": x, "values": np.stack([p.mean, p.std]), "scale": p.std + p.mean.std(axis=0)}


def predicts_as_before(predictor: Predictor, before: Probe) -> bool:
    now = probe(predictor, before["x"])["values"]
    return _agree(now, before["values"], before["scale"], _program(predictor))


def scores_as_before(fold: Fold) -> bool:
    """For format 1, which saved no predictions but those behind its conformal scores.

    Runs that predict with dropout masks, or with a likelihood's own class probabilities, are let
    through: it may have drawn other masks, and it ignored those probabilities.
    """
    predictor, rows = fold.predictor, slice(4 * ROWS)
    if not len(fold.y) or "passes" in predictor.recipe.method.draw_axes:
        return True
    p: Any = predictor.predict(*take_rows((fold.x, fold.errors), rows))
    if not predictor.schema.classes:  # to a twentieth of an sd
        now = Band.from_prediction(p, "scaled").scores(fold.y[rows])
        return _agree(now, fold.summary[rows], 0.05 / TOLERANCE, _program(predictor))
    is_plain = type(predictor.recipe.likelihood) is Categorical
    return not is_plain or _agree(p.probs, fold.summary[rows], 1.0, _program(predictor))


def _digest_of_augment(config: Config, data: Dataset) -> str:
    """Of its jaxpr. A few outputs could miss a change to what it does only now and then."""
    schema, rows = data.schema, config.training.batch_size or 0
    width = len(schema.classes or schema.targets)
    y: Any = jax.ShapeDtypeStruct((rows, *schema.positions, width), np.float32)
    batch = Batch(
        config.recipe(schema).architecture.batch_spec(rows), y, y if schema.errors else None
    )
    program = jax.make_jaxpr(config.training.augment)(batch, jax.random.key(0))
    constants = (np.asarray(constant).tobytes() for constant in program.consts)
    return digest_of([ADDRESS.sub("", str(program)).encode(), *constants])[:16]


@functools.partial(jax.jit, static_argnums=1)
def _untrained_outputs(architecture: Architecture, hardware: Hardware) -> jax.Array:
    def nonzero(array: jax.Array) -> jax.Array:  # A layer that starts at 0 would hide the others.
        pattern = 0.1 * jnp.cos(jnp.arange(array.size)).reshape(array.shape)
        return jnp.where(array.any(), array, pattern.astype(array.dtype))

    weights = place(
        architecture.init(key := jax.random.key(0)), hardware, architecture.partitioning
    )
    weights = weights._replace(params=jax.tree.map(nonzero, weights.params))
    x = jax.tree.map(jnp.asarray, architecture.cast_inputs(_random_rows(architecture)))
    with jax.default_matmul_precision("highest"):
        return architecture.apply(weights, x, key, "dropout")[0].T.ravel()[:MOST_VALUES]


def _program(predictor: Predictor) -> Callable[[], Any]:
    row = predictor.recipe.architecture.batch_spec(1)
    key = predictor.default_key
    return lambda: [p.outputs(jax.tree.map(jnp.zeros_like, row), key) for p in predictor.parts]


def _random_rows(architecture: Architecture) -> Inputs:
    """Half are positive, for a network that takes logs. Ids and masks are 0 or 1, and mostly 1."""

    def rows_like(spec: jax.ShapeDtypeStruct) -> np.ndarray:
        rows = np.random.RandomState(0).normal(size=spec.shape)  # NumPy never changes this stream.
        rows[::2] = np.abs(rows[::2])
        return rows if jnp.issubdtype(spec.dtype, jnp.floating) else (rows > -1).astype(spec.dtype)

    return jax.tree.map(rows_like, architecture.batch_spec(ROWS))


def _agree(now: np.ndarray, before: np.ndarray, scale: Any, program: Callable[[], Any]) -> bool:
    def within(tolerance: float) -> bool:
        allowed = tolerance * np.nan_to_num(scale, nan=np.finfo(float).max)
        return np.allclose(now, before, rtol=1e-5, atol=allowed, equal_nan=True)

    if now.shape != before.shape:
        return False
    return within(TOLERANCE) or (
        within(TOLERANCE_16_BIT) and "f16[" in str(jax.make_jaxpr(program)())
    )
