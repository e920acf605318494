"""Simulation-based calibration: draw from the prior, simulate, fit, and rank the truth.

uqflax sbc --method=mcmc --strict
uqflax sbc --data=runs.csv --target=a --rows=30 --workdir=sbc
uqflax sbc --prior=mine.prior --simulate=mine.simulate --fit=mine.fit --log_likelihood=mine.log_lik

  --replicates      Data sets to simulate and fit. Default: 500.
  --seed            Sets the simulations and the fits. Default: 0.
  --data            The inputs to simulate targets for, with --target as for fit.
  --rows            Inputs to fit. Default: all of --data, or 20 at random.
  --prior           Your own model: key -> theta.
  --simulate        (key, theta) -> data.
  --fit             (key, data) -> draws of theta.
  --log_likelihood  (theta, data) -> a number.
  --config          A Python file whose get_config() sets any of the flags.
  --workdir         A directory to keep the results in.
  --overwrite       Replace the results that the directory holds.
  --json            Print one JSON object in place of the text.
  --strict          Exit with status 3 on a verdict of fail.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from uqflax.cli import fit
from uqflax.cli.flags import Common, Values, build, flags_of, values_of
from uqflax.cli.printing import say
from uqflax.data.sources import Source
from uqflax.errors import InputError
from uqflax.factories import Factory, as_factory, describe
from uqflax.files import PAGE
from uqflax.model.config import CHOICES, Config
from uqflax.model.overrides import short_name
from uqflax.options import Options, option
from uqflax.report import Report, render
from uqflax.studies.sbc import (
    LIKELIHOOD,
    METHOD,
    NETWORK,
    ROWS,
    Replicates,
    Sbc,
    design,
    sbc,
    sbc_custom,
)
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

RESULTS = "sbc.json"
Description = dict[str, str]  # what was tested, part by part


def _functions(given: str | Mapping[str, Any]) -> dict[str, Factory]:
    """From a mapping of names to functions, or from importable names between commas."""
    named = {name: name for name in given.split(",")} if isinstance(given, str) else given
    return {name: as_factory(function) for name, function in named.items()}


class Simulating(Options):
    quantities: Any = option(None, "More functions to rank, as in mine.f.", convert=_functions)
    rows: int | None = option(
        None, f"Inputs to fit. Default: all of --data, or {ROWS} at random.", at_least=2
    )


class CustomModel(Options):
    prior: Any = option(None, "Your own model: key -> theta.", convert=as_factory)
    simulate: Any = option(None, "(key, theta) -> data.", convert=as_factory)
    fit: Any = option(None, "(key, data) -> draws of theta.", convert=as_factory)
    log_likelihood: Any = option(None, "(theta, data) -> a number.", convert=as_factory)
    identified: Any = option(None, "theta -> what to rank in its place.", convert=as_factory)


FLAGS = {
    "Study": [
        *flags_of(Replicates, Simulating, without="rows"),
        *flags_of(Common, only="workdir overwrite json strict config"),
    ],
    "Inputs": [*flags_of(Simulating, only="rows"), *flags_of(Source, Columns, Reading)],
    "Your own model": flags_of(CustomModel),
    **fit.MODEL_FLAGS,
    "Model": flags_of(Config, without="seed"),  # Nothing is split off, and the scaling is fixed.
}


def main(values: Values) -> str:
    common, replicates = build(Common, values), build(Replicates, values)
    study = vars(replicates) | {"quantities": build(Simulating, values).quantities}
    with common.results_directory((RESULTS, PAGE)) as directory:
        run = _test_custom_model if values_of(values, CustomModel) else _test_method
        result, model = run(values, study)
        summary = {"model": model, "seed": replicates.seed, **result.to_json()}
        if directory:
            text = json.dumps(summary | {"ranks": result.ranks.tolist()}) + "\n"
            page = Report(title="Simulation-based calibration", ranks=result, facts=model)
            directory.save({RESULTS: text, PAGE: render(page)})
    if common.json:
        print(json.dumps(summary))
    else:
        _print_ranks(result, model)
    return result.status


def _test_method(values: Values, study: Values) -> tuple[Sbc, Description]:
    source, reading, rows = build(Source, values), build(Reading, values), values.get("rows")
    x, y = source.open(reading) if source.data else (None, None)
    data = design(x, y, rows, build(Columns, values), reading)
    defaults = {"method": METHOD, "network": NETWORK}
    if not (data.schema.classes or any(name.startswith("likelihood.") for name in values)):
        defaults["likelihood"] = LIKELIHOOD
    config = fit.config_for(defaults | values, data)
    chosen = {name: getattr(config, name) for name in CHOICES}
    result = sbc(data, rows=rows, training=config.training, **chosen, **study)
    count = min(rows or len(data), len(data))
    inputs = f"{count:,} rows of {source.data}" if source.data else f"{count:,} rows at random"
    described = {name: describe(chosen[name], CHOICES[name]) for name in CHOICES}
    return result, described | {"inputs": inputs}


def _test_custom_model(values: Values, study: Values) -> tuple[Sbc, Description]:
    usable = {flag.key for flag in (*FLAGS["Study"], *FLAGS["Your own model"])}
    if unused := sorted(map(short_name, values.keys() - usable)):
        raise InputError(f"--{unused[0]} does not apply to your own --prior and --fit. Drop it.")
    model = build(CustomModel, values, ["prior", "simulate", "fit"])
    functions = {name: function for name, function in vars(model).items() if function}
    described = {name: function.text().removesuffix("()") for name, function in functions.items()}
    return sbc_custom(**functions, **study), described


def _print_ranks(result: Sbc, model: Description) -> None:
    for part, text in model.items():
        say(f"{part.capitalize():16}{text}")
    say(
        f"\nRanked {len(result.ranks):,} truths, each among {result.draws:,} of {result.drawn:,} "
        f"draws. Failed fits: {result.failed_fits:,}.\n"
    )
    width = max(map(len, ["Quantity", *result.shapes]))
    say(f"  {'Quantity':{width}}  {'p':>8}  {'ECDF gap':>8}  Draws")
    gaps = np.abs(result.ecdf_difference).max(axis=0)
    for (name, shape), gap in zip(result.shapes.items(), gaps, strict=True):
        words = "consistent" if shape == "uniform" else shape
        say(f"  {name:{width}}  {result.p_values[name]:8.2g}  {gap:8.1%}  {words}")
    say(f"\nSBC: {result.status}. {result.summary}")
