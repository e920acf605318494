"""Emulators of curves: do sums of their targets, and inputs inferred through them, cover?

python -m experiments.emulators.curves [--simulators=ringdown] [--rows=2000] [--points=500]

A noisy simulator adds 1% of each value's size at each point, and 0.3% to the gain of the whole.
A noiseless one is declared so, and a noisy one runs each of its inputs four times.
"""

import functools
import time
import warnings

import numpy as np
import pandas as pd
from absl import app, flags
from scipy.special import ndtri

import uqflax as uq
from experiments.emulators.simulators import SIMULATORS, TUNING, Simulator
from experiments.study import Study, print_table

CHOSEN = flags.DEFINE_list("simulators", [n for n in SIMULATORS if n not in TUNING], "Which.")
ROWS = flags.DEFINE_integer("rows", 2000, "Runs to fit.", lower_bound=100)
POINTS = flags.DEFINE_integer("points", 500, "Targets; a multiple of 20.", lower_bound=40)
OBSERVATIONS = flags.DEFINE_integer("observations", 200, "At each level of error.", lower_bound=2)
ERRORS = 1e-2, 1e-3, 1e-4  # of measurement, as shares of each target's root mean square
NOISE, GAIN, REPEATS, FRESH, BANDS = 0.01, 0.003, 4, 1000, 5


def noise_sd(exact: np.ndarray) -> np.ndarray:
    return NOISE * np.hypot(exact, 0.1)


def with_noise(exact: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(exact * rng.normal(1, GAIN, (len(exact), 1)), noise_sd(exact))


def true_sds(simulate: Simulator, x: np.ndarray, errors: np.ndarray, is_noisy: bool) -> np.ndarray:
    """(rows, inputs) of the posterior under the simulator itself, linearised at the truth."""
    exact = simulate(x, len(errors))
    slopes = (simulate(x[:, None] + 1e-6 * np.eye(x.shape[1]), len(errors)) - exact[:, None]) / 1e-6
    slopes = np.hstack([slopes, is_noisy * GAIN * exact[:, None]])  # The gain is one more unknown.
    slopes /= np.hypot(errors, is_noisy * noise_sd(exact))[:, None]
    precision = slopes @ slopes.mT + np.diag([12] * x.shape[1] + [1])
    return np.sqrt(np.diagonal(np.linalg.inv(precision), 0, 1, 2))[:, :-1]


def measure(name: str, is_noisy: bool, rows: int, points: int, count: int, steps: int | None):
    simulate, rng = SIMULATORS[name], np.random.default_rng(0)
    x, new = rng.random((rows, simulate.inputs)), rng.random((FRESH, simulate.inputs))
    x = x[np.arange(rows) // REPEATS] if is_noisy else x
    exact = simulate(new, points)
    y, fresh = (with_noise(a, rng) if is_noisy else a for a in (simulate(x, points), exact))
    options = {"noiseless": not is_noisy, "training": uq.Training(steps=steps), "progress": False}
    started = time.process_time()
    model = uq.fit(x, y, method="stack", **options)
    found = {"Fit, CPU s": f"{time.process_time() - started:.0f}", "Verdict": model.verdict.status}

    p, weights = model.predict(new), np.eye(BANDS)[np.arange(points) * BANDS // points]
    lower, upper = model.interval(new, joint=True)
    sums = np.abs((fresh - p.mean) @ weights) <= ndtri(0.95) * p.std_of_sum(weights)
    squares = np.square(p.mean - exact).mean()
    found |= {
        "Error / sd": f"{(squares / exact.var(axis=0).mean()) ** 0.5:.2%}",
        "Error / `epistemic_std`": f"{(squares / np.square(p.epistemic_std).mean()) ** 0.5:.2f}",
        "Sums": f"{sums.mean():.1%}",
        "Joint band": f"{((lower <= fresh) & (fresh <= upper)).all(axis=1).mean():.1%}",
    }
    for share in ERRORS:
        errors, truth = share * np.sqrt(np.square(exact).mean(axis=0)), new[:count]
        observed = rng.normal(fresh[:count], errors)
        posterior = uq.studies.infer(model, observed, errors, draws=400, check_rows=0)
        low, high = np.quantile(posterior.samples, [0.05, 0.95], axis=1)
        widths = posterior.samples.std(axis=1) / true_sds(simulate, truth, errors, is_noisy)
        covered = np.mean((low <= truth) & (truth <= high))
        found[f"Inputs at {share:.2%}"] = f"{covered:.1%}, {np.median(widths, axis=0).max():.2f}×"
    return pd.DataFrame([found])


def main(_: list[str]) -> None:
    uq.use_all_cores()
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    study, lines = Study.from_flags("curves"), []
    sizes = (
        (200, 40, 2, 40) if study.is_quick else (ROWS.value, POINTS.value, OBSERVATIONS.value, None)
    )
    for name in CHOSEN.value:
        for is_noisy in False, True:
            label = f"{name}, {'noisy' if is_noisy else 'noiseless'}"
            compute = functools.partial(measure, name, is_noisy, *sizes)
            lines.append(study.step(label, sizes, compute).set_axis([label]))
    title = "Coverage of 90% intervals on fresh runs, and widths against the true simulator's"
    print_table(title, pd.concat(lines).rename_axis("Simulator").reset_index())


if __name__ == "__main__":
    app.run(main)
