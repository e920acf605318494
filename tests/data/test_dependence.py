"""What the splitter finds, and what it leaves alone. No network is trained."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from tests import small
from uqflax import InputError, Splits
from uqflax.data.dataset import Dataset
from uqflax.studies.kfold import Folding, fits_within
from uqflax.tables.roles import Columns

SEEDS = range(3)


def uniform(rng, rows, columns=4):
    return rng.uniform(-2, 2, (rows, columns))


def noisy(rng, x):
    a, b, c, d = np.resize(x.T, (4, len(x)))
    return np.sin(2 * a) + 0.5 * b * c + 0.3 * d + rng.normal(0, 0.1, len(x))


def grid(levels, columns):
    return np.array(list(itertools.product(levels, repeat=columns)), float)


def autoregression(rng, shape, memory):
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=shape), axis=0)


def found(x, y, **options):
    data = Dataset.read(x, y, groups=options.get("groups"))
    return Splits(**options).dependence(data)


def same_partition(a, b):
    return np.array_equal(pd.factorize(a)[0], pd.factorize(b)[0])


INDEPENDENT = {
    "one input": lambda rng: uniform(rng, 50, 1),
    "many inputs": lambda rng: uniform(rng, 500, 30),
    "decades": lambda rng: np.exp(4 * uniform(rng, 500, 2)),
    "mostly zeros": lambda rng: uniform(rng, 1000, 3) * (rng.random((1000, 3)) < 0.3),
    "rounded": lambda rng: uniform(rng, 2000, 1).round(1),
    "few cells": lambda rng: grid(range(3), 2).repeat(200, axis=0),
    "a few doses": lambda rng: grid([0.1, 0.5, 2.5], 2).repeat(200, axis=0),
    "small integers": lambda rng: rng.integers(5, size=(3000, 4)),
    "switches and a number": lambda rng: np.c_[
        rng.integers(2, size=(900, 6)), uniform(rng, 900, 1)
    ],
    "dummies": lambda rng: np.c_[np.eye(3).repeat(80, axis=0), np.tile(np.eye(4), (60, 1))],
    "a square": lambda rng: rng.integers(12, size=(3000, 2))[:, [0, 0, 1]] ** [1, 2, 0],
    "a line": lambda rng: np.linspace(-2, 2, 500)[:, None],
    "nested loops": lambda rng: grid(np.linspace(-2, 2, 6), 4),
    "blobs": lambda rng: rng.normal(uniform(rng, 10)[rng.integers(10, size=1000)], 0.2),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_left_alone(kind, seed):
    rng = np.random.default_rng(seed)
    x = INDEPENDENT[kind](rng)
    dependence = found(x, noisy(rng, x))
    assert dependence.blocks is dependence.groups is None
    assert not dependence.notes


@pytest.mark.parametrize("by", ["a", "y", ["kind", "b"], ["kind"], ["label"]], ids=str)
@pytest.mark.parametrize("ascending", [True, False])
def test_a_sort_is_no_dependence(by, ascending):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(uniform(rng, 1000), columns=list("abcd"))
    table["y"] = noisy(rng, table.to_numpy())
    table["kind"] = rng.choice(["p", "q", "r"], 1000)
    if by == ["label"]:
        table["label"] = np.where(table.pop("y") > 0, "up", "down")
    table = table.sort_values(by, ascending=ascending)
    dependence = found(table, "y" if "y" in table else "label")
    assert dependence.blocks is dependence.times is None


def test_a_sort_by_the_target_is_none_beside_a_strong_category():
    rng = np.random.default_rng(0)
    kind = rng.integers(20, size=3000)
    table = pd.DataFrame({"kind": pd.Categorical(kind), "x": rng.normal(size=3000)})
    table["y"] = rng.normal(0, 3, 20)[kind] + 0.1 * table.x + rng.normal(0, 0.1, 3000)
    assert found(table.sort_values("y"), "y").blocks is None


@pytest.mark.parametrize("rise", [0, 0.8])
@pytest.mark.parametrize("dates", ["column", "unchosen", "index", None])
def test_a_calendar_input_hides_no_drift(dates, rise):
    rng, date = np.random.default_rng(0), pd.date_range("2020-01-01", periods=2000)
    table = pd.DataFrame(uniform(rng, 2000), columns=list("abcd"))
    y = noisy(rng, table.to_numpy()) + np.linspace(0, rise, 2000)
    table, columns = table.assign(day_of_year=date.day_of_year, y=y), Columns()
    if dates:
        table = table.set_index(date) if dates == "index" else table.assign(date=date)
        table = table.sample(frac=1, random_state=0)
        columns = Columns(features=(*"abcd", "day_of_year")) if dates == "unchosen" else columns
    dependence = Splits().dependence(Dataset.read(table, "y", columns=columns))
    assert dependence.is_serial == (rise > 0)


def test_groups_that_span_the_dates_hide_no_drift():
    rng, month = np.random.default_rng(0), np.tile(np.arange(10), 400)
    table = pd.DataFrame(uniform(rng, 400).repeat(10, axis=0), columns=list("abcd"))
    table["y"] = noisy(rng, table.to_numpy()) + 0.15 * month
    table["date"] = pd.date_range("2020-01-01", periods=10, freq="MS")[month]
    dependence = found(table, "y")
    assert same_partition(dependence.times, month)
    assert dependence.groups.max() == 399
    with pytest.raises(InputError, match="each group's rows together"):
        found(table, "y", groups=np.arange(4000) // 10, time_ordered=True)


@pytest.mark.parametrize("targets", [6, 30])
def test_a_walk_in_any_target_is_found(targets):
    rng = np.random.default_rng(0)
    x, y = uniform(rng, 1000), rng.normal(size=(1000, targets))
    y[:, 1] += rng.normal(0, 0.2, 1000).cumsum()
    assert found(x, y).is_serial


def test_rows_with_gaps_join_their_clusters():
    rng, group = np.random.default_rng(0), np.arange(200).repeat(10)
    x = rng.normal(uniform(rng, 200)[group], 0.01)
    y = noisy(rng, x)
    x[rng.random(x.shape) < 0.1] = np.nan
    blocks = found(x, y).blocks
    assert np.mean(blocks == pd.Series(blocks).groupby(group).transform("median")) > 0.97


def test_runs_of_a_class_are_a_sort_unless_each_run_is_of_its_own_kind():
    rng, run = np.random.default_rng(0), np.arange(40).repeat(40)
    labels = np.array(list("abcd"))[run % 4]
    x = rng.normal(np.eye(4)[run % 4])
    assert found(x, labels).blocks is None
    assert found(x + rng.normal(0, 0.5, (40, 4))[run], labels).is_serial


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("groups", "size", "columns", "jitter"),
    [(40, 10, 4, 0), (40, 10, 1, 0), (8, 50, 4, 0), (200, 10, 4, 0.01), (100, 5, 30, 0.05)],
)
def test_repeats_and_clusters_are_found(groups, size, columns, jitter, seed):
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.arange(groups).repeat(size))
    x = rng.normal(uniform(rng, groups, columns)[group], jitter)
    dependence = found(x, noisy(rng, x) + rng.normal(0, 0.3, groups)[group])
    assert same_partition(dependence.blocks, group)
    assert f"make {groups} groups" in dependence.notes[0]


def test_clusters_are_found_among_many_rows_and_beside_an_outlier():
    rng = np.random.default_rng(0)
    group = np.arange(10_000).repeat(2)
    x = rng.normal(uniform(rng, 10_000)[group], 0.002)
    y = noisy(rng, x)
    x[7, 0] = -1e9
    blocks = found(x, y).blocks
    assert np.mean(blocks[::2] == blocks[1::2]) > 0.99
    assert blocks.max() > 9900


def test_a_designed_grid_with_seeds_is_grouped_but_labelled_sites_are_not():
    rng = np.random.default_rng(0)
    x = grid(np.linspace(-2, 2, 4), 3).repeat(5, axis=0)
    assert found(x, noisy(rng, x)).blocks.max() == 63
    sites = pd.DataFrame(uniform(rng, 12), columns=list("abcd")).assign(site=list("ABCDEFGHIJKL"))
    assert (
        found(sites.sample(600, replace=True, random_state=0), rng.normal(size=600)).blocks is None
    )


def test_equal_images_are_grouped():
    rng = np.random.default_rng(0)
    group = rng.integers(60, size=200)
    images = rng.integers(256, size=(60, 8, 8, 1), dtype=np.uint8)
    assert same_partition(found(images[group], rng.normal(size=200)).blocks, group)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["drift", "growing noise", "series", "time as an input"])
def test_order_is_found(kind, seed):
    rng, time = np.random.default_rng(seed), np.linspace(0, 1, 2000)
    x = (
        uniform(rng, 2000)
        if kind in ("drift", "growing noise")
        else autoregression(rng, (2000, 4), 0.98)
    )
    error = {"drift": 0.5 * time, "growing noise": time * rng.normal(size=2000)}
    y = noisy(rng, x) + error.get(kind, 0.3 * autoregression(rng, 2000, 0.98))
    dependence = found(np.c_[x, 7.3 * time] if kind == "time as an input" else x, y)
    assert (np.diff(dependence.blocks) >= 0).all()
    assert dependence.blocks.max() == 39
    assert "the file's order" in dependence.notes[0]


@pytest.mark.parametrize("has_dates", [True, False])
def test_no_block_ends_within_a_day(has_dates):
    rng, day = np.random.default_rng(0), np.arange(80).repeat(11)
    x = np.c_[uniform(rng, 80, 2)[day], uniform(rng, len(day), 2)]
    table = pd.DataFrame(x, columns=list("abcd"))
    table["y"] = noisy(rng, x) + rng.normal(0, 0.1, 80).cumsum()[day]
    if has_dates:
        table["date"] = pd.date_range("2020-01-01", periods=80).strftime("%d.%m.%Y")[day]
        table = table.sample(frac=1, random_state=0)
    dependence = found(table, "y")
    assert ("'date'" in dependence.notes[0]) == has_dates
    assert (pd.Series(dependence.blocks).groupby(day[table.index]).nunique() == 1).all()


@pytest.mark.parametrize("seed", range(10))
def test_no_split_or_fold_parts_a_group_or_loses_a_row(seed):
    rng = np.random.default_rng(seed)
    x, y = small.curve(rng.integers(100, 900), seed)
    group = rng.zipf(1.3, len(x)) % rng.integers(20, 600)
    y[rng.integers(len(y))] = np.nan
    splits, rows = Splits(groups=group, folds=int(rng.choice([0, 3]))), np.flatnonzero(~np.isnan(y))
    dependence = splits.dependence(small.dataset(x, y))
    train, *held_out = split = splits.divide(rows, seed, dependence)
    parts = [*(split.folds or [train]), *held_out]
    assert np.array_equal(np.sort(np.concatenate(parts)), rows)
    assert sum(len(set(group[part])) for part in parts) == len(set(group[rows]))


def test_time_ordered_rows_follow_their_dates():
    table = small.table(300).assign(day=pd.date_range("2020-01-01", periods=100).repeat(3))
    table = table.sample(frac=1, random_state=0)
    dependence = found(table, "energy", time_ordered=True)
    parts = Splits(time_ordered=True).divide(np.arange(300), 0, dependence)
    train, calibration, test = (table.day.iloc[rows] for rows in parts)
    assert train.max() < calibration.min() <= calibration.max() < test.min()
    assert list(map(len, parts)) == [180, 60, 60]


def test_the_latest_share_counts_rows_and_not_dates():
    day = np.r_[np.arange(100).repeat(28), np.arange(100, 125)]
    table = small.table(len(day)).assign(date=pd.date_range("2020-01-01", periods=125)[day])
    dependence = found(table, "energy", time_ordered=True)
    parts = Splits(time_ordered=True).divide(np.arange(len(day)), 0, dependence)
    assert list(map(len, parts[1:])) == [280, 277]


def test_time_order_refuses_dates_that_can_be_read_two_ways():
    dates = np.random.default_rng(0).choice(["01/02/2020", "02/03/2020", "04/01/2020"], 200)
    with pytest.raises(InputError, match="day or the month first"):
        found(small.table().assign(date=dates), "energy", time_ordered=True)


@pytest.mark.parametrize("time_ordered", [False, True])
def test_a_study_of_few_groups_still_calibrates(time_ordered):
    data, splits = small.dataset(*small.curve(300)), Splits(groups=np.arange(300) // 100)
    config = small.config().replace(splits=splits.replace(time_ordered=time_ordered))
    dependence = config.splits.dependence(data)
    outer = Folding(folds=2).divide(data, dependence, config)
    for _, split in fits_within(config, data, outer, dependence):
        assert len(split.train) == 4 * len(split.calibration)
        assert "fewer than 5 groups" in split.dependence.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "energy"}, "Name 'energy' only once"),
        ({"groups": "site"}, "no column 'site'"),
        ({"groups": [1, 2]}, r"Make it \(200,\)"),
        ({"groups": [None, *range(199)]}, "missing in row 1"),
        ({"groups": np.arange(200) % 7, "time_ordered": True}, "each group's rows together"),
        ({"time_ordered": True, "independent": True}, "no groups and no order"),
    ],
)
def test_bad_groups_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        found(small.table(), "energy", **options)
