"""configs/cifar10_wrn.py, which is too large to run here as it stands."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uqflax as uq
from configs import cifar10_wrn
from uqflax.cli.flags import build
from uqflax.cli.main import main
from uqflax.networks.architecture import Architecture

VALUES = cifar10_wrn.get_config().to_dict()


def test_the_network_is_wrn_28_10():
    shapes = Architecture(
        build(uq.ResNet, VALUES), jax.ShapeDtypeStruct((32, 32, 3), "float32"), 10
    ).shapes
    learned = [shape for path, shape in shapes.items() if not path.endswith(("mean", "var"))]
    assert sum(map(np.prod, learned)) == 36_479_194


def test_the_recipe_is_nesterov_sgd_with_weight_decay_and_three_drops():
    training = build(uq.Training, VALUES).resolve(45_000, images=True)
    epochs = jnp.array([0, 59, 61, 119, 121, 159, 161, 199])
    rates = training.rate_at(epochs * 45_000 // 128)
    assert np.asarray(rates) == pytest.approx(np.repeat([0.1, 0.02, 0.004, 0.0008], 2))

    optimizer = training.transformation(0.1)
    weights, gradient, velocity = jnp.array([100.0, -50.0]), jnp.array([3.0, 0.0]), 0
    state = optimizer.init(weights)
    for _ in range(3):
        update, state = optimizer.update(gradient, state, weights)
        decayed = gradient + 5e-4 * weights
        velocity = 0.9 * velocity + decayed
        np.testing.assert_allclose(update, -0.1 * (decayed + 0.9 * velocity), rtol=1e-5)
        weights += update


@pytest.mark.slow
def test_a_small_copy_trains_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(cifar10_wrn.__file__).parent)  # undoes what parsing adds
    labels = np.arange(40) % 2
    images = np.random.default_rng(0).integers(0, 128, (40, 4, 4, 3), np.uint8)
    images[labels == 1, ..., 0] += 127
    np.savez(tmp_path / "mock.npz", image=images, label=labels)
    small = "--layers=10 --widen=1 --members=1 --steps=10 --check_every=5 --batch_size=8 --folds=0"
    files = [f"--data={tmp_path}/mock.npz", "--test_data=", f"--workdir={tmp_path}/run"]
    assert main(["fit", f"--config={cifar10_wrn.__file__}", *small.split(), *files]) == 0
    model = uq.load(tmp_path / "run")
    assert model.config.training.optimizer == build(uq.Training, VALUES).optimizer
    first, last = model.history.training_loss
    assert last < first
