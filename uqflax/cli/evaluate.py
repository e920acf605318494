"""Score and judge a saved model on rows whose targets are known.

uqflax evaluate --workdir=out --data=test.csv
"""

import json

from uqflax.cli.flags import Values, build
from uqflax.cli.saved import Saved, open_data, open_model
from uqflax.cli.shared import Json, Strict
from uqflax.data.reading import Reading
from uqflax.data.sources import Source
from uqflax.files import check_file, save_file
from uqflax.options import Options, option
from uqflax.reporting import terminal


class Evaluate(Options):
    report: str = option("", "An HTML file to write the report on these rows to.")
    overwrite: bool = option(False, "Replace that file if it exists.")


GROUPS = {"Evaluation": (Saved, Source, Json, Strict, Evaluate), "Reading": (Reading,)}
COMMON = ("workdir", "data", "coverage", "json", "strict", "report", "trust_code")


def main(values: Values) -> int:
    options = build(Evaluate, values)
    if options.report:
        check_file(options.report, options.overwrite, build(Source, values).data)
    model = open_model(values)
    model = model.tested(*open_data(model, values), coverage=build(Saved, values).coverage)
    if options.report:
        save_file(options.report, model.report_html(), options.overwrite)
    if build(Json, values).json:
        print(json.dumps(model.metrics))
    else:
        terminal.print_results(model)
    return build(Strict, values).exit_status(model.verdict.status)
