"""Small data and settings. Tests that keep these shapes share their compiled programs."""

import dataclasses

import numpy as np
import pandas as pd

import uqflax as uq
from uqflax.data.dataset import Dataset
from uqflax.engine.loop import Runtime
from uqflax.model.config import Config
from uqflax.model.fit import fit_batch

ROWS = 200
TRAINING = {"steps": 200, "batch_size": 32, "check_every": 20, "learning_rate": 0.02}
SPLITS = {"test_fraction": 0.1, "calibration_fraction": 0.2}  # or 200 rows would be cross-fitted
SETTINGS = {
    "method": uq.Ensemble(members=3),
    "network": uq.MLP(width=16, depth=1),
    "training": uq.Training(**TRAINING),
    "splits": uq.Splits(**SPLITS),
}
FLAGS = ["--members=3", "--width=16", "--depth=1"]
FLAGS += [f"--{name}={value}" for name, value in (TRAINING | SPLITS).items()]


def curve(rows=ROWS, seed=0):
    """(rows, 2) inputs, and a (rows,) target whose noise has sd 1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, 50 + 10 * x[:, 0] + 3 * x[:, 1] + 2 * x[:, 0] ** 2 + rng.normal(size=rows)


def table(rows=ROWS, seed=0):
    x, y = curve(rows, seed)
    return pd.DataFrame({"mass": x[:, 0], "radius": x[:, 1], "energy": y})


def labels(y):
    """Three classes that the inputs tell apart only in part."""
    noisy = y + np.random.default_rng(0).normal(0, 6, len(y))
    return np.array(["low", "middle", "high"])[np.digitize(noisy, [46, 54])]


def fit(x, y=None, **changes):
    return uq.fit(x, y, **SETTINGS | changes)


def config(seed=0, method=SETTINGS["method"], **training):
    changed = SETTINGS["training"].replace(**training)
    return Config(**SETTINGS | {"training": changed, "method": method}, seed=seed)


def dataset(x, y):
    return Dataset.read(x, y)


def fit_each(data, fits):
    """A model or an error for each (config, split), from one batch."""
    return fit_batch(data, [(c.resolve(data, [split]), split) for c, split in fits], Runtime())


def with_draws(model, **changes):
    draws = dataclasses.replace(model.predictor.draws, **changes)
    return dataclasses.replace(model, predictor=model.predictor.replace(draws=draws))


def with_recalibration(model, **changes):
    recalibration = model.calibration.recalibration._replace(**changes)
    calibration = model.calibration._replace(recalibration=recalibration)
    return dataclasses.replace(model, calibration=calibration)
