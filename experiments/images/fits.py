"""One ensemble is trained. The other methods take its networks as they are, so all are paired."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple, Self

from flax import nnx

import uqflax as uq
from configs.fashion_mnist import get_config
from experiments.images.sets import Images

ENSEMBLE, ONE_NETWORK = "ensemble", "one network"
TRAINING_OPTIONS = "steps batch_size learning_rate weight_decay patience crop flip"
# Only Laplace takes a network with no training. For the others, one step of length 0 does that.
NO_TRAINING = uq.Training(steps=1, schedule="constant_schedule(value=0.0)", validation_fraction=0)


class Recipe(NamedTuple):
    members: int
    draws: int  # dropout masks, and draws from the Laplace approximation
    network: uq.CNN
    training: uq.Training
    seed: int

    @classmethod
    def of(cls, is_quick: bool) -> Self:
        config = get_config()
        training = uq.Training(**{name: config[name] for name in TRAINING_OPTIONS.split()})
        network = uq.CNN(dropout=config.dropout)
        if is_quick:
            small = network.replace(stages=1, channels=4, dense_units=16)
            return cls(2, 8, small, training.replace(steps=100, crop=0, flip=False), config.seed)
        return cls(config.members, 100, network, training, config.seed)

    @property
    def methods_of_one_network(self) -> dict[str, uq.Method]:
        return {
            ONE_NETWORK: uq.Ensemble(members=1),
            "dropout": uq.Dropout(passes=self.draws),
            "Laplace": uq.Laplace(draws=self.draws),
        }

    def fit_ensemble(self, train: Images, workdir: Path) -> uq.Model:
        method = uq.Ensemble(members=self.members)
        return self._fit(train, workdir, method=method, training=self.training)

    def fit_around(
        self, network: nnx.Module, method: uq.Method, train: Images, workdir: Path
    ) -> uq.Model:
        with warnings.catch_warnings():
            # It was trained so: the same seed gives the same rows, and so the same scaling.
            warnings.filterwarnings("ignore", "The given network was fed standardised inputs")
            return self._fit(train, workdir, method=method, training=NO_TRAINING, start=network)

    def _fit(self, train: Images, workdir: Path, **options: Any) -> uq.Model:
        splits, options = uq.Splits(test_fraction=0.0), options | {"sets": "marginal"}
        return uq.fit(
            *train, network=self.network, splits=splits, seed=self.seed, workdir=workdir, **options
        )
