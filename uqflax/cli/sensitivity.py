"""Find which inputs matter: first-order and total Sobol indices, with their standard errors.

uqflax sensitivity --workdir=out --output=indices.csv --report=sensitivity.html
uqflax sensitivity --workdir=out --bounds=mass=1:5,metal=iron:tin --training_range

The inputs vary independently, each as it does in the training rows unless it has bounds.

  --workdir         The directory that fit wrote.
  --bounds          Make inputs uniform, or fix them: name=low:high, name=value or name=label:label.
  --training_range  Take inputs without bounds as uniform over their range.
  --target          The targets to give. Default: all.
  --log             Give the indices of the logarithm of each target's mean.
  --samples         Pairs of points. Default: 16,384, or down to 512 for a large model.
  --output          A .csv, .tsv or .parquet file. Default: standard output.
  --report          An HTML file for pictures of the indices, and response curves.
  --overwrite       Replace those files if they exist.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.output import check_output, write_output
from uqflax.cli.predict import DEVICE_FLAGS, load_model
from uqflax.cli.printing import WIDTH, paragraph, say
from uqflax.errors import InputError
from uqflax.files import check_file, resolve, save_file
from uqflax.options import Options, option
from uqflax.report.typeset import Cell, Column, Table, as_text
from uqflax.studies.sensitivity import Sampling, Sensitivity, sensitivity
from uqflax.studies.suggest import parse_bounds

MOST_TARGETS, MOST_ROWS = 3, 18  # that are printed


class Varying(Options):
    bounds: tuple[str, ...] = option(
        (), "Make inputs uniform, or fix them: name=low:high, name=value or name=label:label."
    )
    target: tuple[str, ...] = option((), "The targets to give. Default: all.")
    report: str = option("", "An HTML file for pictures of the indices, and response curves.")


FLAGS = {
    "Sensitivity": [
        *flags_of(Common, only="workdir trust_code output overwrite"),
        *flags_of(Varying, Sampling),
    ],
    **DEVICE_FLAGS,
}


def main(values: Values) -> None:
    common = build(Common, values, ["workdir"])
    options, sampling = build(Varying, values), build(Sampling, values)
    bounds, report = parse_bounds(options.bounds), options.report
    check_output(common)
    if report and check_file(report, common.overwrite) == resolve(common.output):
        raise InputError("--report and --output name the same file. Choose another.")
    found = sensitivity(load_model(values), bounds, targets=options.target, **vars(sampling))
    for line in summary(found).splitlines():
        say(line, error=not common.output)  # Standard output may be the table's.
    write_output(common, [found.indices], None, extrapolating=0)
    if report:
        save_file(report, found.report_html(), common.overwrite)
        say(f"Wrote the pictures to {report}.", error=True)


def summary(found: Sensitivity) -> str:
    """The main inputs of a few targets."""
    targets = found.indices["target"].nunique()
    shown = found.main_indices(MOST_TARGETS, MOST_ROWS // min(targets, MOST_TARGETS))
    lead = f"Shares of the variance over {found.over}, ± one standard error."
    if sum(map(len, shown.values())) < len(found.indices):
        of_some = f", for {len(shown)} of {targets:,} targets" if len(shown) < targets else ""
        lead += f" Only the main inputs are shown{of_some}."
    tables = []
    for target, rows in shown.items():
        columns = []
        for name in "first", "total":
            pairs = zip(rows[name], rows[f"{name}_se"], strict=True)
            columns.append(Column("", name, [Cell(f"{v:.3f}", f"{se:.3f}") for v, se in pairs]))
        if len(rows):
            tables.append(as_text(Table(target, "input", list(rows["input"]), columns), WIDTH))
    return "\n\n".join([paragraph(lead), *tables])
