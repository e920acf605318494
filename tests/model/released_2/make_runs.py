"""How runs.tar.xz was made, by the code of commit 4a284fd. Never make it again with other code.

    cd checkout-of-4a284fd
    PYTHONPATH=this-checkout python -m tests.model.released_2.make_runs

The archive holds the data and a work directory for each of calls.py. expected.json has each
model's answers, its metrics and its scores on new rows; for a stopped fit, those once resumed.
"""

import contextlib
import json
import os
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd

import uqflax as uq
from tests import small
from tests.model.host import Signal
from tests.model.released_2 import calls


def table(rows, seed):
    frame = small.table(rows, seed).round(4)
    kind = np.where(frame.index % 30, small.labels(frame.energy), "rare")
    return frame.assign(specimen=frame.index // 4, kind=kind)


def write_data():
    plain, new = table(200, 0), table(40, 1)
    outliers = plain.assign(mass=plain.mass.mask(plain.index == 7, 54321.0))
    new.loc[:2, "mass"] = 1.5, 3.0, 20.0
    clipped = plain.copy()  # Too many rows have an outlier for them to be left out.
    clipped.loc[5::34, "mass"] = 54321.0 + np.arange(6)
    clipped.loc[9::34, "radius"] = -9876.0 - np.arange(6)
    frames = {"plain": plain, "outliers": outliers, "clipped": clipped, "new": new}
    for name, frame in (frames | {"rare": table(600, 2)}).items():
        frame.to_csv(f"{name}.csv", index=False)
    rng = np.random.default_rng(3)
    x = rng.integers(0, 8, (240, 4)).astype(np.uint8)
    y = (x @ [0.4, -0.3, 0.2, 0.0] + rng.normal(0, 0.3, 240)).round(4)
    np.savez("integers.npz", x=x[:200], y=y[:200], new_x=x[200:], new_y=y[200:])


def record(workdir, call):
    model = uq.load(workdir, trust_code=True)
    answers = {key: np.asarray(a).tolist() for key, a in calls.answers(model, call).items()}
    return {"answers": answers, "metrics": model.metrics, "scores": model.evaluate(*call.new())}


def make(archive):
    write_data()
    expected = {}
    for name, call in calls.FINISHED.items():
        call.fit(workdir=name)
        expected[name] = record(name, call)
    calls.PLAIN.fit(workdir="stopped_overwrite", seed=1)
    for name, call in calls.STOPPED.items():
        with contextlib.suppress(uq.Stopped):
            call.fit(workdir=name, overwrite=True, log=Signal(signal.SIGTERM, *call.stop_at))
        assert Path(name, "checkpoints/progress").exists()
        call.fit(workdir=(resumed := shutil.copytree(name, f"../{name}")))
        expected[name] = record(resumed, call)
    calls.sweep(calls.LARGER_GRID, workdir=(larger := shutil.copytree("sweep", "../sweep")))
    scores = pd.read_csv(f"{larger}/sweep.csv").to_dict("list")
    expected["larger_sweep"] = record(larger, calls.PLAIN) | {"table": scores}
    Path("expected.json").write_text(json.dumps(expected))
    for marker in Path().rglob("commit_success.txt"):  # Orbax writes its absolute path there.
        marker.write_text("Checkpoint commit was successful\n")
    no_owner = {"uid": 0, "gid": 0, "uname": "", "gname": "", "deep": False}
    with tarfile.open(archive, "w:xz") as tar:
        for entry in sorted(Path().iterdir()):
            tar.add(entry, filter=lambda file: file.replace(**no_owner))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 3)
    jax.config.update("jax_disable_most_optimizations", True)
    target = Path(__file__).resolve().with_name("runs.tar.xz")
    stub = mock.patch("uqflax.model.model.render", lambda report: "<!doctype html>")
    with tempfile.TemporaryDirectory() as scratch, stub:
        Path(scratch, "runs").mkdir()
        os.chdir(Path(scratch, "runs"))
        make(target)
