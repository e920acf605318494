"""A model's parts as the plain values and arrays that a work directory holds, and back."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from uqflax.data.reading import Reading
from uqflax.data.scaling import Scaler
from uqflax.data.schema import Schema
from uqflax.data.splits import Rows
from uqflax.diagnostics.extrapolation import Territory
from uqflax.engine.training import OPTAX, Training
from uqflax.errors import InputError
from uqflax.factories import Deferred, Factory, importing
from uqflax.likelihoods.floors import Floored
from uqflax.model import probes
from uqflax.model.calibrating import Fold
from uqflax.model.config import CHOICES, Config
from uqflax.model.migration import migrated
from uqflax.model.predictor import Predictor
from uqflax.model.preparation import recipe_for
from uqflax.model.workdir import Run
from uqflax.predictive.mixture import Units


def to_run(model: Any, page: str) -> Run:
    predictor, is_crossed = model.predictor, len(model.folds) > 1
    has_own_code = bool(own_choices(model.config))
    description = {
        "origin": model.origin,
        "config": model.config.to_json(),
        "reading": dataclasses.asdict(model.reading),
        "schema": model.schema.to_json(),
        "is_flat": predictor.is_flat,
        "weights": predictor.recipe.architecture.shapes,
        "report": model.report,
        "notes": model.notes,
        "ruled_out": model.ruled_out,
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
        "probe": probes.predictions(predictor, model.folds[0].x) if has_own_code else None,
    }
    return Run(description, arrays, model.metrics, model.history, page)


def own_choices(config: Config) -> dict[str, Any]:
    """Those of the method, the network and the likelihood that are the user's own code."""
    chosen = {name: getattr(config, name) for name in CHOICES}
    return {name: each for name, each in chosen.items() if type(each) not in CHOICES[name].values()}


def from_run(
    run: Run, source: str, trust_code: bool, training: Training | None = None, **given: Any
) -> dict[str, Any]:
    """The fields of a `Model`. `given` may replace the saved method, network and likelihood, and
    `training` the saved optimiser and schedule."""
    run = run._replace(description=migrated(run.description))
    given = {name: value for name, value in given.items() if value is not None}
    fields = _fields(run, source, _config(run.description["config"], given, trust_code, training))
    probe = run.arrays.get("probe")
    if probe is None and given:  # If the saved choices are built in, they show what is right.
        with contextlib.suppress(InputError):
            saved = _fields(run, source, _config(run.description["config"], {}, False))
            probe = probes.predictions(saved["predictor"], saved["folds"][0].x)
    if probe is not None:
        is_same = probes.predicts_as_before(fields["predictor"], probe)
    else:
        is_same = not own_choices(fields["config"]) or probes.scores_as_before(fields["folds"][0])
    if not is_same:
        raise InputError(
            f"{source} holds a different run: with its weights, this "
            f"{' or '.join(given | own_choices(fields['config']))} gives other predictions than "
            "it saved. Give the code that it was fitted with, or fit again with --overwrite."
        )
    return fields


def _fields(run: Run, source: str, config: Config) -> dict[str, Any]:
    description, arrays = run.description, run.arrays
    schema = Schema.from_json(description["schema"])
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
        parts = schema, own, saved["draws"], *scaling, description["is_flat"], config.seed
        return Predictor(*parts, logit_offsets=saved.get("logit_offsets"))

    def fold_from(saved: dict[str, Any]) -> Fold:
        own = predictor_from(saved["predictor"]) if "predictor" in saved else predictor
        return Fold._make(map(saved.get, Fold._fields))._replace(predictor=own)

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
        "ruled_out": tuple(description["ruled_out"]),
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
        "logit_offsets": predictor.logit_offsets,
    }


def _config(
    saved: dict[str, Any], given: dict[str, Any], trust_code: bool, own: Training | None = None
) -> Config:
    chosen = {name: getattr(Config(**{name: value}), name) for name, value in given.items()}
    with importing(trust_code):
        for name in (name for name in CHOICES if name not in given):
            try:
                Config(**{name: saved[name]})
            except InputError as error:
                raise InputError(f"{error} Or pass {name}= to uqflax.load.") from None
        training = saved["training"]
        factories = {
            name: getattr(own, name) if own else _for_training(training, name, trust_code)
            for name in ("optimizer", "schedule")
        }
        return Config.from_json(saved | chosen | {"training": training | factories})


def _for_training(saved: dict[str, Any], name: str, trust_code: bool) -> Factory | None:
    """Prediction needs no optimiser or schedule, so loading never imports one."""
    if saved[name] is None:
        return None
    with contextlib.suppress(InputError), importing(False):
        return Factory.of(saved[name], OPTAX)
    decays = saved["weight_decay"] is not None
    signature: Any = (lambda rate=0, weight_decay=0: None) if decays else (lambda rate=0: None)
    return Deferred(signature, saved=saved[name], known=OPTAX, is_trusted=trust_code)
