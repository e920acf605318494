"""Write predictions with error bars: one row for each row of the data, after its own columns.

uqflax predict --workdir=out --data=new.csv --output=predictions.csv

For a model of tokens or pixels there is a row for each position, after its example and its indices.

  --workdir         The directory that fit wrote.
  --data            The rows to predict, in any form that fit reads.
  --output          A .csv, .tsv or .parquet file. Default: standard output.
  --overwrite       Replace the output file if it exists.
  --coverage        Of the conformal intervals or sets. Default: 0.9.
  --joint           Make the intervals hold for all the targets of a row at once.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.output import check_output, write_output
from uqflax.data.inputs import map_parts
from uqflax.data.sources import Source
from uqflax.engine.hosts import Hosts
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError, warn
from uqflax.model.model import Model, load
from uqflax.options import Options, option
from uqflax.predictive import ClassPredictive, RegressionPredictive
from uqflax.tables.names import listing
from uqflax.tables.notation import NUMBER
from uqflax.tables.reader import Reading
from uqflax.tables.table import Table


class Predicting(Options):
    passes: int | None = option(None, "For MC dropout. Default: as in the fit.", at_least=1)
    joint: bool = option(False, "Make the intervals hold for all the targets of a row at once.")


# Of every command that loads a model.
DEVICE_FLAGS = {"Devices": flags_of(Hardware, only="memory_gb model_axis")}
FLAGS = {
    "Prediction": [
        *flags_of(Common, only="workdir trust_code coverage output overwrite"),
        *flags_of(Source, Predicting),
    ],
    "Reading": flags_of(Reading),
    **DEVICE_FLAGS,
    "Hosts": flags_of(Hosts),
}


def main(values: Values) -> None:
    common, options = build(Common, values), build(Predicting, values)
    source = build(Source, values, ["data"])
    check_output(common)
    model = load_model(values)
    x, _ = open_rows(model, source.data, values)
    x = x if isinstance(x, Table) else model.schema.read_inputs(x)[0]  # checks all rows first
    predict = functools.partial(_predictions, model, coverage=common.coverage, **vars(options))
    frames = map_parts(predict, x, is_divided=not model.predictor.spans_hosts)
    write_output(common, _by_position(frames, model.schema.positions), x)


def _by_position(frames: Iterator[pd.DataFrame], shape: tuple[int, ...]) -> Iterator[pd.DataFrame]:
    """With columns that say whose each row is, counting from 0, if examples have positions."""
    done = 0
    for frame in frames:
        if shape:
            example, place = np.divmod(done + np.arange(len(frame)), math.prod(shape))
            indices = {f"position_{k}": i for k, i in enumerate(np.unravel_index(place, shape))}
            frame = pd.concat([pd.DataFrame({"example": example, **indices}), frame], axis=1)
        done += len(frame)
        yield frame


def _predictions(
    model: Model, x: Any, coverage: float, passes: int | None, joint: bool
) -> pd.DataFrame:
    """The columns of `x`, if it is a `Table`, and then the predictions."""
    given = input_columns(x) if isinstance(x, Table) else pd.DataFrame()
    errors = model.schema.errors_if_given(x) if isinstance(x, Table) else None
    if model.schema.errors and errors is None:
        message = (
            f"The data lack {listing(model.schema.errors)}, so these are predictions of the "
            "error-free value. Their intervals are too narrow for measurements."
        )
        warn([message])
    inputs, errors = model.schema.read_inputs(x, errors)
    warn(model.predictor.scale_notes(inputs))
    predictor = model.predictor if passes is None else model.predictor.with_passes(passes)
    uncalibrated, flags = predictor.predict_and_flag(inputs, errors)
    p = model.calibration.apply(uncalibrated)
    # The guarantee is for the draws that were calibrated, not for another number of passes.
    calibrated = None if passes else p
    conformal = model.calibration.conformal(inputs, errors, calibrated)
    if isinstance(p, ClassPredictive):
        sets = conformal.sets_with_warning(coverage).reshape(-1, len(p.classes))
        columns = _classification_columns(p.flat, sets, model)
    else:
        lower, upper = conformal.interval(coverage, joint=joint)
        columns = _regression_columns(p.flat, lower, upper, model)
    columns["extrapolating"] = flags.is_extrapolating.repeat(math.prod(p.positions))
    if taken := [name for name in columns if name in given]:
        raise InputError(f"The data already has a column {taken[0]!r}. Rename or remove it.")
    return pd.concat([given, pd.DataFrame(columns)], axis=1)


def _regression_columns(
    p: RegressionPredictive, lower: np.ndarray, upper: np.ndarray, model: Model
) -> dict[str, Any]:
    epistemic = p.epistemic_std if p.has_epistemic else np.full(p.mean.shape, "not assessable")
    parts = {
        "mean": p.mean,
        "median": p.median,
        "std": p.std,
        "epistemic_std": epistemic,
        "aleatoric_std": p.aleatoric_std,
        **({} if p.errors is None else {"measurement_std": p.measurement_std}),
        "lower": lower,
        "upper": upper,
    }
    return {
        f"{target}_{part}": values.reshape(len(p), -1)[:, t]
        for t, target in enumerate(model.schema.targets)
        for part, values in parts.items()
    }


def _classification_columns(p: ClassPredictive, sets: np.ndarray, model: Model) -> dict[str, Any]:
    (target,), labels = model.schema.targets, np.array(p.classes, str)
    return {
        f"{target}_predicted": p.predicted,
        **{f"{target}_p_{label}": probs for label, probs in zip(labels, p.probs.T, strict=True)},
        f"{target}_set": ["|".join(labels[row]) for row in sets],
    }


# The other commands that use a saved model read and write as this one does.


def load_model(values: Values) -> Model:
    common = build(Common, values, ["workdir"])
    if common.trust_code:
        sys.path.append("")  # finds that code in the working directory
    return load(common.workdir, trust_code=common.trust_code, hardware=build(Hardware, values))


def open_rows(model: Model, name: str, values: Values) -> tuple[Any, Any]:
    """`(x, y)` as `Source.open` gives them, from a file that is named as for --data."""
    # The fit's missing markers still hold. How this file is written is guessed afresh.
    missing = (*model.schema.reading.missing, *values.get("missing", ()))
    source = build(Source, values | {"data": name})
    return source.open(build(Reading, values | {"missing": missing}), model.schema)


def input_columns(table: Table) -> pd.DataFrame:
    """The cells as they came, except that decimal commas become points like ours."""
    frame = table.frame.copy()
    if table.notation.decimal == ",":
        for name in frame.select_dtypes(["string", "object"]):
            pointed = frame[name].str.replace(".", "").str.replace(",", ".")
            is_number = frame[name].str.contains(",") & pointed.str.strip().str.match(NUMBER)
            frame[name] = frame[name].mask(is_number, pointed)
    return frame
