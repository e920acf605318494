"""Infer the inputs that gave observed outputs: a row of results for each observation.

uqflax infer --workdir=out --observed=obs.csv --output=posterior.csv --report=posterior.html
uqflax infer --workdir=out --observed=obs.csv --relative_error=0.01 --bounds=mass=1:5 --known=age

  --workdir         The directory that fit wrote.
  --observed        A table or NPZ file with a column for each target. A gap is not measured.
  --errors          One sd, one for each target, or their columns, as in 'D*_err'.
                    By default, columns such as mass_err, for a target mass.
  --relative_error  A further sd, as a share of each true value.
  --bounds          The uniform prior, as in mass=1:5, mass=2 or metal=iron:tin.
                    By default, the training range.
  --known           Inputs whose values the table gives, and which are not inferred.
  --output          A .csv, .tsv or .parquet file. Default: standard output.
  --samples         Another such file, for every draw.
  --report          An HTML file for corner plots.
  --coverage        Of the intervals. Default: 0.9.
  --overwrite       Replace those files if they exist.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

import contextlib
import warnings
from typing import Any

import numpy as np
import pandas as pd

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.output import check_output, write_output
from uqflax.cli.predict import DEVICE_FLAGS, input_columns, load_model
from uqflax.cli.printing import WIDTH, paragraph, say
from uqflax.errors import InputError, UqflaxWarning
from uqflax.files import check_file, resolve, save_file
from uqflax.options import Options, option
from uqflax.report.score_tables import format_estimate
from uqflax.report.typeset import Cell, Column, Table, as_text
from uqflax.studies.infer import Inference, Inferring, infer
from uqflax.studies.observations import ENDINGS
from uqflax.studies.suggest import parse_bounds
from uqflax.tables.names import fold
from uqflax.tables.reader import Reading, read_table


class Observing(Options):
    observed: str = option("", "A table or NPZ file with a column for each target.")
    errors: tuple[str, ...] = option((), "One sd, one for each target, or their columns.")
    relative_error: float | None = option(
        None, "A further sd, as a share of each true value.", at_least=0
    )
    bounds: tuple[str, ...] = option(
        (), "The uniform prior, as in mass=1:5, mass=2 or metal=iron:tin."
    )
    known: tuple[str, ...] = option((), "Inputs whose values the table gives.")
    samples: str = option("", "A .csv, .tsv or .parquet file for every draw.")
    report: str = option("", "An HTML file for corner plots.")


FLAGS = {
    "Inference": [
        *flags_of(Common, only="workdir trust_code output overwrite coverage"),
        *flags_of(Observing, Inferring),
    ],
    "Reading": flags_of(Reading),
    **DEVICE_FLAGS,
}


def main(values: Values) -> None:
    common, options = build(Common, values, ["workdir"]), build(Observing, values, ["observed"])
    for_draws, bounds = common.replace(output=options.samples), parse_bounds(options.bounds)
    check_output(common, options.observed)
    check_output(for_draws, options.observed)
    if options.report:
        check_file(options.report, common.overwrite, options.observed)
    files = [resolve(name) for name in (common.output, options.samples, options.report) if name]
    if len(set(files)) < len(files):
        raise InputError("Two of --output, --samples and --report name one file. Choose another.")
    model = load_model(values)
    missing = (*model.schema.reading.missing, *values.get("missing", ()))
    table = read_table(options.observed, build(Reading, values | {"missing": missing}))
    with warnings.catch_warnings(action="ignore", category=UqflaxWarning):  # The summary has them.
        found = infer(
            model,
            table,
            _numbers_or_names(options.errors),
            relative_error=options.relative_error,
            bounds=bounds,
            known=options.known,
            **vars(build(Inferring, values)),
        )
    for line in summary(found).splitlines():
        say(line, error=not common.output)  # Standard output may be the table's.

    results = found.summary(common.coverage).reset_index(drop=True)
    measured = {fold(name + end) for name in model.schema.targets for end in ("", *ENDINGS)}
    given = input_columns(table).reset_index(drop=True)
    given = given[[name for name in given if fold(name) not in measured]]
    given = given.rename(columns={name: f"given {name}" for name in given if name in results})
    write_output(common, [pd.concat([given, results], axis=1)], table, extrapolating=0)
    if options.samples:
        numbered = (found.draws(i).assign(observation=i + 1) for i in range(len(results)))
        write_output(for_draws, numbered, None, extrapolating=0)
    if options.report:
        save_file(options.report, found.report_html(), common.overwrite)
        say(f"Wrote the pictures to {options.report}.", error=True)


def summary(found: Inference) -> str:
    """The first observation's posterior, the checks, and any doubts."""
    cells = [
        Cell(*format_estimate(column.mean(), column.std()))
        if column.dtype.kind == "f"
        else Cell(f"{column.value_counts(normalize=True).max():.0%} for its likeliest label")
        for _, column in found.draws(0).items()
    ]
    title = f"The posterior of observation 1 of {len(found.samples):,}"
    table = Table(title, "input", found.inputs, [Column("", "mean ± sd", cells)])
    lines = [as_text(table, WIDTH), "", "Convergence", paragraph(found.convergence)]
    lines += ["Coverage", paragraph(found.check)]
    return "\n".join([*lines, *(paragraph(note, "Warning") for note in found.notes)])


def _numbers_or_names(errors: tuple[str, ...]) -> Any:
    with contextlib.suppress(ValueError):
        return np.array(errors, float).squeeze() if errors else None
    return errors
