"""A Poisson likelihood from outside the package, from the fit to the saved run."""

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from tests.likelihoods.outside import Gamma, Poisson, SoftPoisson
from uqflax.cli.main import main

slow = pytest.mark.slow
LEVELS = np.array([0.3, 5000.0])  # of two targets: mostly zeros, and thousands


def counts(rows, seed, levels=LEVELS, dispersion=0.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    rates = np.exp(x[:, :1] + 0.5 * x[:, 1:] ** 2) * levels
    return x, rng.poisson(rates * np.exp(dispersion * rng.normal(size=rates.shape))), rates


def fit(likelihood, levels=LEVELS, **changes):
    training = uq.Training(steps=1500, batch_size=64, learning_rate=0.02)
    x, y, _ = counts(1500, 0, levels)
    return small.fit(x, y, **{"likelihood": likelihood, "training": training} | changes)


@pytest.fixture(
    scope="module", params=[Poisson(), pytest.param(SoftPoisson(), marks=slow)], ids=str
)
def model(request):
    return fit(request.param)


def test_it_recovers_the_rates_and_passes(model):
    x, _, rates = counts(150, 1)
    errors = np.sqrt(np.mean((model.predict(x).mean / rates - 1) ** 2, axis=0))
    assert (errors < [0.25, 0.01]).all()
    assert model.verdict.status == "pass"
    assert model.temperature.tolist() == [1, 1]


def test_overdispersed_counts_fail(model):
    x, y, _ = counts(150, 1, dispersion=0.05)
    assert model.tested(x, y).verdict.status == "fail"


def test_intervals_are_whole_and_cover(model):
    x, y, _ = counts(3000, 1)
    lower, upper = model.interval(x)
    assert ((lower >= 0) & (lower % 1 == 0) & (upper % 1 == 0)).all()
    # 300 calibration rows leave the coverage uncertain by 0.017.
    assert ((lower <= y) & (y <= upper)).mean(axis=0) == pytest.approx(0.9, abs=0.045)


@pytest.mark.parametrize("bad", [-1, 2.5])
def test_a_target_that_is_no_count_is_named(bad):
    x, y, _ = counts(200, 0)
    y = y.astype(float)
    y[6, 1] = bad
    with pytest.raises(uq.InputError, match=rf"'y1' is {bad} in row 7.*whole numbers of 0 or more"):
        small.fit(x, y, likelihood=Poisson())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recalibration": "cdf"}, "CDF map"),
        ({"errors": np.ones(200)}, "Known errors"),
        ({"scaling": uq.Scaling(log_targets="y")}, "Drop log_targets"),
    ],
)
def test_what_does_not_apply_is_refused_before_training(options, message, monkeypatch):
    monkeypatch.setattr("uqflax.model.train.fit_tasks", None)
    x, y, _ = counts(200, 0)
    with pytest.raises(uq.InputError, match=message):
        small.fit(x, y[:, 1], likelihood=Poisson(), **options)


@slow
def test_a_saved_run_its_table_and_its_function_agree(model, tmp_path):
    x, run = counts(150, 1)[0], tmp_path / "run"
    p = model.predict(x)
    model.save(run)
    for given in ({"likelihood": type(model.config.likelihood)()}, {"trust_code": True}):
        assert (uq.load(run, **given).predict(x).mean == p.mean).all()
    assert np.array(model.as_function()(x).std) == pytest.approx(p.std, rel=1e-4)

    pd.DataFrame(x, columns=["x0", "x1"]).to_csv(tmp_path / "new.csv", index=False)
    flags = [f"--workdir={run}", f"--data={tmp_path}/new.csv", f"--output={tmp_path}/out.csv"]
    main(["predict", *flags, "--trust_code"])
    table = pd.read_csv(tmp_path / "out.csv")
    assert table[["y0_mean", "y1_mean"]].to_numpy() == pytest.approx(p.mean, rel=1e-5)
    assert (table[["y0_lower", "y1_lower"]] == model.interval(x)[0]).all(axis=None)


@slow
@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize(
    "method",
    [
        uq.Bootstrap(members=3),
        uq.Dropout(),
        uq.SWAG(),
        uq.Variational(),
        uq.Laplace(draws=100),
        uq.MCMC(chains=2, draws=50, warmup=100),
    ],
    ids=lambda method: type(method).__name__,
)
def test_every_method_recovers_the_rates(method):
    x, _, rates = counts(150, 1)
    mean = fit(Poisson(), method=method).predict(x).mean
    assert (np.sqrt(np.mean((mean / rates - 1) ** 2, axis=0)) < [0.35, 0.1]).all()


@slow
def test_a_positive_target_of_any_size_keeps_its_support():
    rng, (x, _, means) = np.random.default_rng(0), counts(1500, 0, np.array([1e-9]))
    model = small.fit(x, rng.gamma(2, means / 2), likelihood=Gamma())
    assert model.predict(x).mean / means == pytest.approx(1, abs=0.35)
    assert model.verdict.status == "pass"
    assert model.interval(x, 0.99)[0].min() >= 0
