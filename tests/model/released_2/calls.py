"""The calls that wrote runs.tar.xz. Each reads its data from the working directory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx

import uqflax as uq
from tests import own, small


class Tokens(nnx.Module):
    """Format 2 gave every network float32, so this one casts."""

    def __init__(self, inputs, outputs, rngs):
        self.embed = nnx.Embed(8, 4, rngs=rngs)
        self.last = nnx.Linear(4 * inputs, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(self.embed(x.astype(jnp.int32)).reshape(len(x), -1))


class Centred(nnx.Module):
    """Given uint8 in place of float32, its subtraction would wrap around."""

    def __init__(self, inputs, outputs, rngs):
        self.last = nnx.Linear(inputs, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(x - 4)


class Call(NamedTuple):
    fit: Callable  # takes further arguments of `uq.fit`, and gives the model
    new: Callable  # gives the (x, y) to predict and score
    stop_at: tuple[int, int] | None = None  # the stage and step of a SIGTERM


def on_table(file, target="energy", stop_at=None, **options):
    columns = uq.Columns(features=("mass", "radius"))
    fit = functools.partial(small.fit, file, target, columns=columns, **options)
    return Call(fit, lambda: (pd.read_csv("new.csv"), None), stop_at)


def on_integers(stop_at=None, **options):
    def arrays(prefix=""):
        with np.load("integers.npz") as saved:
            return saved[f"{prefix}x"], saved[f"{prefix}y"]

    def fit(**more):
        return small.fit(*arrays(), scaling=uq.Scaling(standardise=False), **options | more)

    return Call(fit, lambda: arrays("new_"), stop_at)


def with_start_test_and_labels(**more):
    """The three parts of a provenance that are digests."""
    frame, start = pd.read_csv("plain.csv"), own.Normalised(2, 2, nnx.Rngs(0))
    splits = uq.Splits(calibration_fraction=0.2, groups=frame.specimen.to_numpy())
    options = {"network": own.Normalised, "start": start, "test": "new.csv", "splits": splits}
    return on_table("plain.csv", **options).fit(**more)


def sweep(rates=(1e-5, 1e-3), **more):
    options = {"columns": uq.Columns(features=("mass", "radius")), "cells_at_once": 1}
    search = {"learning_rate": rates}
    return uq.studies.sweep(
        "outliers.csv", "energy", search=search, **small.SETTINGS | options | more
    )


PLAIN = on_table("plain.csv")
FINISHED = {
    "outliers_and_groups": on_table("outliers.csv", splits=uq.Splits(folds=2, groups="specimen")),
    "clipped_outliers": on_table("clipped.csv"),
    "time_ordered": on_table("plain.csv", splits=uq.Splits(**small.SPLITS, time_ordered=True)),
    "rare_class": on_table("rare.csv", "kind"),
    "integers": on_integers(),
    "own_network_on_bytes": on_integers(network=Centred),
    "start_test_and_labels": PLAIN._replace(fit=with_start_test_and_labels),
    "sweep": PLAIN._replace(fit=lambda **more: sweep(**more).model),
}
MCMC = uq.MCMC(chains=3, draws=8, warmup=8, thin=1, step_size=0.02)
STOPPED = {
    "stopped": on_table("outliers.csv", stop_at=(0, 60)),
    # Its directory also holds the finished run of seed 1, which it replaces.
    "stopped_overwrite": on_table("plain.csv", stop_at=(0, 60)),
    "stopped_on_tokens": on_integers(network=Tokens, stop_at=(0, 60)),
    "stopped_mcmc": on_table("plain.csv", method=MCMC, stop_at=(1, 5)),
    "stopped_swag": on_table("plain.csv", method=uq.SWAG(draws=8, snapshots=6), stop_at=(1, 40)),
    "stopped_variational": on_table("plain.csv", method=uq.Variational(draws=8), stop_at=(0, 60)),
}
LARGER_GRID = 1e-5, 1e-3, 0.02


def answers(model, call):
    x, _ = call.new()
    p, found = model.predict(x), {"extrapolating": model.extrapolating(x)}
    if model.schema.classes:
        return found | {"probs": p.probs, "sets": model.prediction_set(x)}
    lower, upper = model.interval(x)
    return found | {"mean": p.mean, "std": p.std, "lower": lower, "upper": upper}
