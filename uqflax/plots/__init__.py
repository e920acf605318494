"""Pictures of calibration and convergence.

Each function draws on the matplotlib axes it is given, and returns a caption that says how to read
the picture. Grey always shows what chance alone would give.
"""

from uqflax.plots.convergence import (
    chain_ranks,
    elpd_difference,
    pareto_k,
    sbc_ecdf,
    sbc_histogram,
    trace,
    training_curves,
)
from uqflax.plots.corner import corner
from uqflax.plots.curves import (
    coverage_along_curve,
    curve_with_band,
    error_along_curve,
    sums_histogram,
)
from uqflax.plots.effects import response_curve, sobol_bars
from uqflax.plots.error_bars import (
    accuracy_vs_rejection,
    class_reliability,
    error_vs_sigma,
    pit_ecdf,
    predicted_vs_true,
    qq,
    reliability,
    set_sizes,
    z_histogram,
)
from uqflax.plots.residuals import (
    autocorrelation,
    input_overview,
    leverage,
    residuals_by_group,
    residuals_vs_input,
    residuals_vs_order,
    residuals_vs_prediction,
    target_overview,
    uncertainty_vs_distance,
    uncertainty_vs_input,
)
from uqflax.plots.shift import risk_vs_coverage, score_vs_severity
from uqflax.plots.sizes import gain_vs_size, uncertainty_vs_size

__all__ = [
    "accuracy_vs_rejection",
    "autocorrelation",
    "chain_ranks",
    "class_reliability",
    "corner",
    "coverage_along_curve",
    "curve_with_band",
    "elpd_difference",
    "error_along_curve",
    "error_vs_sigma",
    "gain_vs_size",
    "input_overview",
    "leverage",
    "pareto_k",
    "pit_ecdf",
    "predicted_vs_true",
    "qq",
    "reliability",
    "residuals_by_group",
    "residuals_vs_input",
    "residuals_vs_order",
    "residuals_vs_prediction",
    "response_curve",
    "risk_vs_coverage",
    "sbc_ecdf",
    "sbc_histogram",
    "score_vs_severity",
    "set_sizes",
    "sobol_bars",
    "sums_histogram",
    "target_overview",
    "trace",
    "training_curves",
    "uncertainty_vs_distance",
    "uncertainty_vs_input",
    "uncertainty_vs_size",
    "z_histogram",
]
