import numpy as np
import pytest
from scipy.signal import lfilter

from uqflax.diagnostics import check_gaussian, check_probs


def verdict_on(z, **more):
    mean = np.random.default_rng(1).normal(0, 3, len(z))
    return check_gaussian(mean + z, mean, 1.0, **more)


def autoregression(rows, memory):
    shocks = np.random.default_rng(0).normal(size=rows)
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], shocks)


def test_groups_count_once():
    z = np.random.default_rng(0).normal(size=400)
    assert verdict_on(z).status == "pass"
    verdict = verdict_on(z, units=np.arange(400) % 40)
    assert (verdict.status, verdict.rows) == ("too little data", 40)
    assert "takes 65 groups of rows, not 40" in verdict.sentence


def test_repeated_inputs_are_found_but_groups_only_slice():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=40).repeat(10)
    y = rng.normal(x)
    assert check_gaussian(y, x, 1.0, inputs={"x": x}).rows == 40
    assert verdict_on(y - x, groups={"site": np.arange(400) % 4}).rows == 400


@pytest.mark.parametrize("kind", ["mean", "size"])
def test_a_drift_fails_and_is_named(kind):
    z, time = np.random.default_rng(0).normal(size=1000), np.linspace(-1, 1, 1000)
    z = z + 0.6 * time if kind == "mean" else z * (1 + 0.4 * time)
    verdict = verdict_on(z / z.std())
    assert verdict.status == "fail"
    assert "drift" in verdict.sentence
    assert kind in verdict.sentence
    assert verdict_on(np.random.default_rng(0).permutation(z / z.std())).status == "pass"


def test_classes_that_drift_fail():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, 2000)
    y = rng.logistic(size=2000) < logits + np.linspace(-1.2, 1.2, 2000)
    assert "drift" in check_probs(y.astype(int), 1 / (1 + np.exp(-logits))).sentence


def test_a_trivial_drift_passes_however_many_rows_show_it():
    z = np.random.default_rng(0).normal(size=100_000) + np.linspace(-0.1, 0.1, 100_000)
    assert verdict_on(z).status == "pass"


def test_a_series_counts_by_its_correlation_time():
    # That of AR(1) is (1 + r) / (1 - r).
    verdict = verdict_on(autoregression(30_000, 0.8))
    assert verdict.status == "pass"
    assert verdict.rows == pytest.approx(30_000 / 9, rel=0.2)
    verdict = verdict_on(autoregression(600, 0.9))
    assert verdict.status == "too little data"
    assert "correlated along the order of the rows" in verdict.sentence


@pytest.mark.parametrize("key", ["y", "mean", "x", "error", "size"])
def test_sorted_rows_are_no_series(key):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 500)
    mean = np.sin(3 * x)
    y = rng.normal(mean)
    order = np.argsort(
        {"y": y, "mean": mean, "x": x, "error": y - mean, "size": abs(y - mean)}[key]
    )
    verdict = check_gaussian(y[order], mean[order], 1.0, inputs={"x": x[order]})
    assert (verdict.status, verdict.rows) == ("pass", 500)
