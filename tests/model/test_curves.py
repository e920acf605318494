import json
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import uqflax as uq
from uqflax.data.reduction import PATTERNS, Reduction, components_for, principal_axes
from uqflax.model.calibrate import _widening
from uqflax.model.correlation import fit_copula, fit_curve
from uqflax.predictive import RegressionPredictive
from uqflax.predictive.joint import Joint
from uqflax.report.page import report_for
from uqflax.tables.names import in_order_of, with_patterns

POINTS = 40
T = np.linspace(0, 1, POINTS)
BANDS = np.eye(4)[np.arange(POINTS) // 10]


def simulate(x):
    """It starts from 0, whatever the inputs are."""
    return (1 + x[:, :1]) * np.sin((5 + 2 * x[:, 1:2]) * T) + x[:, 2:] * T**2


def runs(count, seed):
    x = np.random.default_rng(seed).random((count, 3))
    return x, simulate(x)


@pytest.fixture(scope="module")
def model():
    options = {"method": uq.Stack(effort="quick"), "training": uq.Training(steps=600)}
    return uq.fit(*runs(450, 0), noiseless=True, progress=False, **options)


def test_sums_and_whole_curves_are_covered(model):
    x, y = runs(500, 1)
    p = model.predict(x)
    assert np.mean(np.abs((y - p.mean) @ BANDS) < 1.645 * p.std_of_sum(BANDS)) > 0.85
    lower, upper = model.interval(x, joint=True)
    assert ((lower <= y) & (y <= upper)).all(axis=1).mean() > 0.87
    assert np.median(upper - lower) < 3 * np.median(np.subtract(*model.interval(x)[::-1]))
    assert {"sums", "differences"} <= {check.name for check in model.verdict.checks}
    assert 0.85 < model.metrics["sum_coverage"] < 0.95


def test_without_noise_all_the_error_is_epistemic(model):
    x, y = runs(500, 1)
    p = model.predict(x)
    assert not p.aleatoric_std.any()
    np.testing.assert_allclose(p.epistemic_std, p.std)
    assert 1 / 1.5 < np.linalg.norm(y - p.mean) / np.linalg.norm(p.epistemic_std) < 1.5
    assert np.abs(p.mean[:, 0]).max() < 1e-9


def test_a_model_far_surer_than_its_folds_is_widened(model):
    (x, y), predictor = runs(500, 1), model.predictor
    surer = SimpleNamespace(config=predictor.config, schema=predictor.schema)
    surer.predict = lambda x: predictor.predict(x).tempered(0.1)
    factor = _widening(surer, model.calibration.folds)
    assert np.mean(np.abs(y - model.predict(x).mean) < 0.1645 * factor * model.predict(x).std) > 0.7
    assert factor < 15


def test_the_joint_density_is_the_normal_of_the_covariance(model):
    (x, y), errors = runs(3, 2), np.full((3, POINTS), 1e-3)
    p = model.predict(x, errors=errors)
    np.testing.assert_allclose(np.diagonal(p.covariance, 0, 1, 2), p.std**2)
    expected = list(map(stats.multivariate_normal.logpdf, y, p.mean, p.covariance))
    np.testing.assert_allclose(p.joint_log_prob(y), expected, rtol=1e-6)
    np.testing.assert_allclose(p.std_of_sum(np.ones(POINTS)) ** 2, p.covariance.sum(axis=(1, 2)))
    sums = p.sample(jax.random.key(0), 2000) @ BANDS
    np.testing.assert_allclose(sums.std(axis=0), p.std_of_sum(BANDS), rtol=0.08)
    np.testing.assert_allclose(p.quantile(0.975), p.mean + 1.959964 * p.std, atol=1e-8)

    pure = model.as_function()(x)
    np.testing.assert_allclose(pure.log_prob(y, errors), expected, atol=0.05)
    np.testing.assert_allclose(pure.covariance, model.predict(x).covariance, rtol=0.01, atol=1e-8)


def test_a_covariance_that_would_not_fit_is_refused(model, monkeypatch):
    monkeypatch.setattr("uqflax.predictive.regression.memory_limit", lambda: 100_000)
    with pytest.raises(uq.InputError, match="covariance of 40 targets in 10 rows"):
        _ = model.predict(runs(10, 1)[0]).covariance


def test_it_is_saved_exported_and_reported_briefly(model, tmp_path, capsys):
    import onnx

    from uqflax.cli.printing import print_fit

    model.save(tmp_path / "run")
    (x, y), loaded = runs(5, 3), uq.load(tmp_path / "run")
    np.testing.assert_allclose(
        loaded.predict(x).joint_log_prob(y), model.predict(x).joint_log_prob(y)
    )
    assert loaded.evaluation.facts == model.evaluation.facts
    sections = report_for(model.evaluation).sections
    assert 12 <= sum(len(row.pictures) for section in sections for row in section.rows) <= 24
    print_fit(loaded.evaluation)
    assert capsys.readouterr().out.count("\n") < 45

    loaded.export(tmp_path / "curves.onnx")
    saved = {each.key: each.value for each in onnx.load(tmp_path / "curves.onnx").metadata_props}
    joint = Joint(**{name: np.array(a) for name, a in json.loads(saved["correlation"]).items()})
    p = model.predict(x)
    np.testing.assert_allclose(joint.covariance(p.std), p.covariance, rtol=1e-4, atol=1e-10)


def test_inputs_are_inferred_from_precise_curves(model):
    x, y = runs(40, 4)
    observed = np.random.default_rng(0).normal(y, 1e-4)
    observed[1, 10:20], observed[2] = np.nan, observed[2] + 0.05 * np.cos(40 * T)
    with pytest.warns(uq.UqflaxWarning, match="explains observation 3,"):
        found = uq.studies.infer(model, observed, 1e-4, draws=400, check_rows=0)
    lower, upper = np.quantile(found.samples, [0.05, 0.95], axis=1)
    assert np.delete((lower < x) & (x < upper), 2, axis=0).mean() > 0.8
    assert np.median(upper - lower) < 0.05


def test_an_ensemble_of_many_targets_has_a_joint_covariance_too():
    model = uq.fit(*runs(600, 0), training=uq.Training(steps=200), progress=False)
    x, y = runs(300, 1)
    p = model.predict(x)
    assert 0.83 < np.mean(np.abs((y - p.mean) @ BANDS) < 1.645 * p.std_of_sum(BANDS)) < 0.97
    with pytest.raises(uq.InputError, match="cannot be mixed"):
        uq.Predictive.mix([p, p])


def given(shape):
    return RegressionPredictive.from_normals(np.zeros((1, *shape)), np.ones((1, *shape)))


@pytest.mark.parametrize(("rows", "noise"), [(1000, 1.0), (1000, 0.01), (100, 1.0)])
def test_the_covariance_holds_for_new_errors_in_every_direction(rows, noise):
    """With more targets than rows, a sample covariance is 0 in most directions."""
    rng, targets = np.random.default_rng(0), 150
    modes = np.cos(np.outer(np.arange(6), np.linspace(0, 3, targets))) * 0.5 ** np.c_[:6]
    errors = rng.normal(size=(rows + 2000, 6)) @ modes + rng.normal(
        0, noise, (rows + 2000, targets)
    )
    found = fit_curve([given((rows, targets))], [errors[:rows]])
    covariance = np.asarray(found.joint.covariance(found.temperature), float)
    new = errors[rows:]
    assert np.mean(np.vecdot(new, np.linalg.solve(covariance, new.T).T)) / targets < 1.15
    assert 0.8 < new.sum(axis=1).std() / covariance.sum() ** 0.5 < 1.2


@pytest.mark.parametrize("correlation", [0.0, 0.8, -0.5])
def test_a_few_targets_get_their_correlation(correlation):
    matrix = np.array([[1, correlation], [correlation, 1]])
    y = np.random.default_rng(0).multivariate_normal([0, 0], matrix, 2000)
    joint = fit_copula([given(y.shape)], [y])
    found = np.eye(2) if joint is None else joint.covariance(np.ones(2))
    np.testing.assert_allclose(found, matrix, atol=0.04)


def test_a_reduction_keeps_the_curve_and_the_size_of_its_noise():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 200))
    exact /= exact.std()
    assert components_for(exact) == 3
    sizes = np.linalg.svd(exact, compute_uv=False)[:3] / 600**0.5
    np.testing.assert_allclose(principal_axes(exact, 3)[0], sizes)

    sds = rng.uniform(0.01, 0.03, (600, 1))
    noisy = rng.normal(exact, sds)
    reduction = Reduction.fit(noisy, 3)
    of_curve, of_noise = np.hsplit(reduction.coefficients(noisy), [-PATTERNS])
    assert np.abs(of_curve @ reduction.loadings - exact).max() < 0.05
    found = (reduction.rest * (1 + of_noise @ reduction.patterns)).mean(axis=1)
    assert np.median(np.abs(found / sds[:, 0] - 1)) < 0.1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["D*"], ["D2", "D10", "D*x"]),
        (["d*"], ["depth"]),
        (["DE*"], ["depth"]),
        (["D*x", "a"], ["D*x", "a_0", "a_1"]),
    ],
)
def test_patterns_name_many_columns(names, expected):
    assert list(with_patterns(names, ["D2", "depth", "D10", "D*x", "a_0", "a_1"])) == expected


