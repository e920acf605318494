"""Choose the inputs worth simulating next, from a table of candidates or within bounds.

uqflax suggest --workdir=out --candidates=grid.csv --count=20 --output=next.csv
uqflax suggest --workdir=out --bounds=mass=1:5,metal=iron:tin --training_range

  --workdir         The directory that fit wrote.
  --candidates      A table of the inputs to choose from.
  --bounds          Or choose within these: name=low:high, name=value or name=label:label.
  --training_range  Bound the other numbers as the training rows do.
  --exclude         A table of inputs that are done or queued, such as the fit's own.
  --count           How many inputs to choose. Default: 20.
  --output          A .csv, .tsv or .parquet file. Default: standard output.
  --overwrite       Replace the output file if it exists.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.output import check_output, write_output
from uqflax.cli.predict import DEVICE_FLAGS, input_columns, load_model, open_rows
from uqflax.data.inputs import take_rows
from uqflax.errors import InputError
from uqflax.options import Options, option
from uqflax.studies.suggest import Picking, candidates_within, parse_bounds, suggest
from uqflax.tables.reader import Reading, as_table
from uqflax.tables.table import Table


class Candidates(Options):
    candidates: str = option("", "A table of the inputs to choose from.")
    bounds: tuple[str, ...] = option(
        (), "Or choose within these: name=low:high, name=value or name=label:label."
    )
    training_range: bool = option(False, "Bound the other numbers as the training rows do.")
    exclude: str = option("", "A table of inputs that are done or queued, such as the fit's own.")


FLAGS = {
    "Suggestion": [
        *flags_of(Common, only="workdir trust_code output overwrite"),
        *flags_of(Candidates, Picking),
    ],
    "Reading": flags_of(Reading),
    **DEVICE_FLAGS,
}


def main(values: Values) -> None:
    common = build(Common, values, ["workdir"])
    options, wanted = build(Candidates, values), build(Picking, values)
    if bool(options.candidates) == bool(options.bounds or options.training_range):
        raise InputError("Give either --candidates, or --bounds or --training_range.")
    check_output(common, options.candidates)
    model = load_model(values)
    if options.candidates:
        table, _ = open_rows(model, options.candidates, values)
    else:
        bounds, wide = parse_bounds(options.bounds), options.training_range
        table = as_table(candidates_within(model, bounds, training_range=wide, seed=wanted.seed))
    if not isinstance(table, Table):
        raise InputError("--candidates must be a table. For images, use uqflax.studies.suggest.")
    exclude = open_rows(model, options.exclude, values)[0] if options.exclude else None
    rows = suggest(model, table, wanted.count, exclude=exclude, seed=wanted.seed)
    far = model.predictor.is_extrapolating(take_rows(model.inputs(table), rows))
    write_output(common, [input_columns(table).iloc[rows]], table, far.sum())
