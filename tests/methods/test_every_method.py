"""Every method with every likelihood: fit, predict, save, load.

A fit takes about 5 s to compile, so by default the methods take the likelihoods in turn.
Set UQFLAX_TEST_ALL=1 to run every pair.
"""

import ast
import dataclasses
import importlib
import inspect
import os

import numpy as np
import pytest
from scipy.special import ndtri

import uqflax as uq
from tests import small
from uqflax.likelihoods import LIKELIHOODS
from uqflax.methods import METHODS

TINY = {"members": 3, "passes": 3, "chains": 3, "draws": 30, "warmup": 300, "thin": 5}


def tiny(kind):
    return kind(**{f.name: TINY[f.name] for f in dataclasses.fields(kind) if f.name in TINY})


VARIANTS = {name: tiny(kind) for name, kind in METHODS.items()}
VARIANTS["sghmc"] = uq.SGHMC(chains=3, draws=10, thin=50)
VARIANTS["sngp"] = uq.SNGP(draws=30, random_features=64)
VARIANTS["prior_function"] = uq.Ensemble(members=3, prior_function=1.0)
PAIRS = [
    (method, likelihood)
    for m, method in enumerate(VARIANTS)
    for n, likelihood in enumerate(LIKELIHOODS)
    if m % len(LIKELIHOODS) == n or os.getenv("UQFLAX_TEST_ALL")
]


@pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
@pytest.mark.parametrize(("method", "likelihood"), PAIRS)
def test_fit_predict_save_load_and_fit_again(method, likelihood, tmp_path, compilations):
    x, y = small.curve(small.ROWS + 100)
    if likelihood == "categorical":
        y = small.labels(y)
    elif likelihood == "full_covariance":
        y = np.column_stack([y, small.curve(len(y), seed=1)[0][:, 0] + y / 2])
    model = small.fit(x[100:], y[100:], method=VARIANTS[method], likelihood=likelihood)
    compilations.clear()
    small.fit(x[:-100], y[:-100], method=VARIANTS[method], likelihood=likelihood, seed=1)
    assert not compilations
    model.save(tmp_path)
    loaded = uq.load(tmp_path)
    assert (loaded.config, loaded.metrics) == (model.config, model.metrics)
    x, y = x[:32], y[:32]  # one chunk, as the fit's own test rows are
    p, q = model.predict(x), loaded.predict(x)
    assert (p.log_prob(y) == q.log_prob(y)).all()
    if likelihood == "categorical":
        assert -p.log_prob(y).mean() < np.log(3)
        assert p.mutual_information.min() > 0
        assert (model.prediction_set(x) == loaded.prediction_set(x)).all()
    else:
        assert p.mean.shape == y.shape
        assert (np.std(p.mean - y, axis=0) < 0.4 * y.std(axis=0)).all()
        assert 0.5 < ndtri(p.cdf(y)).std() < 2
        assert p.epistemic_std.min() > 0
        assert np.array_equal(model.interval(x), loaded.interval(x))


@pytest.mark.parametrize("kind", [uq.SGHMC, uq.SNGP])
def test_the_baselines_import_only_public_names(kind):
    """They import them from their own modules, since the package's list of names imports them."""
    public = {name: getattr(home, name) for home in (uq, uq.methods) for name in home.__all__}
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(kind)))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("uqflax") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("uqflax"):
            home = importlib.import_module(node.module)
            assert all(getattr(home, alias.name) is public[alias.name] for alias in node.names)
