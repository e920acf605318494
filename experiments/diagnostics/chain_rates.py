"""How often R-hat, classic and rank-normalised, flags four chains whose faults are known.

The unequal variances and the Cauchy chains follow Vehtari, Gelman, Simpson, Carpenter & Bürkner
(2021), "Rank-normalization, folding, and localization".
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from experiments.diagnostics import trials
from experiments.diagnostics.trials import Rng, Trial
from experiments.study import Study
from uqflax.diagnostics import check_chains, rhat_classic

CHAINS, LENGTHS, RUNS = 4, (100, 250, 1000), 500
CORRELATION, USUAL_LIMIT = 0.3, 1.01
FIRST = (np.arange(CHAINS) == 0)[:, None, None]


def case(
    change: Callable[[np.ndarray], np.ndarray] = lambda z: z,
    quantities: int = 1,
    correlation: float = CORRELATION,
) -> Trial:
    """`change` takes converged (chains, draws, quantities) standard normals."""

    def trial(rng: Rng, length: int) -> dict:
        draws = change(trials.correlated_normals(rng, (CHAINS, length, quantities), correlation))
        check = check_chains(draws)
        classic, ours = rhat_classic(draws).max(), check.rhat.max()
        return {"classic": classic, "ours": ours, "status": check.status}

    return trial


def cauchy(z: np.ndarray) -> np.ndarray:
    return np.tan(np.pi * (special.ndtr(z) - 0.5))


CASES = {
    "Converged": case(),
    "Converged, Cauchy": case(cauchy),
    "Converged, 50 quantities": case(quantities=50),
    "Converged, 50 quantities, correlation 0.7": case(quantities=50, correlation=0.7),
    "One chain shifted by 0.5 sd": case(lambda z: z + 0.5 * FIRST),
    "One chain with a third of the variance": case(lambda z: z * np.where(FIRST, 3**-0.5, 1)),
    "Cauchy, one chain shifted by 2": case(lambda z: cauchy(z) + 2 * FIRST),
    "All chains drift by 1 sd": case(lambda z: z + np.linspace(0, 1, z.shape[1])[:, None]),
}


def tables(study: Study) -> dict[str, pd.DataFrame]:
    def cell(r: pd.DataFrame) -> str:
        return trials.percentages(r.classic > USUAL_LIMIT, r.ours > USUAL_LIMIT, r.status == "fail")

    title = f"Chains: % with classic R-hat over {USUAL_LIMIT} / ours over it / check_chains fails"
    return {
        title: trials.tabulate(trials.run(study, "chains", CASES, LENGTHS, RUNS), cell, "draws")
    }
