"""Check an NPZ of Markov chains or log-likelihoods."""

from pathlib import Path
from typing import Any

import numpy as np

from uqflax import diagnostics
from uqflax.data.names import listing
from uqflax.data.npz import arrays_in
from uqflax.errors import InputError
from uqflax.reporting.checked import Checked
from uqflax.reporting.checked.roles import TRUTH
from uqflax.reporting.verdict import paragraph

Arrays = dict[str, np.ndarray]
LOG_LIK = ("log_lik", "loglik", "log_likelihood")
DIVERGING = ("diverging", "divergent", "is_divergent")
MIN_LOO_DRAWS = 100
SHOWN = 8  # quantities, worst first


def read_draws(path: Path) -> Arrays | None:
    """The arrays of an NPZ of draws. None for any other file, which is then read as a table."""
    arrays = arrays_in(path) or {}
    is_table = any(map(TRUTH.fullmatch, arrays)) or all(a.ndim < 2 for a in arrays.values())
    return None if is_table and not arrays.keys() & LOG_LIK else arrays


def check_draws(arrays: Arrays) -> Checked:
    """Each array is (chains, draws, ...), but `log_lik` may also be (draws, points)."""
    log_lik = next((name for name in LOG_LIK if name in arrays), None)
    chains = {n: a for n, a in arrays.items() if a.ndim > 1 and a.dtype.kind in "biuf"}
    if log_lik and arrays[log_lik].ndim != 3:
        chains = {}  # The other arrays will have no axis of chains either.
    parts = [_of_chains(chains)] if chains else []
    parts += [_of_log_lik(arrays[log_lik])] if log_lik else []
    if not parts:
        raise InputError(f"None of {listing(arrays)} holds numbers shaped (chains, draws, ...).")
    unused = [name for name in arrays if name not in (*chains, log_lik)]
    notes = [f"Left out {listing(unused)}: not (chains, draws, ...)."] if unused else []

    metrics = {name: result for part in parts for name, result in part.metrics.items()}
    statuses = [result["status"] for result in metrics.values()]
    status = min(statuses, key=["fail", "not assessable", "pass"].index)
    summary = " ".join(result["summary"] for result in metrics.values())
    return Checked(
        "\n".join([*notes, *(part.text for part in parts)]),
        {"status": status, **metrics, "notes": notes},
        {name: value for part in parts for name, value in part.report.items()}
        | {"convergence": (status, summary), "notes": tuple(notes)},
    )


def _of_chains(arrays: Arrays) -> Checked:
    if len({array.shape[:2] for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name!r} is {array.shape}" for name, array in arrays.items())
        raise InputError(f"The arrays must start with the same (chains, draws), but {shapes}.")
    quantities = {
        name + (str(list(index)) if index else ""): array[:, :, *index]
        for name, array in arrays.items()
        for index in np.ndindex(array.shape[2:])
        if name not in DIVERGING
    }
    if not quantities:
        raise InputError(f"{listing(arrays)} holds no draws. Add arrays of (chains, draws, ...).")
    draws = np.stack(list(quantities.values()), axis=-1, dtype=float)
    divergences = sum(np.count_nonzero(arrays[name]) for name in DIVERGING if name in arrays)
    result = diagnostics.check_chains(draws, int(divergences))

    chains, length, _ = draws.shape
    lines = [f"Read (chains, draws, quantities) = {draws.shape}"]
    lines += [f"Convergence: {result.status}", paragraph(result.summary)]
    metrics: dict[str, Any] = {"status": result.status, "summary": result.summary}
    metrics |= {"chains": chains, "draws": length}
    if result.rhat is None:
        return Checked("\n".join(lines), {"convergence": metrics}, {})
    values = np.column_stack([result.rhat, result.ess_bulk, result.ess_tail]).tolist()
    by_name = {
        name: dict(zip(("rhat", "ess_bulk", "ess_tail"), map(_or_none, row), strict=True))
        for name, row in zip(quantities, values, strict=True)
    }
    metrics |= {"rhat_limit": result.rhat_limit, "quantities": by_name}
    metrics["stuck_chains"] = np.flatnonzero(result.stuck).tolist()
    worst = sorted(by_name, key=lambda name: -(by_name[name]["rhat"] or 0))[:SHOWN]
    lines.append(f"  {'Highest R-hat first':24}{'R-hat':>10}{'Bulk ESS':>10}{'Tail ESS':>10}")
    for name in worst:
        cells = zip(by_name[name].values(), (".3f", ",.0f", ",.0f"), strict=True)
        row = "".join(f"{'-' if x is None else format(x, form):>10}" for x, form in cells)
        lines.append(f"  {name!r:24}{row}")
    pictured = {name: quantities[name].astype(float) for name in worst}
    return Checked("\n".join(lines), {"convergence": metrics}, {"chains": pictured})


def _of_log_lik(log_lik: np.ndarray) -> Checked:
    if log_lik.ndim not in (2, 3) or log_lik.dtype.kind not in "iuf":
        raise InputError("log_lik must be numbers: (draws, points) or (chains, draws, points).")
    draws, points = int(np.prod(log_lik.shape[:-1])), log_lik.shape[-1]
    read = f"Read log-likelihoods of {points:,} points under {draws:,} draws"
    if draws < MIN_LOO_DRAWS:  # Any number would be a plausible wrong one.
        why = f"PSIS-LOO needs {MIN_LOO_DRAWS} posterior draws, not {draws}: use K-fold."
        text = f"{read}\nLeave-one-out: not assessable\n{paragraph(why)}"
        return Checked(text, {"loo": {"status": "not assessable", "summary": why}}, {})
    loo = diagnostics.loo(log_lik)
    result, high = diagnostics.check_loo(loo), loo.influential.tolist()
    estimate = f"{loo}; p_loo {loo.p_loo:,.2f}"
    lines = [read, f"Leave-one-out: {result.status}", paragraph(result.summary), f"  {estimate}"]
    lines += [paragraph(f"High k-hat, counting from 0: {listing(high)}")] if high else []
    metrics = {"status": result.status, "summary": result.summary, "draws": draws}
    metrics |= {"elpd": loo.elpd, "se": _or_none(loo.se), "p_loo": loo.p_loo, "influential": high}
    report = {"loo": loo, "loo_lines": np.arange(points), "facts": {"Leave-one-out": estimate}}
    return Checked("\n".join(lines), {"loo": metrics}, report)


def _or_none(value: float) -> float | None:
    return value if np.isfinite(value) else None
