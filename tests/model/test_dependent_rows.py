"""Repeats, groups and order, through `fit`, the studies and the commands."""

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from uqflax.cli.main import main
from uqflax.engine import loop

SPECIMEN = np.random.default_rng(0).permutation(np.arange(50).repeat(4))


def splits(**options):
    return uq.Splits(**small.SPLITS, **options)


def repeated(jitter=0.0):
    rng, table = np.random.default_rng(1), small.table(50).iloc[SPECIMEN].reset_index(drop=True)
    return table + rng.normal(0, [jitter, jitter, 0.3], table.shape)


def assert_apart(*parts):
    assert sum(len(set(SPECIMEN[rows])) for rows in parts) == len(set(SPECIMEN[np.hstack(parts)]))


@pytest.fixture
def windows(monkeypatch):
    """For each member that is trained, its rows to stop early on and its rows to train on."""
    seen, replicate = [], loop.replicate

    def spy(tasks, count):
        for task in tasks:
            for start, size in zip(*task.validation_windows(count), strict=True):
                seen.append(np.split(np.roll(task.rows, -start), [size]))
        return replicate(tasks, count)

    monkeypatch.setattr(loop, "replicate", spy)
    return seen


@pytest.mark.parametrize("jitter", [0, 0.002])
def test_repeats_stay_on_one_side_unasked(jitter, windows):
    with pytest.warns(uq.UqflaxWarning, match="200 rows make 50 groups"):
        model = small.fit(repeated(jitter), "energy")
    assert_apart(*model.rows)
    assert sum(map(len, model.rows)) == 200
    assert len(windows) == 3
    for stopping, training in windows:
        assert_apart(stopping, training)
    assert (model.verdict.rows, model.metrics["rows"]) == (5, 20)
    assert model.verdict.status != "pass"


def test_independent_gives_a_random_split():
    model = small.fit(repeated(), "energy", splits=splits(independent=True))
    assert np.array_equal(model.rows.test, np.random.default_rng(0).permutation(200)[:20])
    assert model.verdict.rows == 20


def test_groups_by_name_and_by_label_agree_and_survive_saving(tmp_path):
    table = small.table().assign(specimen=SPECIMEN)
    named = small.fit(table, "energy", splits=splits(groups="Specimen"))
    options = {"splits": splits(groups=table.specimen), "workdir": tmp_path}
    labelled = small.fit(table.drop(columns="specimen"), "energy", **options)
    assert_apart(*named.rows)
    assert [feature.name for feature in named.schema.features] == ["mass", "radius"]
    assert named.metrics == labelled.metrics == uq.load(tmp_path).metrics
    assert named.tested(small.table(seed=1).assign(specimen=SPECIMEN)).verdict.rows == 50
    options["splits"] = splits(groups=np.arange(200) // 4)
    with pytest.raises(uq.InputError, match="different run"):
        small.fit(table.drop(columns="specimen"), "energy", **options)


def test_standard_errors_count_groups(model):
    x, y = small.curve(50, seed=1)
    once, often = model.evaluate(x, y), model.evaluate(x.repeat(4, axis=0), y.repeat(4))
    assert often["nll_se"] == pytest.approx(once["nll_se"])
    assert often["verdict"]["rows"] == 50


def test_a_drift_is_held_out_in_blocks_and_named():
    x, y = small.curve()
    with pytest.warns(uq.UqflaxWarning, match="held out in 20 blocks"):
        model = small.fit(x, y + np.linspace(0, 6, 200), splits=uq.Splits())
    assert len(model.calibration.folds) == 5
    assert model.verdict.status == "fail"
    assert "drift" in model.verdict.sentence
    assert "--time_ordered" in model.verdict.sentence


def test_time_ordered_tests_on_the_latest_rows(windows):
    x, y = small.curve()
    model = small.fit(x, y + np.linspace(0, 12, 200), splits=splits(time_ordered=True))
    assert [(min(r), max(r)) for r in model.rows] == [(0, 139), (140, 179), (180, 199)]
    assert all(np.sum(np.diff(np.sort(stopping)) > 1) <= 3 for stopping, _ in windows)
    assert "drift" in model.verdict.sentence


def test_studies_calibrate_on_whole_groups_or_later_rows():
    settings = small.SETTINGS | {"splits": uq.Splits(), "folds": 2}
    with pytest.warns(uq.UqflaxWarning, match="50 groups"):
        result = uq.studies.kfold(repeated(), "energy", **settings)
    assert len(result.pointwise) == 50
    for k, model in enumerate(result.models):
        assert_apart(*model.rows, result.rows[result.fold == k])
    for model in uq.studies.kfold(*small.curve(), time_ordered=True, **settings).models:
        assert model.rows.train.max() < model.rows.calibration.min()


def test_a_sweep_chooses_on_whole_groups():
    options = small.SETTINGS | {"splits": splits(groups=SPECIMEN)}
    swept = uq.studies.sweep(*small.curve(), search={"learning_rate": [0.01, 0.02]}, **options)
    train, *held_out = swept.model.rows
    assert_apart(np.setdiff1d(train, swept.validation_rows), swept.validation_rows, *held_out)


def test_the_command_takes_groups_and_prints_what_it_finds(tmp_path, capsys):
    repeated().assign(specimen=pd.Series(SPECIMEN).map("s{}".format)).to_csv(
        data := tmp_path / "runs.csv", index=False
    )
    fit = ["fit", f"--data={data}", "--target=energy", *small.FLAGS]
    assert main([*fit, f"--workdir={tmp_path / 'a'}", "--groups=specimen"]) == 0
    assert "named in --groups" in capsys.readouterr().out
    assert_apart(*uq.load(tmp_path / "a").rows)
    assert main([*fit, f"--workdir={tmp_path / 'b'}", "--drop=specimen"]) == 0
    assert "200 rows make 50 groups" in capsys.readouterr().out
