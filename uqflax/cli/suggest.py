"""Choose the inputs worth simulating next, from a table of candidates or within bounds.

uqflax suggest --workdir=out --candidates=grid.csv --count=20 --output=next.csv
uqflax suggest --workdir=out --bounds=mass=1:5,metal=iron:tin --training_range
"""

from uqflax.cli.flags import Values, build
from uqflax.cli.saved import Loading, open_data
from uqflax.cli.shared import TableOutput
from uqflax.data.reading import Reading
from uqflax.data.table import Table, as_table
from uqflax.errors import InputError
from uqflax.options import option
from uqflax.reporting import predictions, terminal
from uqflax.studies.bounds import candidates_within, parse_bounds
from uqflax.studies.suggest import Batch, suggest


class Suggest(TableOutput):
    candidates: str = option("", "A table of the inputs to choose from.")
    bounds: tuple[str, ...] = option(
        (), "Or choose within these: name=low:high, name=value or name=label:label."
    )
    training_range: bool = option(False, "Bound the other numbers as the training rows do.")
    exclude: str = option("", "A table of inputs that are done or queued, such as the fit's own.")


GROUPS = {"Suggestion": (Loading, Suggest, Batch), "Reading": (Reading,)}
COMMON = (*vars(Loading()), *vars(Suggest()), "count")


def main(values: Values) -> None:
    loading = build(Loading, values, ["workdir"])
    options, batch = build(Suggest, values), build(Batch, values)
    if bool(options.candidates) == bool(options.bounds or options.training_range):
        raise InputError("Give either --candidates, or --bounds or --training_range.")
    predictions.check_destination(options.output, options.overwrite, options.candidates)
    model = loading.load()
    if options.candidates:
        table, _ = open_data(model, values | {"data": options.candidates})
    else:
        bounds, wide = parse_bounds(options.bounds), options.training_range
        table = as_table(candidates_within(model, bounds, training_range=wide, seed=batch.seed))
    if not isinstance(table, Table):
        raise InputError("--candidates must be a table. For images, use uqflax.studies.suggest.")
    exclude = open_data(model, values | {"data": options.exclude})[0] if options.exclude else None
    rows = suggest(model, table, batch.count, exclude=exclude, seed=batch.seed)
    frame = predictions.own_columns(table).iloc[rows]
    predictions.write(frame, options.output, options.overwrite)
    far = model.territory.is_outside(model.predictor.standardised(model.inputs(table)[rows]))
    terminal.print_written(table, frame.assign(extrapolating=far), options.output)
