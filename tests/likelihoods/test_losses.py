import functools

import jax
import numpy as np
import pytest
import scoringrules
from scipy import special, stats

import uqflax as uq
from uqflax.likelihoods import LIKELIHOODS
from uqflax.likelihoods.gaussian import Normals

OBJECTIVES = [uq.Gaussian(objective=name) for name in ("nll", "mse", "mse_z")]
ALL = [*(kind() for kind in LIKELIHOODS.values()), *OBJECTIVES, uq.Gaussian(noise="constant")]


def loss(likelihood, outputs, y):
    return likelihood.loss(likelihood.parameters(outputs, 1), y)


def width(likelihood):
    return likelihood.outputs(1) + likelihood.shared(1)


@functools.partial(jax.jit, static_argnums=0)
def gaussian_loss(objective, mean, scale, y):
    def of(mean, scale):
        p = Normals.single(mean[:, None], scale[:, None])
        return uq.Gaussian(objective=objective).loss(p, y[:, None])

    return jax.value_and_grad(of, (0, 1))(mean, scale)


@pytest.mark.parametrize("likelihood", ALL, ids=str)
def test_extreme_outputs_give_a_finite_loss_and_gradient(likelihood):
    outputs = np.float32([[200], [-200]]).repeat(width(likelihood), axis=1)
    value, gradient = jax.jit(jax.value_and_grad(loss, 1))(likelihood, outputs, np.zeros((2, 1)))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("likelihood", ALL, ids=str)
def test_no_loss_broadcasts_flat_targets(likelihood):
    with pytest.raises(uq.InputError, match=r"\(3,\), but predictions have \(3, 1\)"):
        jax.eval_shape(loss, likelihood, np.zeros((3, width(likelihood))), np.zeros(3))


def test_the_z_penalty_cannot_tell_right_sds_from_constant_ones():
    y, sds = np.array([1.0, -1, 3, -3]), np.array([[1, 1, 3, 3], [5**0.5] * 4])
    for objective, expected in (("mse_z", [5, 5]), ("nll", [1.9682, 2.2237])):
        values = [float(gaussian_loss(objective, 0 * y, sd, y)[0]) for sd in sds]
        assert values == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("objective", "pull"), [("beta_nll", [1, 0.25]), ("mse", [2, 2])])
def test_objectives_weight_the_mean_and_leave_the_right_sd_alone(objective, pull):
    sd = np.array([1.0, 4.0])
    _, (by_mean, by_scale) = gaussian_loss(objective, sd, sd, 0 * sd)
    assert np.asarray(by_mean) == pytest.approx(pull * sd / 2)
    assert np.asarray(by_scale) == pytest.approx([0, 0], abs=1e-6)


def test_a_known_sd_is_in_each_targets_units():
    likelihood = uq.Gaussian(noise_sd=2).adapted(np.zeros((5, 2)), np.array([4.0, 10.0]))
    assert likelihood.outputs(2) + likelihood.shared(2) == 2
    assert np.ravel(likelihood.parameters(np.zeros(2, "f"), 2).scale) == pytest.approx([0.5, 0.2])


def test_the_categorical_loss_is_the_cross_entropy():
    logits, y, kind = np.array([[1.0, 0, -2], [0, 3, 1]]), np.array([[2], [1]]), uq.Categorical()
    expected = -special.log_softmax(logits, axis=1)[[0, 1], [2, 1]].mean()
    assert jax.jit(loss)(kind, logits, y) == pytest.approx(expected)


def test_no_component_can_collapse_onto_a_repeated_value():
    smooth = np.random.default_rng(0).normal(size=500)
    y = np.column_stack([smooth, np.maximum(smooth, 0), np.round(2 * smooth) / 2])
    likelihood = uq.GaussianMixture().adapted(y, np.ones(3))
    outputs = np.full(likelihood.outputs(3), -200, np.float32)
    least = np.asarray(jax.jit(lambda o: likelihood.parameters(o, 3).scale)(outputs)).min(axis=0)
    assert least[0] < 1e-3
    assert least[1] >= 0.05
    assert 0.5 * stats.norm.pdf(0, scale=least[2]) < 1  # spacing × density is a probability


def test_too_many_targets_for_a_full_covariance():
    with pytest.raises(uq.InputError, match="at most 64 targets"):
        uq.FullCovariance().outputs(65)


@pytest.mark.parametrize("components", [1, 3, 4])
def test_the_crps_and_its_gradient_are_those_of_scoringrules(components):
    rng = np.random.default_rng(components)
    y, mean, weight = rng.normal(size=5), rng.normal(size=(5, components)), rng.random(components)
    scale, weight = rng.uniform(0.3, 2, mean.shape), np.tile(weight / weight.sum(), (5, 1))

    def ours(shift):
        p = Normals(np.log(weight), (mean + shift)[..., None], (scale + shift)[..., None])
        return p.crps(y[:, None]).sum()

    def theirs(shift):
        return scoringrules.crps_mixnorm(y, mean + shift, scale + shift, weight).sum()

    expected = theirs(0), (theirs(1e-5) - theirs(-1e-5)) / 2e-5
    assert jax.jit(jax.value_and_grad(ours))(0.0) == pytest.approx(expected, rel=1e-4)
