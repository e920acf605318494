import numpy as np
import pytest

from uqflax.diagnostics import ClassEvidence, RegressionEvidence
from uqflax.diagnostics.evidence import autocorrelations, hat_values, z_scores
from uqflax.errors import InputError

Y = np.array([1.0, 2, 3])


def test_gaussian_scores_are_in_the_targets_units():
    evidence = RegressionEvidence.from_gaussian([0, 10], [0, 0], 10)
    np.testing.assert_allclose(evidence.pit, [[0.5], [0.8413]], atol=1e-4)
    np.testing.assert_allclose(evidence.joint_log_prob, [-3.2215, -3.7215], atol=1e-4)
    np.testing.assert_allclose(evidence.crps, [[2.3369], [6.0244]], atol=1e-4)
    assert (evidence.names, evidence.lines.tolist()) == (("y",), [1, 2])


@pytest.mark.parametrize(
    ("arrays", "more", "message"),
    [
        ((Y, Y[:, None], Y), {}, "shapes"),
        ((Y, Y, Y[:, None]), {}, "shapes"),
        (([], [], []), {}, "shape"),
        ((Y, [1, np.nan, 3], Y), {}, "mean is nan at index 1"),
        ((np.ma.masked_equal(Y, 3), Y, Y), {}, "y is nan at index 2"),
        ((Y, Y, Y - 1), {}, "std is 0.0 at index 0"),
        ((["a", "b", "c"], Y, Y), {}, "numbers"),
        ((Y, Y, Y), {"inputs": {"x": [1, 2]}}, "'x' has shape"),
        ((Y, Y, Y), {"names": ["a", "b"]}, "names"),
    ],
)
def test_bad_gaussian_arrays_are_refused(arrays, more, message):
    with pytest.raises(InputError, match=message):
        RegressionEvidence.from_gaussian(*arrays, **more)


def test_one_column_of_probabilities_is_for_the_second_class():
    evidence = ClassEvidence.from_probs(["no", "yes"], [0.25, 0], classes=["yes", "no"])
    assert evidence.y.tolist() == [1, 0]
    np.testing.assert_allclose(np.exp(evidence.joint_log_prob), [0.25, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0], [1]], [0.5, 0.5]), "shapes"),
        (([0, 1], [[0.5], [0.5]]), "shapes"),
        (([0, 1], [-2, 2]), "not logits"),
        (([0], [[0.5, 0.3]]), "sum of probs is 0.8"),
        (([1, 2], [0.5, 0.5]), "y is 2 at index 1"),
        ((["a"], [0.5], ["a", "a"]), "distinct"),
    ],
)
def test_bad_probabilities_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        ClassEvidence.from_probs(*arguments)


def test_z_is_finite_and_symmetric_at_the_ends():
    z = z_scores(np.float32([0, 0.5, 0.975, 1]))
    np.testing.assert_allclose(z, [-8.2095, 0, 1.96, 8.2095], atol=1e-4)


def test_autocorrelation_starts_at_lag_one():
    np.testing.assert_allclose(autocorrelations(np.array([1, -1, 1, -1]), 2), [-0.75, 0.5])
    assert autocorrelations(np.full(5, 0.1), 1) == 0


def test_leverage_ignores_units_and_redundant_columns():
    x = np.arange(5.0)
    inputs = {"x": 1e-12 * x, "twin": 2459000 + x, "constant": 0 * x, "empty": np.nan * x}
    np.testing.assert_allclose(hat_values(inputs), [0.6, 0.3, 0.2, 0.3, 0.6])
