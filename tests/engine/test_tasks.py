import jax
import numpy as np
import pytest

from tests import small
from uqflax.engine.tasks import DeviceData, by_task, replicate
from uqflax.model.preparation import prepare
from uqflax.studies.replicates import Replicates


def task(seed=0, stream=0, rows=range(100), data=None):
    data = data or small.dataset(*small.curve())
    return prepare(data, small.config(seed), np.array(rows), stream).task


def keys(tasks, count, purpose=0):
    each = jax.vmap(lambda replica: jax.random.key_data(replica.key(purpose)))
    return [
        list(map(tuple, k.tolist())) for k in by_task(each(replicate(tasks, count)), len(tasks))
    ]


def test_keys_depend_on_seed_stream_index_and_purpose_alone():
    first, other_seed, other_stream = keys([task(), task(seed=1), task(stream=1)], 4)
    assert len({*first, *other_seed, *other_stream, *keys([task()], 12, purpose=1)[0]}) == 24
    assert keys([task()], 12)[0][:4] == first
    assert keys([task(seed=9), task(seed=8), task(rows=range(50))], 4)[2] == first


def test_each_task_sees_its_own_scale_whatever_the_others_hold():
    x, y = small.curve()
    x[0, 0], x[150, 1] = 1e12, np.nan
    data = small.dataset(x, y)
    tasks = [task(data=data), task(rows=range(140, 200), data=data)]
    resident = jax.device_put(DeviceData.of(data.x, tasks))
    taken = jax.jit(DeviceData.take)(resident, 1, np.arange(60))
    expected = np.nan_to_num((x[140:] - np.nanmean(x[140:], 0)) / np.nanstd(x[140:], 0))
    assert np.asarray(taken.x[:, :2]) == pytest.approx(expected, abs=1e-5)
    assert np.asarray(taken.y[:, 0]) == pytest.approx(
        (y[140:] - y[140:].mean()) / y[140:].std(), abs=1e-5
    )
    assert resident.x.shape == data.x.shape


def test_simulations_share_no_key_with_each_other_or_with_a_fit():
    simulated = [jax.random.key_data(Replicates().keys(i)).tolist() for i in range(4)]
    fitted = [key for purpose in range(3) for key in keys([task()], 4, purpose)[0]]
    assert len({*(tuple(key) for each in simulated for key in each), *fitted}) == 24
