"""A model's parts as the plain values and arrays that a work directory holds, and back."""

import dataclasses
from typing import Any

import jax
import numpy as np

from uqflax.data.reading import Reading
from uqflax.data.scaling import Scaler
from uqflax.data.schema import Schema
from uqflax.data.splits import Rows
from uqflax.diagnostics.extrapolation import Territory
from uqflax.errors import InputError
from uqflax.likelihoods.floors import Floored
from uqflax.model.calibrating import Fold
from uqflax.model.config import Config
from uqflax.model.predictor import Predictor
from uqflax.model.preparation import recipe_for
from uqflax.model.workdir import Run
from uqflax.predictive.mixture import Units


def to_run(model: Any, page: str) -> Run:
    predictor, is_crossed = model.predictor, len(model.folds) > 1
    description = {
        "origin": model.origin,
        "config": model.config.to_json(),
        "reading": dataclasses.asdict(model.reading),
        "schema": model.schema.to_json(),
        "is_flat": predictor.is_flat,
        "weights": predictor.recipe.architecture.shapes,
        "report": model.report,
        "notes": model.notes,
    }
    folds = {
        str(k): fold._asdict() | {"predictor": _arrays_of(fold.predictor) if is_crossed else None}
        for k, fold in enumerate(model.folds)
    }
    arrays = {
        "predictor": _arrays_of(predictor),
        "temperature": predictor.temperature,
        "cdf_map": predictor.cdf_map,
        "folds": folds,
        "territory": model.territory._asdict(),
        "rows": model.rows._asdict(),
        "row_hashes": model.row_hashes,
        "unseen": model.unseen,
    }
    return Run(description, arrays, model.metrics, model.history, page)


def from_run(run: Run, source: str, **given: Any) -> dict[str, Any]:
    """The fields of a `Model`. `given` may replace the saved network and likelihood."""
    description, arrays = run.description, run.arrays
    config, schema = _config(description["config"], given), Schema.from_json(description["schema"])
    recipe = recipe_for(config, schema)
    recipe.architecture.check(description["weights"], source)
    if isinstance(recipe.likelihood, Floored):  # One given to `load` needs room for the saved ones.
        recipe = recipe.replace(
            likelihood=recipe.likelihood.replace(floors=(0.0,) * recipe.targets)
        )

    def predictor_from(saved: dict[str, Any]) -> Predictor:
        floats, structure = saved["likelihood"].tolist(), jax.tree.structure(recipe.likelihood)
        if len(floats) != len(jax.tree.leaves(recipe.likelihood)):
            raise InputError(f"{source} was fitted with another likelihood. Give that one.")
        own = recipe.replace(likelihood=jax.tree.unflatten(structure, floats))
        scaling = Scaler(**saved["x_scaler"]), Units(**saved["units"])
        return Predictor(schema, own, saved["draws"], *scaling, description["is_flat"], config.seed)

    def fold_from(saved: dict[str, Any]) -> Fold:
        own = predictor_from(saved["predictor"]) if "predictor" in saved else predictor
        return Fold(
            own, saved["x"], saved["y"], saved.get("errors"), saved["hashes"], saved["summary"]
        )

    predictor = predictor_from(arrays["predictor"])
    recalibration = {"temperature": arrays["temperature"], "cdf_map": arrays.get("cdf_map")}
    return {
        "config": config,
        "reading": Reading(**description["reading"]),
        "predictor": dataclasses.replace(predictor, **recalibration),
        "folds": tuple(fold_from(arrays["folds"][str(k)]) for k in range(len(arrays["folds"]))),
        "territory": Territory(**arrays["territory"]),
        "rows": Rows(**arrays["rows"]),
        "row_hashes": arrays["row_hashes"],
        "unseen": arrays.get("unseen"),
        "history": run.history,
        "report": description["report"],
        "notes": tuple(description["notes"]),
        "metrics": run.metrics,
        "origin": description["origin"],
        "page": run.page,
    }


def _arrays_of(predictor: Predictor) -> dict[str, Any]:
    return {
        "draws": predictor.arrays,
        "x_scaler": predictor.x_scaler._asdict(),
        "units": predictor.units._asdict(),
        "likelihood": np.array(jax.tree.leaves(predictor.recipe.likelihood), float),
    }


def _config(saved: dict[str, Any], given: dict[str, Any]) -> Config:
    chosen = {name: saved[name] if value is None else value for name, value in given.items()}
    for name, value in chosen.items():
        try:
            Config(**{name: value})
        except InputError as error:
            raise InputError(f"{error} Or pass {name}= to uqflax.load.") from None
    try:
        return Config.from_json(saved | chosen)
    except InputError:
        # Prediction needs no optimiser or schedule, so one that cannot be imported is let go.
        training = saved["training"] | {"optimizer": "adamw", "schedule": None}
        return Config.from_json(saved | chosen | {"training": training})
