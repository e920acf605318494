"""Time, peak memory and compilations of the commands and the public functions, cold and warm.

    python -m experiments.speed.paths
    python -m experiments.speed.paths --methods=laplace --shapes=30_targets --paths=fit,evaluate

Each case has a fresh process with no compile cache. Training is capped at 200 steps, and chains at
350. Any of --groups, --methods, --rows and --shapes replaces the default cases by all their
combinations.
"""

import concurrent.futures
import itertools
import math
import multiprocessing

import pandas as pd
from absl import app, flags

from experiments.speed.paths.calls import BOUNDED, GROUPS
from experiments.speed.paths.cases import DEFAULT_CASES, MEDIUM, SHAPES, SMALL, Case
from experiments.speed.paths.meter import run
from experiments.study import Study, print_table

CHOSEN = [
    flags.DEFINE_list("groups", None, f"Any of {', '.join(GROUPS)}. Default: model."),
    flags.DEFINE_list("methods", None, "Default: ensemble."),
    flags.DEFINE_list("rows", None, f"Default: {MEDIUM}."),
    flags.DEFINE_list("shapes", None, f"Any of {', '.join(SHAPES)}. Default: plain."),
]
PATHS = flags.DEFINE_list("paths", [], "Time only these, and fit.")
LIMIT = flags.DEFINE_float(
    "limit", 10, f"Seconds. What would take longer, as scaled from {MEDIUM:,} rows, is not run."
)


def results(study: Study, case: Case) -> pd.DataFrame:
    def compute() -> pd.DataFrame:
        too_slow = {}
        if case.rows > MEDIUM and case.group != "commands":  # which are mostly imports there
            smaller = results(study, case._replace(rows=MEDIUM)).set_index("path")
            scaled = smaller.warm_seconds.fillna(smaller.seconds) * case.rows / MEDIUM
            too_slow = scaled[scaled > LIMIT.value].drop(list(BOUNDED), errors="ignore").to_dict()
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            return pool.submit(run, case, PATHS.value, too_slow, LIMIT.value).result()

    return study.step("-".join(map(str, case)), (case, PATHS.value, LIMIT.value), compute)


def chosen_cases(study: Study) -> list[Case]:
    if not any(flag.value for flag in CHOSEN):
        return [Case("arrays", rows=SMALL)] if study.is_quick else DEFAULT_CASES
    lists = [flag.value or [usual] for flag, usual in zip(CHOSEN, Case("model"), strict=True)]
    return [Case(g, m, int(rows), s) for g, m, rows, s in itertools.product(*lists)]


def main(_: list[str]) -> None:
    def pair(row: pd.Series, name: str, form: str) -> str:
        values = row[name], row[f"warm_{name}"]
        return ", ".join(format(value, form) for value in values if not math.isnan(value))

    study = Study.from_flags("paths")
    for case in chosen_cases(study):
        rows = [
            {
                "Path": row.path,
                "Seconds": pair(row, "seconds", ".3g") or row.note,
                "CPU seconds": pair(row, "cpu", ".2f"),
                "Compilations": pair(row, "compilations", ".0f"),
                "Peak MB": pair(row, "MB", ".0f"),
            }
            for _, row in results(study, case).iterrows()
        ]
        title = f"{case.group}: {case.method}, {case.rows:,} rows, {case.shape}; cold, warm"
        print_table(title, pd.DataFrame(rows))


if __name__ == "__main__":
    app.run(main)
