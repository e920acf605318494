import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec
from scipy import stats

from tests import small
from tests.tasks import make_task
from uqflax.engine.feed import DeviceData, Order, data_for, permute
from uqflax.engine.mesh import AXIS, Hardware, Layout, put
from uqflax.networks import Architecture, as_network

SIZE, STEPS = 8, 60


@jax.jit
def seen(seed, rows, start, window):
    order = Order(jax.random.key(seed), rows, start, window, resample=False)
    steps = jnp.arange(STEPS, dtype=jnp.int32)
    resampled = order._replace(resample=True).batches(steps, SIZE)
    return order.batches(steps, SIZE), resampled, order.validation(64)


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_is_a_new_permutation_of_the_rows_outside_the_window(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(24, 100)
    start, window = rng.integers(rows), rng.integers(rows // 2)
    batches, resampled, (positions, counts) = jax.device_get(seen(seed, rows, start, window))
    validation = set(positions[counts].tolist())
    assert validation == {(start + i) % rows for i in range(window)}
    training = sorted(set(range(rows)) - validation)
    per_epoch = -(-len(training) // SIZE)

    def epochs(positions):
        return positions[: 3 * per_epoch].reshape(3, -1)[:, : len(training)]

    assert (np.sort(epochs(batches)) == training).all()
    assert len(np.unique(epochs(batches), axis=0)) == 3
    assert validation.isdisjoint([*batches.ravel(), *resampled.ravel()])
    assert len(np.unique(np.sort(epochs(resampled)), axis=0)) == 1  # one bootstrap sample


def test_every_pair_of_rows_is_as_likely_to_come_first():
    epochs = jnp.arange(20_000)[:, None]
    first = jax.jit(permute)(jnp.zeros_like(epochs) + jnp.arange(2), 7, jax.random.key(0), epochs)
    _, counts = np.unique(first, axis=0, return_counts=True)
    assert len(counts) == 42
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_bootstrap_sample_repeats_rows_as_draws_with_replacement_do():
    order = Order(jax.random.key(0), 20_000, 0, 0, resample=True)
    counts = np.bincount(jax.jit(order.training)(jnp.arange(20_000)), minlength=20_000)
    assert np.bincount(counts)[:4] / 20_000 == pytest.approx(
        stats.poisson(1).pmf(range(4)), abs=0.01
    )


def test_each_task_sees_its_own_scale_whatever_the_others_hold():
    x, y = small.curve()
    x[0, 0], x[150, 1] = 1e12, np.nan
    tasks = [make_task(x, y, range(100)), make_task(x, y, range(140, 200))]
    on_device = jax.device_put(DeviceData.from_tasks(x, tasks))
    taken = jax.jit(DeviceData.take)(on_device, 1, np.arange(60))
    expected = np.nan_to_num((x[140:] - np.nanmean(x[140:], 0)) / np.nanstd(x[140:], 0))
    assert np.asarray(taken.x[:, :2]) == pytest.approx(expected, abs=1e-5)
    assert np.asarray(taken.y[:, 0]) == pytest.approx(
        (y[140:] - y[140:].mean()) / y[140:].std(), abs=1e-5
    )
    assert on_device.x.shape == x.shape


def test_a_streamed_dict_reaches_the_devices_in_its_own_dtypes():
    x = {"ids": 2**24 + np.arange(600).reshape(200, 3), "is_odd": np.arange(200) % 2 == 1}
    spec = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    reader = Architecture(as_network(lambda rngs: Constant()), spec, 2)
    task = make_task(*small.curve(), range(199, 99, -1))
    task = dataclasses.replace(task, recipe=task.recipe.replace(architecture=reader), x_scaler=None)
    positions, layout = np.arange(4 * jax.device_count()).reshape(-1, 4), Layout.balanced(99, 1)
    wanted = put((0 * positions[:, 0], positions), layout.mesh, PartitionSpec(AXIS))
    read = data_for(x, [task], Hardware(stream=True)).read(*wanted)
    assert (read["ids"].dtype, read["is_odd"].dtype) == (np.int32, bool)
    for name, array in x.items():
        np.testing.assert_array_equal(read[name], array[199 - positions])


class Constant(nnx.Module):
    def __call__(self, x):
        return jnp.zeros((len(x["ids"]), 2))
