import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from orbax.checkpoint import v1 as ocp

import uqflax as uq
from tests import own, small

X = small.curve(20, seed=1)[0]


def marked(model, mark):
    """The model with a note, which config.json holds, and a report that is the same text."""
    evaluation = dataclasses.replace(model.evaluation, saved_report=mark)
    predictor = model.predictor.replace(notes=(mark,))
    return dataclasses.replace(model, predictor=predictor, evaluation=evaluation)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("run"))
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


@pytest.mark.slow
def test_a_fresh_process_with_other_devices_predicts_the_same(tmp_path, monkeypatch):
    x, y = small.curve()
    shift, root = 2459000.12345, Path(own.__file__).parents[1]
    model = small.fit(
        x / 100 + shift, y, network=own.Flagged, method=uq.Dropout(members=2, passes=5)
    )
    assert model.metrics["r2"] > 0.8
    assert model.predictor.draws.arrays["state"]["norm.var"].std() > 0
    monkeypatch.chdir(tmp_path)
    model.save("out/run1")
    np.save("x.npy", new := X / 100 + shift)
    script = """
import jax, numpy as np, uqflax as uq
jax.config.update("jax_num_cpu_devices", 2)
np.save("bounds.npy", uq.load("out/run1", trust_code=True).interval(np.load("x.npy")))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": root}
    )
    np.testing.assert_allclose(np.load("bounds.npy"), model.interval(new), rtol=1e-5)


def test_a_loaded_ensemble_has_dropout_off_and_its_stored_statistics(tmp_path):
    small.fit(*small.curve(), network=own.Normalised).save(tmp_path)
    model = uq.load(tmp_path, trust_code=True)
    outputs = model.predict(X).outputs.read(slice(None))
    other = model.predict(X[:5], key=jax.random.key(1)).outputs.read(slice(None))
    alone = [member(model.predictor.standardised(X)) for member in model.networks()]
    np.testing.assert_allclose(other, outputs[:, :5], atol=1e-5)
    np.testing.assert_allclose(alone, outputs, atol=1e-5)


def test_everything_survives_a_move(model, saved):
    loaded = uq.load(saved)
    pd.testing.assert_frame_equal(loaded.history, model.history, check_dtype=False)
    for part in ("schema", "provenance", "notes"):
        assert getattr(loaded, part) == getattr(model, part)
    assert all(map(np.array_equal, loaded.rows, model.rows))
    assert all(map(np.array_equal, loaded.predictor.territory, model.predictor.territory))


def test_empty_parts_and_numbered_keys_survive(model, tmp_path):
    odd = {"history": {}, "unseen": np.empty((0, 1), bool), "report": {2: 0.5, 10: 0.1}}
    predictor = model.predictor.replace(draws=dataclasses.replace(model.predictor.draws, **odd))
    evaluation = dataclasses.replace(model.evaluation, history=pd.DataFrame())
    dataclasses.replace(model, predictor=predictor, evaluation=evaluation).save(tmp_path)
    loaded = uq.load(tmp_path)
    assert loaded.history.empty
    assert loaded.predictor.draws.unseen.shape == (0, 1)


def test_a_network_with_no_name_is_passed_again(model, tmp_path):
    def network(inputs, outputs, rngs):
        return model.config.network.build(inputs, outputs, rngs)

    predictor = model.predictor.replace(config=model.config.replace(network=network))
    dataclasses.replace(model, predictor=predictor).save(tmp_path)
    with pytest.raises(uq.InputError, match="pass network= to uqflax"):
        uq.load(tmp_path, trust_code=True)
    assert (uq.load(tmp_path, network=network).predict(X).mean == model.predict(X).mean).all()
    with pytest.raises(uq.InputError, match=r"hidden\.1\.bias is absent"):
        uq.load(tmp_path, network=uq.MLP(width=16, depth=2))


def damage(file, how):
    content = file.read_bytes()
    if how == "missing":
        file.unlink()
    elif how == "truncated":
        file.write_bytes(content[: len(content) // 2])
    else:
        file.write_bytes(content.replace(b"6", b"5"))


@pytest.mark.parametrize("how", ["missing", "truncated", "altered"])
@pytest.mark.parametrize("name", ["config.json", "metrics.json", "history.csv"])
def test_a_damaged_file_is_named(saved, name, how):
    damage(saved / name, how)
    with pytest.raises(uq.InputError, match=name):
        uq.load(saved)


@pytest.mark.parametrize("how", ["missing", "truncated", "altered"])
def test_a_damaged_checkpoint_never_gives_other_numbers(model, original, tmp_path, how):
    refusals = []
    for number, file in enumerate(f for f in original.glob("checkpoints/**/*") if f.is_file()):
        copy = shutil.copytree(original, tmp_path / str(number))
        damage(copy / file.relative_to(original), how)
        try:
            assert np.array_equal(uq.load(copy).interval(X), model.interval(X))
        except uq.InputError as error:
            refusals.append(str(error))
    assert refusals
    assert all("is damaged: checkpoints" in refusal for refusal in refusals)


def test_other_line_endings_are_no_damage(model, saved):
    for file in saved.glob("*.*"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert uq.load(saved).metrics == model.metrics


def test_a_newer_format_asks_for_an_upgrade(saved):
    (saved / "config.json").write_text(json.dumps({"uqflax_format": 99}))
    with pytest.raises(uq.InputError, match="needs a newer uqflax"):
        uq.load(saved)


def test_nothing_is_overwritten_unasked(model, saved, tmp_path):
    other = marked(model, "other")
    with pytest.raises(uq.InputError, match="already holds a run"):
        other.save(saved)
    other.save(saved, overwrite=True)
    assert uq.load(saved).notes == ("other",)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(uq.InputError, match="belongs to no whole uqflax run"):
        other.save(tmp_path, overwrite=True)


def test_a_failed_write_leaves_the_earlier_run(model, saved, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        marked(model, "other").save(saved, overwrite=True)
    assert uq.load(saved).notes == model.notes
    assert not list(saved.glob(".uqflax*"))
