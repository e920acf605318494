import numpy as np
import pytest

from uqflax.diagnostics import sobol
from uqflax.diagnostics.sobol import Marginal, evened_if_uniform, sobol_indices

pytestmark = pytest.mark.filterwarnings("error")
close = np.testing.assert_allclose
UNIFORM, ONE = Marginal((np.arange(4096) + 0.5) / 2048 - 1), np.ones(1)
ISHIGAMI = np.array([[0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]])


def ishigami(x):
    a, b, c = np.pi * x.T
    return (np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2)[:, None, None]


def linear(slopes):
    """From (draws, targets, inputs)."""
    return lambda x: np.einsum("ri,dti->rdt", x, np.array(slopes, float))


def test_ishigami():
    found = sobol_indices(ishigami, ONE, [UNIFORM] * 3, 16_384)
    close([found.first[0], found.total[0]], ISHIGAMI, atol=0.006)


@pytest.mark.parametrize("rows", [None, 150])
def test_errors_are_as_large_as_the_scatter_of_points_and_of_sampled_marginals(rows):
    z = []
    for seed in range(15):
        sample = np.random.default_rng(seed + 100).uniform(-1, 1, (3, rows or 1))
        marginals = [Marginal(values, is_sample=True) if rows else UNIFORM for values in sample]
        found = sobol_indices(ishigami, ONE, marginals, 2048, seed=seed)
        z.append((found.total[0] - ISHIGAMI[1]) / found.total_se[0])
    assert 0.6 < np.sqrt(np.mean(np.square(z))) < 1.4 and abs(np.mean(z)) < 0.5


def test_indices_are_those_of_the_weighted_mean_and_errors_those_of_the_draws():
    weights, own = np.array([0.75, 0.25]), np.array([1 / 2, 1 / 26])
    found = sobol_indices(linear([[[1, 1]], [[1, 5]]]), weights, [UNIFORM] * 2, 4096)
    close([found.first[0], found.total[0]], [[0.2, 0.8]] * 2, atol=0.005)
    close([found.first_se, found.total_se], np.sqrt(weights @ (own - 0.2) ** 2), atol=0.005)


def test_draws_that_agree_have_the_error_of_a_regression():
    rng, rows = np.random.default_rng(0), 400
    slopes = np.array([1, 2]) + rng.normal(size=(20_000, 2)) * np.sqrt(
        3 / rows
    )  # for noise of sd 1
    scatter = (slopes[:, 0] ** 2 / np.square(slopes).sum(axis=1)).std()
    found = sobol_indices(linear([[[1, 2]]]), ONE, [UNIFORM] * 2, 8192, shared=1 / rows)
    close(found.total_se, scatter, rtol=0.05)


def test_chunks_offsets_and_units_change_nothing_and_a_constant_has_no_indices(monkeypatch):
    plain = sobol_indices(ishigami, ONE, [UNIFORM] * 3, 256)
    monkeypatch.setattr(sobol, "CALL_VALUES", 20)
    shift, scale = np.array([1e8, 0, 0.1]), np.array([1, 1e34, 0])
    found = sobol_indices(lambda x: shift + scale * ishigami(x), ONE, [UNIFORM] * 3, 256)
    close(np.array(found)[:, :2], np.repeat(plain, 2, axis=1), atol=1e-6)
    assert np.isnan(np.array(found)[:, 2]).all()


def test_only_a_uniform_sample_of_numbers_is_evened():
    rng = np.random.default_rng(0)
    close(evened_if_uniform(rng.uniform(2, 5, 1500)), np.linspace(2, 5, 1500), atol=0.01)
    with_gap = np.append(rng.random(1500), np.nan)
    others = rng.normal(size=40), rng.beta(1, 1.3, 1500), rng.integers(99, size=1500) * 1.0
    for values in (*others, with_gap, np.full(9, 0.5)):
        assert evened_if_uniform(values) is values
