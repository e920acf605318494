# SHIM FILE
# ruff: noqa
from uqflax.diagnostics.chains import Convergence, check_chains, rhat_limit, too_short
from uqflax.diagnostics.elpd import check_loo
