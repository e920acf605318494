"""The UCI regression benchmark on its standard splits. README.md says how to get the files.

scripts/run --with ngboost python -m experiments.uci --data=DIRECTORY
"""

import functools
from pathlib import Path

import pandas as pd
from absl import app, flags

import uqflax as uq
from experiments.study import Study, print_table, with_error
from experiments.uci import tables
from experiments.uci.fitting import fit_peer, fit_recipe
from experiments.uci.peers import PEERS
from experiments.uci.recipes import CANDIDATES, STACKS, Recipe, recipes_for, shrunk
from experiments.uci.sets import LARGE, SMALL, Table

DATA = flags.DEFINE_string("data", None, "The directory of the tables and their splits.")
SETS = flags.DEFINE_list("sets", [*SMALL, *LARGE], "Which tables.")
RECIPES = flags.DEFINE_list("recipes", [], "Which rows of the results. Default: all.")
LARGE_SPLITS = flags.DEFINE_integer("large_splits", 4, "Splits of a large table.", lower_bound=1)
MCMC_SPLITS = flags.DEFINE_integer("mcmc_splits", 1, "MCMC's and a stack's.", lower_bound=1)
STACK_SPLITS = flags.DEFINE_integer("stack_splits", 5, "A stack's, if small.", lower_bound=1)
TUNED = "ensemble-tuned"
ROWS_A_STEP = 10_000  # over its splits, which bounds what a stop can lose


def run_table(study: Study, name: str, table: Table) -> dict[str, pd.DataFrame]:
    """The test rows of each recipe."""
    is_small, results = name in SMALL, {}
    recipes = recipes_for(len(table.y)) | (PEERS if is_small else {TUNED: {}})
    for label, recipe in recipes.items():
        if RECIPES.value and label not in RECIPES.value:
            continue
        if is_small:
            most = STACK_SPLITS.value if label in STACKS else None
        else:
            most = (MCMC_SPLITS if label in ("mcmc", *STACKS) else LARGE_SPLITS).value
        splits = len(table.test[: 2 if study.is_quick else most])
        chosen = choose(study, name, table.for_tuning(splits)) if label == TUNED else recipe
        results[label] = predictions(study, f"{name}-{label}", table, splits, chosen)
    return results


def choose(study: Study, name: str, tuning: Table) -> Recipe:
    nll = {
        label: predictions(study, f"{name}-tuning", tuning, 1, recipe)["floored_nll"].mean()
        for label, recipe in CANDIDATES.items()
    }
    row = {label: with_error([value], 3) for label, value in nll.items()}
    print_table(f"{name}: floored NLL on validation rows", pd.DataFrame([row]))
    return CANDIDATES[min(nll, key=nll.get)]


def predictions(study: Study, name: str, table: Table, splits: int, recipe) -> pd.DataFrame:
    if callable(recipe):
        fit, settings = fit_peer, recipe.__name__
    else:
        fit, settings = fit_recipe, (recipe := shrunk(recipe) if study.is_quick else recipe)
    at_once = max(size for size in (1, 5, 10, 20) if size == 1 or size * len(table.y) < ROWS_A_STEP)
    batches = [list(range(splits))[first : first + at_once] for first in range(0, splits, at_once)]
    return pd.concat(
        study.step(name, (table, batch, settings), functools.partial(fit, table, batch, recipe))
        for batch in batches
    )


def main(_: list[str]) -> None:
    uq.use_all_cores()
    if unknown := set(RECIPES.value) - {*recipes_for(0), *PEERS, TUNED}:
        raise app.UsageError(f"No such recipe: {', '.join(unknown)}.")
    study = Study.from_flags("uci")
    read = {name: Table.read(Path(DATA.value), name) for name in SETS.value}
    results = {name: run_table(study, name, table) for name, table in read.items()}
    results = {name: each for name, each in results.items() if each}
    for name, each in results.items():
        print_table(f"{name}: the floor is {read[name].resolution:.2g}", tables.details(each))
    print_table("NLL", tables.summary(results))
    print_table("Floored NLL, less the ensemble's on the same rows", tables.gaps(results, STACKS))


if __name__ == "__main__":
    flags.mark_flag_as_required("data")
    app.run(main)
