"""Score several methods on the same held-out rows, and pair their differences.

uqflax compare --data=runs.csv --target=a --methods=ensemble,dropout --folds=5 --workdir=cmp
uqflax compare --data=runs.csv --target=a --test_rows=splits.npz --seeds=3 --workdir=cmp

  --data            As for fit, and so are --target, --features, --task, --config, --network,
                    --steps and --seed.
  --methods         As in 'laplace,ensemble(members=5)'. Default: ensemble,dropout.
  --members         This and any --method.NAME go to the methods that have it and leave it open.
  --folds           Folds to cut the rows into. Default: 5.
  --test_rows       In place of folds: an NPZ file whose `test` has each split's row indices, from
                    0.
  --groups          A column whose equal values share a fold. By default, equal inputs do.
  --seeds           Fits of each method to each fold. Default: 1.
  --workdir         A directory to keep the results in.
  --overwrite       Replace the results that the directory holds.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from uqflax.cli import fit
from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.printing import paragraph, say
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source
from uqflax.data.splits import Splits
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError
from uqflax.factories import as_factory
from uqflax.files import PAGE
from uqflax.methods import METHODS
from uqflax.model.config import Config, Scaling
from uqflax.model.evaluate import COVERAGE
from uqflax.model.overrides import option_types, short_name
from uqflax.report import ComparisonTable, Report, render
from uqflax.report.score_tables import SCORE_LABELS, plus_minus
from uqflax.studies.compare import BEST, WORSE, Compared, Study, compare
from uqflax.studies.kfold import Folding
from uqflax.tables.notation import escaped

CSV, MARKDOWN = "comparison.csv", "comparison.md"
METHODS_A_TABLE = 3
MARKUP = r"[<>&|\\`*~$\[\]]|(?<![^\W_])_|_(?![^\W_])|^#"  # An underscore within a word is none.
SCORES = {"nll": "NLL", **SCORE_LABELS, "coverage": f"Coverage at {COVERAGE:.0%}"}
SCORES |= {"width": "Interval width", "size": "Set size"}

FLAGS = {
    "Study": [
        *flags_of(Study, Folding, Source),
        *flags_of(Common, only="workdir overwrite config"),
    ],
    **fit.DATA_FLAGS,
    **fit.MODEL_FLAGS,
    # Here --folds is the study's, and it sets the test rows.
    "Model": flags_of(Config, Scaling, Splits, without="folds test_fraction"),
    "Devices": flags_of(Hardware),
}


def main(values: Values) -> None:
    if "method" in values:
        raise InputError("compare takes --methods, not --method.")
    common, source = build(Common, values), build(Source, values, ["data"])
    study, folding = build(Study, values), build(Folding, values)
    values = {name: value for name, value in values.items() if name not in vars(folding)}
    with common.results_directory((CSV, MARKDOWN, PAGE)) as directory:
        data = fit.read_data(values)
        configs = configs_for(values, data, study.methods)
        fit.print_data(source.data, data)
        result = compare(
            data,
            methods=configs,
            seeds=study.seeds,
            **vars(folding),
            splits=build(Splits, values),
            seed=values.get("seed", Config.seed),
            hardware=build(Hardware, values),
        )
        _print_comparison(result)
        if directory:
            csv = escaped(result.table).to_csv(index=False)
            directory.save({CSV: csv, MARKDOWN: _markdown(result), PAGE: _page(result)})
            say(f"\nThe table and the report are in {common.workdir}")


def configs_for(values: Values, data: Dataset, methods: Mapping[str, Any]) -> dict[str, Config]:
    """One for each method. A flag such as --members goes to all that have it and leave it open."""
    method_options = {name for name in values if name.startswith("method.")}
    configs, unused = {}, set(method_options)
    for name, method in methods.items():
        fixed = as_factory(method, METHODS).arguments if isinstance(method, str) else vars(method)
        options = option_types(Config(method=method).method)
        left_open = {f"method.{option}" for option in options if option not in fixed}
        applicable = {n: v for n, v in values.items() if n in left_open or n not in method_options}
        configs[name] = fit.config_for(applicable | {"method": method}, data)
        unused -= left_open
    if unused:
        raise InputError(f"--{short_name(min(unused))} applies to none of --methods. Drop it.")
    return configs


def _print_comparison(result: Compared) -> None:
    cells = _cells(result)
    say(f"\n{paragraph(_caption(result))}")
    for start in range(0, cells.shape[1], METHODS_A_TABLE):
        say(f"\n{cells.iloc[:, start : start + METHODS_A_TABLE].to_string(col_space=20)}")
    say("\n" + "\n".join(map(paragraph, _findings(result))))


def _markdown(result: Compared) -> str:
    head, body = _head_and_body(result)
    rows = (head, ["---"] * len(head), *body)
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
    findings = [f"- {_escape_markdown(finding)}" for finding in _findings(result)]
    return "\n".join([_caption(result), "", *lines, "", *findings, ""])


def _page(result: Compared) -> str:
    caption = _caption(result)
    if result.seeds > 1:
        caption += " The errors under the plots leave out the seeds, so quote those of the table."
    evidence, elpd = next(iter(result.scored.values())).evidence, next(iter(result.elpds.values()))
    report = Report(
        title=", ".join(evidence.names[:5]),
        comparison=ComparisonTable(caption, *_head_and_body(result), _findings(result)),
        elpds=result.elpds,
        loo_lines=np.unique(evidence.lines) if len(elpd.pointwise) == len(result.rows) else None,
        facts={
            n: ", ".join(s.models[0].config.in_words().values()) for n, s in result.scored.items()
        },
        notes=tuple(f"{n}: {note}" for n, each in result.scored.items() for note in each.notes),
    )
    return render(report)


def _head_and_body(result: Compared) -> tuple[list[str], list[list[str]]]:
    cells = _cells(result)
    return ["", *cells.columns], cells.reset_index().to_numpy().tolist()


def _cells(result: Compared) -> pd.DataFrame:
    """Text, with a column for each method that worked."""
    columns: dict[str, dict[str, str]] = {name: {} for name in result.scored}
    for name, cells in columns.items():
        rows = result.table[result.table.method == name].to_dict("records")
        for row in rows:
            prefix = f"{row['target']}: " if len(rows) > 1 else ""
            cells |= {prefix + SCORES[key]: _cell(row, key) for key in SCORES if key in row}
        gap = "Joint NLL above the best" if len(rows) > 1 else "NLL above the best"
        cells[gap] = BEST if row["standing"] == BEST else _cell(row, "gap")
        cells["Verdict"] = row["verdict"]
        cells["Training, s a fit"] = _cell(row, "train_seconds")
        cells["Prediction, ms a split"] = _cell(row, "predict_seconds", scale=1000)
    return pd.DataFrame(columns)


def _cell(row: dict[str, Any], key: str, scale: float = 1) -> str:
    value, error = scale * row[key], scale * row.get(f"{key}_se", np.nan)
    return "too few rows" if np.isnan(value) else plus_minus(value, error)


def _caption(result: Compared) -> str:
    seeds = "with one seed, which leaves out the luck of training"
    if result.seeds > 1:
        seeds = f"and {result.seeds} seeds"
    points = len(next(iter(result.elpds.values())).pointwise)
    over = "those rows" if points == len(result.rows) else f"their {points:,} groups"
    return (
        f"Scores on {len(result.rows):,} distinct held-out rows, from {len(result.splits):,} "
        f"split(s). ± is one standard error over {over}, {seeds}."
    )


def _findings(result: Compared) -> list[str]:
    best, *others = (
        result.table.dropna(subset="standing").drop_duplicates("method").to_dict("records")
    )
    found = [f"{best['method']} has the lowest NLL."] if others else []
    for row in others:
        words = "is worse than" if row["standing"] == WORSE else "cannot be told from"
        found.append(
            f"{row['method']} {words} {best['method']}: its NLL is higher by {_cell(row, 'gap')}."
        )
    for name, each in result.scored.items():
        found.append(f"Verdict on {name}: {each.verdict.status}. {each.verdict.sentence}")
    return found + [f"{name} failed. {why}" for name, why in result.failures.items()]


def _escape_markdown(text: str) -> str:
    """On one line, with character references for all that could be markup."""
    return re.sub(MARKUP, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
