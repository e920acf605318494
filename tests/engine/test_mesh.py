import jax
import numpy as np
import pytest

import uqflax as uq
from uqflax.engine.mesh import (
    Cost,
    Layout,
    aligned_empty,
    check_host,
    choose_data_axis,
    mesh_for,
    plan,
    share,
    use_all_cores,
)

LARGE = Cost(state_bytes=10**8, activation_bytes=10**8, rows=1024, flops=10**11)


@pytest.mark.parametrize("max_chunk", [None, 1, 2, 5])
def test_any_count_of_replicas_survives_its_layout(max_chunk):
    for count in range(1, 30):
        layout = Layout.balanced(count, max_chunk)
        assert layout.chunk <= (max_chunk or count)
        assert (layout.slots()[:, 0] < count).all()  # No wave is all padding.
        assert layout.gather(layout.scatter(np.arange(count))).tolist() == list(range(count))


@pytest.mark.parametrize(
    ("replicas", "cost", "data_axis"),
    [
        (4, LARGE, 8),  # All 32 devices work.
        (32, LARGE, 1),
        (4, LARGE._replace(flops=10**6), 1),
        (4, LARGE._replace(rows=8), 2),
    ],
)
def test_spare_devices_share_a_batch_if_each_keeps_enough_work(replicas, cost, data_axis):
    assert choose_data_axis(replicas, cost, 32) == data_axis


@pytest.mark.parametrize(
    ("axes", "names"),
    [((5, None), "data_axis"), ((None, 5), "model_axis"), ((8, 8), "data_axis × model_axis")],
)
def test_the_axes_must_divide_the_devices(monkeypatch, axes, names):
    monkeypatch.setattr(jax, "device_count", lambda: 32)
    assert uq.Hardware(data_axis=4).model_axes() == [1, 2, 4, 8]
    with pytest.raises(uq.InputError, match=f"^{names} must divide the 32 devices"):
        plan(4, LARGE, 0, uq.Hardware(data_axis=axes[0], model_axis=axes[1]))


@pytest.mark.parametrize("chunk", [None, 1, 4])
def test_stages_cover_the_replicas_and_leave_room_for_a_checkpoint(chunk):
    cost = Cost(state_bytes=10**6, activation_bytes=10**5)
    layouts = plan(100, cost, 10**7, uq.Hardware(memory_gb=0.06, chunk=chunk))
    assert len(layouts) > 1 and sum(layout.replicas for layout in layouts) == 100
    assert len({(layout.mesh, layout.chunk) for layout in layouts}) == 1  # one program
    assert all(10**7 + 2 * cost.state_bytes * layout.slots().size <= 6e7 for layout in layouts)


def test_what_cannot_fit_is_refused_with_its_size_and_a_remedy():
    with pytest.raises(uq.InputError, match=r"need 1.4 GB .* is 500 MB. Use a smaller network"):
        plan(1, LARGE, 10**9, uq.Hardware(memory_gb=0.5, data_axis=1, model_axis=1))
    with pytest.raises(uq.InputError, match=r"need 2,000,000.0 GB on the host.* Use fewer"):
        check_host(10**6, 10**9)


def test_a_fit_is_refused_before_it_allocates():
    x = np.random.default_rng(0).normal(size=(500, 2))
    with pytest.raises(uq.InputError, match="GB of device memory"):
        uq.fit(x, x[:, 0], network=uq.MLP(width=16384, depth=64))
    assert max((array.nbytes for array in jax.live_arrays()), default=0) < 10**8


def test_cpu_devices_share_one_copy_of_the_data():
    array = aligned_empty((1000, 3), np.float32)
    shards = share(array, mesh_for(jax.device_count())).addressable_shards
    assert len(shards) == jax.device_count()
    assert {shard.data.unsafe_buffer_pointer() for shard in shards} == {array.ctypes.data}


def test_asking_for_all_cores_too_late_says_when_to_ask(monkeypatch):
    count = jax.device_count()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(count + 1), raising=False)
    with pytest.raises(uq.InputError, match=r"import blackjax.*right after importing uqflax"):
        use_all_cores()
