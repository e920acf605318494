"""A method's changes to training reach every kind of fit."""

import pytest

import uqflax as uq
from tests.studies.linear import SETTINGS, Conjugate, X, Y

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
CROSS_FITTED = SETTINGS | {"splits": uq.Splits(folds=3)}


class Unclipped(Conjugate):
    def training_for(self, training):
        return training.replace(clip_norm=None)


@pytest.mark.parametrize(
    ("study", "fits"),
    [
        (lambda method: uq.fit(X, Y, method=method, **CROSS_FITTED), 4),
        (lambda method: uq.studies.kfold(X, Y, folds=3, method=method, **SETTINGS), 3),
        (lambda method: uq.studies.sbc(X, method=method, network="mlp(depth=0)", replicates=5), 5),
        (lambda m: uq.studies.loo(uq.fit(X, Y, method=m, **SETTINGS), X, Y, refit=True), 1 + 20),
    ],
    ids=["cross-fit", "kfold", "sbc", "refits"],
)
def test_every_task_has_the_methods_training(study, fits, monkeypatch):
    tasks, fit = [], Conjugate.fit
    monkeypatch.setattr(Conjugate, "fit", lambda *a: tasks.extend(a[2]) or fit(*a))
    study(Unclipped(draws=10))  # With so few, every row needs a refit.
    assert [task.recipe.training.clip_norm for task in tasks] == [None] * fits


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (uq.Ensemble(), (0.1, 0.1, 1)),
        (uq.Laplace(), (0.1, 0.1, 1)),
        (uq.Laplace(prior_scale=1.0), (0, 0.1, 1)),
        (uq.SWAG(), (0, 0.1, 1)),
        (uq.Variational(), (0, 0, None)),
    ],
)
def test_a_method_with_a_prior_trains_without_weight_decay(method, expected):
    training = method.training_for(uq.Training().resolve(100))
    assert (training.weight_decay, training.validation_fraction, training.clip_norm) == expected
