"""Fit and calibrate a model, and judge it on held-out rows.

uqflax fit --data=runs.csv --target=a,b --workdir=out
uqflax fit --config=configs/nbody.py --effort=best --workdir=out
uqflax fit --data=runs.csv --target=a --method=mine.Tempered --method.strength=3 --workdir=out

  --data            A CSV, TSV, XLSX, Parquet or NPZ file, or a directory of Parquet or .npy files,
                    on disk or at gs://...; example:nbody; or tfds:NAME or tfds:NAME:SPLIT.
  --target          The columns to predict; 'D*' names many, as does a 2-d array of an NPZ file.
  --features        The input columns; by default every usable one.
  --task            One of regression, classification. By default, as the target looks.
  --missing         Further values that mean missing, such as -200.
  --test_data       Rows to score on, in place of a test split.
  --shifted         Further sets to score, as in noisy=n.npz; or rotate, noise or blur for images.
  --ood             Sets of unfamiliar inputs to tell from the test rows, as in mnist=m.npz.
  --workdir         The directory for checkpoints, the model and its report; or gs://...
  --overwrite       Replace another run that the directory holds.
  --config          A Python file whose get_config() sets any of the flags.
  --method          One of ensemble, bootstrap, dropout, mcmc, laplace, variational, swag, sghmc,
                    sngp, stack, or your own. By default a stack for a table, unless a network, a
                    likelihood or an option of those or of training is given; else an ensemble.
  --effort          One of quick, standard, best: what a stack may cost. By default standard.
  --support         What values a target can take, as in mass=0: or visits=counts.
  --noiseless       The same inputs always give the same targets, so all the error is epistemic.
  --network         One of mlp, cnn, resnet, or your own, as in 'my_module.Net(layers=2)'.
  --likelihood      One of gaussian, student_t, mixture, full_covariance, categorical, or your own.
  --method.NAME     Any option of the method. Likewise --network.NAME and --likelihood.NAME.
  --members         Networks in the ensemble. Default: 8.
  --steps           Most optimiser steps. By default they grow with the rows.
  --seed            Sets the split, the weights and all else. Default: 0.
  --strict          Exit with status 3 on a verdict of fail.
"""

import itertools
import os

from uqflax.cli.flags import Common, Flag, Unparsed, Values, build, flags_of, parse_value, values_of
from uqflax.cli.printing import print_fit, say
from uqflax.data.dataset import Dataset
from uqflax.data.schema import Schema
from uqflax.data.sources import Source, Wanted
from uqflax.data.splits import Splits
from uqflax.engine.hosts import Hosts, devices_in_words
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.engine.training import Training
from uqflax.errors import InputError
from uqflax.factories import describe
from uqflax.files import PAGE
from uqflax.model.config import CHOICES, Config, Scaling
from uqflax.model.fit import default_config, fit_dataset
from uqflax.model.migration import began_in_format_1
from uqflax.model.named_sets import NamedSet, Sets, read_sets
from uqflax.model.overrides import OWNERS, full_name, option_types, override, short_name
from uqflax.model.scoring import Scoring
from uqflax.model.store import Saving
from uqflax.tables.names import few, listing, match
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns
from uqflax.tables.table import Table
from uqflax.tracking import Tracking


def _short_flags(choice: str) -> list[Flag]:
    """The options of the built-in classes that have a short name, as the first class has each."""
    options = {flag.name: flag for flag in reversed(flags_of(*CHOICES[choice].values()))}
    return [options[name]._replace(owner=choice) for name in OWNERS if OWNERS[name] == choice]


# The studies take these sections too.
DATA_FLAGS = {"Columns": flags_of(Columns), "Reading": flags_of(Reading)}
MODEL_FLAGS = {
    "Model": flags_of(Config, Scaling, Splits),
    **{f"Options of the {c} (--{c}.NAME sets any of them)": _short_flags(c) for c in CHOICES},
    "Training": flags_of(Training),
}
FLAGS = {
    "Files": [*flags_of(Source, Saving), *flags_of(Common, only="test_data strict config")],
    "Named sets": flags_of(Sets, Scoring),
    **DATA_FLAGS,
    **MODEL_FLAGS,
    "Devices and hosts": flags_of(Hardware, Hosts),
    "Weights & Biases": flags_of(Tracking),
}


def main(values: Values) -> str:
    if os.environ.get("WANDB_SWEEP_ID"):
        values = _under_sweep_agent(values)
    source, saving = build(Source, values, ["data"]), build(Saving, values, ["workdir"])
    runtime = Runtime(build(Hardware, values), build(Tracking, values).listeners(), progress=True)
    data = read_data(values)
    test, config = read_test_data(values, data), config_for(values, data)
    sets, scoring = read_named_sets(values, data.schema, config), build(Scoring, values)
    print_data(source.data, data)
    with saving.open() as store:
        if is_open := not _chooses_model(values):
            config = default_config(config, data, test, store)
        model = fit_dataset(config, data, test, store, runtime, None, sets, scoring.score_every)

    evaluation = model.evaluation
    print_fit(evaluation)
    was_done = evaluation.saved_report is not None
    say(f"\n{'The same run was already in' if was_done else 'Saved in'} {saving.workdir}")
    if began_in_format_1(model.provenance):
        say("An earlier uqflax began it, so it keeps that one's splits, scaling and sets.")
        say("--overwrite fits it again with today's.")
    elif is_open and data.schema.is_table and not config.is_stack:
        say("It is an ensemble, which was the default. --overwrite fits a stack in its place.")
    say(f"The evidence is in {saving.workdir.rstrip('/')}/{PAGE}")
    return evaluation.verdict.status


