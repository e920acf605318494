"""Likelihoods turn a network's outputs into a distribution."""

from uqflax.likelihoods.categorical import Categorical
from uqflax.likelihoods.gaussian import FullCovariance, Gaussian, GaussianMixture
from uqflax.likelihoods.likelihood import Likelihood
from uqflax.likelihoods.student_t import StudentT
from uqflax.likelihoods.support import Support

__all__ = [
    "LIKELIHOODS",
    "Categorical",
    "FullCovariance",
    "Gaussian",
    "GaussianMixture",
    "Likelihood",
    "StudentT",
    "Support",
]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "mixture": GaussianMixture,
    "full_covariance": FullCovariance,
    "categorical": Categorical,
}
