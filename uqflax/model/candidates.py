"""The candidates that a stack tries at each effort. docs/stacks.md says what each is for."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from uqflax.data import preprocessing, reshaping, smoothness
from uqflax.data.dataset import Dataset
from uqflax.data.reduction import MANY_TARGETS, MOST_COMPONENTS, MOST_ROWS, components_for, steadied
from uqflax.data.scaling import Scaler
from uqflax.data.splits import CROSS_FIT_ROWS
from uqflax.likelihoods import Gaussian, GaussianMixture
from uqflax.model.supports import proposed_supports
from uqflax.networks import MLP

Candidates = dict[str, dict[str, Any]]  # by name, each one's options, as for `Stack`

FOLDS = {"quick": 3, "standard": 4, "best": 5}  # by effort, where the rows are cross-fitted
MEMBERS = {"quick": 2, "standard": 2, "best": 3}  # of a candidate
STEPS, STEPS_ROWS = 3000, 3000  # More rows than the second get more steps than the first.
CURVE_STEPS = {"quick": 1, "standard": 2, "best": 6}  # times those for a few targets
MOST_SMALL_ROWS = 500
MOST_SIMULATED_COLUMNS, MOST_UNEXPLAINED = 20, 0.01  # of a table that is taken to have little noise
MOST_CODED_COLUMNS = 100  # A code multiplies the cost of the first layer.
MOST_SAMPLED_ROWS = 1500  # Each step of MCMC passes over all of them.

MIXTURE = GaussianMixture(components=4, objective="crps")
NORMAL = Gaussian(objective="crps")  # It compiles and trains in two thirds of the time.
MUON: dict[str, Any] = {"optimizer": "muon", "learning_rate": 0.02}
SMOOTH = MLP(gates=True)
PIECEWISE = MLP(gates=True, activation="relu", pieces=16, dropout=0.15)
PERIODIC = MLP(
    gates=True, activation="relu", width=128, frequencies=4, frequency_scale=3.0, dropout=0.1
)


def candidates_for(
    effort: str,
    data: Dataset,
    rows: np.ndarray,
    noiseless: bool = False,
    logged: Collection[str] = (),
) -> Candidates:
    """Those for these rows, and each again under every support that their targets suggest.

    The user's own log targets, those `logged`, are positive already.
    """
    schema = data.schema
    if schema.is_table and len(schema.targets) >= MANY_TARGETS:
        return _for_curves(effort, data, rows, noiseless)
    plain = _for_table(effort, data, rows) if schema.is_table else _for_arrays(effort)
    if schema.is_table and (noiseless or _is_nearly_noiseless(data, rows)):
        # Few rows show too little of the others' strengths to pay for their programs.
        is_small = len(rows) <= MOST_SMALL_ROWS and effort != "best"
        kept = () if is_small or effort == "quick" else plain.keys() - {"firm"}
        plain = _for_simulator(effort, plain["smooth"]) | {n: plain[n] for n in plain if n in kept}
    chosen, proposals = dict(plain), proposed_supports(data, rows, logged)
    if effort == "quick" and "piled" in proposals:
        proposals.pop("logged", None)
    for_piles = 3 if len(schema.targets) == 1 or effort == "best" else 2
    for kind, proposal in proposals.items():
        # A logarithm or a mass needs programs of its own. A bound that only clips costs nothing.
        most = {"bounded": None, "logged": 2 + (effort == "best")}.get(kind, for_piles)
        is_piled = "piled" in proposals and kind != "bounded"
        for name, own in list(plain.items())[:most]:
            if is_piled and own.get("likelihood") in (MIXTURE, NORMAL):  # Only the NLL has masses.
                own = own | {"likelihood": own["likelihood"].replace(objective="nll")}
            chosen[f"{name}, {kind}"] = own | proposal
    return chosen


def _for_arrays(effort: str) -> Candidates:
    """Nothing is known of what suits images, sequences or a user's own inputs."""
    members = 2 * MEMBERS[effort]
    return {"ensemble": {"members": members}, "averaged": {"members": members, "ema": 0.99}}


