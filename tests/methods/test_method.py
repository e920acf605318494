"""Methods as a user would write them, on public names alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from tests.tasks import make_task
from uqflax.methods import Draws, Program, Runtime, Weights, fit_tasks, run, scan_batches

X, Y = small.curve()


@pytest.mark.parametrize("method", [uq.SNGP(random_features=8), uq.Ensemble(prior_function=3.0)])
def test_a_member_that_is_more_than_its_network_has_a_module_with_its_outputs(method):
    recipe, key, x = make_task(X, Y, range(40), method).recipe, jax.random.key(0), X[:5]

    def member(key):
        params, state = method.init(recipe, key, None)
        return Weights(optax.tree.random_like(key, params), state)

    stacked = jax.device_get(jax.jit(jax.vmap(member))(jax.random.split(key)))
    module, second = method.modules(recipe, stacked, key)[1], jax.tree.map(lambda a: a[1], stacked)
    expected = jax.jit(lambda weights: method.apply(recipe, weights, x, key, "predict")[0])(second)
    np.testing.assert_allclose(nnx.jit(lambda module: module(x))(module), expected, atol=1e-5)
    assert not np.allclose(module.network(jnp.float32(x)), expected, atol=0.1)
    np.testing.assert_array_equal(module.head.kernel[...], second.params["head.kernel"])


class Shifted(uq.Method):
    """Its loss is least 0.5 sds above the targets, and it counts its steps."""

    members: int = 2

    def init(self, recipe, key, start):
        weights = super().init(recipe, key, start)
        return weights._replace(state=weights.state | {"steps": jnp.int32(0)})

    def loss(self, replica, weights, batch, key):
        loss, state = super().loss(replica, weights, batch._replace(y=batch.y + 0.5), key)
        return loss, state | {"steps": state["steps"] + 1}


def test_a_method_needs_no_fit_and_may_keep_state_of_its_own():
    task = make_task(X, Y, range(140), Shifted(), validation_fraction=0.0)
    (draws,) = fit_tasks(X, [task])
    assert draws.weights.state["steps"].tolist() == [200, 200]
    x = task.x_scaler.to_float32(X[:140])
    outputs = jax.jit(task.recipe.method.outputs)(task.recipe, draws.arrays, x, jax.random.key(0))
    assert np.mean(outputs[..., 0] - task.y[:, 0], axis=1) == pytest.approx([0.5] * 2, abs=0.05)


class Totals(Program):
    """Adds up what its batches hold."""

    def start(self, data, replica):
        return {"x": jnp.zeros(2), "y": jnp.zeros(1)}

    def advance(self, data, replica, totals, steps):
        def step(totals, batch, number):
            return optax.tree.add(totals, {"x": batch.x.sum(0), "y": (batch.y**2).sum(0)}), number

        totals, numbers = scan_batches(step, totals, data, replica, steps)
        return totals, {"last": numbers[-1], "totals": totals}


class OneEpoch(uq.Method):
    def fit(self, data, tasks, runtime):
        return [Draws(ran.records, {}) for ran in run(Totals(), data, tasks, 2, [3, 1], runtime)]


@dataclasses.dataclass
class Heard(uq.Listener):
    values: list

    def block(self, block):
        self.values.append({name: array.tolist() for name, array in block.values.items()})


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_its_own_sees_each_row_once_in_an_epoch_and_is_logged(stream):
    rows = range(128), range(50, 178)
    tasks = [make_task(X, Y, each, OneEpoch(), validation_fraction=0.0) for each in rows]
    heard = Heard([])
    for draws in fit_tasks(X, tasks, Runtime(uq.Hardware(stream=stream), [heard])):
        totals = draws.arrays["totals"]  # of standardised columns
        np.testing.assert_allclose(totals["x"][:, -1], 0, atol=1e-4)
        np.testing.assert_allclose(totals["y"][:, -1], 128, rtol=1e-5)
        assert np.abs(totals["x"][:, 0]).min() > 1e-3
    assert heard.values == [{"last": [2] * 4}, {"last": [3] * 4}]
