"""A fitted model as one ONNX file, which is checked against `predict` before it is written."""

import collections
import dataclasses
import importlib.metadata
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from uqflax.data.devices import float64_on_cpu
from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.data.schema import Schema
from uqflax.diagnostics.verdict import Verdict
from uqflax.engine.hosts import is_first_host
from uqflax.errors import FitError, InputError, warn
from uqflax.files import StrPath, check_file, save_file
from uqflax.model.bounds import bounds_function
from uqflax.model.calibrate import Calibration
from uqflax.model.function import as_function
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import probe
from uqflax.to_onnx import translate

MOST_COVARYING = 32  # Of more targets, the covariance would take most of the time and memory.
BY_TARGETS = "covariance", "joint"
CHECKED_ROWS = 16
# What rounding may change: a share of a row's sd, a share of the means' range, and a probability.
OF_SD, OF_RANGE, OF_PROBABILITY = 1e-2, 1e-4, 1e-3

Arrays = dict[str, Any]


def export(
    predictor: Predictor,
    calibration: Calibration,
    verdict: Verdict,
    path: StrPath,
    overwrite: bool,
    coverage: float | None,
) -> None:
    """See `Model.export`."""
    check_path(path, overwrite)
    graph = _graph(predictor.gathered(), calibration, coverage)
    graph.producer_name, graph.producer_version = "uqflax", importlib.metadata.version("uqflax")
    described = _metadata(predictor.schema, calibration, verdict, coverage)
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in described.items()})
    content = graph.SerializeToString()
    _check(content, predictor, calibration, coverage)
    if predictor.schema.errors:
        warn(["The file predicts error-free values. Add a measurement's own sd in quadrature."])
    if is_first_host():
        save_file(path, content, overwrite)


def check_path(path: StrPath, overwrite: bool) -> None:
    """Refuse a file that cannot be written, before any work is done."""
    if not str(path).lower().endswith(".onnx"):
        raise InputError(f"Cannot write {path}. End its name in .onnx.")
    check_file(path, overwrite)


def _graph(
    predictor: Predictor, calibration: Calibration, coverage: float | None
) -> onnx.ModelProto:
    schema, batch = predictor.schema, predictor.recipe.architecture.batch_spec(1)
    spec = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batch)
    if not schema.is_raw:  # Standardising needs more digits than the network does.
        spec = jax.ShapeDtypeStruct(schema.shape or (len(schema.features),), np.float64)
    with float64_on_cpu():
        function = as_function(predictor, calibration.recalibration)
    bounds = None if coverage is None else bounds_function(calibration, coverage)

    def of_row(*arrays: jax.Array) -> Arrays:
        x = jax.tree.unflatten(jax.tree.structure(spec), arrays)
        p = function(x)
        results = {n: a for n, a in p._asdict().items() if n not in BY_TARGETS and a is not None}
        if 1 < len(schema.targets) <= MOST_COVARYING:
            results["covariance"] = p.covariance
        if bounds is not None:
            mean = results["mean"]
            for name, end in zip(("lower", "upper"), bounds(take_rows(x, None)), strict=True):
                results[name] = jnp.where(jnp.isnan(mean), mean, end.reshape(mean.shape))
        return collections.OrderedDict(results)  # JAX would sort a plain dict.

    return translate(of_row, _by_name(spec))


def _by_name(x: Inputs) -> Arrays:
    """The file's inputs: "x", or such as "x.mask" for the arrays of a dict."""
    arrays = jax.tree.leaves_with_path({"x": x})
    return {jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in arrays}


def _metadata(
    schema: Schema, calibration: Calibration, verdict: Verdict, coverage: float | None
) -> dict[str, Any]:
    temperature = np.full(len(schema.targets), calibration.recalibration.temperature)
    joint = calibration.recalibration.joint
    return {
        "features": [dataclasses.asdict(feature) for feature in schema.features],
        "targets": schema.targets,
        "classes": schema.classes,
        "errors": schema.errors,
        "temperature": temperature.tolist(),
        "correlation": joint and {"factor": joint.factor.tolist(), "own": joint.own.tolist()},
        "calibration_rows": calibration.rows,
        "coverage": coverage and float(coverage),
        "verdict": {"status": verdict.status, "sentence": verdict.sentence},
    }


def _check(
    content: bytes, predictor: Predictor, calibration: Calibration, coverage: float | None
) -> None:
    """Refuse a file whose outputs for some calibration rows are not those of `predict`."""
    x, given = _sample(predictor, calibration)
    found, p = _run(content, given), calibration.apply(predictor.predict(x))
    expected = {name: getattr(p, name) for name in found if name not in ("lower", "upper")}
    if coverage is not None:
        expected["lower"], expected["upper"] = calibration.conformal(x).interval(coverage)
    for name, values in expected.items():
        allowed = _allowance(name, p)
        if not np.isclose(found[name], values, 1e-4 * (name != "mean"), allowed, True).all():
            gap = np.abs(found[name] - values).max()
            raise FitError(
                f"Under onnxruntime, the file's {name} differs from that of predict by up to "
                f"{gap:.3g}, so it was not written. Call model.as_function() from JAX."
            )


def _sample(predictor: Predictor, calibration: Calibration) -> tuple[Inputs, Inputs]:
    """Some rows, as the predictor takes them and as the file does."""
    schema, x = predictor.schema, calibration.folds[0].x
    x = take_rows(x, slice(CHECKED_ROWS)) if num_rows(x) else probe(predictor, x)["x"]
    if schema.is_raw:
        return x, predictor.recipe.architecture.cast_inputs(x)
    if not schema.is_table:
        return x, np.asarray(x, float)
    codes = schema.codes(schema.read_table(schema.frame(x)))
    return schema.expand(codes), codes


def _run(content: bytes, x: Inputs) -> Arrays:
    # Otherwise onnxruntime reports to its makers, from the moment that it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as failures

    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except (failures.NotImplemented, failures.InvalidGraph) as error:
        raise InputError(f"onnxruntime lacks an operation that the model uses: {error}") from None
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, _by_name(x)), strict=True))


def _allowance(name: str, p: Any) -> Any:
    """How far rounding in a float32 network may move this output."""
    if hasattr(p, "probs"):
        return OF_PROBABILITY * (1 if name == "probs" else 10)
    allowed = np.nan_to_num(OF_SD * p.std + OF_RANGE * np.ptp(p.mean, axis=0), posinf=0)
    if name != "covariance":
        return allowed
    half = allowed[..., None] * (p.std + allowed)[..., None, :]
    return half + half.mT
