import jax

from tests import small
from tests.tasks import make_task
from uqflax.engine.task import replicate
from uqflax.studies.sbc import Replicates


def task(seed=0, stream=0, rows=range(100)):
    return make_task(*small.curve(), rows, seed=seed, stream=stream)


def keys(tasks, count, purpose=0):
    each = jax.vmap(lambda replica: jax.random.key_data(replica.key(purpose)))
    by_task = each(replicate(tasks, count)).reshape(len(tasks), count, -1)
    return [list(map(tuple, of_task)) for of_task in by_task.tolist()]


def test_keys_depend_on_seed_stream_index_and_purpose_alone():
    first, other_seed, other_stream = keys([task(), task(seed=1), task(stream=1)], 4)
    assert len({*first, *other_seed, *other_stream, *keys([task()], 12, purpose=1)[0]}) == 24
    assert keys([task()], 12)[0][:4] == first
    assert keys([task(seed=9), task(seed=8), task(rows=range(50))], 4)[2] == first


def test_simulations_share_no_key_with_each_other_or_with_a_fit():
    simulated = [jax.random.key_data(Replicates().keys(i)).tolist() for i in range(4)]
    fitted = [key for purpose in range(3) for key in keys([task()], 4, purpose)[0]]
    assert len({*(tuple(key) for each in simulated for key in each), *fitted}) == 24