def _for_table(effort: str, data: Dataset, rows: np.ndarray) -> Candidates:
    """Those that differ only in their scaling and in floats share a compiled program."""
    schema, shared = data.schema, _training(len(rows)) | {"members": MEMBERS[effort]}
    if not schema.classes:
        has_one = len(schema.targets) == 1 and not schema.positions
        for_one = NORMAL if effort == "quick" else MIXTURE
        shared["likelihood"] = for_one if has_one else "gaussian"
    decay = min(0.1, 0.1 * STEPS_ROWS / len(rows))  # Like a prior, it yields to more rows.
    reshaped = _reshaping(data, rows)
    smooth: dict[str, Any] = shared | {"network": SMOOTH, "weight_decay": decay / 3}
    firm = smooth | {"weight_decay": 4 * decay}
    # A bend or whitening can also do harm, so one candidate goes without.
    for_firm, for_coded = (reshaped, {}) if "whiten" in reshaped else ({}, reshaped)
    chosen = {"smooth": smooth | reshaped, "firm": firm | for_firm}
    if effort == "quick":
        return chosen
    is_coded = len(schema.indicators) <= MOST_CODED_COLUMNS and "whiten" not in reshaped
    coded = shared | for_coded | {"weight_decay": decay}
    chosen["piecewise"] = coded | {"network": PIECEWISE.replace(pieces=16 * is_coded)}
    if is_coded and (effort == "best" or schema.classes):
        chosen["periodic"] = coded | {"network": PERIODIC, "members": MEMBERS[effort] - 1}
    if effort == "best":
        chosen["long"] = chosen["smooth"] | {"steps": 3 * smooth["steps"], "members": 2}
        if len(rows) <= MOST_SAMPLED_ROWS:
            thin = min(20 * MOST_SAMPLED_ROWS // len(rows), 96)  # for about the same work
            chosen["mcmc"] = reshaped | {"method": f"mcmc(chains=2, draws=100, thin={thin})"}
    return chosen


def _for_simulator(effort: str, smooth: dict[str, Any]) -> Candidates:
    """With little noise the error is that of the optimiser, and Muon's is half of Adam's."""
    steps = smooth["steps"] * (3 if effort == "best" else 1)
    shared = smooth | MUON | {"likelihood": "gaussian", "steps": steps, "check_every": steps // 30}
    exact = {"weight_decay": smooth["weight_decay"] / 10, "validation_fraction": 0.0}
    return {"exact": shared | exact, "precise": shared}


def _for_curves(effort: str, data: Dataset, rows: np.ndarray, noiseless: bool) -> Candidates:
    """A reduction makes steps cheap, and a curve with little noise gains from many more."""
    names, y = data.schema.targets, data.y[np.random.default_rng(0).permutation(rows)[:MOST_ROWS]]
    plain = _for_table("quick", data, rows)
    steps = plain["smooth"]["steps"] * CURVE_STEPS[effort]
    longer = MUON | {"members": MEMBERS[effort], "steps": steps, "check_every": steps // 30}
    smooth, decay = plain["smooth"] | longer, plain["smooth"]["weight_decay"]
    chosen: Candidates = {"precise": smooth | {"weight_decay": decay / 10}, "smooth": smooth}
    if noiseless:
        chosen = {"precise": chosen["precise"] | {"members": 2 * MEMBERS[effort]}}
    low, high = np.quantile(y, [0.01, 0.99], axis=0)
    is_positive = data.errors is None and (data.y[data.usable] > 0).all()
    scales = {"": ()} | ({", logged": names} if is_positive and np.median(high / low) > 10 else {})
    found: Candidates = {}
    for suffix, logged in scales.items():
        values = np.log(y) if logged else y
        scaler = steadied(Scaler.fit(values, np.arange(len(y))), values, is_reduced=True)
        reduced = {"log_targets": logged, "reduce": components_for(scaler.apply(values))}
        found |= {name + suffix: own | reduced for name, own in chosen.items()}
    if len(names) <= MOST_COMPONENTS and not noiseless:  # Each may have a noise of its own.
        found["direct"] = plain["firm"] | {"members": MEMBERS[effort]}
    return found


def _training(rows: int) -> dict[str, Any]:
    """A short, fast schedule, whose noise a moving average of the weights takes out."""
    growth = math.sqrt(max(rows / STEPS_ROWS, 1))
    is_large = rows > CROSS_FIT_ROWS  # Then there are no folds to pay for.
    steps = STEPS * min(round(growth * (1.5 if is_large else 1)), 16)
    return {
        "optimizer": "adamw(b2=0.95)",
        "learning_rate": 0.007,
        "steps": steps,
        "batch_size": min(64 * 2 ** int(math.log2(growth)), 512),
        "ema": 0.995,
        "check_every": steps // 60,
        "patience": None,
    }


def _is_nearly_noiseless(data: Dataset, rows: np.ndarray) -> bool:
    if data.schema.classes or data.x.shape[1] > MOST_SIMULATED_COLUMNS:
        return False
    rows = np.sort(np.random.default_rng(0).permutation(rows)[: smoothness.MOST_ROWS])
    most = MOST_UNEXPLAINED * (smoothness.MOST_ROWS / len(rows)) ** 0.5  # Few rows leave more.
    return smoothness.unexplained(data.x[rows], data.y[rows]) < most


def _reshaping(data: Dataset, rows: np.ndarray) -> dict[str, bool]:
    """The option that these rows' inputs call for, if any."""
    rows = np.random.default_rng(0).permutation(rows)
    sample = preprocessing.sample_of(data, rows)[:, ~data.schema.indicators]
    if reshaping.are_collinear(sample):
        return {"whiten": True}
    return {} if preprocessing.fit_bends(data, rows) is None else {"unskew": True}
