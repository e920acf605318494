"""Members whose weights are split along a model axis."""

import json
import pickle
import shutil
import signal

import jax
import numpy as np
import pytest

import uqflax as uq
from experiments.speed import memory
from tests.model.host import POSTERIORS, SHORT, SQUARE, Signal, outcome
from tests.model.test_hosts import ROUNDING, run, run_two_hosts
from tests.small import SPLITS, curve, fit
from uqflax.engine.partition import model_axis_of
from uqflax.methods import METHODS
from uqflax.model import run_files

DEVICES = jax.device_count()
SHARDED = uq.Hardware(model_axis=DEVICES)
WIDE = SHORT | {"network": uq.MLP(width=48, depth=2), "method": uq.Ensemble(members=2)}
pytestmark = pytest.mark.skipif(DEVICES == 1, reason="needs several devices")


@pytest.fixture(scope="module")
def whole():
    return fit(*curve(), **WIDE)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A sharded fit that was stopped and resumed, its directory, and a copy from the stop."""
    done, stopped = (tmp_path_factory.mktemp("sharded") / name for name in ("done", "stopped"))
    with pytest.raises(uq.Stopped):
        fit(*curve(), **WIDE, hardware=SHARDED, workdir=done, log=Signal(signal.SIGTERM, 0, 20))
    shutil.copytree(done, stopped)
    return fit(*curve(), **WIDE, hardware=SHARDED, workdir=done), done, stopped


def test_a_sharded_fit_stays_sharded_and_agrees_with_a_whole_one(saved, whole):
    model = saved[0]
    kernel = model.predictor.draws.weights.params["hidden.1.kernel"]
    assert kernel.addressable_shards[0].data.size * DEVICES == kernel.size
    np.testing.assert_allclose(outcome(model), outcome(whole), **ROUNDING)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.predictor.hardware == uq.Hardware()  # It may be opened on other devices.
    np.testing.assert_allclose(outcome(copy), outcome(model), rtol=1e-5)
    x = curve(5)[0]
    np.testing.assert_allclose(model.as_function()(x).mean, whole.predict(x).mean, **ROUNDING)


@pytest.mark.parametrize(("hardware", "model_axis"), [(None, 1), (SHARDED, DEVICES)])
def test_it_loads_as_the_hardware_needs(saved, hardware, model_axis):
    loaded = uq.load(saved[1], hardware=hardware)
    assert model_axis_of(loaded.predictor.draws.arrays) == model_axis
    np.testing.assert_allclose(outcome(loaded), outcome(saved[0]), rtol=1e-5)


def test_a_changed_shard_is_noticed(saved, tmp_path, monkeypatch):
    write = run_files._write_arrays

    def changing(path, arrays):
        key = "predictor/draws/params/hidden.1.kernel"
        write(path, arrays | {key: arrays[key].at[1, 2, 3].multiply(-1)})

    monkeypatch.setattr(run_files, "_write_arrays", changing)
    saved[0].save(tmp_path)
    for hardware in (None, SHARDED):
        with pytest.raises(uq.InputError, match="checkpoints has changed"):
            uq.load(tmp_path, hardware=hardware)


def test_it_resumes_with_no_model_axis(saved, whole):
    resumed = fit(*curve(), **WIDE, workdir=saved[2])
    steps = [json.loads(line)["step"] for line in (saved[2] / "log.jsonl").open()]
    assert steps == [20, 40, 60]
    np.testing.assert_allclose(outcome(resumed), outcome(whole), **ROUNDING)


def test_members_that_the_devices_cannot_hold_take_turns(whole):
    weights = 4 * whole.predictor.recipe.architecture.profile.weights
    tight = uq.Hardware(memory_gb=3 * weights * DEVICES / 1e9, model_axis=1)
    predictor, x = whole.predictor.replace(hardware=tight), curve(8)[0]
    assert predictor._plan.groups == [slice(0, 1), slice(1, 2)]
    expected = whole.predictor.predict(x).draw_means
    np.testing.assert_allclose(predictor.predict(x).draw_means, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_agrees_with_a_whole_fit(name):
    few = {"members": 2, "chains": 2, "draws": 8, "passes": 4, "warmup": 8, "thin": 2}
    # Rounding can turn Laplace's eigenvectors about, and so give other draws of one distribution.
    few |= {"laplace": {"draws": 8000}, "mcmc": {"step_size": 0.02}}.get(name, {})
    method = METHODS[name]()
    settings = WIDE | {"method": method.replace(**{k: few[k] for k in few.keys() & vars(method)})}
    sharded = fit(*curve(), **settings, hardware=SHARDED)
    np.testing.assert_allclose(outcome(sharded), outcome(fit(*curve(), **settings)), rtol=1e-2)


@pytest.mark.slow
def test_folds_and_streamed_rows_agree_too(tmp_path):
    settings = WIDE | {"splits": uq.Splits(test_fraction=SPLITS["test_fraction"], folds=2)}
    fit(*curve(), **settings, hardware=SHARDED.replace(stream=True), workdir=tmp_path)
    x, expected = curve(5)[0], fit(*curve(), **settings)
    loaded = uq.load(tmp_path, hardware=SHARDED)
    np.testing.assert_allclose(loaded.interval(x), expected.interval(x), **ROUNDING)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Fits on 8 devices, none of which can hold a member's training state, or else the draws."""
    directory = tmp_path_factory.mktemp("large")
    assert run((directory, "large", 8)) == [0]
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("name", memory.FITS)
def test_a_member_or_draws_larger_than_a_device_keep_to_the_plan(large, name):
    peaks = json.loads((large / f"{name}.json").read_text())
    own = {"ensemble": "_stack", "laplace": "_chunk_factors"}.get(name, "advance")
    assert {"start", "advance", "_outputs", own} <= peaks.keys()
    assert max(peaks.values()) <= memory.ROOMS[name], peaks
    found, expected = np.load(large / f"{name}.npy"), memory.outcome(memory.fit(name, None))
    compared = slice(1 if name == "laplace" else 2)  # Its few draws may be others, and so its sd.
    np.testing.assert_allclose(found[compared], expected[compared], atol=1e-3)


