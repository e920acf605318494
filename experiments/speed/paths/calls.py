"""Each group yields its calls by name. One may use what an earlier one has left."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import psutil

import uqflax as uq
from experiments.speed.paths.cases import STEPS, Case

Calls = Iterator[tuple[str, Callable[[], object]]]
# Their work is not in proportion to the rows.
BOUNDED = ("fit", "save", "load", "convergence", "one row", "--help")


def model(case: Case, folder: Path) -> Calls:
    (x, y), fitted, seeds = case.data(), [], itertools.count()
    options = case.options() | {"method": case.capped_method}
    yield "fit", lambda: fitted.append(uq.fit(x, y, seed=next(seeds), **options))
    if not fitted:
        return
    m, key = fitted[0], jax.random.key(0)
    new = x + 1e-3  # or `evaluate` and `recalibrate` would know these rows
    if case.task == "classification":
        yield "predict", lambda: m.predict(new).probs
        yield "prediction_set", lambda: m.prediction_set(new)
        yield "prediction_set, aps", lambda: m.prediction_set(new, score="aps")
    else:
        yield "predict", lambda: m.predict(new).std
        yield "interval", lambda: m.interval(new)
        yield "predict, quantile", lambda: m.predict(new).quantile(0.975)
        yield "predict, crps", lambda: m.predict(new).crps(y)
    yield "predict, log_prob", lambda: m.predict(new).log_prob(y)
    yield "predict, sample", lambda: m.predict(new).sample(key, 10)
    yield "extrapolating", lambda: m.extrapolating(new)
    yield "evaluate", lambda: m.evaluate(new, y)
    yield "recalibrate", lambda: m.recalibrate(new, y)
    function = m.as_function()
    yield "one row", lambda: jax.block_until_ready(function(new[0]))
    yield "suggest", lambda: uq.studies.suggest(m, new, 20)
    if case.method == "bootstrap":
        yield "out_of_bag", lambda: m.out_of_bag(x, y)
        yield "jackknife_interval", lambda: m.jackknife_interval(new[:100], x, y)
    if m.config.method.kind != "members":
        yield "convergence", lambda: uq.studies.convergence(m, x, y)
        yield "loo", lambda: uq.studies.loo(m, x, y, progress=False)
    if case.method.startswith("ensemble"):  # Drawing the report does not depend on the method.
        yield "save", lambda: m.save(folder, overwrite=True)
        yield "load", lambda: uq.load(folder)


def studies(case: Case, _: Path) -> Calls:
    (x, y), method, options = case.data(), case.capped_method, case.options()
    yield "kfold", lambda: uq.studies.kfold(x, y, method=method, **options)
    yield "compare", lambda: uq.studies.compare(x, y, methods=[method], seeds=4, **options)
    search = {"learning_rate": [0.001, 0.003, 0.01]}
    yield "sweep", lambda: uq.studies.sweep(x, y, search=search, method=method, **options)


def arrays(case: Case, _: Path) -> Calls:
    """Draws are 4 chains of 250, with a column for each hundred rows."""
    rng, rows, d = np.random.default_rng(0), case.rows, uq.diagnostics
    mean, sd, y = rng.normal(0, 0.1, rows), rng.uniform(0.9, 1.1, rows), rng.normal(size=rows)
    probs = rng.dirichlet(np.ones(10), rows)
    labels = (probs.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)
    numbers = partial(uq.RegressionPredictive.from_normals, mean[None], sd[None])
    classes = partial(uq.ClassPredictive.from_probs, probs[None])
    yield "check_gaussian", lambda: d.check_gaussian(y, mean, sd)
    yield "check_probs", lambda: d.check_probs(labels, probs)
    yield "regression_scores", lambda: uq.scores.regression_scores(numbers(), y)
    yield "class_scores", lambda: uq.scores.class_scores(classes(), labels)
    yield "fit_temperature", lambda: uq.calibration.fit_temperature(numbers(), y)
    yield "fit_cdf_map", lambda: uq.calibration.fit_cdf_map(numbers(), y)
    yield "interval", lambda: uq.conformal.interval((mean, sd), (mean, sd), y)
    parts = np.array_split(np.arange(rows), 5)  # Each fold's model differs a little.
    bands = [(mean + rng.normal(0, 0.1, rows), sd) for _ in parts]
    own = [(m[part], s[part]) for (m, s), part in zip(bands, parts, strict=True)]
    yield "cv_plus", lambda: uq.conformal.cv_plus(bands, own, [y[part] for part in parts])
    yield "prediction_set", lambda: uq.conformal.prediction_set(probs, probs, labels)
    new = [0.9 * probs + 0.1 * np.roll(probs, fold + 1, axis=0) for fold in range(5)]
    held = [p[part] for p, part in zip(new, parts, strict=True)], [labels[part] for part in parts]
    yield "cross_set", lambda: uq.conformal.cross_set(new, *held)
    draws = rng.normal(size=(4, 250, max(rows // 100, 2)))
    for check in (d.check_chains, d.mcse_mean, d.loo, d.waic):
        yield check.__name__, partial(check, draws)


def commands(case: Case, folder: Path) -> Calls:
    """A second run finds the programs of the first in the compile cache."""

    def python(*arguments: str) -> psutil.Popen:
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        return psutil.Popen([sys.executable, *arguments], **pipes)

    def uqflax(line: str, *more: str) -> Callable:
        return partial(python, "-m", "uqflax", *(a.format(folder) for a in line.split()), *more)

    x, y = case.data()
    targets = pd.DataFrame(y).add_prefix("y")
    for name, shift in {"old": 0, "new": 1e-3}.items():
        table = pd.DataFrame(x + shift).add_prefix("x").join(targets)
        table.to_csv(folder / f"{name}.csv", index=False)
    data = f"--data={{0}}/old.csv --target={','.join(targets)} --task={case.task} --steps={STEPS}"
    saved, method = "--workdir={0}/run --data={0}/new.csv", f"--method={case.capped_method}"
    runs = itertools.count()  # With the same seed, a second run would load the first.

    def fitting(line: str) -> Callable:
        return lambda: uqflax(f"{line} {data} --overwrite --seed={next(runs)}", method)()

    yield "import jax, flax.nnx", partial(python, "-c", "import jax, flax.nnx")
    yield "--help", uqflax("fit --help")
    yield "fit", fitting("fit --workdir={0}/run")
    yield "predict", uqflax(f"predict {saved} --output={{0}}/p.csv --overwrite")
    yield "evaluate", uqflax(f"evaluate {saved}")
    yield "recalibrate", uqflax(f"recalibrate {saved} --output={{0}}/again --overwrite")
    yield "suggest", uqflax("suggest --workdir={0}/run --candidates={0}/new.csv --count=20")
    yield "check", uqflax("check --data={0}/p.csv")
    yield "compare", uqflax(f"compare {data}", f"--methods={case.capped_method}")
    yield "sweep", fitting("sweep --workdir={0}/swept --search={{'learning_rate':[0.003,0.01]}}")
    yield "enough", fitting("enough")
    yield "sbc", uqflax("sbc --replicates=20")


GROUPS = {group.__name__: group for group in (model, studies, arrays, commands)}
