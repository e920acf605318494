"""Simulation-based calibration: draw from the prior, simulate, fit, and rank the truth.

uqflax sbc --method=mcmc --strict
uqflax sbc --data=runs.csv --target=a --rows=30 --workdir=sbc
uqflax sbc --prior=mine.prior --simulate=mine.simulate --fit=mine.fit --log_likelihood=mine.log_lik
"""

import json
from typing import Any

from uqflax import studies
from uqflax.cli import choices
from uqflax.cli.flags import Values, build, given
from uqflax.cli.shared import ConfigFile, Json, Results, Strict
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.sources import Source
from uqflax.errors import InputError
from uqflax.factories import Factory, describe
from uqflax.files import PAGE
from uqflax.model.config import CHOICES, Config
from uqflax.options import Options, option
from uqflax.report import Report, render
from uqflax.reporting.sbc import print_sbc
from uqflax.studies import network_sbc
from uqflax.studies.replicates import Replicates

RESULTS = "sbc.json"


def _functions(given: Any) -> dict[str, Factory]:
    """A mapping from names to functions, or importable names between commas."""
    named = {name: name for name in given.split(",")} if isinstance(given, str) else given
    return {name: Factory.of(function) for name, function in named.items()}


class Quantities(Options):
    quantities: Any = option(None, "More functions to rank, as in mine.f.", convert=_functions)


class Inputs(Options):
    rows: int | None = option(
        None, f"Inputs to fit. Default: all of --data, or {network_sbc.ROWS} at random.", at_least=2
    )


class Own(Options):
    prior: Any = option(None, "Your own model: key -> theta.", convert=Factory.of)
    simulate: Any = option(None, "(key, theta) -> data.", convert=Factory.of)
    fit: Any = option(None, "(key, data) -> draws of theta.", convert=Factory.of)
    log_likelihood: Any = option(None, "(theta, data) -> a number.", convert=Factory.of)
    identified: Any = option(None, "theta -> what to rank in its place.", convert=Factory.of)


STUDY = Replicates, Quantities, Results, Json, Strict, ConfigFile
GROUPS = {
    "Study": STUDY,
    "Inputs": (Inputs, Source, Columns, Reading),
    "Your own model": (Own,),
    **choices.GROUPS,
    "Model": (Config,),  # Nothing is split off, and the scaling is fixed.
}
COMMON = (
    *("replicates", "seed", "workdir", "overwrite", "json", "strict", "config", "rows", "data"),
    *("target", "prior", "simulate", "fit", "log_likelihood"),
)


def main(values: Values) -> int:
    results, study = build(Results, values), dict(vars(build(Replicates, values)))
    study |= {"quantities": build(Quantities, values).quantities}
    with results.locked((RESULTS, PAGE)) as directory:
        result, model = (_own_model if given(values, Own) else _our_method)(values, study)
        described = {"model": model, "seed": study["seed"], **result.to_json()}
        if directory:
            text = json.dumps(described | {"ranks": result.ranks.tolist()}) + "\n"
            page = Report(title="Simulation-based calibration", ranks=result, facts=model)
            directory.save({RESULTS: text, PAGE: render(page)})
    if build(Json, values).json:
        print(json.dumps(described))
    else:
        print_sbc(result, model)
    return build(Strict, values).exit_status(result.status)


def _our_method(values: Values, study: Values) -> tuple[studies.Sbc, dict[str, str]]:
    source, reading, rows = build(Source, values), build(Reading, values), values.get("rows")
    x, y = source.open(reading) if source.data else (None, None)
    data = network_sbc.design(x, y, rows, build(Columns, values), reading)
    defaults = {"method": network_sbc.METHOD, "network": network_sbc.NETWORK}
    if not (data.schema.classes or given(values, *CHOICES["likelihood"].values())):
        defaults["likelihood"] = network_sbc.LIKELIHOOD
    config = choices.config_from(defaults | values, data)
    chosen = {name: getattr(config, name) for name in CHOICES}
    result = studies.sbc(data, rows=rows, training=config.training, **chosen, **study)
    inputs = f"{min(rows or len(data.x), len(data.x)):,} rows {source.data and 'of '}"
    described = {name: describe(choice, CHOICES[name]) for name, choice in chosen.items()}
    return result, described | {"inputs": inputs + (source.data or "at random")}


def _own_model(values: Values, study: Values) -> tuple[studies.Sbc, dict[str, str]]:
    if unused := sorted(values.keys() - given(values, Own, *STUDY).keys()):
        raise InputError(f"--{unused[0]} does not apply to your own --prior and --fit. Drop it.")
    own = build(Own, values, ["prior", "simulate", "fit"])
    functions = {name: function for name, function in vars(own).items() if function}
    described = {name: function.text().removesuffix("()") for name, function in functions.items()}
    return studies.sbc_custom(**functions, **study), described
