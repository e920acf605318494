"""Each likelihood, as a `Predictive` reports it, against a mixture of SciPy's distributions."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import uqflax as uq
from uqflax.data.scaling import Scaler
from uqflax.likelihoods.student_t import StudentParameters
from uqflax.predictive import from_outputs

DRAWS, ROWS, TARGETS = 3, 2, 2
SHIFT, SCALE, TEMPERATURE = np.array([[1.0, -2.0], [0.3, 0.4], [1.3, 0.7]])
ERRORS = np.array([[0.5, 0.0], [0.1, 0.9]])
LIKELIHOODS = {
    "gaussian": uq.Gaussian(),
    "student_t": uq.StudentT(),
    "mixture": uq.GaussianMixture(components=2),
    "full_covariance": uq.FullCovariance(),
}
CASES = [
    (name, extra)
    for name in LIKELIHOODS
    for extra in (["plain"] if name == "student_t" else ["errors", "log"])
] + [("gaussian", "plain")]


@dataclasses.dataclass
class Reference:
    """One row: a mixture, of which the first target is exponentiated if it is `logged`."""

    weights: np.ndarray  # (parts,)
    means: np.ndarray  # (parts, targets)
    shapes: np.ndarray  # (parts, targets, targets)
    degrees: np.ndarray | None
    logged: bool

    def parts(self, t):
        mean, scale = self.means[:, t], np.sqrt(self.shapes[:, t, t])
        if self.logged and t == 0:
            return stats.lognorm(scale, scale=np.exp(mean))
        if self.degrees is None:
            return stats.norm(mean, scale)
        return stats.t(self.degrees[:, t], mean, scale)

    def mixed(self, name, y):
        return [getattr(self.parts(t), name)(y[t]) @ self.weights for t in range(TARGETS)]

    def moments(self, t):
        mean, variance = self.parts(t).stats()
        total = self.weights @ mean
        return total, self.weights @ (variance + (mean - total) ** 2)

    def covariance(self):
        """Between the two targets, by Gauss-Hermite quadrature within each part."""
        nodes, weights = special.roots_hermitenorm(40)
        z = np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1)
        values = self.means[..., None] + np.linalg.cholesky(self.shapes) @ z
        first = np.exp(values[:, 0]) if self.logged else values[:, 0]
        product = (first * values[:, 1]) @ np.outer(weights, weights).ravel() / (2 * np.pi)
        return self.weights @ product - self.moments(0)[0] * self.moments(1)[0]

    def joint_density(self, y):
        if self.degrees is not None:
            return self.weights @ (self.parts(0).pdf(y[0]) * self.parts(1).pdf(y[1]))
        w, slope = ([np.log(y[0]), y[1]], y[0]) if self.logged else (y, 1)
        pairs = zip(self.means, self.shapes, strict=True)
        return self.weights @ [stats.multivariate_normal(*pair).pdf(w) for pair in pairs] / slope

    def crps(self, t, y):
        steps = np.geomspace(1e-6, 1e4, 4000)
        below, above = (self.parts(t).cdf(y + side * steps[:, None]) for side in (-1, 1))
        return np.trapezoid((below @ self.weights) ** 2 + (1 - above @ self.weights) ** 2, steps)


def standard_parts(name, raw):
    """The weights, means, shape matrices and ν that one row's (draws, width) outputs stand for."""
    weights, degrees = np.full(DRAWS, 1 / DRAWS), None
    means, raw_scales = raw[:, :2], raw[:, 2:4]
    if name == "mixture":
        weights = special.softmax(raw[:, 8:], axis=1).ravel() / DRAWS
        means = (raw[:, :4] + np.array([-1, -1, 1, 1])).reshape(-1, 2)
        raw_scales = raw[:, 4:8].reshape(-1, 2)
    factors = (np.logaddexp(0, raw_scales) + 1e-4)[..., None] * np.eye(2)
    if name == "full_covariance":
        factors[:, 1, 0] = factors[:, 1, 1] * raw[:, 4] / np.sqrt(2)
    if name == "student_t":
        degrees = 2.1 + 97.9 * special.expit(3 * raw[:, 4:] - 3)
    return weights, means, factors @ factors.mT, degrees


