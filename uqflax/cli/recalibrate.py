"""Calibrate a saved model again on new rows, and save it as a new run. Its weights stay the same.

uqflax recalibrate --workdir=out --data=new.csv --output=out2 [--test_data=test.csv]
"""

from uqflax.cli.flags import Values, build
from uqflax.cli.saved import Saved, open_data, open_model
from uqflax.cli.shared import Strict
from uqflax.data.reading import Reading
from uqflax.data.sources import Source
from uqflax.model import claim, storage, workdir
from uqflax.options import Options, option
from uqflax.reporting import terminal


class Recalibrate(Options):
    output: str = option("", "The directory for the recalibrated model.")
    recalibration: str = option("", "temperature, cdf or none. Default: as in the fit.")
    test_data: str = option("", "Further rows to score and judge the result on.")
    overwrite: bool = option(False, "Replace the run that the output directory holds.")


GROUPS = {"Recalibration": (Saved, Source, Recalibrate, Strict), "Reading": (Reading,)}
COMMON = ("workdir", "data", *vars(Recalibrate()), "strict", "trust_code")


def main(values: Values) -> int:
    options = build(Recalibrate, values, ["output"])
    with workdir.locked(options.output) as directory:  # before loading, since it may be --workdir
        model = open_model(values)
        claim.check_room(directory, options.overwrite)
        model = model.recalibrate(*open_data(model, values), recalibration=options.recalibration)
        if options.test_data:
            test = open_data(model, values | {"data": options.test_data})
            model = model.tested(*test, coverage=build(Saved, values).coverage)
        claim.save(directory, storage.to_run(model, model.report_html()))
    terminal.print_fit(model)
    terminal.say(f"\nSaved in {options.output}")
    return build(Strict, values).exit_status(model.verdict.status)
