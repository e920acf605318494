"""Score and judge a saved model on rows whose targets are known.

uqflax evaluate --workdir=out --data=test.csv

  --workdir         The directory that fit wrote.
  --data            The rows to score, in any form that fit reads.
  --shifted         Further sets to score, as in noisy=n.npz; or rotate, noise or blur for images.
  --ood             Sets of unfamiliar inputs to tell from those rows, as in mnist=m.npz.
  --coverage        Of the conformal intervals or sets. Default: 0.9.
  --json            Print one JSON object in place of the text.
  --strict          Exit with status 3 on a verdict of fail.
  --report          An HTML file to write the report on these rows to.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

import json

from uqflax.cli.fit import read_named_sets
from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.predict import DEVICE_FLAGS, load_model, open_rows
from uqflax.cli.printing import print_results
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source
from uqflax.files import check_file, save_file
from uqflax.model.named_sets import Sets
from uqflax.options import Options, option
from uqflax.tables.reader import Reading


class Evaluating(Options):
    report: str = option("", "An HTML file to write the report on these rows to.")


FLAGS = {
    "Evaluation": [
        *flags_of(Common, only="workdir trust_code coverage json strict overwrite"),
        *flags_of(Source, Sets, Evaluating),
    ],
    "Reading": flags_of(Reading),
    **DEVICE_FLAGS,
}


def main(values: Values) -> str:
    common, report = build(Common, values), build(Evaluating, values).report
    source = build(Source, values, ["data"])
    if report:
        check_file(report, common.overwrite, source.data)
    model = load_model(values)
    data = Dataset.read_like(model.schema, *open_rows(model, source.data, values))
    missing = (*model.schema.reading.missing, *values.get("missing", ()))
    reading = build(Reading, values | {"missing": missing})  # as for those rows
    sets = read_named_sets(values, model.schema.replace(reading=reading), model.config)
    model = model.tested_on(data, sets, common.coverage)
    if report:
        save_file(report, model.report_html(), common.overwrite)
    if common.json:
        print(json.dumps(model.metrics))
    else:
        print_results(model.evaluation)
    return model.verdict.status
