"""The default fit beside AutoEmulate's probabilistic default, on three of its simulators.

scripts/run --with autoemulate python -m experiments.emulators.peer

Each contender has a new process, so its CPU seconds include compiling, but not its import.
"""

import functools
import importlib
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from absl import app, flags
from scipy.special import ndtri

from experiments.real_tables.suite import LEVELS, losses
from experiments.study import Study, print_table

SIMULATORS = "Projectile", "Epidemic", "SEIRSimulator"
RUNS, TEST_RUNS = (100, 300), 1000
CHOSEN = flags.DEFINE_list("contenders", "autoemulate,uqflax", "Which to run.")


def simulate(name: str, runs: int, seed: int) -> pd.DataFrame:
    """A Latin hypercube of inputs, and the one output as the last column."""
    simulator = getattr(importlib.import_module("autoemulate.simulations"), name)()
    y, x = simulator.forward_batch(simulator.sample_inputs(runs, random_seed=seed))
    return pd.DataFrame(np.hstack([x, y]), columns=[*simulator.param_names, "y"], dtype=float)


def ours(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    import uqflax as uq

    return uq.fit(x, y, progress=False).predict(new).quantile(LEVELS).T


def theirs(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    import torch
    from autoemulate import AutoEmulate

    x, y, new = (torch.tensor(a, dtype=torch.float32) for a in (x, y[:, None], new))
    found = AutoEmulate(x, y, only_probabilistic=True, random_seed=0, show_progress_bar=False)
    mean, variance = found.best_result().model.predict_mean_and_variance(new)
    return mean.numpy() + variance.sqrt().numpy() * ndtri(LEVELS)


CONTENDERS = {"autoemulate": ("autoemulate", theirs), "uqflax": ("uqflax.model.fit", ours)}


def timed(contender: str, train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    module, quantiles = CONTENDERS[contender]
    importlib.import_module(module)
    warnings.simplefilter("ignore")
    (x, y), (new, truth) = ((t.to_numpy()[:, :-1], t["y"].to_numpy()) for t in (train, test))
    started = time.process_time()
    crps = losses(quantiles(x, y, new), truth, classes=0).mean()
    return pd.DataFrame({"CRPS": [crps], "CPU seconds": [time.process_time() - started]})


def in_new_process(*arguments: object) -> pd.DataFrame:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(timed, *arguments).result()


def main(_: list[str]) -> None:
    study, results = Study.from_flags("peer"), []
    for name in SIMULATORS:
        test = study.step(
            f"{name}-test", TEST_RUNS, functools.partial(simulate, name, TEST_RUNS, 1)
        )
        for runs in RUNS:
            train = study.step(f"{name}-runs", runs, functools.partial(simulate, name, runs, 0))
            for contender in CHOSEN.value:
                run = functools.partial(in_new_process, contender, train, test)
                result = study.step(f"{name}-{contender}", (runs, TEST_RUNS), run)
                results.append(result.assign(Simulator=name, Runs=runs, contender=contender))
    table = pd.concat(results).pivot(index=["Simulator", "Runs"], columns="contender")
    flat = table.set_axis([", ".join(names) for names in table.columns], axis=1)
    print_table("On 1,000 further runs", flat.map("{:.3g}".format).reset_index())
    if len(CHOSEN.value) == len(CONTENDERS):
        shares = table.xs("uqflax", axis=1, level=1) / table.xs("autoemulate", axis=1, level=1)
        for name, share in np.exp(np.log(shares).mean()).items():
            print(f"{name}: {share:.3f} of AutoEmulate's, in the geometric mean.")


if __name__ == "__main__":
    app.run(main)
