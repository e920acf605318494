"""The table that `uqflax predict` writes."""

import io
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uqflax.data.cells import NUMBER
from uqflax.data.formulas import escaped
from uqflax.data.names import listing
from uqflax.data.table import Table
from uqflax.errors import InputError, UqflaxWarning
from uqflax.files import check_file, save_file
from uqflax.model import Model
from uqflax.model.calibrating import Conformal
from uqflax.predictive import ClassPredictive, RegressionPredictive

SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}


def table_of(model: Model, x: Any, coverage: float, passes: int | None = None) -> pd.DataFrame:
    """The columns of `x`, if it is a `Table`, and then the predictions."""
    own = own_columns(x) if isinstance(x, Table) else pd.DataFrame()
    errors = model.schema.errors_if_given(x) if isinstance(x, Table) else None
    if model.schema.errors and errors is None:
        message = (
            f"The data lack {listing(model.schema.errors)}, so these are predictions of the "
            "error-free value. Their intervals are too narrow for measurements."
        )
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    p = model.predict(x, errors=errors, passes=passes)
    # The guarantee is for the draws that were calibrated, not for another number of passes.
    calibrated = None if passes else p
    conformal = Conformal.of(model.folds, model.inputs(x), errors, calibrated, model.config.sets)
    columns_of = _class_columns if isinstance(p, ClassPredictive) else _number_columns
    columns = columns_of(conformal, p, coverage) | {"extrapolating": model.extrapolating(x)}
    if taken := [name for name in columns if name in own]:
        raise InputError(f"The data already has a column {taken[0]!r}. Rename or remove it.")
    return pd.concat([own, pd.DataFrame(columns)], axis=1)


def check_destination(output: str, overwrite: bool, source: str = "") -> None:
    if output and Path(output).suffix.lower() not in (*SEPARATORS, ".parquet"):
        raise InputError(f"Cannot write {output}. End its name in .csv, .tsv or .parquet.")
    if output:
        check_file(output, overwrite, source)


def write(frame: pd.DataFrame, output: str, overwrite: bool) -> None:
    """Write the whole file or nothing. With no name, write CSV to standard output."""
    if not output:
        escaped(frame).to_csv(sys.stdout, index=False)
    elif separator := SEPARATORS.get(Path(output).suffix.lower()):
        escaped(frame).to_csv(content := io.BytesIO(), sep=separator, index=False)
        save_file(output, content.getvalue(), overwrite)
    else:
        save_file(output, frame.to_parquet(index=False), overwrite)


def _number_columns(
    conformal: Conformal, p: RegressionPredictive, coverage: float
) -> dict[str, Any]:
    lower, upper = conformal.interval(coverage)
    logged = p.units.logged  # The mean of such a target can lie far above all its likely values.
    parts = {
        "mean": p.mean,
        **({} if logged is None else {"median": p.quantile(0.5)}),
        "std": p.std,
        "epistemic_std": p.epistemic_std
        if p.draws > 1
        else np.full(p.mean.shape, "not assessable"),
        "aleatoric_std": p.aleatoric_std,
        **({} if p.errors is None else {"measurement_std": p.measurement_std}),
        "lower": lower,
        "upper": upper,
    }
    return {
        f"{target}_{part}": values.reshape(len(p), -1)[:, t]
        for t, target in enumerate(conformal.schema.targets)
        for part, values in parts.items()
        if part != "median" or logged[t]
    }


def _class_columns(conformal: Conformal, p: ClassPredictive, coverage: float) -> dict[str, Any]:
    (target,), labels = conformal.schema.targets, np.array(p.classes, str)
    return {
        f"{target}_predicted": p.predicted,
        **{f"{target}_p_{label}": probs for label, probs in zip(labels, p.probs.T, strict=True)},
        f"{target}_set": ["|".join(labels[row]) for row in conformal.sets_with_warning(coverage)],
    }


def own_columns(table: Table) -> pd.DataFrame:
    """The cells as they came, except that decimal commas become points like ours."""
    frame = table.frame.copy()
    if table.notation.decimal == ",":
        for name in frame.select_dtypes(["string", "object"]):
            pointed = frame[name].str.replace(".", "").str.replace(",", ".")
            is_number = frame[name].str.contains(",") & pointed.str.strip().str.match(NUMBER)
            frame[name] = frame[name].mask(is_number, pointed)
    return frame
