"""Write predictions with error bars: one row for each row of the data, after its own columns.

uqflax predict --workdir=out --data=new.csv --output=predictions.csv
"""

from uqflax.cli.flags import Values, build
from uqflax.cli.saved import Saved, open_data, open_model
from uqflax.cli.shared import TableOutput
from uqflax.data.reading import Reading
from uqflax.data.sources import Source
from uqflax.options import option
from uqflax.reporting import predictions, terminal


class Predict(TableOutput):
    passes: int | None = option(None, "For MC dropout. Default: as in the fit.", at_least=1)


GROUPS = {"Prediction": (Saved, Source, Predict), "Reading": (Reading,)}
COMMON = ("workdir", "data", "output", "coverage", "overwrite", "trust_code")


def main(values: Values) -> None:
    options, coverage = build(Predict, values), build(Saved, values).coverage
    predictions.check_destination(options.output, options.overwrite)
    model = open_model(values)
    x, _ = open_data(model, values)
    frame = predictions.table_of(model, x, coverage, options.passes)
    predictions.write(frame, options.output, options.overwrite)
    terminal.print_written(x, frame, options.output)
