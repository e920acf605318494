"""The stack at each effort, beside the ensemble and three peers, on real tables. See README.md.

scripts/run python -m experiments.real_tables --data=DIRECTORY
"""

import functools
import importlib.util
import multiprocessing
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from absl import app, flags

from experiments.real_tables import shares
from experiments.real_tables.contenders import BASELINE, Contender, contenders
from experiments.real_tables.suite import Table, losses, tasks_in
from experiments.study import Study, print_table

DATA = flags.DEFINE_string("data", None, "The directory of the tables and INDEX.tsv.")
TABLES = flags.DEFINE_list("tables", [], "Which tables. Default: all.")
CONTENDERS = flags.DEFINE_list("contenders", [], "Beside the ensemble. Default: all installed.")
SPLITS = flags.DEFINE_integer("splits", 3, "Splits of each table.", lower_bound=1)
ROWS = flags.DEFINE_integer("rows", 3000, "The most training rows.", lower_bound=50)


def run(process: Executor, contender: Contender, table: Table, split: int) -> pd.DataFrame:
    problem, y = table.split(split, ROWS.value)
    prediction, seconds = process.submit(contender.timed, problem).result()
    loss = losses(prediction, y.to_numpy(), table.classes)
    score = "log loss" if table.classes else "CRPS"
    return pd.DataFrame({"row": y.index, "loss": loss, "score": score, "seconds": seconds})


def chosen_contenders(is_quick: bool) -> dict[str, Contender]:
    known = contenders(is_quick)
    if unknown := set(CONTENDERS.value) - set(known):
        raise app.UsageError(f"No such contender: {', '.join(sorted(unknown))}.")
    chosen = {name: known[name] for name in (BASELINE, *(CONTENDERS.value or known))}
    for name, (module, _) in list(chosen.items()):
        if not importlib.util.find_spec(module):
            if CONTENDERS.value:
                raise app.UsageError(f"{name} needs {module}, which is not installed.")
            print(f"Left out {name}, since {module} is not installed.", file=sys.stderr)
            del chosen[name]
    return chosen


def main(_: list[str]) -> None:
    study, directory, results = Study.from_flags("real_tables"), Path(DATA.value), []
    if unknown := set(TABLES.value) - set(tasks_in(directory)):
        raise app.UsageError(f"No such table: {', '.join(sorted(unknown))}.")
    chosen = chosen_contenders(study.is_quick)
    for name in TABLES.value or tasks_in(directory):
        table = Table.read(directory, name)
        for label, contender in chosen.items():
            # The first split gives the cost, in a process that has compiled nothing yet.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for split in range(1 if study.is_quick else SPLITS.value):
                    compute = functools.partial(run, process, contender, table, split)
                    rows = study.step(f"{name}-{label}", (split, ROWS.value), compute)
                    results.append(rows.assign(table=name, split=split, contender=label))
    rows = pd.concat(results).astype({"contender": pd.CategoricalDtype(list(chosen))})
    tables = shares.by_table(rows)
    print_table(f"Shares of the {BASELINE}'s score, and CPU seconds", shares.details(tables))
    for name, group in shares.groups(tables).items():
        print_table(f"{name} tables: {group.table.nunique()}", shares.summary(group))


if __name__ == "__main__":
    flags.mark_flag_as_required("data")
    app.run(main)
