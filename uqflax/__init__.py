"""Error bars for neural networks, and checks on whether they can be believed."""

import importlib
from typing import Any

# Names load on first use, so that `uqflax --help` and the array diagnostics need no JAX.
_NAMES = {
    "data.reading": "Reading",
    "data.roles": "Columns",
    "data.sources": "example_path",
    "data.splits": "Splits",
    "engine.compile_cache": "use_compile_cache",
    "engine.devices": "join_hosts use_all_cores",
    "engine.layout": "Hardware",
    "engine.listeners": "Listener",
    "engine.training": "Training",
    "errors": "FitError InputError NotAssessableError Stopped UqflaxWarning",
    "likelihoods": "Categorical FullCovariance Gaussian GaussianMixture Likelihood StudentT",
    "methods": "MCMC SWAG Bootstrap Dropout Ensemble Laplace Method Variational",
    "model": "Model Scaling fit load",
    "networks": "CNN MLP ResNet",
    "predictive": "ClassPredictive Predictive RegressionPredictive",
    "reporting.wandb_log": "WandB",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = ("calibration", "conformal", "diagnostics", "plots", "scores", "studies")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"uqflax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"uqflax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'uqflax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
