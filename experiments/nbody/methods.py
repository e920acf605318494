"""Every method on the same folds of the bundled table, and the emulator on fresh runs."""

import functools

import pandas as pd

import uqflax as uq
from experiments.nbody.bench import INPUTS, LABELS, TARGETS, Bench
from experiments.study import print_table, with_error


def cross_validate(bench: Bench, method: str, options: dict) -> pd.DataFrame:
    """Each row's joint NLL, with the method's lines of the comparison as `attrs["scores"]`."""
    x, y = bench.table[INPUTS], bench.table[TARGETS]
    splits = uq.Splits(folds=0)  # A fold's 480 rows would be cross-fitted, at six times the cost.
    compared = uq.studies.compare(
        x, y, methods=[method], folds=bench.sizes.folds, splits=splits, **options
    )
    rows = pd.DataFrame({"nll": -compared.elpds[method].pointwise})
    rows.attrs["scores"] = compared.table.to_dict("list")
    rows.attrs["faults"] = [c.sentence for c in compared.scored[method].verdict.checks if c.failed]
    return rows


def on_fresh_runs(bench: Bench) -> pd.DataFrame:
    metrics = bench.emulator.evaluate(bench.fresh[INPUTS], bench.fresh[TARGETS])
    each = [metrics["targets"][target] for target in TARGETS]
    scores = pd.DataFrame([own | own["levels"]["0.9"] for own in each])
    scores = scores[["rmse", "rmse_se", "z_std", "coverage", "coverage_se"]]
    scores.attrs["verdicts"] = (
        f"Its own test rows: {bench.emulator.verdict.status}. {bench.emulator.verdict.sentence} "
        "Fresh runs: {status}. {sentence}".format(**metrics["verdict"])
    )
    return scores


def report(bench: Bench) -> dict[str, pd.DataFrame]:
    entries = {method: (method, bench.options) for method in bench.sizes.methods}
    if not bench.study.is_quick:
        independent = bench.options | {"likelihood": "gaussian"}
        entries["ensemble, independent targets"] = "ensemble", independent
    results = {
        name: bench.study.step(
            f"compare-{entry[0]}",
            (entry, bench.sizes.folds),
            functools.partial(cross_validate, bench, *entry),
        )
        for name, entry in entries.items()
    }
    lines = []
    for name, rows in sorted(results.items(), key=lambda item: item[1].nll.mean()):
        scores = pd.DataFrame(rows.attrs["scores"])
        gap = rows.nll - results["ensemble"].nll
        lines.append(
            {
                "Method": name,
                "Joint NLL": with_error(rows.nll),
                "Less the ensemble's": "" if name == "ensemble" else with_error(gap),
                "CRPS × 1,000": ", ".join(f"{1000 * crps:.1f}" for crps in scores.crps),
                "90% intervals cover": ", ".join(f"{share:.0%}" for share in scores.coverage),
                "Verdict": scores.verdict[0],
            }
        )
    print_table(f"Methods. Lists follow {', '.join(LABELS)}", pd.DataFrame(lines))
    for name, rows in results.items():
        for fault in rows.attrs["faults"]:
            print(f"\n{name}: {fault}")

    settings = bench.options, bench.sizes.fresh_runs
    fresh = bench.study.step("fresh", settings, lambda: on_fresh_runs(bench))
    table = {
        "Target": LABELS,
        "RMSE": [f"{row.rmse:.3f} ± {row.rmse_se:.3f}" for row in fresh.itertuples()],
        "sd of z": fresh.z_std.map("{:.2f}".format),
        "90% intervals cover": [
            f"{row.coverage:.1%} ± {row.coverage_se:.1%}" for row in fresh.itertuples()
        ],
    }
    print_table(f"The emulator on fresh runs. {fresh.attrs['verdicts']}", pd.DataFrame(table))
    return results
