"""Does a stack flatter itself? It weighs, calibrates and judges on the same rows.

python -m experiments.stack_honesty [--effort=standard] [--rows=200,1000] [--fits=50]

Each fit is to a new simulated table, and what it prints is set beside what fresh rows give. A false
alarm is a verdict of fail for a model that the far more numerous fresh rows do not fail. The bias
is the mean of printed less fresh, in printed standard errors, so below 0 flatters a loss.
"""

import functools
import warnings

import numpy as np
import pandas as pd
from absl import app, flags

import uqflax as uq
from experiments.study import Study, print_table, with_error

TARGETS = "smooth", "classes", "zeros", "noiseless"
EFFORT = flags.DEFINE_string("effort", "standard", "Of the stack.")
KINDS = flags.DEFINE_list("targets", ",".join(TARGETS), "The kinds of target to simulate.")
ROWS = flags.DEFINE_list("rows", "200,1000,12000", "Table sizes.")
FITS = flags.DEFINE_integer("fits", 50, "Tables of each kind and size.", lower_bound=2)
FRESH_ROWS, INPUTS = 5000, 4
SCORES = "nll", "crps", "rmse", "brier"


def simulate(kind: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """One of the inputs is irrelevant, and the noise grows along the first."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, INPUTS))
    signal = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 1]
    noisy = signal + (0.3 + 0.15 * x[:, 0]) * rng.normal(size=rows)
    labels = np.array(["low", "middle", "high"])[np.digitize(noisy, [-0.5, 0.5])]
    by_kind = noisy, labels, np.maximum(noisy + 0.5, 0), signal
    return x, by_kind[TARGETS.index(kind)]


def measure(stack: uq.Stack, kind: str, rows: int, seed: int, steps: int | None) -> pd.DataFrame:
    """One row, for one fit."""
    options = {"method": stack, "training": uq.Training(steps=steps), "progress": False}
    model = uq.fit(*simulate(kind, rows, seed), seed=seed, **options)
    printed, fresh = model.metrics, model.evaluate(*simulate(kind, FRESH_ROWS, 10_000 + seed))
    has_failed = model.verdict.status == "fail"
    gaps = {s: (printed[s] - fresh[s]) / printed[f"{s}_se"] for s in SCORES if s in printed}
    result = {
        "coverage": fresh["coverage"],
        "failed": has_failed,
        "false_alarm": has_failed and fresh["verdict"]["status"] != "fail",
    }
    return pd.DataFrame([result | gaps])


def summary(fits: pd.DataFrame) -> dict[str, str]:
    gaps = fits.filter(SCORES)
    return {
        "Fresh coverage, %": with_error(100 * fits.coverage, 1),
        "Failed": f"{fits.failed.sum()} of {len(fits)}",
        "False alarms": str(fits.false_alarm.sum()),
        "Within 2 se": ", ".join(f"{s} {(gaps[s].abs() <= 2).mean():.0%}" for s in gaps),
        "Bias of the NLL": with_error(fits.nll),
    }


def main(_: list[str]) -> None:
    uq.use_all_cores()
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    study, stack, table = Study.from_flags("stack_honesty"), uq.Stack(effort=EFFORT.value), []
    for rows in map(int, ROWS.value[:1] if study.is_quick else ROWS.value):
        for kind in KINDS.value:
            fits = []
            for seed in range(2 if study.is_quick else FITS.value):
                settings = stack, kind, rows, seed, 40 if study.is_quick else None
                fit = functools.partial(measure, *settings)
                fits.append(study.step(f"{kind}-{rows}-{seed}", settings, fit))
            table.append({"Target": kind, "Rows": f"{rows:,}"} | summary(pd.concat(fits)))
    print_table(f"A stack at effort {EFFORT.value}", pd.DataFrame(table))


if __name__ == "__main__":
    app.run(main)
