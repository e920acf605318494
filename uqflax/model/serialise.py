"""A model's parts as the plain values and arrays of a saved `Run`, and back."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from uqflax.calibration import Recalibration
from uqflax.data.inputs import Inputs
from uqflax.data.reduction import Reduction
from uqflax.data.scaling import Scaler
from uqflax.data.schema import Schema
from uqflax.data.splits import Split
from uqflax.diagnostics.evaluation import Evaluation
from uqflax.diagnostics.extrapolation import Territory
from uqflax.engine.mesh import Hardware
from uqflax.engine.task import Recipe
from uqflax.engine.training import FUNCTIONS, Training
from uqflax.errors import InputError
from uqflax.factories import importing
from uqflax.methods import Draws
from uqflax.model.calibrate import Calibration, Fold
from uqflax.model.config import CHOICES, Config
from uqflax.model.evaluate import describe_fit
from uqflax.model.migration import migrated
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import Provenance, predicts_as_before, probe, scores_as_before
from uqflax.model.run_files import FROZEN, Run
from uqflax.model.stack import Stack
from uqflax.model.stacking import Stacked
from uqflax.predictive.joint import Joint
from uqflax.report import report_html
from uqflax.tables.reader import Reading

ROW_SETS = "train", "calibration", "test"


def to_run(
    predictor: Predictor, calibration: Calibration, evaluation: Evaluation, provenance: Provenance
) -> Run:
    schema, (recalibration, folds) = predictor.schema, calibration
    description = {
        "origin": provenance,
        "config": predictor.config.to_json(),
        "reading": dataclasses.asdict(schema.reading),
        "schema": schema.to_json(),
        "is_flat": schema.is_flat,
        "weights": _by_part(predictor, lambda part: part.recipe.architecture.shapes),
        "report": predictor.draws.report,
        "notes": predictor.notes,
        "calibration_note": recalibration.note,
        "noise_basis": recalibration.noise_basis,
        "ruled_out": predictor.ruled_out,
        "devices": predictor.devices,
    }

    def fold_arrays(fold: Fold) -> dict[str, Any]:
        own = _by_part(fold.predictor, _predictor_arrays, True) if len(folds) > 1 else None
        return fold._asdict() | {"predictor": own, "x": _numbered(fold.x)}

    arrays = {
        "predictor": _by_part(predictor, _predictor_arrays, True),
        "temperature": recalibration.temperature,
        "cdf_map": recalibration.cdf_map,
        "joint": recalibration.joint and recalibration.joint._asdict(),
        "noise_weight": recalibration.noise_weight,
        "folds": {str(k): fold_arrays(fold) for k, fold in enumerate(folds)},
        "territory": predictor.territory._asdict(),
        "rows": dict(zip(ROW_SETS, predictor.split, strict=True)),
        "row_hashes": predictor.row_hashes,
        "unseen": predictor.draws.unseen,
    }
    if frozen := _by_part(predictor, lambda part: part.recipe.architecture.frozen):
        arrays[FROZEN] = frozen
    if predictor.config.own_code():
        probed = probe(predictor, folds[0].x)
        arrays["probe"] = probed | {"x": _numbered(probed["x"])}
    return Run(description, arrays, evaluation.metrics, evaluation.history, report_html(evaluation))


def from_run(
    run: Run,
    source: str,
    given: dict[str, Any],
    training: Training | None = None,
    trust_code: bool = False,
    hardware: Hardware | None = None,
) -> tuple[Predictor, Calibration, Evaluation, Provenance]:
    """The parts of a `Model`. `source` names the run in messages.

    `given` may replace the saved method, network and likelihood, and `training` the functions of
    training. Code that predicts otherwise than it did is refused.
    """
    run = run._replace(description=migrated(run.description))
    config = _config(run.description["config"], given, trust_code, training)
    predictor, calibration = _restore(run, source, config, hardware or Hardware())
    if not _is_same_code(run, source, predictor, calibration, bool(given)):
        raise InputError(
            f"{source} holds a different run: with its weights, this "
            f"{' or '.join(given | config.own_code())} gives other predictions than it saved. "
            "Give the code that it was fitted with, or fit again with --overwrite."
        )
    fit = describe_fit(predictor, calibration)
    evaluation = Evaluation.from_metrics(run.metrics, saved_report=run.page, **fit)
    return predictor, calibration, evaluation, run.description["origin"]


def _by_part(predictor: Predictor, of_one: Callable, with_shares: bool = False) -> dict[str, Any]:
    """For a stack, that of each candidate that it kept, by its place among all of them."""
    if not isinstance(predictor, Stacked):
        return of_one(predictor)
    names = list(predictor.config.candidates)
    found = {str(names.index(name)): of_one(part) for name, part in predictor.candidates.items()}
    return found | ({"shares": np.array(predictor.shares)} if with_shares else {})


def _predictor_arrays(predictor: Predictor) -> dict[str, Any]:
    return {
        "draws": predictor.draws.arrays,
        "x_scaler": predictor.x_scaler and predictor.x_scaler._asdict(),
        "units": predictor.y_scaler._asdict(),
        "reduction": predictor.reduction and predictor.reduction._asdict(),
        "likelihood": np.array(jax.tree.leaves(predictor.recipe.likelihood), float),
        "logit_offsets": predictor.logit_offsets,
    }


def _numbered(x: Inputs) -> Any:
    """The arrays of a dict of inputs go by number, since its keys may not suit a checkpoint."""
    return {str(i): a for i, a in enumerate(jax.tree.leaves(x))} if isinstance(x, dict) else x


def _unnumbered(saved: Any, schema: Schema) -> Inputs:
    if not isinstance(saved, dict):
        return saved
    arrays = [saved[str(i)] for i in range(len(saved))]
    return jax.tree.unflatten(jax.tree.structure(schema.input_spec), arrays)


def _restore(
    run: Run, source: str, config: Config, hardware: Hardware
) -> tuple[Predictor, Calibration]:
    description, arrays = run.description, run.arrays
    reading, is_flat = Reading(**description["reading"]), description["is_flat"]
    schema = Schema.from_json(description["schema"], reading=reading, is_flat=is_flat)

    def recipe_for(config: Config, shapes: dict[str, Any], frozen: dict[str, Any]) -> Recipe:
        recipe = config.recipe(schema)
        recipe.architecture.check_shapes(shapes, source)
        recipe.architecture.check_frozen(frozen, source)
        return recipe.with_frozen(frozen)

    shapes, frozen = description["weights"], arrays.get(FROZEN, {})
    kept = {
        name: (key, own, recipe_for(own, shapes[key], frozen.get(key, {})))
        for place, (name, own) in enumerate(config.candidates.items())
        if (key := str(place)) in shapes
    }
    whole = None if kept else recipe_for(config, shapes, frozen)

    def predictor_from(saved: dict[str, Any], draws: Draws) -> Predictor:
        if whole:
            return part_from(config, whole, saved, draws)
        parts = {
            name: part_from(own, recipe, saved[key], Draws({}, {}))
            for name, (key, own, recipe) in kept.items()
        }
        return Stacked.of(parts, saved["shares"], config=config, draws=draws)

    def part_from(config: Config, recipe: Recipe, saved: dict[str, Any], draws: Draws) -> Predictor:
        likelihood = recipe.likelihood.restored(saved["likelihood"].tolist(), recipe.targets)
        if likelihood is None:
            raise InputError(f"{source} was fitted with another likelihood. Give that one.")
        return Predictor(
            config=config,
            schema=schema,
            recipe=recipe.replace(likelihood=likelihood),
            draws=dataclasses.replace(draws, arrays=saved["draws"]),
            x_scaler=Scaler(**saved["x_scaler"]) if "x_scaler" in saved else None,
            y_scaler=Scaler(**saved["units"]),
            reduction=Reduction(**saved["reduction"]) if "reduction" in saved else None,
            logit_offsets=saved.get("logit_offsets"),
            hardware=hardware,
            split=Split(**arrays["rows"]),
            row_hashes=arrays["row_hashes"],
            territory=Territory(**arrays["territory"]),
            notes=tuple(description["notes"]),
            ruled_out=tuple(description["ruled_out"]),
            devices=description.get("devices", ""),
        )

    def fold_from(saved: dict[str, Any]) -> Fold:
        own = saved.get("predictor")
        return Fold._make(map(saved.get, Fold._fields))._replace(
            predictor=predictor_from(own, Draws({}, {})) if own else predictor,
            x=_unnumbered(saved["x"], schema),
        )

    history = {name: column.to_numpy() for name, column in run.history.items()}
    records = {"unseen": arrays.get("unseen"), "report": description["report"]}
    predictor = predictor_from(arrays["predictor"], Draws({}, history, **records))
    folds = tuple(fold_from(arrays["folds"][str(k)]) for k in range(len(arrays["folds"])))
    recalibration = Recalibration(
        arrays["temperature"],
        arrays.get("cdf_map"),
        description["calibration_note"],
        Joint(**arrays["joint"]) if "joint" in arrays else None,
        arrays.get("noise_weight"),
        description.get("noise_basis"),
    )
    return predictor, Calibration(recalibration, folds)


def _is_same_code(
    run: Run, source: str, predictor: Predictor, calibration: Calibration, is_given: bool
) -> bool:
    if before := run.arrays.get("probe"):
        x = _unnumbered(before["x"], predictor.schema)
        return predicts_as_before(predictor, before | {"x": x})
    if is_given:  # If the saved choices are built in, they show what is right.
        with contextlib.suppress(InputError):
            config = _config(run.description["config"], {}, False)
            saved, _ = _restore(run, source, config, predictor.hardware)
            before = probe(saved, calibration.folds[0].x)
    if before:
        return predicts_as_before(predictor, before)
    return not predictor.config.own_code() or scores_as_before(calibration.folds[0])


def _config(
    saved: dict[str, Any], given: dict[str, Any], trust_code: bool, training: Training | None = None
) -> Config:
    if "candidates" in saved:
        return _stack_config(saved, given, trust_code, training)
    chosen = {name: getattr(Config(**{name: value}), name) for name, value in given.items()}
    with importing(trust_code):
        for name in (name for name in CHOICES if name not in given):
            try:
                Config(**{name: saved[name]})
            except InputError as error:
                raise InputError(f"{error} Or pass {name}= to uqflax.load.") from None
        own = {name: getattr(training, name) for name in FUNCTIONS} if training else {}
        restored = Training.from_json(saved["training"], trust_code).replace(**own)
        return Config.from_json(saved | chosen | {"training": restored})


def _stack_config(
    saved: dict[str, Any], given: dict[str, Any], trust_code: bool, training: Training | None
) -> Config:
    """A choice that is not built in is that of the given stack's candidate, or else as given."""
    shared = {name: value for name, value in saved.items() if name != "candidates"}
    stack = given.get("method")
    listed = (isinstance(stack, Stack) and stack.candidates) or {}

    def config_from(texts: dict[str, Any], own: Any, training: Training | None) -> Config:
        own = vars(own) if isinstance(own, Config) else own
        offered = {n: value for n, value in given.items() if not isinstance(value, Stack)}
        offered |= own if isinstance(own, Mapping) else {"method": own}
        needed = [n for n in CHOICES if n in offered and "." in (texts[n] or "").partition("(")[0]]
        return _config(texts, {name: offered[name] for name in needed}, trust_code, training)

    config = config_from(shared, {}, training)
    candidates = {
        name: config_from(shared | own, listed.get(name, {}), None)
        for name, own in saved["candidates"].items()
    }
    return config.replace(method=config.method.replace(candidates=candidates))
