import jax
import numpy as np
import pytest

from uqflax.engine.devices import aligned_empty, greatest, share, use_all_cores
from uqflax.engine.layout import mesh_for
from uqflax.errors import InputError


def test_cpu_devices_share_one_copy_of_the_data():
    array = aligned_empty((1000, 3), np.float32)
    shards = share(array, mesh_for(jax.device_count())).addressable_shards
    assert len(shards) == jax.device_count()
    assert {shard.data.unsafe_buffer_pointer() for shard in shards} == {array.ctypes.data}


def test_a_lost_host_is_one_line_with_the_remedy(monkeypatch):
    def lost(*_, **__):
        raise jax.errors.JaxRuntimeError("Connection closed\nby peer")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr("jax.experimental.multihost_utils.process_allgather", lost)
    with pytest.raises(OSError, match=r"Start all hosts again.*closed by peer"):
        greatest(0)


def test_asking_for_all_cores_too_late_says_when_to_ask(monkeypatch):
    count = jax.device_count()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(count + 1), raising=False)
    with pytest.raises(InputError, match=r"import blackjax.*right after importing uqflax"):
        use_all_cores()
