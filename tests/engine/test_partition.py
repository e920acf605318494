import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import uqflax as uq
from uqflax.engine.mesh import Cost, mesh_for, plan, put
from uqflax.engine.partition import MODEL_AXIS, device_bytes, split_axis
from uqflax.model.run_files import _sum_of_shards


@pytest.mark.parametrize(
    ("shape", "names", "axis"),
    [
        ((8, 64, 128), None, 2),
        ((8, 128, 64), None, 1),
        ((8, 129, 64), None, 2),
        ((8, 129, 65), None, None),  # The stacked axis is left alone.
        ((8, 8, 8), None, None),
        ((8, 8, 8), ("model", None), 1),
        ((8, 64, 128), ("model", "data"), 1),
        ((8, 64, 128), (("data", "model"), None), 1),
        ((8, 128, 64), ("embed", "mlp"), 2),
        ((8, 64, 128), (None, None), None),
        ((8, 65, 128), ("model", None), 2),
    ],
)
def test_an_annotation_or_else_the_size_chooses_the_axis(shape, names, axis):
    assert split_axis(shape, names, 4, stacked=1) == axis


@pytest.mark.parametrize("seed", range(5))
def test_the_bytes_and_the_checksum_of_shards_are_those_of_the_whole(seed):
    rng, devices = np.random.default_rng(seed), jax.device_count()
    array = rng.normal(size=rng.choice([11, 12, 24], 3)).astype(np.float32)
    placed = put({"w": array}, mesh_for(1, 1, devices), PartitionSpec(), {})["w"]
    assert placed.addressable_shards[0].data.nbytes == device_bytes({"w": array}, devices, {})
    assert _sum_of_shards(placed) == _sum_of_shards(array) != _sum_of_shards(array[::-1])
    array = array.copy()
    array[tuple(rng.integers(11, size=3))] *= -1
    assert _sum_of_shards(placed) != _sum_of_shards(array)


def test_the_plan_takes_a_model_axis_only_if_the_compiler_bears_it_out():
    devices = jax.device_count()
    hardware, cost = uq.Hardware(memory_gb=devices), Cost(state_bytes=45 * 10**7 * devices)

    def planned(cost, measured):
        return plan(devices, cost, 0, hardware, lambda size: (1 / size, 0), lambda _: measured)

    assert [layout.mesh.shape[MODEL_AXIS] for layout in planned(cost, 0)] == [devices] * devices
    assert MODEL_AXIS not in planned(Cost(state_bytes=45 * 10**7), 0)[0].mesh.shape
    with pytest.raises(uq.InputError, match=f"even with a model_axis of {devices}"):
        planned(cost, 11 * 10**8)
