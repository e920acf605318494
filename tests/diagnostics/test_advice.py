import numpy as np
import pytest

from uqflax.diagnostics import RegressionEvidence, check_probs
from uqflax.diagnostics.advice import advise


def patterns(y, mean, x):
    inputs = dict(zip("abc", x.T, strict=True))
    advice = advise(RegressionEvidence.from_gaussian(y, mean, np.std(y - mean), inputs=inputs))
    return [sentence for sentence in advice if "pattern" in sentence]


def test_an_unlearned_pattern_is_named_with_its_share():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 3))
    learned, missed = 2 * x[:, 0], np.sin(20 * x[:, 1])
    y = learned + missed + rng.normal(0, 0.3, 2000)
    (sentence,) = patterns(y, learned, x)
    assert "along 'b'" in sentence and "undertrained" in sentence
    share = float(sentence.split("about ")[1].split("%")[0])
    assert share == pytest.approx(100 * missed.var() / y.var(), abs=3)
    assert not patterns(learned + missed, learned + 0.9 * missed, x)  # clear, but too small


def test_noise_is_seldom_taken_for_a_pattern_even_if_wild_and_sorted():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        x = rng.uniform(-1, 1, (100, 3))
        x[:, 2] = x[:, 2] > 0
        noise = np.sort(rng.standard_t(2, 100)) * np.exp(2 * x[:, 0])
        alarms += bool(patterns(x[:, 0] + noise, x[:, 0], x))
    assert alarms <= 6


def test_classes_have_patterns_too():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 500)
    probs = (1 + 0.9 * np.sin(6 * x)) / 2
    y = (rng.random(500) < probs).astype(int)
    assert not check_probs(y, probs, inputs={"x": x}).advice
    assert "along 'x'" in " ".join(check_probs(y, np.full(500, 0.5), inputs={"x": x}).advice)
