"""How runs.tar.xz was made, by the code of commit 5e62569. Never make it again with other code.

    PYTHONPATH=checkout-of-5e62569 python make_runs.py

The archive holds the data, a work directory for each command, and in expected.json each command
with what its model answered. An interrupted run has the answers that it gave once resumed.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd

import uqflax as uq
from tests import small
from uqflax.cli.main import main

TRAINING = " ".join(f"--{name}={value}" for name, value in small.TRAINING.items())
SPLIT = f"{TRAINING} --test_fraction=0.1 --calibration_fraction=0.2"
MLP = "--width=16 --depth=1"
ENERGY = "--target=energy --features=mass,radius"
KIND = "--target=kind --features=mass,radius"
SWEEP = "sweep --search={'learning_rate':[1e-5,0.02]} --cells_at_once=1"
FINISHED = {
    "wild": f"fit --data=wild.csv {ENERGY} --members=3 {MLP} {SPLIT}",
    "repeats": f"fit --data=repeats.csv {ENERGY} --method=bootstrap --members=3 "
    f"--likelihood=student_t {MLP} {TRAINING}",
    "rare_class": f"fit --data=rare.csv {KIND} --method=dropout --passes=5 {MLP} {SPLIT}",
    "crossed_classes": f"fit --data=rare.csv {KIND} --members=3 --folds=2 {MLP} {TRAINING}",
    "known_errors": f"fit --data=plain.csv {ENERGY} --errors=energy_sd --method=mcmc --chains=3 "
    f"--draws=8 --warmup=8 --thin=1 --step_size=0.02 {MLP} {SPLIT}",
    "log_target": f"fit --data=plain.csv {ENERGY} --log_targets=energy --method=laplace "
    f"--draws=8 {MLP} {SPLIT}",
    "cdf_map": f"fit --data=plain.csv {ENERGY} --recalibration=cdf --method=variational "
    f"--draws=8 --likelihood=mixture {MLP} {SPLIT}",
    "two_targets": "fit --data=plain.csv --target=energy,spin --features=mass,radius,metal "
    f"--method=swag --draws=8 --snapshots=6 --likelihood=full_covariance {MLP} {SPLIT}",
    "own_code": f"fit --data=plain.csv {ENERGY} --members=3 --network=tests.own.Normalised "
    f"--likelihood=tests.own.Logistic --optimizer=sgd(momentum=0.9) {SPLIT}",
    "images": f"fit --data=images.npz --members=2 --stages=1 --channels=2 --dense_units=4 {SPLIT}",
    "sweep": f"{SWEEP} --data=wild_repeats.csv {ENERGY} --members=3 {MLP} {SPLIT}",
}
INTERRUPTED = {
    "stopped": f"fit --data=wild_repeats.csv {ENERGY} --members=3 {MLP} {SPLIT}",
    "sweep_stopped_among_cells": FINISHED["sweep"],
    "sweep_stopped_in_winner": FINISHED["sweep"],
}


def table(rows, seed):
    frame, rng = small.table(rows, seed), np.random.default_rng(seed + 100)
    frame["energy_sd"] = rng.uniform(0.2, 0.8, rows)
    frame["spin"] = frame.energy / 10 - frame.radius + rng.normal(0, 0.2, rows)
    frame["metal"] = rng.choice(["iron", "tin"], rows)
    return frame.round(4)


def with_wild_cell(frame):
    return frame.assign(mass=frame.mass.mask(frame.index == 7, 54321.0))


def write_data():
    plain, rare = table(200, 0), table(600, 2)
    repeats = table(20, 3).iloc[np.repeat(np.arange(20), 10)].reset_index(drop=True)
    repeats["energy"] += np.random.default_rng(4).normal(0, 0.3, 200).round(4)
    rare["kind"] = np.where(rare.index % 12, small.labels(rare.energy), "rare")
    far = {"mass": [0.0, 1.5, 20.0, 1e6], "radius": [5.0, 0.0, 0.0, 0.0]}
    new = pd.concat([table(16, 1), table(4, 5).assign(**far)])
    frames = {"plain": plain, "wild": with_wild_cell(plain), "rare": rare, "new": new}
    frames |= {"repeats": repeats, "wild_repeats": with_wild_cell(repeats)}
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)
    rng = np.random.default_rng(6)
    labels = rng.integers(0, 2, 200)
    images = (rng.integers(0, 200, (200, 4, 4, 1)) + 40 * labels[:, None, None, None]).astype("u1")
    np.savez("images.npz", x=images, y=np.array(["dark", "light"])[labels])
    np.save("new_images.npy", np.concatenate([images[:18], 0 * images[:1], 0 * images[:1] + 255]))


def answers(model, directory=Path()):
    if model.schema.shape:
        x = np.load(directory / "new_images.npy")
    else:
        x = pd.read_csv(directory / "new.csv")
    found = {"extrapolating": model.extrapolating(x)}
    if model.schema.classes:
        return found | {"probs": model.predict(x).probs, "sets": model.prediction_set(x)}
    errors = x.energy_sd.to_numpy() if model.schema.errors else None
    x, errors = x[:-2], None if errors is None else errors[:-2]  # The last two would overflow.
    p, (lower, upper) = model.predict(x, errors=errors), model.interval(x, errors=errors)
    return found | {"mean": p.mean, "std": p.std, "lower": lower, "upper": upper}


def run(command, workdir):
    return main([*command.split(), f"--workdir={workdir}"])


def interrupt(name):
    def stop_at_step_60(_, block):
        if block.step == 60:
            signal.raise_signal(signal.SIGTERM)

    sweep = sys.modules["uqflax.studies.sweep"]
    fits = iter([sweep.fit_many, mock.Mock(side_effect=KeyboardInterrupt)])
    patch = mock.patch("uqflax.engine.listeners.LocalLog.block", stop_at_step_60)
    if name == "sweep_stopped_among_cells":
        patch = mock.patch.object(sweep, "fit_many", lambda *given: next(fits)(*given))
    with patch:
        assert run(INTERRUPTED[name], name) in (130, 143)


def make(archive):
    write_data()
    expected = {}
    for name, command in (FINISHED | INTERRUPTED).items():
        finished = name
        if name in INTERRUPTED:
            interrupt(name)
            finished = shutil.copytree(name, f"../{name}")
        assert run(command, finished) == 0
        found = {key: np.asarray(a).tolist() for key, a in answers(uq.load(finished)).items()}
        expected[name] = {"command": command, "answers": found}
    Path("expected.json").write_text(json.dumps(expected))
    for marker in Path().rglob("commit_success.txt"):  # Orbax writes its absolute path there.
        marker.write_text("Checkpoint commit was successful\n")
    with tarfile.open(archive, "w:xz") as tar:
        for entry in sorted(Path().iterdir()):
            tar.add(entry)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 3)
    jax.config.update("jax_disable_most_optimizations", True)
    target = Path(__file__).resolve().with_name("runs.tar.xz")
    stub = mock.patch("uqflax.model.model.render", lambda report: "<!doctype html>")
    with tempfile.TemporaryDirectory() as scratch, stub:
        Path(scratch, "runs").mkdir()
        os.chdir(Path(scratch, "runs"))
        make(target)
