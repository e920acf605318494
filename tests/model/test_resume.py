"""Stopping, killing and resuming, in this process. test_hosts.py kills a real one."""

import dataclasses
import functools
import json
import os
import shutil
import signal
import threading

import jax
import numpy as np
import pytest

import uqflax as uq
from tests.model import test_positions
from tests.model.host import MCMC, Signal, outcome
from tests.small import FLAGS, SETTINGS, curve, fit, table
from uqflax.cli.main import main
from uqflax.engine.mesh import Layout
from uqflax.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
TINY = {"members": 3, "passes": 3, "draws": 8, "snapshots": 6, "thin": 20, "random_features": 16}


class Heard(uq.Listener):
    def __init__(self):
        self.ids, self.steps = [], []

    def start(self, run_id, config, workdir):
        self.ids.append(run_id)

    def block(self, block):
        self.steps.append((block.stage, block.step))


def stop(workdir, number=signal.SIGTERM, stage=0, step=60, **changes):
    with pytest.raises(uq.Stopped) as stopped:
        fit(*curve(), workdir=workdir, log=Signal(number, stage, step), **changes)
    assert stopped.value.status == 128 + number


def assert_same(resumed, whole):
    np.testing.assert_array_equal(outcome(resumed), outcome(whole))
    np.testing.assert_allclose(resumed.history.astype(float), whole.history.astype(float), 1e-6)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    stop(directory := tmp_path_factory.mktemp("stopped"), signal.SIGINT)
    return directory


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A work directory with a checkpoint at step 80 of 200."""
    return shutil.copytree(stopped_once, tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n not in ("ensemble", "mcmc", "swag")))
        for n in METHODS
    ],
)
def test_every_method_resumes_to_the_same_bits(name, tmp_path):
    sizes = {f.name: TINY[f.name] for f in dataclasses.fields(METHODS[name]) if f.name in TINY}
    method = MCMC if name == "mcmc" else METHODS[name](**sizes)
    stage, step = {"mcmc": (1, 5), "swag": (1, 40)}.get(name, (0, 60))
    stop(tmp_path, stage=stage, step=step, method=method)
    resumed = fit(*curve(), method=method, workdir=tmp_path, log=(heard := Heard()))
    assert (stage, step) not in heard.steps and heard.steps[-1] > (stage, step)
    assert_same(resumed, fit(*curve(), method=method))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "stream", "at"),
    [(uq.Ensemble(members=2), True, (0, 50)), (uq.SWAG(draws=8, snapshots=6), None, (1, 40))],
    ids=["streamed ensemble", "swag"],
)
def test_targets_for_each_position_resume_to_the_same_bits(method, stream, at, tmp_path):
    x, tags = test_positions.sentences()
    again = functools.partial(
        test_positions.fit, method=method, hardware=uq.Hardware(stream=stream)
    )
    with pytest.raises(uq.Stopped):
        again(x, tags, workdir=tmp_path, log=Signal(signal.SIGTERM, *at))
    with pytest.raises(uq.InputError, match="data differ"):
        again(x, tags, workdir=tmp_path, mask=x["mask"] & (np.arange(tags.shape[1]) != 1))
    resumed, whole = again(x, tags, workdir=tmp_path, log=(heard := Heard())), again(x, tags)
    assert min(heard.steps) > at
    np.testing.assert_array_equal(resumed.predict(x).probs, whole.predict(x).probs)
    assert resumed.metrics["nll"] == whole.metrics["nll"]


def test_a_resumed_run_keeps_its_id_and_log_and_is_then_not_trained_again(stopped, model):
    run_id, heard = json.loads((stopped / "unfinished.json").read_text())["id"], Heard()
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(uq.InputError, match="has not finished"):
        uq.load(stopped)
    for _ in range(2):
        assert_same(fit(*curve(), workdir=stopped, log=heard), model)
        assert heard.ids == [run_id] and len(heard.steps) == 6
    lines = (stopped / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(20, 201, 20))
    assert [entry.name for entry in (stopped / "checkpoints").iterdir()] == ["model-1"]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("count", [1, 2])
def test_fewer_devices_resume_it(stopped, model, monkeypatch, count):
    devices = jax.devices()[:count]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: len(devices))
    resumed = fit(*curve(), workdir=stopped, log=(heard := Heard()))
    assert heard.steps[0] == (0, 100)
    np.testing.assert_allclose(outcome(resumed), outcome(model), rtol=1e-4)


def test_stages_of_several_waves_resume_where_each_was(tmp_path, monkeypatch):
    width = jax.device_count()
    layouts = [Layout.balanced(2 * width + 1, max_chunk=1), Layout.balanced(width + 1, max_chunk=1)]
    monkeypatch.setattr("uqflax.engine.loop.plan", lambda *_: layouts)
    monkeypatch.setattr("uqflax.engine.checkpoints.QUICK_START", 0)
    many = {"method": uq.Ensemble(members=3 * width + 2)}
    stop(tmp_path, stage=1, **many)
    resumed = fit(*curve(), **many, workdir=tmp_path, log=(heard := Heard()))
    assert heard.steps[0] == (1, 100)
    assert_same(resumed, fit(*curve(), **many))


def test_a_second_sigterm_waits_for_the_checkpoint(tmp_path):
    class Twice(uq.Listener):
        def block(self, block):
            signal.raise_signal(signal.SIGTERM)
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL

    with pytest.raises(uq.Stopped):
        fit(*curve(), workdir=tmp_path, log=Twice())


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_config_or_other_data_is_refused_by_name(stopped, model, is_finished):
    if is_finished:
        fit(*curve(), workdir=stopped)
    with pytest.raises(uq.InputError, match="its steps was 200, not 300"):
        fit(*curve(), workdir=stopped, training=SETTINGS["training"].replace(steps=300))
    with pytest.raises(uq.InputError, match=r"members=3.*, not .*members=5"):
        fit(*curve(), workdir=stopped, method=uq.Ensemble(members=5))
    x, y = curve()
    x[7, 1] += 1e-9
    with pytest.raises(uq.InputError, match="its data differ"):
        fit(x, y, workdir=stopped)
    assert_same(fit(*curve(), workdir=stopped), model)


def test_a_checkpoint_keeps_both_the_best_weights_and_the_latest(tmp_path):
    x, noise = curve()[0], np.random.default_rng(1).normal(size=200)
    with pytest.raises(uq.Stopped):
        fit(x, noise, workdir=tmp_path, log=Signal(signal.SIGTERM, 0, 140))
    resumed = fit(x, noise, workdir=tmp_path)
    assert resumed.history.step[resumed.history.kept].min() < 140
    assert_same(resumed, fit(x, noise))


def test_overwriting_takes_nothing_from_the_other_run(stopped):
    assert_same(fit(*curve(), workdir=stopped, seed=1, overwrite=True), fit(*curve(), seed=1))


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_damaged_checkpoint_is_named(stopped):
    for file in (stopped / "checkpoints").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    with pytest.raises(uq.InputError, match="run-0-replicas-0-3 is damaged"):
        fit(*curve(), workdir=stopped)


def test_a_second_fit_in_the_directory_is_refused(tmp_path, model):
    class Rival(uq.Listener):
        def start(self, *_):
            with pytest.raises(uq.InputError, match="Another fit is running"):
                fit(*curve(), workdir=tmp_path, overwrite=True)

    assert_same(fit(*curve(), workdir=tmp_path, log=Rival()), model)


@pytest.mark.parametrize("target", ["0-3/2", "model-1", "new-history.csv", "out/history.csv"])
def test_a_failed_write_fails_the_command_and_loses_nothing(target, tmp_path, monkeypatch, capsys):
    def full(move):
        def moved(old, new, **options):
            if target in str(new):
                raise OSError("No space left on device")
            return move(old, new, **options)

        return moved

    def full_on_opening(file, mode="r", *more, plain=open, **options):
        if "w" in mode and "0-3" not in target and target in str(file):
            raise OSError("No space left on device")
        return plain(file, mode, *more, **options)

    table().to_csv(tmp_path / "runs.csv", index=False)
    flags = [f"--data={tmp_path}/runs.csv", "--target=energy", f"--workdir={tmp_path}/out", *FLAGS]
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", full(os.rename))
        patch.setattr("builtins.open", full_on_opening)
        assert main(["fit", *flags, f"--checkpoint_every={0 if '0-3' in target else 60}"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert "0-3" not in target or list(tmp_path.glob("out/checkpoints/progress/*/1"))
    assert main(["fit", *flags]) == 0
    whole = fit(tmp_path / "runs.csv", "energy")
    resumed = uq.load(tmp_path / "out")
    np.testing.assert_array_equal(resumed.predict(table()).std, whole.predict(table()).std)


def snapshots_of(action, directory, monkeypatch):
    """What kill -9 would leave of the directory, just before each move or removal in `action`."""
    copies, lock = [], threading.Lock()

    def after_a_copy(change):
        def changed(*arguments, **options):
            with lock:
                copies.append(directory.with_name(f"{change.__name__}-{len(copies)}"))
                for file in directory.rglob("*"):
                    copy = copies[-1] / file.relative_to(directory)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    try:
                        copy.mkdir() if file.is_dir() else shutil.copyfile(file, copy)
                    except FileNotFoundError:  # TensorStore has moved it.
                        continue
                return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        action()
    return copies


def test_a_kill_at_any_moment_resumes(tmp_path, monkeypatch):
    short, run = {"training": SETTINGS["training"].replace(steps=40)}, tmp_path / "run"
    copies = snapshots_of(
        lambda: fit(*curve(), **short, workdir=run, checkpoint_every=0), run, monkeypatch
    )
    every = 1 if os.getenv("UQFLAX_TEST_ALL") else 5
    removals = [copy for copy in copies if "unlink" in copy.name]
    chosen = [copy for copy in copies if copy not in removals] + removals[::every]
    assert sum(bool(list(copy.rglob("*-tmp"))) for copy in chosen) >= 3  # in the middle of saves
    whole = uq.load(run)
    for copy in chosen:
        was_finished = (copy / "config.json").exists()
        assert_same(fit(*curve(), **short, workdir=copy, log=(heard := Heard())), whole)
        assert not (was_finished and heard.ids)
        assert not (copy / "checkpoints/progress").exists()
        assert uq.load(copy).metrics == whole.metrics


def test_a_kill_while_a_run_is_replaced_leaves_one_of_the_two(model, tmp_path, monkeypatch):
    model.save(run := tmp_path / "run")
    models = [model, fit(*curve(), seed=1)]
    copies = snapshots_of(lambda: models[1].save(run, overwrite=True), run, monkeypatch)
    loaded = [uq.load(copy) for copy in copies if "unlink" not in copy.name]
    assert {each.config.seed for each in loaded} == {0, 1}
    for each in loaded:
        assert_same(each, models[each.config.seed])