@functools.cache
def build(name, extra):
    likelihood, logged = LIKELIHOODS[name], extra == "log"
    width = likelihood.outputs(TARGETS) + likelihood.shared(TARGETS)
    raw = np.random.default_rng(0).normal(0, 0.7, (DRAWS, ROWS, width))
    scaler = Scaler(SHIFT, SCALE, logged=np.array([True, False]) if logged else None)
    p = from_outputs(likelihood, raw, scaler).tempered(TEMPERATURE)
    references = []
    for row in range(ROWS):
        weights, means, shapes, degrees = standard_parts(name, raw[:, row])
        centre = weights @ means
        means = SHIFT + SCALE * (centre + TEMPERATURE * (means - centre))
        shapes = shapes * np.outer(SCALE * TEMPERATURE, SCALE * TEMPERATURE)
        shapes += np.diag(ERRORS[row] ** 2) if extra == "errors" else 0
        references.append(Reference(weights, means, shapes, degrees, logged))
    return p.with_errors(ERRORS) if extra == "errors" else p, references


Y = np.array([[1.5, -2.1], [2.4, -1.2]])
each_case = pytest.mark.parametrize("case", CASES, ids="-".join)


@each_case
def test_density_and_cdf(case):
    p, references = build(*case)
    log_prob, joint, cdf = p.log_prob(Y), p.joint_log_prob(Y), p.cdf(Y)
    for row, reference in enumerate(references):
        assert np.exp(log_prob[row]) == pytest.approx(reference.mixed("pdf", Y[row]), rel=1e-9)
        assert np.exp(joint[row]) == pytest.approx(reference.joint_density(Y[row]), rel=1e-9)
        assert cdf[row] == pytest.approx(reference.mixed("cdf", Y[row]), rel=1e-9)


@each_case
def test_quantiles(case):
    p, references = build(*case)
    levels = [1e-6, 0.025, 0.5, 0.7, 0.999]
    for level, quantiles in zip(levels, p.quantile(levels), strict=True):
        for reference, y in zip(references, quantiles, strict=True):
            assert reference.mixed("cdf", y) == pytest.approx([level] * 2, rel=1e-7)


@each_case
def test_moments(case):
    p, references = build(*case)
    for row, reference in enumerate(references):
        means, variances = np.transpose([reference.moments(t) for t in range(TARGETS)])
        assert p.mean[row] == pytest.approx(means)
        assert p.std[row] ** 2 == pytest.approx(variances)
        expected = np.where(np.eye(2), variances, reference.covariance())
        assert p.covariance[row] == pytest.approx(expected)
    assert p.std**2 == pytest.approx(p.epistemic_std**2 + p.aleatoric_std**2 + p.measurement_std**2)


@each_case
def test_crps(case):
    p, references = build(*case)
    expected = [[r.crps(t, Y[row, t]) for t in range(2)] for row, r in enumerate(references)]
    assert p.crps(Y) == pytest.approx(np.array(expected), rel=1e-4)


@pytest.mark.parametrize(
    "case", [("student_t", "plain"), ("mixture", "log"), ("full_covariance", "errors")], ids=str
)
def test_samples(case):
    p, references = build(*case)
    samples = p.sample(jax.random.key(0), 5000)
    for row, reference in enumerate(references):
        for t in range(TARGETS):
            pit = reference.parts(t).cdf(samples[:, row, t, None]) @ reference.weights
            assert stats.kstest(pit, "uniform").pvalue > 1e-3
        gap = np.cov(samples[:, row].T)[0, 1] - reference.covariance()
        assert abs(gap) < 0.06 * p.std[row].prod()


def test_the_student_t_cdf_is_exact_far_into_the_tails():
    z, degrees = np.meshgrid(
        np.r_[-np.inf, -np.geomspace(1e3, 1e-3, 60), 0, -3, 3, np.inf], np.geomspace(2.1, 100, 9)
    )
    with jax.enable_x64(True):
        found = jax.jit(uq.StudentT().cdf)(StudentParameters(0.0, 1.0, degrees), z)
    np.testing.assert_allclose(found, stats.t.cdf(z, degrees), rtol=1e-9)
