from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests.tasks import architecture
from uqflax.networks import CNN, ResNet, as_network
from uqflax.networks.convnets import ResidualBlock

BOTH = pytest.mark.parametrize("kind", [CNN, ResNet])


def test_networks_are_chosen_by_name():
    assert as_network("cnn") == CNN()
    assert as_network("resnet(layers=28, widen=10)") == ResNet(layers=28, widen=10)


def test_wrn_28_10_has_its_published_size():
    shapes = architecture(ResNet(layers=28, widen=10), (32, 32, 3), 10).shapes
    learned = [shape for path, shape in shapes.items() if not path.endswith(("mean", "var"))]
    assert round(sum(map(np.prod, learned)) / 1e6, 1) == 36.5
    assert sum(len(shape) == 4 for shape in learned) == 28


@BOTH
def test_odd_sides_and_dropout(kind):
    # A profile traces a whole pass, which checks the shape of the outputs.
    plain, dropping = (architecture(kind(dropout=p), (9, 5, 3), 2).profile for p in (None, 0.2))
    assert (plain.is_random, dropping.is_random) == (False, True)
    assert plain.convolves  # so that the engine takes members and draws one at a time on a CPU


@BOTH
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5,), "the data is a table"),
        ((28, 28), "add a last axis"),
        ((3, 32, 32), "4 × 4 pixels or more, not 3 × 32. Check that the channels are the last"),
    ],
)
def test_other_inputs_are_refused(kind, shape, message):
    with pytest.raises(uq.InputError, match=message):
        architecture(kind(), shape, 2)


@pytest.mark.parametrize("blocks", ["original", "baselines"])
def test_where_a_block_projects_and_drops_out(blocks):
    """Each layer is replaced by arithmetic that shows where it stands."""
    block = nnx.eval_shape(lambda: ResidualBlock(ResNet(blocks=blocks), 1, 2, 1, nnx.Rngs(0)))
    layers = SimpleNamespace(
        is_original=block.is_original,
        first_norm=lambda x: x + 1,
        first=lambda x: 2 * x,
        second_norm=lambda x: x + 5,
        dropout=lambda x, rngs: 0 * x,
        second=lambda x: 3 * x,
        projection=lambda x: 100 * x,
    )
    expected = {"original": 100 * 2 + 0, "baselines": 100 * 1 + 3 * 5}[blocks]
    assert ResidualBlock.__call__(layers, 1.0, None) == expected


def test_layers_must_fill_the_three_stages():
    with pytest.raises(uq.InputError, match=r"6n \+ 4"):
        ResNet(layers=18)


@pytest.mark.slow
def test_a_resnet_learns_in_a_short_run_and_its_statistics_keep_up():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    stripes = np.indices((4, 4)) % 2  # across, and down
    x = stripes[y][..., None] + rng.normal(0, 0.3, (200, 4, 4, 1))
    model = uq.fit(
        x,
        y,
        task="classification",
        method=uq.Ensemble(members=1),
        network="resnet",
        training=uq.Training(steps=60, batch_size=32, validation_fraction=0),
        splits=uq.Splits(test_fraction=0.25, calibration_fraction=0),
    )
    assert model.metrics["accuracy"] == 1
    (network,) = model.networks()
    standard = model.predictor.x_scaler.to_float32(x)
    stored = jax.jit(lambda x: network(x))(standard)
    weights = model.predictor.recipe.architecture.weights_of(network)
    in_training = jax.jit(model.predictor.recipe.architecture.apply, static_argnums=3)
    of_batch, _ = in_training(weights, standard, jax.random.key(0), "train")
    assert np.abs(stored - of_batch).mean() < 0.05 * np.abs(of_batch).mean()
