"""Tasks and architectures for the tests of the engine, the methods and the networks."""

import jax
import numpy as np

import uqflax as uq
from tests import small
from uqflax.data.scaling import Scaler
from uqflax.methods import Recipe, Task
from uqflax.networks import Architecture, as_network


def architecture(network, shape=(2,), outputs=2, shared=0):
    spec = jax.ShapeDtypeStruct(shape, np.float32)
    return Architecture(as_network(network), spec, outputs, shared)


def make_task(
    x,
    y,
    rows,
    method=small.SETTINGS["method"],
    network=small.SETTINGS["network"],
    seed=0,
    stream=0,
    **training,
):
    """The task that `small.fit` would make of these rows. Integers in y are classes."""
    rows, y = np.asarray(rows), y.reshape(len(y), -1)
    if y.dtype.kind == "i":
        likelihood, targets, y = uq.Categorical(), int(y.max()) + 1, y[rows]
    else:
        scaler = Scaler.fit(y, rows)
        targets, y = y.shape[1], scaler.apply(y[rows])
        likelihood = uq.Gaussian().adapted(y, scaler.scale)
    training = small.SETTINGS["training"].replace(**training).resolve(len(rows))
    recipe = Recipe(
        architecture=architecture(network, x.shape[1:], likelihood.outputs(targets)),
        targets=targets,
        likelihood=likelihood,
        training=method.training_for(training),
        method=method,
    )
    return Task(recipe, rows, Scaler.fit(x, rows), y, seed=seed, stream=stream)
