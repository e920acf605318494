import numpy as np
import pytest

from uqflax.diagnostics import RegressionEvidence, check_gaussian, check_probs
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


def copies(advice):
    return [sentence for sentence in advice if "copies" in sentence]


@pytest.mark.parametrize(
    ("make", "is_copy"),
    [
        (lambda y, noise: y, True),
        (lambda y, noise: 7 - 1000 * y, True),
        (lambda y, noise: np.exp(3 * y), True),
        (lambda y, noise: y.round(1), True),
        (lambda y, noise: y + noise / 1000, True),
        (lambda y, noise: np.where(noise > 1, np.nan, y), True),
        (lambda y, noise: y + noise / 20, False),
        (lambda y, noise: y > 0, False),
        (lambda y, noise: 0 * y, False),
    ],
)
def test_an_input_that_copies_the_target_is_named(make, is_copy):
    y, noise, other = np.random.default_rng(0).normal(size=(3, 200))
    verdict = check_gaussian(y, y + noise, 1, inputs={"other": other, "leak": make(y, noise)})
    assert [("'leak'" in each, "'other'" in each) for each in copies(verdict.advice)] == [
        (True, False)
    ] * is_copy


def test_a_function_of_the_only_input_is_no_copy():
    x = np.linspace(0, 1, 100)
    assert not copies(check_gaussian(x**2, x**2, 1, inputs={"x": x}).advice)
    assert copies(check_gaussian(x, x, 1, inputs={"x": x}).advice)


def test_a_class_label_under_other_names_is_a_copy():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 300, p=[0.9, 0.05, 0.05])
    inputs = {"code": np.array([5, 9, 7])[y], "id": np.arange(300), "flat": np.zeros(300)}
    groups = {"name": np.array(["b", "a", "c"])[y], "site": rng.choice(["p", "q"], 300)}
    (sentence,) = copies(check_probs(y, np.eye(3)[y], inputs=inputs, groups=groups).advice)
    assert sentence.startswith("The input 'code', 'name' copies")


def test_the_shared_error_of_repeats_is_no_pattern():
    rng, units = np.random.default_rng(0), np.arange(1000) // 10
    x, offset = rng.normal(size=(2, 100))[:, units]
    evidence = RegressionEvidence.from_gaussian(x + offset, x, 1, inputs={"x": x}, units=units)
    assert not [sentence for sentence in advise(evidence) if "pattern" in sentence]
