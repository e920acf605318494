"""Calibrate a saved model again on new rows, and save it as a new run. Its weights stay the same.

uqflax recalibrate --workdir=out --data=new.csv --output=out2 [--test_data=test.csv]

  --workdir         The directory that fit wrote.
  --data            The rows to calibrate on, in any form that fit reads.
  --output          The directory for the recalibrated model.
  --overwrite       Replace the run that the output directory holds.
  --recalibration   temperature, cdf or none. By default, as in the fit.
  --test_data       Further rows to score and judge the result on.
  --strict          Exit with status 3 on a verdict of fail.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.predict import DEVICE_FLAGS, load_model, open_rows
from uqflax.cli.printing import print_fit, say
from uqflax.data.sources import Source
from uqflax.model.store import Store
from uqflax.options import Options, option
from uqflax.tables.reader import Reading


class Recalibrating(Options):
    output: str = option("", "The directory for the recalibrated model.")
    recalibration: str = option("", "temperature, cdf or none. Default: as in the fit.")


FLAGS = {
    "Recalibration": [
        *flags_of(Common, only="workdir trust_code coverage test_data strict overwrite"),
        *flags_of(Source, Recalibrating),
    ],
    "Reading": flags_of(Reading),
    **DEVICE_FLAGS,
}


def main(values: Values) -> str:
    common, options = build(Common, values), build(Recalibrating, values, ["output"])
    source = build(Source, values, ["data"])
    # Lock the output before loading, since it may be --workdir.
    with Store.open(options.output, common.overwrite) as store:
        model = load_model(values)
        store.check_room()
        x, y = open_rows(model, source.data, values)
        model = model.recalibrate(x, y, recalibration=options.recalibration)
        if common.test_data:
            x, y = open_rows(model, common.test_data, values)
            model = model.tested(x, y, coverage=common.coverage)
        store.save(model.to_run())
    print_fit(model.evaluation)
    say(f"\nSaved in {options.output}")
    return model.verdict.status
