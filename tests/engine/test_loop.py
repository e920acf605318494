import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uqflax as uq
from tests import small
from tests.tasks import make_task
from uqflax.engine.sgd import split_steps
from uqflax.methods import Program, Runtime, run

TASK = make_task(*small.curve(), range(100))
WORK = []


class Countdown(Program):
    """The data are the steps that each replica wants, and its result is how many it took."""

    activity = "Counting"

    def start(self, data, replica):
        return data[replica.index], jnp.int32(0)

    def advance(self, data, replica, state, steps):
        jax.debug.callback(lambda wanted: WORK.append(int(wanted)), data[replica.index])
        left, taken = state
        return (left - len(steps), taken + jnp.where(left > 0, len(steps), 0)), 100 + steps[-1]

    def is_active(self, state):
        return state[0] > 0

    def result(self, state):
        return state[1]


def count_down(wanted, max_chunk, **options):
    WORK.clear()
    runtime = Runtime(uq.Hardware(chunk=max_chunk), **options)
    (ran,) = run(Countdown(), np.int32(wanted), [TASK], len(wanted), [10] * 10, runtime)
    jax.effects_barrier()
    return ran


def test_blocks_add_up_to_the_steps():
    assert split_steps(25, 10) == [10, 10, 5]
    assert split_steps(3, 10) == [3]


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
    *_, ran = count_down([10, 20, 10], max_chunk=1, report_progress=lambda *r: reports.append(r))
    assert ran.shape[1] <= 4
    assert reports[0] == ("Counting", 0, 100)
    assert reports[-1] == ("Counting", 100, 100)
    assert reports == sorted(reports)
