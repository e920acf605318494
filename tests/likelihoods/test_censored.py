"""Declared supports, against SciPy's distributions of the latent values, sums and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import uqflax as uq
from uqflax.likelihoods import Gaussian, GaussianMixture, StudentT
from uqflax.likelihoods.censored import Censored
from uqflax.predictive import from_outputs

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
DRAWS, ROWS, TEMPERATURE = 2, 5, 1.3
# By name: the declaration, whether logs are asked for, and training values.
TARGETS = {
    "half": ("0:", False, np.maximum(RNG.normal(0.5, 1, 400), 0) * 7e-9),
    "share": ("0.1:0.7", False, RNG.normal(0.4, 0.3, 400).clip(0.1, 0.7)),
    "capped": (":100", False, np.minimum(RNG.normal(90, 10, 400), 100)),
    "decades": ("0:", True, RNG.lognormal(0, 2, 400) * (RNG.random(400) < 0.7)),
    "counts": ("counts", False, RNG.negative_binomial(2, 0.4, 400)),
    "thousands": ("counts", False, RNG.poisson(RNG.gamma(30, 30, 400))),
    "stars": ("1:5:whole", False, RNG.integers(1, 6, 400)),
    "log": ("none", True, RNG.lognormal(3, 1, 400)),
    "plain": ("none", False, RNG.normal(1e6, 1, 400)),
}
LINEAR = ["half", "share", "capped", "counts", "stars", "plain"]
CASES = [
    pytest.param((Gaussian(), ["decades", "counts", "share"]), id="gaussian"),
    pytest.param((GaussianMixture(components=2), list(TARGETS)), id="mixture", marks=slow),
    pytest.param((StudentT(), LINEAR), id="student_t", marks=slow),
    pytest.param((Gaussian(noise="constant"), ["half"]), id="one target", marks=slow),
]


def prepared(base, names):
    texts, logs, columns = zip(*(TARGETS[name] for name in names), strict=True)
    y = np.column_stack(columns).astype(float)
    likelihood = Censored.around(base, list(map(uq.Support.declared, texts)), logs)
    scaler = likelihood.target_scaler(y, None, True)
    return likelihood.for_training(scaler.apply(y), scaler), scaler, y


class Exact:
    """One row and target: a mixture of SciPy's distributions, taken through the link in NumPy."""

    def __init__(self, likelihood, scaler, outputs, row, t):
        p = jax.device_get(likelihood.base.parameters(jnp.asarray(outputs), len(scaler.shift)))
        if isinstance(likelihood.base, StudentT):
            self.weights, family = np.full(DRAWS, 1 / DRAWS), stats.t(p.degrees[:, row, t]).dist
            mean, scale, shape = p.mean[:, row, t], p.scale[:, row, t], [p.degrees[:, row, t]]
        else:
            self.weights, family, shape = (
                np.exp(p.log_weight[:, row]).ravel() / DRAWS,
                stats.norm,
                [],
            )
            mean, scale = p.mean[:, row, :, t].ravel(), p.scale[:, row, :, t].ravel()
        centre = self.weights @ mean
        self.latent = family(*shape, centre + TEMPERATURE * (mean - centre), TEMPERATURE * scale)
        self.link = type(likelihood.link)(*(values[t] for values in likelihood.link))
        self.shift, self.scale = scaler.shift[t], scaler.scale[t]
        self.support, self.is_logged = likelihood.supports[t], likelihood.logged[t]

    def to_latent(self, y):
        w = (np.asarray(y, float)[..., None] - self.shift) / self.scale
        with np.errstate(divide="ignore"):
            v = np.log(np.maximum(w + self.link.offset, 0)) if self.is_logged else w
        return (v - self.link.shift) / self.link.scale

    def from_latent(self, z):
        v = self.link.shift + self.link.scale * z
        y = self.shift + self.scale * (np.exp(v) - self.link.offset if self.is_logged else v)
        return np.clip(
            np.rint(y) if self.support.discrete else y, self.support.low, self.support.high
        )

    def cdf(self, y):
        edge = np.floor(y) + 0.5 if self.support.discrete else y
        inner = self.latent.cdf(self.to_latent(edge)) @ self.weights
        return np.where(y < self.support.low, 0, np.where(y >= self.support.high, 1, inner))

    def prob(self, y):
        if self.support.discrete:
            return self.cdf(y) - self.cdf(y - 1)
        if y in self.support.atoms:
            tail = self.latent.cdf if y == self.support.low else self.latent.sf
            return tail(self.to_latent(y)) @ self.weights
        size = y - self.shift + self.scale * self.link.offset if self.is_logged else self.scale
        return self.latent.pdf(self.to_latent(y)) @ self.weights / (size * self.link.scale)

    def grid(self):
        """Values of y, and the probability of each, by a fine rule in the latent value."""
        if self.support.discrete:
            last = min(self.from_latent(self.latent.isf(1e-13).max()), 300_000)
            k = np.arange(self.support.low, last + 1)
            return k, np.diff(self.cdf(k), prepend=0)
        reach = 4.5 if self.is_logged else 150  # The variance of a t converges slowly.
        edges = np.sinh(np.linspace(-1, 1, 40_001) ** (1 if self.is_logged else 5) * reach)
        below, above = (f(edges[:, None]) @ self.weights for f in (self.latent.cdf, self.latent.sf))
        masses = np.where(edges[1:] > 0, -np.diff(above), np.diff(below))
        return self.from_latent((edges[1:] + edges[:-1]) / 2), masses


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A prediction, true values that include each bound, and exact answers by row and target."""
    likelihood, scaler, y = prepared(*request.param)
    targets = y.shape[1]
    width = likelihood.outputs(targets) + likelihood.shared(targets)
    outputs = np.random.default_rng(1).normal(0, 0.3, (DRAWS, ROWS, width))
    outputs[..., : likelihood.locations(targets)] += np.linspace(-2, 1.5, ROWS)[:, None]
    p = from_outputs(likelihood, outputs, scaler).tempered(TEMPERATURE)
    with jax.enable_x64():
        exact = [
            [Exact(likelihood, scaler, outputs, r, t) for t in range(targets)] for r in range(ROWS)
        ]
    return p, np.quantile(y, [0, 1, 0.4, 0, 0.8], axis=0, method="nearest"), np.array(exact)


def each(function, *arrays):
    return np.vectorize(function, otypes=[float])(*arrays)


def test_masses_densities_and_the_cdf(case):
    p, y, exact = case
    assert np.exp(p.log_prob(y)) == pytest.approx(each(Exact.prob, exact, y), rel=1e-6, abs=1e-14)
    for at in (y, y - 0.25 * y.std(axis=0)):
        assert p.cdf(at) == pytest.approx(each(Exact.cdf, exact, at), abs=1e-8)
    is_outside = ~p.support.contains(far := y - 1e3 * y.std(axis=0) - 0.5)
    assert (np.isneginf(p.log_prob(far)) == is_outside).all()


def test_moments_and_crps(case):
    p, y, exact = case
    crps = p.crps(y)
    for at, one in np.ndenumerate(exact):
        values, masses = one.grid()
        mean = values[len(values) // 2] + masses @ (values - values[len(values) // 2])
        sd = np.sqrt(masses @ (values - mean) ** 2)
        assert (p.mean[at] - mean) / sd == pytest.approx(0, abs=3e-4)
        assert p.std[at] == pytest.approx(sd, rel=1e-3)
        cdf = masses.cumsum()
        within = (cdf * (masses[::-1].cumsum()[::-1] - masses))[:-1] @ np.diff(values)
        assert crps[at] == pytest.approx(masses @ np.abs(values - y[at]) - within, rel=1e-3)
    assert np.diagonal(p.covariance, 0, 1, 2) == pytest.approx(p.std**2)


def test_quantiles_are_the_least_possible_values_that_reach_the_level(case):
    p, _, exact = case
    for level in (0.02, 0.5, 0.97):
        found = p.quantile(level)
        assert p.support.contains(found).all()
        assert (each(Exact.cdf, exact, found) > level - 1e-8).all()
        assert (each(Exact.cdf, exact, found - 1e-5 * p.aleatoric_std) < level).all()


@slow
def test_samples_follow_the_moments_and_have_a_uniform_pit(case):
    p, _, _ = case
    samples = p.sample(jax.random.key(0), 4000)
    assert p.support.contains(samples).all()
    assert (np.abs(samples.mean(axis=0) - p.mean) < 4.5 * p.std / 4000**0.5).all()
    pits = np.concatenate([p.pit(y, seed) for seed, y in enumerate(samples[:300])])
    assert stats.kstest(pits, "uniform").pvalue.min() > 1e-3


@slow
def test_a_mixture_of_parts_keeps_each_support(case):
    p, y, _ = case
    parts = [p, p.tempered(0.5)]
    mixed = uq.Predictive.mix(parts, [0.3, 0.7])
    assert mixed.support == p.support
    for level in (0.05, 0.6):
        found = mixed.quantile(level)
        assert p.support.contains(found).all()
        assert (mixed.cdf(found) > level - 1e-8).all()
        assert (mixed.cdf(found - 1e-5 * p.std) < level).all()
    first, second = (mixed.sample(jax.random.key(k), 20_000) for k in (0, 1))
    terms = np.abs(first - y) - np.abs(first - second) / 2
    error = 4.5 * terms.std(axis=0) / 20_000**0.5 + 1e-6 * p.std
    assert (np.abs(mixed.crps(y) - terms.mean(axis=0)) < error).all()


def test_training_in_float32_sees_the_same_probabilities(case):
    p, y, _ = case
    ((likelihood, outputs, scaler, *_),) = p.parts
    outputs, w = outputs.read(slice(None))[:1], scaler.apply(y).astype(np.float32)
    one = from_outputs(likelihood, outputs, scaler)
    units = np.where(one.support.has_mass_at(y), 0, np.log(scaler.scale)).sum(axis=1)

    @jax.jit
    def found(outputs):
        log_likelihood = likelihood.log_likelihood(outputs, y.shape[1], w)
        return log_likelihood, jax.grad(likelihood.mean_loss)(outputs, y.shape[1], w)

    assert found(outputs[0])[0] - units == pytest.approx(one.joint_log_prob(y), rel=2e-4, abs=2e-4)
    for wild in (-30, 30, 1e3):
        assert all(np.isfinite(a).all() for a in found(wild * outputs[0]))


@slow
def test_targets_of_a_mixture_share_its_components():
    likelihood, scaler, _ = prepared(GaussianMixture(components=2), ["half", "stars"])
    outputs = np.random.default_rng(0).normal(0, 0.3, (1, 1, likelihood.outputs(2)))
    p = from_outputs(likelihood, outputs, scaler)
    samples = p.sample(jax.random.key(0), 100_000)[:, 0]
    assert np.cov(samples.T) == pytest.approx(p.covariance[0], rel=0.03)
    share = np.mean((samples == [0, 2]).all(axis=1))
    assert np.exp(p.joint_log_prob([[0, 2]])) == pytest.approx(share, rel=0.05)
    assert likelihood.restored(jax.tree.leaves(likelihood), 2) == likelihood
    assert likelihood.restored([1.0], 2) is None


@slow
def test_a_clipped_normal_has_its_closed_forms_far_into_the_tail():
    likelihood = Censored.around(Gaussian(noise_sd=1.0), [uq.Support.declared("0:")], [False])
    scaler = likelihood.target_scaler(y := np.array([[0.0], [3]]), None, False)
    means = np.array([-30.0, -9, -2, 0, 4])
    p = from_outputs(likelihood.for_training(y, scaler), means[None, :, None], scaler, is_flat=True)
    assert p.mean == pytest.approx(means * special.ndtr(means) + stats.norm.pdf(means), rel=1e-9)
    assert p.log_prob(0) == pytest.approx(special.log_ndtr(-means), abs=1e-12)
    assert p.log_prob(1e-30) == pytest.approx(stats.norm.logpdf(means))
    expected = integrate.quad_vec(lambda t: special.ndtr(means - t) ** 2, 0, 20)[0]
    assert p.crps(0) == pytest.approx(expected, rel=1e-4, abs=1e-8)
    assert (p.std > 0).all()


@pytest.mark.parametrize(
    ("given", "text", "words"),
    [
        ("0:", "0:", "numbers of 0 or more"),
        (" -1.50 : 1e2", "-1.5:100", "numbers of -1.5 or more and up to 100"),
        (":0.1", ":0.1", "numbers up to 0.1"),
        ("Counts", "counts", "whole numbers of 0 or more"),
        ("1:5:whole", "1:5:whole", "whole numbers of 1 or more and up to 5"),
        ("-inf:inf", "none", "numbers"),
        (None, "none", "numbers"),
        (uq.Support(0, 1), "0:1", "numbers of 0 or more and up to 1"),
        (uq.Support(0, discrete=True), "counts", "whole numbers of 0 or more"),
    ],
)
def test_declarations_have_one_spelling(given, text, words):
    support = uq.Support.declared(given)
    assert (support.text, str(support)) == (text, words)
    assert uq.Support.declared(text) == support


@pytest.mark.parametrize(
    "bad", ["", "0", "a:", "1:0", "nan:", "0:1:2", "0.5::whole", "inf:", (0, 1)]
)
def test_bad_declarations_are_refused(bad):
    with pytest.raises(uq.InputError, match="support"):
        uq.Support.declared(bad)
