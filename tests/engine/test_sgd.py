import dataclasses

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.sharding import Mesh
from scipy import stats

import uqflax as uq
from tests import small
from tests.tasks import make_task
from uqflax import methods
from uqflax.engine.mesh import AXIS

X, Y = small.curve()
ROWS = np.arange(140)  # as many as the shared model trains on


def task(rows=ROWS, seed=0, **training):
    return make_task(X, Y, rows, seed=seed, **training)


def train(*tasks, members=3):
    return methods.train(methods.DeviceData.from_tasks(X, tasks), tasks, members)


def flat(trained):
    """(members, weights)"""
    return np.hstack([a.reshape(len(a), -1) for a in jax.tree.leaves(trained.weights)])


def assert_same(a, b):
    np.testing.assert_allclose(a, b, atol=2e-4)


@pytest.fixture(scope="module")
def alone():
    return train(task())[0]


@pytest.mark.parametrize(("members", "device_count", "chunk"), [(2, 1, 2), (7, 3, 1), (11, 2, 3)])
def test_members_are_the_same_in_any_layout(monkeypatch, alone, members, device_count, chunk):
    mesh = Mesh(np.array(jax.devices()[:device_count]), (AXIS,))
    monkeypatch.setattr("uqflax.engine.mesh.mesh_for", lambda *_: mesh)
    monkeypatch.setattr("uqflax.engine.mesh.Cost.best_chunk", chunk)
    weights = flat(train(task(), members=members)[0])
    assert len(np.unique(weights, axis=0)) == members
    assert_same(weights[:3], flat(alone)[:members])


def test_a_task_in_a_batch_equals_the_task_alone_and_a_diverged_one_is_named(alone):
    short = task(np.arange(130, 200), learning_rate=0.005, clip_norm=0.1, seed=4)
    unvalidated = task(validation_fraction=0.0)
    batch = train(short, task(learning_rate=1e20), task(), unvalidated)
    assert "member 0 by step 20, member 1 by step 20, member 2 by step 20" in batch[1].failure
    assert [trained.failure for trained in batch].count(None) == 3
    assert_same(flat(batch[0]), flat(train(short)[0]))
    assert_same(flat(batch[2]), flat(alone))
    assert batch[3].history["step"][batch[3].history["kept"]].tolist() == [200] * 3


def test_only_the_member_that_diverged_is_named(alone):
    start = jax.tree.map(np.copy, alone.weights)
    start.params["head.bias"][1] = np.nan
    (trained,) = train(dataclasses.replace(task(), start=start))
    assert "diverged: member 1 by step 20. " in trained.failure


def test_validation_rows_never_reach_a_gradient(alone):
    changed = task()
    changed.y[:14] += 1  # the window of member 0
    before, after = (pd.DataFrame(t.history).set_index("member") for t in (alone, *train(changed)))
    assert (after.training_loss[0] == before.training_loss[0]).all()
    assert (after.validation_nll[0] != before.validation_nll[0]).all()
    assert (after.training_loss[1] != before.training_loss[1]).all()


def test_each_member_stops_on_its_own_and_keeps_its_best_weights():
    noise = task(patience=2, steps=1000, learning_rate=0.05)
    noise.y[:] = np.random.default_rng(0).normal(size=noise.y.shape)
    (trained,) = train(noise, members=6)
    by_member = pd.DataFrame(trained.history).groupby("member")
    assert by_member.step.max().nunique() > 1
    for member, history in by_member:
        (kept,) = history[history.kept].itertuples()
        assert kept.validation_nll == history.validation_nll.min()
        assert history.step.max() == kept.step + 40
        window = slice(14 * member, 14 * member + 14)
        p = {path: array[member] for path, array in trained.weights.params.items()}
        hidden = noise.x_scaler.apply(X[window]) @ p["hidden.0.kernel"] + p["hidden.0.bias"]
        mean, raw = (hidden / (1 + np.exp(-hidden)) @ p["head.kernel"].T + p["head.bias"]).T
        nll = -stats.norm.logpdf(noise.y[window, 0], mean, np.logaddexp(0, raw) + 1e-4).mean()
        assert kept.validation_nll == pytest.approx(nll, abs=1e-4)


def test_each_member_is_clipped_by_its_own_norm(alone):
    one_step = task(
        optimizer="sgd",
        schedule="constant_schedule(value=1.0)",
        learning_rate=None,
        clip_norm=0.01,
        steps=1,
    )
    start = jax.tree.map(lambda a: (a.T * np.float32([0.1, 1, 2])).T, alone.weights)
    (trained,) = train(dataclasses.replace(one_step, start=start))
    moved = flat(trained) - flat(methods.Draws(start._asdict(), {}))
    assert np.linalg.norm(moved, axis=1) == pytest.approx([0.01] * 3, rel=1e-3)


@pytest.mark.parametrize(
    "training",
    [
        {"optimizer": "sgd(momentum=0.9, nesterov=True)"},
        {"optimizer": optax.lion, "learning_rate": 0.01},
        {
            "optimizer": "optax.rmsprop",
            "schedule": "linear_schedule(init_value=0.02, end_value=0.0, transition_steps=200)",
            "learning_rate": None,
        },
    ],
)
def test_other_optimisers_and_schedules_learn(training):
    (trained,) = train(task(**training))
    assert trained.failure is None
    # A constant prediction scores 1.42, and the truth -0.6.
    assert (trained.history["validation_nll"][trained.history["kept"]] < 0.3).all()


def test_padding_changes_no_result(alone, monkeypatch):
    monkeypatch.setattr("uqflax.engine.sgd.PADDED_BYTES", 0)
    monkeypatch.setattr("uqflax.engine.sgd.round_up", lambda count, least: least)
    (exact,) = train(task())
    assert_same(flat(exact), flat(alone))
    assert_same(exact.history["validation_nll"], alone.history["validation_nll"])


def test_a_fit_of_more_rows_and_other_steps_compiles_nothing(model, compilations):
    training = uq.Training(**small.TRAINING | {"learning_rate": 0.01, "steps": 160})
    small.fit(*small.curve(230, seed=1), seed=5, training=training)
    assert not compilations
    jax.jit(lambda a: a + 1)(0)
    assert compilations
