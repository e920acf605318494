"""How often SBC's test of uniform ranks fails draws whose faults are known."""

import functools

import pandas as pd

from experiments.diagnostics import trials
from experiments.diagnostics.trials import Rng
from experiments.study import Study
from uqflax.diagnostics import check_ranks, rank_truths, thin_to_ess

REPLICATES, RUNS = (50, 200, 500), 400
QUANTITIES = 9  # that share alpha in the default `uqflax sbc`


def trial(
    rng: Rng,
    replicates: int,
    draws: int = 100,
    bias: float = 0,
    sd: float = 1,
    correlation: float = 0,
    thin: bool = False,
) -> dict:
    """Each truth is standard normal given its data, and so are draws with no fault."""
    truths = rng.normal(size=replicates)
    drawn = bias + sd * trials.correlated_normals(rng, (replicates, draws), correlation)
    kept = thin_to_ess(drawn[:, None]) if thin else drawn
    check = check_ranks(rank_truths(truths, kept), kept.shape[1])
    (p_value,) = check.p_values.values()
    return {
        "fails": check.status == "fail",
        "fails_among_many": p_value <= check.alpha / QUANTITIES,
    }


CASES: dict[str, dict] = {
    "Right": {},
    "Right, correlation 0.9": {"correlation": 0.9},
    "Right, correlation 0.9, thinned": {"correlation": 0.9, "thin": True},
    "Biased by 0.2 sd": {"bias": 0.2},
    "1.25× too narrow": {"sd": 1 / 1.25},
    "1.25× too narrow, 4 draws": {"sd": 1 / 1.25, "draws": 4},
    "1.25× too wide": {"sd": 1.25},
    "2× too narrow": {"sd": 1 / 2},
}


def tables(study: Study) -> dict[str, pd.DataFrame]:
    def cell(r: pd.DataFrame) -> str:
        return trials.percentages(r.fails, r.fails_among_many)

    cases = {name: functools.partial(trial, **fault) for name, fault in CASES.items()}
    runs = trials.run(study, "ranks", cases, REPLICATES, RUNS)
    title = f"Ranks: % that fail as the only quantity / as one of {QUANTITIES}"
    return {title: trials.tabulate(runs, cell, "replicates")}
