"""Judge anyone's error bars, class probabilities, Markov chains or log-likelihoods.

uqflax check --data=predictions.csv --target=y --mean=y_mean --std=y_std
uqflax check --data=posterior.npz

  --data            A table of predictions and the truth, or an NPZ of draws.
  --target          The columns of true values. By default, found by their names.
  --mean            The columns of predicted means, one for each target.
  --std             The columns of predicted standard deviations.
  --probs           The columns of class probabilities; or one, for the second of two classes.
  --groups          Columns of groups to check, even if they hold numbers.
  --json            Print one JSON object in place of the text.
  --strict          Exit with status 3 on a verdict of fail.
  --workdir         A directory to keep the results in.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqflax import diagnostics
from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.prediction_files import TRUTH, Roles, read_predictions
from uqflax.cli.printing import paragraph, verdict_text
from uqflax.diagnostics.evaluation import non_finite_to_none
from uqflax.diagnostics.independence import detect_dependence
from uqflax.errors import InputError
from uqflax.files import METRICS, PAGE
from uqflax.options import Options, option
from uqflax.report import Report, render
from uqflax.tables.names import few, listing
from uqflax.tables.reader import Reading, arrays_in, read_table
from uqflax.tables.table import Table

Arrays = dict[str, np.ndarray]
LOG_LIK = ("log_lik", "loglik", "log_likelihood")
DIVERGING = ("diverging", "divergent", "is_divergent")
MIN_LOO_DRAWS = 100
MOST_SHOWN = 8  # quantities, worst first
AS_NORMAL = "Each prediction is taken as normal. For a uqflax model, evaluate uses its true shape."
AS_NEW = "Each row is taken as new to the model. On rows that trained it, the verdict is void."
NAME_INPUTS = (
    "Only columns known before the truth can be inputs or groups: name them in --features."
)


class Checking(Options):
    data: str = option("", "A table of predictions and the truth, or an NPZ of draws.")


class Checked(NamedTuple):
    text: str  # for the terminal
    metrics: dict[str, Any]  # for JSON
    report: dict[str, Any]  # fields of a `Report`


FLAGS = {
    "Checking": [*flags_of(Checking), *flags_of(Common, only="json strict workdir overwrite")],
    "Columns": flags_of(Roles),
    "Reading": flags_of(Reading),
}


def main(values: Values) -> str:
    common, roles = build(Common, values), build(Roles, values)
    path = Path(build(Checking, values, ["data"]).data).expanduser()
    with common.results_directory((METRICS, PAGE)) as directory:
        if not roles.target and (draws := _read_draws(path)):
            checked = _check_draws(draws)
        else:
            checked = _check_predictions(read_table(path, build(Reading, values)), roles)
        if directory:
            page = render(Report(title=f"Check of {path.name}", **checked.report))
            directory.save({METRICS: json.dumps(checked.metrics, indent=2) + "\n", PAGE: page})
    print(json.dumps(checked.metrics) if common.json else checked.text)
    return checked.metrics["status"]


def _check_predictions(table: Table, roles: Roles) -> Checked:
    evidence, columns, missing = read_predictions(table, roles)
    evidence = detect_dependence(evidence)
    verdict = diagnostics.judge(evidence, own_fit=False)

    notes = list(table.notes)
    if missing:
        unit = "line" if table.delimiter else "row"
        notes.append(
            f"Left out {len(missing):,} of {len(table):,} rows, which lack the truth or a "
            f"prediction: {unit}{'s' * (len(missing) > 1)} {few(missing, 12)}."
        )
    if any(f"{target}_aleatoric_std" in table.names for target in columns["target"]):
        notes.append(AS_NORMAL)
    if "extrapolating" in table.names:  # Users often predict the very file that they fitted.
        notes.append(AS_NEW)
    if not roles.features and any(c.failed and c.column is not None for c in verdict.checks):
        notes.append(NAME_INPUTS)

    facts = {role.replace("_", " ").capitalize(): listing(n) for role, n in columns.items() if n}
    lines = [paragraph(text, label) for label, text in facts.items()]
    lines += [paragraph(note, "Note") for note in notes]
    metrics = {"status": verdict.status, "rows": len(evidence), "verdict": verdict.to_json()}
    return Checked(
        "\n".join([f"Read {len(table):,} rows", *lines, "", verdict_text(verdict)]),
        metrics | {"columns": columns, "missing_lines": missing, "notes": notes},
        {"verdict": verdict, "evidence": evidence, "facts": facts, "notes": tuple(notes)},
    )


def _read_draws(path: Path) -> Arrays | None:
    """The arrays of an NPZ of draws. None for any other file, which is then read as a table."""
    arrays = arrays_in(path) or {}
    is_table = any(map(TRUTH.fullmatch, arrays)) or all(a.ndim < 2 for a in arrays.values())
    return None if is_table and not arrays.keys() & LOG_LIK else arrays


def _check_draws(arrays: Arrays) -> Checked:
    """Each array is (chains, draws, ...), but `log_lik` may also be (draws, points)."""
    log_lik = next((name for name in LOG_LIK if name in arrays), None)
    chains = {n: a for n, a in arrays.items() if a.ndim > 1 and a.dtype.kind in "biuf"}
    if log_lik and arrays[log_lik].ndim != 3:
        chains = {}  # The other arrays will have no axis of chains either.
    parts = [_check_chains(chains)] if chains else []
    parts += [_check_log_lik(arrays[log_lik])] if log_lik else []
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


def _check_chains(arrays: Arrays) -> Checked:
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
    if result.rhat is None or result.stuck is None:
        return Checked("\n".join(lines), {"convergence": metrics}, {})
    values = np.array([result.rhat, result.ess_bulk, result.ess_tail]).T.tolist()
    by_name = {
        name: dict(zip(("rhat", "ess_bulk", "ess_tail"), map(non_finite_to_none, row), strict=True))
        for name, row in zip(quantities, values, strict=True)
    }
    metrics |= {"rhat_limit": result.rhat_limit, "quantities": by_name}
    metrics["stuck_chains"] = np.flatnonzero(result.stuck).tolist()
    worst = sorted(by_name, key=lambda name: -(by_name[name]["rhat"] or 0))[:MOST_SHOWN]
    lines.append(f"  {'Highest R-hat first':24}{'R-hat':>10}{'Bulk ESS':>10}{'Tail ESS':>10}")
    for name in worst:
        cells = zip(by_name[name].values(), (".3f", ",.0f", ",.0f"), strict=True)
        row = "".join(f"{'-' if x is None else format(x, form):>10}" for x, form in cells)
        lines.append(f"  {name!r:24}{row}")
    pictured = {name: quantities[name].astype(float) for name in worst}
    return Checked("\n".join(lines), {"convergence": metrics}, {"chains": pictured})


def _check_log_lik(log_lik: np.ndarray) -> Checked:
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
    lines += [paragraph(f"High k-hat, counting from 0: {few(high, 12)}")] if high else []
    metrics = {"status": result.status, "summary": result.summary, "draws": draws}
    metrics |= {
        "elpd": loo.elpd,
        "se": non_finite_to_none(loo.se),
        "p_loo": loo.p_loo,
        "influential": high,
    }
    report = {"loo": loo, "loo_lines": np.arange(points), "facts": {"Leave-one-out": estimate}}
    return Checked("\n".join(lines), {"loo": metrics}, report)