def test_errors_that_a_pattern_finds_pair_with_their_targets():
    assert in_order_of(["u", "g"], ["g_err", "u_err"]) == ("u_err", "g_err")
    assert in_order_of(["D2", "D10"], ["E10", "E2"]) == ("E2", "E10")
    assert in_order_of(["u", "g"], ["second", "first"]) == ("second", "first")


@pytest.fixture(scope="module")
def decay():
    x = np.random.default_rng(0).random((440, 2))
    y = (1 + x[:, :1]) * np.exp(-np.linspace(0, 1, 200) * (3 + 8 * x[:, 1:]))
    options = {
        "scaling": uq.Scaling(log_targets="y*", reduce=2),
        "training": uq.Training(steps=600),
    }
    model = uq.fit(x[40:], y[40:], splits=uq.Splits(folds=0), progress=False, **options)
    return model, x[:40], y[:40]


@pytest.mark.parametrize(("errors", "relative"), [(0.02, 0), (0, 0.1)])
def test_noise_does_not_bias_inputs_inferred_through_logarithms(decay, errors, relative):
    """The curve sinks below an absolute error, and low values must not weigh more."""
    model, x, y = decay
    observed = np.random.default_rng(1).normal(y, errors + relative * y)
    options = {"relative_error": relative, "draws": 400, "check_rows": 0}
    samples = uq.studies.infer(model, observed, errors, **options).samples
    z = (samples.mean(axis=1) - x) / samples.std(axis=1)
    assert np.abs(z.mean(axis=0)).max() < 0.5
    assert 0.7 < z.std() < 1.3


def test_a_pattern_leaves_out_the_columns_that_have_another_role():
    values = np.random.default_rng(0).random((30, 6))
    frame = pd.DataFrame(values, columns=["D", "D1", "D1_err", "D2", "D2_err", "x"])
    columns = uq.Columns(target="D*", errors="D*_err", features=["D", "x"])
    schema = uq.model.config.Config().read(frame, columns=columns).schema
    assert (schema.targets, schema.errors) == (("D1", "D2"), ("D1_err", "D2_err"))
    with pytest.raises(uq.InputError, match="No column matches 'E\\*'"):
        uq.fit(frame, "E*")
