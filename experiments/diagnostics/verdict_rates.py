"""How often the verdict fails and passes, on predictions whose flaws are known."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from experiments.diagnostics import trials
from experiments.diagnostics.trials import Rng, Trial
from experiments.study import Study
from uqflax.diagnostics import Verdict, check_gaussian, check_probs

RUNS, SLOW_RUNS = 1000, 200
Errors = Callable[[Rng, tuple[int, int]], np.ndarray]


def student(freedom: int) -> Errors:
    return lambda rng, shape: rng.standard_t(freedom, shape) * (1 - 2 / freedom) ** 0.5


SHAPES: dict[str, Errors] = {
    "Student t, 8 degrees of freedom": student(8),
    "Student t, 5": student(5),
    "Student t, 3": student(3),
    "Exponential (skewed)": lambda rng, shape: rng.exponential(size=shape) - 1,
    "Two peaks": lambda rng, shape: rng.choice([-0.95, 0.95], shape) + rng.normal(0, 0.31, shape),
    "Biased by 0.1 sd": lambda rng, shape: rng.normal(0.1, 1, shape),
    "Biased by 0.5 sd": lambda rng, shape: rng.normal(0.5, 1, shape),
}


def context(rng: Rng, rows: int) -> dict:
    inputs = {f"x{i}": rng.normal(size=rows) for i in range(3)}
    return {"inputs": inputs, "groups": {"site": rng.choice(list("abcd"), rows)}}


def numbers(
    rng: Rng,
    rows: int,
    targets: int = 1,
    temperature_rows: int | None = None,
    narrow: float = 1.0,
    errors: Errors = lambda rng, shape: rng.normal(size=shape),
) -> Verdict:
    """The first target's error bars are `narrow` times too narrow, on top of the temperature."""
    mean, std = rng.normal(0, 5, (rows, targets)), rng.uniform(0.5, 2, (rows, targets))
    y = mean + std * errors(rng, (rows, targets))
    if temperature_rows:
        std *= np.sqrt(np.mean(errors(rng, (temperature_rows, targets)) ** 2, axis=0))
    std[:, 0] /= narrow
    return check_gaussian(y, mean, std, temperature_rows=temperature_rows, **context(rng, rows))


def classes(
    rng: Rng, rows: int, count: int = 2, temperature_rows: int | None = None, power: float = 1.0
) -> Verdict:
    """The true logits have an sd of 2, and the stated ones are `power` times those."""

    def draw(rows: int) -> tuple[np.ndarray, np.ndarray]:
        logits = rng.normal(0, 2, (rows, count))
        return logits, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)

    if temperature_rows:
        held_out, labels = draw(temperature_rows)
        power *= optimize.minimize_scalar(
            lambda p: -special.log_softmax(p * held_out, 1)[np.arange(len(labels)), labels].sum(),
            bounds=(0.01, 100),
        ).x
    logits, y = draw(rows)
    probs = special.softmax(power * logits, axis=1)
    return check_probs(y, probs, temperature_rows=temperature_rows, **context(rng, rows))


def case(label: str, simulate: Callable[..., Verdict], **options: Any) -> tuple[str, Trial]:
    if fitted_on := options.get("temperature_rows"):
        label += f", temperature from {fitted_on} rows"
    return label, lambda rng, rows: {"status": simulate(rng, rows, **options).status}


ONE_TARGET = [
    *(case("Calibrated", numbers, temperature_rows=m) for m in (None, 100, 20)),
    *(
        case(f"1.5× too {word}", numbers, narrow=narrow, temperature_rows=m)
        for m in (None, 100)
        for word, narrow in [("narrow", 1.5), ("wide", 1 / 1.5)]
    ),
]
MANY_TARGETS = [
    *(case("20 targets, calibrated", numbers, targets=20, temperature_rows=m) for m in (None, 100)),
    case("One of 20 targets 1.5× too narrow", numbers, targets=20, narrow=1.5),
    case("One of 20 targets 1.5× too wide", numbers, targets=20, narrow=1 / 1.5),
]
OTHER_SHAPES = [
    (name, case(name, numbers, errors=errors, temperature_rows=200)[1])
    for name, errors in SHAPES.items()
]
CLASSES = [
    case(f"{count} classes, {word}", classes, count=count, power=power, temperature_rows=m)
    for count in (2, 10)
    for word, power, m in [
        *(("calibrated", 1, m) for m in (None, 100, 30, 15)),
        ("overconfident", 2.25, None),
        ("underconfident", 1 / 2.25, None),
    ]
]


def tables(study: Study) -> dict[str, pd.DataFrame]:
    def rates(name: str, cases: list, sizes: tuple[int, ...], runs: int) -> pd.DataFrame:
        found = trials.run(study, f"verdict-{name}", dict(cases), sizes, runs)
        return trials.tabulate(
            found, lambda r: trials.percentages(r.status == "fail", r.status == "pass"), "rows"
        )

    sizes = 20, 65, 100, 200, 1000
    numeric = rates("one", ONE_TARGET, sizes, RUNS), rates("many", MANY_TARGETS, sizes, SLOW_RUNS)
    return {
        "The verdict on numbers: % fail / pass": pd.concat(numeric),
        "On errors of other shapes": rates("shapes", OTHER_SHAPES, (100, 200, 1000), SLOW_RUNS),
        "On classes": rates("classes", CLASSES, (20, 200, 1000), SLOW_RUNS),
    }
