"""A model's draws for ArviZ."""

import warnings
from typing import Any

import numpy as np

from uqflax.errors import UqflaxWarning
from uqflax.model import Model
from uqflax.model.posterior import Posterior


def to_arviz(model: Model, x: Any, y: Any = None, *, errors: Any = None) -> Any:
    """An `xarray.DataTree` of the draws at the training rows, given the data of the fit.

    Its posterior holds predictions, since weights are not identified. An approximation's draws
    become one chain. Raises `NotAssessableError` for draws that are no posterior.
    """
    posterior = Posterior.of(model, x, y, errors)
    try:
        from arviz_base import from_dict
    except ImportError:
        raise ImportError("to_arviz needs ArviZ: pip install 'arviz-stats[xarray]'") from None

    rows, schema = posterior.rows, model.schema
    drawn = {
        "posterior": posterior.predictions(rows),
        "log_likelihood": {"y": posterior.log_lik(rows)},
        "sample_stats": posterior.densities or {"lp": model.predictor.arrays["log_density"]},
    }
    if posterior.has_chains and "step_size" in model.report:
        step_size = np.asarray(model.report["step_size"])[:, None]
        drawn["sample_stats"]["step_size"] = np.broadcast_to(step_size, posterior.shape)
    if not posterior.has_chains:
        drawn = {group: {n: a[None] for n, a in arrays.items()} for group, arrays in drawn.items()}
        advice = "use ArviZ's loo_approximate_posterior with log_p and log_q, and no R-hat"
        warnings.warn(f"The draws are approximate: {advice}.", UqflaxWarning, stacklevel=2)

    # ArviZ pairs observations with log-likelihoods by name and shape, and ours are by row.
    truth = posterior.data.truth(rows).reshape(len(rows), -1)
    observed = {"y": truth[:, 0]} if truth.shape[1] == 1 else {"targets": truth}
    by_target = {name: ["row", "target"] for name in ("mean", "sd", "targets")}
    tree = from_dict(
        drawn | {"observed_data": observed},
        sample_dims=["chain", "draw"],
        coords={"row": rows, "target": list(schema.targets), "class": list(schema.classes or ())},
        dims={"y": ["row"], "logit": ["row", "class"], **by_target},
    )
    if "divergences" in model.report:  # Only totals are kept, so no draw has its own `diverging`.
        tree["sample_stats"].attrs["divergences"] = list(model.report["divergences"])
    return tree
