import functools
import importlib
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.engine.checkpoints import Checkpoints
from uqflax.model.fit import fit_batch
from uqflax.model.run_files import PROGRESS
from uqflax.studies.search import Search

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
module = importlib.import_module("uqflax.studies.sweep")
X, Y = small.curve()
CONFIGURE = functools.partial(module.configured, small.config(), small.dataset(X, Y))


def sweep(rates=(1e-4, 0.02), y=Y, **more):
    """In batches of two, so that all share one program."""
    search = {"search": {"learning_rate": rates}, "cells_at_once": 2}
    return uq.studies.sweep(X, y, **small.SETTINGS | search | more)


def test_the_winner_is_what_fit_gives_and_a_diverging_setting_is_reported(tmp_path, model):
    with pytest.warns(uq.UqflaxWarning, match=r"learning_rate=1e\+30 failed. Training diverged"):
        result = sweep([1e30, 1e-4, 0.02], workdir=tmp_path)
    assert list(result.table.learning_rate) == [0.02, 1e-4, 1e30]
    assert result.best == {"learning_rate": 0.02} and "diverged" in result.table.failure[2]
    np.testing.assert_array_equal(uq.load(tmp_path).interval(X), model.interval(X))


def test_calibration_and_test_rows_have_no_part_in_the_choice():
    before = sweep()
    rows, y = before.model.rows, Y.copy()
    assert set(before.validation_rows) < set(rows.train)
    y[[*rows.calibration, *rows.test]] += 100
    np.testing.assert_array_equal(sweep(y=y).table.validation_nll, before.table.validation_nll)


def test_a_small_table_is_not_cross_fitted():
    result = sweep(splits=uq.Splits())
    assert result.model.config.splits.folds == 0 and len(result.model.rows.train) == 120
    assert len(result.validation_rows) == 24


def test_floats_share_one_program(compilations, monkeypatch):
    monkeypatch.setattr(
        module, "fit_dataset", lambda *_: SimpleNamespace(notes=())
    )  # Only cells count.
    method = uq.Dropout(members=1, passes=4)

    def table(**search):
        settings = small.SETTINGS | {"method": method, "search": search, "cells_at_once": 3}
        return uq.studies.sweep(X, Y, **settings).table

    first = table(dropout=[0.01, 0.1, 0.6])
    assert compilations and first.validation_nll.nunique() == 3
    compilations.clear()
    floats = "dropout", "learning_rate", "weight_decay", "beta", "clip_norm"
    assert table(**{name: [0.02, 0.03] for name in floats}).validation_nll.nunique() == 32
    assert not compilations

    config = small.config(method=method).replace(network=uq.MLP(width=16, depth=1, dropout=0.6))
    data = small.dataset(X, Y)
    split, _ = module._cells(Search(search={"width": [16]}), lambda _: config, data, None)
    (model, *_), rows = small.fit_each(data, [(config, split)] * 3), split.calibration
    in_batch = first.set_index("dropout").validation_nll[0.6]
    assert -model.predict(X[rows]).log_prob(Y[rows]).mean() == pytest.approx(in_batch)
    assert model.networks()[0].dropout.rate == 0.6


def test_shapes_are_grouped():
    data, search = small.dataset(X, Y), {"dropout": [0, 0.1, 0.2], "width": [4, 8]}
    _, cells = module._cells(Search(search=search), CONFIGURE, data, None)
    assert [len(batch) for batch in module._batches(data, cells, 16, [])] == [1, 1, 2, 2]


def test_finished_cells_survive_a_kill_and_serve_a_larger_grid(tmp_path, monkeypatch):
    batches = []

    def killed_once(data, fits, *more):
        batches.append([config.training.learning_rate for config, _ in fits])
        if len(batches) == 2:
            raise KeyboardInterrupt
        return fit_batch(data, fits, *more)

    monkeypatch.setattr(module, "fit_batch", killed_once)
    rates = [1e-5, 2e-5, 3e-5, 4e-5]
    with pytest.raises(KeyboardInterrupt):
        sweep(rates, workdir=tmp_path)
    assert sweep(rates, workdir=tmp_path).reused == 2
    assert sweep([*rates, 5e-5, 0.02], workdir=tmp_path).reused == 4
    assert batches == [rates[:2], rates[2:], rates[2:], [5e-5, 0.02]]
    assert uq.load(tmp_path).config.training.learning_rate == 0.02
    for other in ({"rates": rates}, {"rates": [0.02], "y": Y + 1}):
        with pytest.raises(uq.InputError, match="no part of this sweep"):
            sweep(workdir=tmp_path, **other)


