"""Checks on whether error bars can be believed: plain arrays in, results out."""

from uqflax.diagnostics.chains import (
    ess_bulk,
    ess_mean,
    ess_tail,
    mcse_mean,
    mcse_median,
    mcse_sd,
    relative_efficiency,
    rhat,
    rhat_classic,
    stuck_chains,
)
from uqflax.diagnostics.convergence import Convergence, check_chains, check_loo
from uqflax.diagnostics.elpd import Comparison, Elpd, compare
from uqflax.diagnostics.evaluation import Evaluation
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.extrapolation import Territory
from uqflax.diagnostics.loo import Loo, Waic, loo, loo_pit, waic
from uqflax.diagnostics.psis import SmoothedWeights, pareto_smooth
from uqflax.diagnostics.ranks import (
    RankCheck,
    check_ranks,
    rank_histogram,
    rank_truths,
    thin_to_ess,
)
from uqflax.diagnostics.verdict import Check, Verdict, check_gaussian, check_probs, judge

__all__ = [
    "Check",
    "ClassEvidence",
    "Comparison",
    "Convergence",
    "Elpd",
    "Evaluation",
    "Evidence",
    "Loo",
    "RankCheck",
    "RegressionEvidence",
    "SmoothedWeights",
    "Territory",
    "Verdict",
    "Waic",
    "check_chains",
    "check_gaussian",
    "check_loo",
    "check_probs",
    "check_ranks",
    "compare",
    "ess_bulk",
    "ess_mean",
    "ess_tail",
    "judge",
    "loo",
    "loo_pit",
    "mcse_mean",
    "mcse_median",
    "mcse_sd",
    "pareto_smooth",
    "rank_histogram",
    "rank_truths",
    "relative_efficiency",
    "rhat",
    "rhat_classic",
    "stuck_chains",
    "thin_to_ess",
    "waic",
]
