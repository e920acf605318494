"""Time and peak memory of large jobs, each in a process of its own, which has to compile.

python -m experiments.speed.large_fits [--groups=rows,targets,members]
"""

import concurrent.futures
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from absl import app, flags

import uqflax as uq
from experiments.baselines import friedman
from experiments.emulators.simulators import SIMULATORS
from experiments.speed.timing import print_header, print_row

RUNS, FRESH, ROWS, FEATURES = 2000, 1000, 1_000_000, 20
Job = Callable[[], tuple[float, str]]  # its seconds, and what it achieved


def timed_fit(x: np.ndarray, y: np.ndarray, **options: object) -> tuple[float, uq.Model]:
    start = time.perf_counter()
    model = uq.fit(x, y, progress=False, **options)
    return time.perf_counter() - start, model


def on_table(rows: int, method: str) -> tuple[float, str]:
    rng = np.random.default_rng(0)
    seconds, model = timed_fit(*friedman(rows, rng), method=method)
    scores = model.evaluate(*friedman(20 * FRESH, rng))
    return seconds, f"NLL {scores['nll']:.3f}, {model.verdict.status}"


def on_curves(points: int) -> tuple[float, str]:
    simulate = SIMULATORS["light_curve"]
    x, new = np.split(np.random.default_rng(0).random((RUNS + FRESH, simulate.inputs)), [RUNS])
    seconds, model = timed_fit(x, simulate(x, points), noiseless=True)
    p, total = model.predict(new), np.ones(points)
    is_covered = np.abs((simulate(new, points) - p.mean) @ total) < 1.645 * p.std_of_sum(total)
    return seconds, f"90% intervals cover {is_covered.mean():.0%} of sums, {model.verdict.status}"


def briefly(method: str, predicts: bool) -> tuple[float, str]:
    """A short fit to a million rows, or their prediction. The table takes 160 MB."""
    x = np.random.default_rng(0).normal(size=(ROWS, FEATURES))
    fitted = x[: RUNS if predicts else ROWS]
    options = {"method": method, "training": uq.Training(steps=100)}
    seconds, model = timed_fit(fitted, fitted[:, 0] ** 2, **options)
    if not predicts:
        return seconds, ""
    start = time.perf_counter()
    assert np.isfinite(model.predict(x).std).all()
    return time.perf_counter() - start, ""


JOBS: dict[str, dict[str, Job]] = {
    "rows": {
        f"The {method} on {rows:,} rows": partial(on_table, rows, method)
        for rows in (15_000, ROWS)
        for method in ("stack", "ensemble")
    },
    "targets": {f"{RUNS:,} curves of {n:,} points": partial(on_curves, n) for n in (500, 10_000)},
    "members": {
        "2 members for 100 steps": partial(briefly, "ensemble(members=2)", False),
        "64 members for 100 steps": partial(briefly, "ensemble(members=64)", False),
        "Predict with 8 members": partial(briefly, "ensemble", True),
        "Predict with 100 dropout passes": partial(briefly, "dropout(passes=100)", True),
    },
}
GROUPS = flags.DEFINE_list("groups", list(JOBS), "Which jobs.")


def measure(job: Job) -> tuple[str, str, str]:
    uq.use_all_cores()
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    seconds, outcome = job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{seconds:.0f} s", f"{peak:.2f} GB", outcome


def main(_: list[str]) -> None:
    spawn = multiprocessing.get_context("spawn")
    print_header("Job", "Time", "Peak of the process", "On fresh rows, and the verdict")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for group in GROUPS.value:
            for name, job in JOBS[group].items():
                print_row([name, *pool.submit(measure, job).result()])


if __name__ == "__main__":
    app.run(main)