@pytest.mark.slow
def test_a_stopped_batch_resumes_from_its_checkpoint_even_in_a_larger_grid(tmp_path, monkeypatch):
    is_due, calls = Checkpoints.is_due, []

    def stopping(*arguments, **named):
        calls.append(1)
        if len(calls) == 15:  # in the second batch, which is padded
            signal.raise_signal(signal.SIGTERM)
        return is_due(*arguments, **named)

    monkeypatch.setattr(Checkpoints, "is_due", stopping)
    rates = [1e-4, 2e-4, 3e-4, 0.02]
    with pytest.raises(uq.Stopped):
        sweep(rates[:3], workdir=tmp_path)
    steps, log = [], uq.Listener()
    log.block = lambda block: steps.append(block.step)
    resumed = sweep(rates, workdir=tmp_path, log=log)
    whole = sweep(rates)
    np.testing.assert_allclose(resumed.table.validation_nll, whole.table.validation_nll, 1e-6)
    assert steps[:6] == [100, 120, 140, 160, 180, 200]
    assert resumed.reused == 2 and not (tmp_path / "batches").exists()


def test_more_trials_keep_the_earlier_ones():
    space = {"learning_rate": {"min": 1e-4, "max": 1, "log": True}, "width": [4, 8]}
    few, many = (Search(search=space, trials=trials).settings(0, CONFIGURE) for trials in (5, 400))
    rates = np.array([setting["learning_rate"] for setting in many])
    assert few == many[:5] and {setting["width"] for setting in many} == {4, 8}
    assert np.quantile(np.log10(rates), [0, 0.5, 1]) == pytest.approx([-4, -2, 0], abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"search": {"seed": [1, 2]}}, "cannot be searched"),
        ({"search": {"chains": [1, 2]}}, "an option of none"),
        ({"search": {"beta": 0.5}}, "a list of values"),
        ({"search": {"beta": {"min": 0, "max": 1}}}, "set trials"),
        ({"search": {"network": [lambda rngs: 0, lambda rngs: 1]}}, "one name"),
        ({"splits": uq.Splits(folds=3)}, "Leave out folds"),
    ],
)
def test_impossible_searches_are_refused(arguments, words):
    with pytest.raises(uq.InputError, match=words):
        sweep(**arguments)


def test_a_range_gives_whole_numbers_where_the_option_needs_them():
    space = {"width": {"min": 8, "max": 64}, "beta": {"min": 0, "max": 1}}
    for setting in Search(search=space, trials=5).settings(0, CONFIGURE):
        assert isinstance(setting["width"], int) and 0 < setting["beta"] < 1


def fail_the_winner(monkeypatch, workdir, error):
    def fail(config, data, split, runtime, start):
        runtime.checkpoints.begin()
        (workdir / PROGRESS).mkdir(parents=True, exist_ok=True)
        raise error

    monkeypatch.setattr("uqflax.model.fit.train", fail)


def test_a_larger_grid_replaces_a_winner_that_was_killed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_the_winner(patch, tmp_path, KeyboardInterrupt)
        sweep([1e-5, 2e-5], workdir=tmp_path)
    assert sweep([1e-5, 2e-5, 3e-5, 0.02], workdir=tmp_path).reused == 2


def test_overwriting_drops_every_earlier_cell_and_survives_a_kill(tmp_path, monkeypatch):
    sweep([1e-5, 2e-5], workdir=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_the_winner(patch, tmp_path, KeyboardInterrupt)
        sweep(workdir=tmp_path, overwrite=True)
    assert sweep(workdir=tmp_path, overwrite=True).reused == 2
    assert sweep([1e-5, 2e-5, 1e-4, 0.02], workdir=tmp_path).reused == 2
    with monkeypatch.context() as patch, pytest.raises(uq.FitError, match=r"0\.02 won, but"):
        fail_the_winner(patch, tmp_path, uq.FitError("It diverged."))
        sweep(workdir=tmp_path, overwrite=True)
    assert sweep(workdir=tmp_path, overwrite=True).reused == 0
