"""Eight heads on a frozen trunk: storage and prediction against one head, and training against a
trunk for each.

    python -m experiments.speed.frozen_trunk [WIDTH]
"""

import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import uqflax as uq
from experiments.speed.timing import best_times, print_header, print_row
from uqflax.data.dataset import Dataset
from uqflax.model.config import Config
from uqflax.model.train import train

ROWS, COLUMNS, DEPTH, STEPS = 4000, 32, 4, 200


class Net(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, width: int):
        sizes = [inputs] + [width] * (DEPTH - 1)
        self.trunk = nnx.List([nnx.Linear(size, width, rngs=rngs) for size in sizes])
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x):
        for layer in self.trunk:
            x = nnx.relu(layer(x))
        return self.head(x)


class OwnTrunk(Net):
    """Each member holds and runs a trunk, and trains only its head."""

    def __call__(self, x):
        for layer in self.trunk:
            x = nnx.relu(layer(x))
        return self.head(jax.lax.stop_gradient(x))


def saved_bytes(model: uq.Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def main(width: int = 512) -> None:
    uq.use_all_cores()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, COLUMNS))
    y = np.sin(x[:, 0]) + x[:, 1] + 0.1 * rng.normal(size=ROWS)

    def settings(network: type, members: int, trainable: tuple[str, ...]) -> dict:
        return {
            "network": functools.partial(network, width=width),
            "method": uq.Ensemble(members=members),
            "training": uq.Training(steps=STEPS, batch_size=128, trainable=trainable),
            "splits": uq.Splits(folds=0),
        }

    def training(**chosen) -> functools.partial:
        config, data = Config(**chosen), Dataset.read(x, y)
        split = config.split(data)
        return functools.partial(train, config.resolve(data, [split]), data, split)

    shared, own = settings(Net, 8, ("head.*",)), settings(OwnTrunk, 8, ())
    trains = best_times({"shared": training(**shared), "own": training(**own)}, rounds=2)
    one, eight = (uq.fit(x, y, **settings(Net, n, ("head.*",)), progress=False) for n in (1, 8))
    models = {"one": one, "eight": eight}
    predicts = best_times({n: lambda m=m: m.predict(x).std for n, m in models.items()}, rounds=5)
    sizes = {name: saved_bytes(model) / 1e6 for name, model in models.items()}

    print_header("", "Eight heads, one trunk", "Against", "", "Ratio")
    for what, ours, name, other in (
        ("Saved run, MB", sizes["eight"], "one head", sizes["one"]),
        ("Prediction, s", predicts["eight"], "one head", predicts["one"]),
        ("Training, s", trains["shared"], "a trunk for each", trains["own"]),
    ):
        print_row([what, f"{ours:.3g}", name, f"{other:.3g}", f"{ours / other:.3g}"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
