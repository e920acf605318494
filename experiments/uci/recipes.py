"""How each row of the results is fitted. A recipe holds arguments of `uq.fit`."""

from typing import Any

import uqflax as uq

Recipe = dict[str, Any]
# The published protocol: every training row trains, so there is no temperature.
ALL_ROWS: Recipe = {"splits": uq.Splits(calibration_fraction=0.0)}
ENSEMBLE = ALL_ROWS | {"method": uq.Ensemble()}
MCMC = ALL_ROWS | {"method": uq.MCMC()}

# As `fit` gives them: some of the training rows are held out for a temperature.
DEFAULTS = {
    name: {"method": name}
    for name in ("ensemble", "bootstrap", "dropout", "laplace", "swag", "variational")
}

# With no support, since a mass on whole numbers could not be compared with the others' densities.
STACKS = {
    f"stack-{effort}": {"method": uq.Stack(effort=effort), "scaling": uq.Scaling(support="none")}
    for effort in ("standard", "best")
}

_PERIODIC = uq.MLP(frequencies=16, frequency_scale=4.0, dropout=0.1)
# On each large table, the one with the lowest NLL on validation rows becomes "ensemble-tuned".
CANDIDATES = {
    "plain": ENSEMBLE,
    "more decay": ENSEMBLE | {"training": uq.Training(weight_decay=0.1)},
    "student-t": ENSEMBLE | {"likelihood": uq.StudentT()},
    "mixture": ENSEMBLE | {"likelihood": uq.GaussianMixture()},
    "periodic mixture": ENSEMBLE | {"likelihood": uq.GaussianMixture(), "network": _PERIODIC},
}


def recipes_for(rows: int) -> dict[str, Recipe]:
    """For a table with this many rows."""
    network = uq.MLP(width=100 if rows > 20_000 else 50, depth=1, activation="relu")
    as_published = {"method": uq.Ensemble(members=5), "network": network}
    always = {
        "ensemble-all-rows": ENSEMBLE,
        "ensemble-published-size": ALL_ROWS | as_published,
        "mcmc": MCMC,
        "ensemble": DEFAULTS["ensemble"],
    } | STACKS
    if rows > 2000:
        return always
    # Where there are few rows, chains three times as long cost little.
    longer = {"mcmc-long": ALL_ROWS | {"method": uq.MCMC(thin=72)}} if rows < 500 else {}
    return DEFAULTS | always | longer


def shrunk(recipe: Recipe) -> Recipe:
    """For a quick run."""
    tiny = {
        "network": uq.MLP(width=8, depth=1),
        "training": uq.Training(steps=200, learning_rate=0.02),
    }
    if isinstance(recipe["method"], uq.Stack):
        return recipe | tiny | {"method": uq.Stack(effort="quick")}
    is_mcmc = isinstance(recipe["method"], uq.MCMC)
    return recipe | tiny | ({"method": uq.MCMC(chains=2, draws=20, thin=2)} if is_mcmc else {})
