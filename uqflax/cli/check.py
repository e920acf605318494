"""Judge anyone's error bars, class probabilities, Markov chains or log-likelihoods.

uqflax check --data=predictions.csv --target=y --mean=y_mean --std=y_std
uqflax check --data=posterior.npz
"""

import json
from pathlib import Path

from uqflax.cli.flags import Values, build
from uqflax.cli.shared import Json, Results, Strict
from uqflax.data.reading import Reading
from uqflax.data.table import read_table
from uqflax.files import METRICS, PAGE
from uqflax.options import Options, option
from uqflax.report import Report, render
from uqflax.reporting.checked.draws import check_draws, read_draws
from uqflax.reporting.checked.predictions import check_table
from uqflax.reporting.checked.roles import Roles


class Check(Options):
    data: str = option("", "A table of predictions and the truth, or an NPZ of draws.")


GROUPS = {"Checking": (Check, Json, Strict, Results), "Columns": (Roles,), "Reading": (Reading,)}
COMMON = ("data", "target", "mean", "std", "probs", "groups", "json", "strict", "workdir")


def main(values: Values) -> int:
    data, roles = Path(build(Check, values, ["data"]).data).expanduser(), build(Roles, values)
    with build(Results, values).locked((METRICS, PAGE)) as directory:
        if not roles.target and (draws := read_draws(data)):
            checked = check_draws(draws)
        else:
            checked = check_table(read_table(data, build(Reading, values)), roles)
        if directory:
            page = render(Report(title=f"Check of {data.name}", **checked.report))
            directory.save({METRICS: json.dumps(checked.metrics, indent=2) + "\n", PAGE: page})
    print(json.dumps(checked.metrics) if build(Json, values).json else checked.text)
    return build(Strict, values).exit_status(checked.metrics["status"])
