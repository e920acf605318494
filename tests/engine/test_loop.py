import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uqflax.engine.layout import Hardware
from uqflax.engine.loop import blocks_of, run
from uqflax.engine.runtime import Runtime

WORK = []


@dataclasses.dataclass(frozen=True)
class Countdown:
    """A replica is the number of steps that it wants, and its result is how many it took."""

    activity = "Counting"

    def start(self, data, replica):
        return replica, jnp.int32(0)

    def advance(self, data, replica, state, steps):
        jax.debug.callback(lambda wanted: WORK.append(int(wanted)), replica)
        left, taken = state
        return (left - len(steps), taken + jnp.where(left > 0, len(steps), 0)), data + steps[-1]

    def is_active(self, state):
        return state[0] > 0

    def result(self, state):
        return state[1]


def count_down(wanted, max_chunk, **options):
    WORK.clear()
    runtime = Runtime(Hardware(chunk=max_chunk), **options)
    ran = run(Countdown(), np.int32(100), np.int32(wanted), blocks_of(100, 10), runtime=runtime)
    jax.effects_barrier()
    return ran


def test_blocks_add_up_to_the_steps():
    assert blocks_of(25, 10) == [10, 10, 5]
    assert blocks_of(3, 10) == [3]


@pytest.mark.parametrize("max_chunk", [None, 1])
def test_each_replica_has_its_own_result_and_records(max_chunk):
    results, records, ran = count_down([30, 10, 500, 20, 10], max_chunk=max_chunk)
    assert results.tolist() == [30, 10, 100, 20, 10]
    assert ran.sum(axis=1).tolist() == [3, 1, 10, 2, 1]
    assert records[0, ran[0]].tolist() == [109, 119, 129]


def test_stopped_chunks_and_padding_do_no_work():
    count_down([10, 20, 30, 70], max_chunk=1)
    assert sorted(WORK) == [10] + [20] * 2 + [30] * 3 + [70] * 7


def test_the_loop_ends_soon_after_the_last_replica_and_reports_it():
    reports = []
    ran = count_down([10, 20, 10], max_chunk=1, progress=lambda *report: reports.append(report)).ran
    assert ran.shape[1] <= 4
    assert reports[0] == ("Counting", 0, 100)
    assert reports[-1] == ("Counting", 100, 100)
    assert reports == sorted(reports)
