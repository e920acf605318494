import dataclasses

import jax
import numpy as np
import pytest

import uqflax as uq
from tests import small
from tests.tasks import make_task
from uqflax.engine.feed import Order
from uqflax.engine.task import replicate
from uqflax.methods import fit_tasks

METHOD = uq.Bootstrap(members=3)


def test_a_row_is_out_of_bag_exactly_when_it_cannot_change_the_member():
    x, y = small.curve()
    tasks = [make_task(x, y, range(140), METHOD) for _ in range(13)]
    rows = np.arange(12) * 11
    for task, row in zip(tasks[1:], rows, strict=True):
        task.y[row] += 1
    original, *changed = (fit_tasks(x, [task])[0] for task in tasks)

    def losses(draws):
        return (draws.history["training_loss"] + draws.history["validation_nll"]).reshape(3, -1)

    is_same = np.transpose([(losses(d) == losses(original)).all(axis=1) for d in changed])
    assert (is_same == original.unseen[:, rows]).all()
    assert original.unseen.mean() == pytest.approx(0.9 / np.e, abs=0.05)


def test_out_of_bag_predictions_come_from_the_members_that_never_saw_a_row(model, tmp_path):
    x, y = small.curve()
    small.fit(x, y, method=METHOD).save(tmp_path)
    bagged = uq.load(tmp_path)
    rows, p = bagged.out_of_bag(x, y)
    unseen = bagged.predictor.draws.unseen[
        :, [bagged.rows.train.tolist().index(row) for row in rows]
    ]
    assert len(rows) == (bagged.predictor.draws.unseen.sum(axis=0) >= 2).sum() > 10
    means = bagged.predict(x[rows]).outputs.read(slice(None))[..., 0].mean(axis=0, where=unseen)
    assert p.mean == pytest.approx(y[bagged.rows.train].mean() + y[bagged.rows.train].std() * means)
    with pytest.raises(uq.InputError, match="in their order"):
        bagged.out_of_bag(x[::-1], y[::-1])
    with pytest.raises(uq.NotAssessableError, match="Only the bootstrap"):
        model.out_of_bag(x, y)


def test_jackknife_intervals_cover_new_rows():
    (x, y), (new, truth) = small.curve(), small.curve(2000, seed=1)
    lower, upper = small.fit(x, y, method=METHOD).jackknife_interval(new, x, y, coverage=0.8)
    assert np.mean((lower < truth) & (truth < upper)) == pytest.approx(0.8, abs=0.08)


def test_the_spread_is_that_of_the_mean_and_not_the_noise():
    y = np.random.default_rng(0).normal(size=100)
    p = small.fit(
        np.zeros(100),
        y / y.std(),
        method=uq.Bootstrap(members=60),
        network=uq.MLP(depth=0),
        training=uq.Training(steps=200, learning_rate=0.05, validation_fraction=0),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0),
    ).predict([0.0])
    assert p.epistemic_std == pytest.approx(0.1, rel=0.25)
    assert p.std == pytest.approx(1, rel=0.1)


def test_a_row_is_out_of_bag_only_if_its_whole_group_is():
    x, y = small.curve()
    groups = np.repeat(np.arange(56), [1, 2, 3, 4] * 14)
    task = make_task(x, y, range(140), uq.Bootstrap(members=9))
    task = dataclasses.replace(task, groups=groups)
    members, unseen = replicate([task], 9), task.recipe.method._out_of_bag(task)
    assert len(set(members.window_size)) > 1 and unseen.any()
    for m, (start, size) in enumerate(zip(*task.validation_windows(9), strict=True)):
        order = Order.from_replica(jax.tree.map(lambda a, m=m: a[m], members))
        seen = np.append(order.training(np.arange(140 - size)), (start + np.arange(size)) % 140)
        assert (unseen[m] == ~np.isin(groups, groups[seen])).all()