@pytest.fixture(scope="module")
def posteriors(tmp_path_factory):
    directory = tmp_path_factory.mktemp("posteriors")
    assert run_two_hosts(directory, "posteriors") == [0, 0]
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("name", POSTERIORS)
def test_no_host_holds_all_draws_of_any_method(posteriors, name):
    """test_hosts.py has MCMC's."""
    expected = outcome(fit(*curve(), **SQUARE | {"method": POSTERIORS[name]}))
    for process in (0, 1):
        host = np.load(posteriors / f"{name}-{process}.npz")
        own, everything = host["held"].T
        assert (own < 0.6 * everything).all()
        # One member's largest array: its square kernel, or the root of its precision.
        assert host["gathered"].max() <= 4 * (1024 if name == "sngp" else 32) ** 2
        np.testing.assert_allclose(host["outcome"], expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["variational", "swag"])
def test_flat_and_split_weights_resume_each_other(name, tmp_path):
    """A model axis splits their vectors by path, and so numbers a checkpoint's arrays otherwise."""
    method = uq.SWAG(draws=8, snapshots=8, snapshot_every=10) if name == "swag" else name
    longer = {"training": SHORT["training"].replace(steps=160), "method": method}
    settings, stage = WIDE | longer | {"workdir": tmp_path}, int(name == "swag")
    for hardware, step in (None, 20), (SHARDED, 60):
        with pytest.raises(uq.Stopped):
            fit(*curve(), **settings, hardware=hardware, log=Signal(signal.SIGTERM, stage, step))
    resumed, whole = fit(*curve(), **settings), fit(*curve(), **WIDE | longer)
    np.testing.assert_allclose(outcome(resumed), outcome(whole), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_it_resumes_on_four_devices_and_on_two_hosts(large, tmp_path, hosts):
    shutil.copytree(large / "stopped", tmp_path / "stopped")
    if hosts == 1:
        assert run((tmp_path, "resume", 4)) == [0]
    else:
        assert run_two_hosts(tmp_path, "resume", devices=4) == [0, 0]
    lines = map(json.loads, (tmp_path / "stopped/log.jsonl").open())
    assert [line["total_step"] for line in lines] == list(range(5, 45, 5))
    for process in range(hosts):
        resumed = np.load(tmp_path / f"resumed-{process}.npy")
        np.testing.assert_allclose(resumed, [np.load(large / "ensemble.npy")] * 2, atol=1e-4)