def read_data(values: Values) -> Dataset:
    config, reading = _base_config(values), build(Reading, values)
    columns = build(Columns, values)
    wanted = Wanted.for_fit(columns, config.splits.groups, "network" in config.own_code())
    x, y = build(Source, values, ["data"]).open(reading, wanted)
    if not isinstance(x, Table):  # The arrays have been chosen, and what is left is beside y.
        beside = getattr(y, "columns", ())
        columns = columns.replace(
            features=(), drop=[name for name in columns.drop if match(name, beside)]
        )
    return config.read(x, y, columns=columns, reading=reading)


def read_test_data(values: Values, data: Dataset) -> Dataset | None:
    """The rows of any --test_data, read as `data` were."""
    if not (name := build(Common, values).test_data):
        return None
    x, y = build(Source, values | {"data": name}).open(data.schema.reading, data.schema)
    return Dataset.read_like(data.schema, x, y)


def read_named_sets(values: Values, schema: Schema, *configs: Config) -> list[NamedSet]:
    """Those of --shifted and --ood."""
    sets = build(Sets, values)
    return read_sets(schema, sets.shifted, sets.ood, build(Source, values), configs)


def config_for(values: Values, data: Dataset) -> Config:
    """The config that the values describe, with its network and likelihood chosen for the data."""
    config = _base_config(values).with_choices(data)
    options = {}
    for name, value in values.items():
        choice, dot, option_name = full_name(name).partition(".")
        if isinstance(value, Unparsed):
            chosen = getattr(config, choice)
            declared = chosen and option_types(chosen).get(option_name)
            value = parse_value(short_name(name), declared, str(value))
        if dot:
            options[name] = value
    config = override(config, data, options)
    parts = config.chosen_candidates(data).values() if config.is_stack else [config]
    for part, (choice, known) in itertools.product(parts, CHOICES.items()):
        try:
            Config().replace(**{choice: describe(getattr(part, choice), known)})
        except InputError:
            raise InputError(
                f"The {choice} could not be loaded again by name. Define it in a module of its "
                "own, not in the config file, and give it plain arguments."
            ) from None
    return config


def print_data(name: str, data: Dataset) -> None:
    """What was read, what was left out, and why."""
    schema, table, dialect, classes = data.schema, data.table, "", ""
    if table.delimiter:
        marks = f"delimiter {table.delimiter!r}, decimal mark {table.notation.decimal!r}"
        dialect = f" ({table.encoding}, {marks})"
    say(f"Read {len(data):,} rows from {name}{dialect}")
    if schema.classes:
        classes = f", with the classes {listing(list(map(str, schema.classes)))}"
    say(f"  Target    {listing(schema.targets, 6 if len(schema.targets) > 30 else 30)}{classes}")
    features = [
        f"{f.name!r} ({len(f.categories)} categories)" if f.categories else repr(f.name)
        for f in schema.features
    ]
    arrays = [f"{'/'.join(a.keys)} {a.dtype}{list(a.shape)}".strip() for a in schema.raw]
    inputs = few(arrays, 30) or schema.shape
    say(f"  Features  {few(features, 30)}" if features else f"  Inputs    {inputs}")
    if schema.errors:
        say(f"  Errors    {listing(schema.errors)}")
    if gaps := [feature.name for feature in schema.features if feature.has_missing]:
        say(f"  Gaps      in {listing(gaps)}: marked as missing; numbers take the training mean")
    for why in dict.fromkeys(schema.left_out.values()):
        say(f"  Left out  {listing([n for n, w in schema.left_out.items() if w == why])}: {why}")
    for note in data.notes:
        say(f"  Note      {note}")
    say(f"Running on {devices_in_words()}")


def _chooses_model(values: Values) -> bool:
    """Whether they set the method, network or likelihood, or an option of those or of training."""
    owners = {full_name(name).partition(".")[0] for name in values}
    return bool(owners & CHOICES.keys() or values_of(values, Training))


def _base_config(values: Values) -> Config:
    """All but the options of the method, network and likelihood, whose defaults need the data."""
    if {"method.effort", "method.candidates"} & set(map(full_name, values)):
        values = {"method": "stack"} | values
    return Config(
        **values_of(values, Config),
        training=build(Training, values),
        splits=build(Splits, values),
        scaling=build(Scaling, values),
    )


def _under_sweep_agent(values: Values) -> Values:
    """A W&B sweep agent names the project, and starts all its runs with the same --workdir."""
    # A bare `wandb agent ID` sets no project. W&B then finds the sweep's, and ignores this one.
    values = {"wandb_project": os.environ.get("WANDB_PROJECT") or "uncategorized"} | values
    if values.get("workdir") and (run := os.environ.get("WANDB_RUN_ID")):
        values["workdir"] = f"{values['workdir'].rstrip('/')}/{run}"
    return values
