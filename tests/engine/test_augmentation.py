import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from uqflax.engine.augmentation import crop_and_flip

IMAGE = np.arange(5 * 6 * 2, dtype=np.float32).reshape(5, 6, 2)


def views(crop, flip):
    """The bytes of every image that may be made of IMAGE."""
    padded = np.pad(IMAGE, [(crop, crop), (crop, crop), (0, 0)], mode="edge")
    corners = itertools.product(range(2 * crop + 1), repeat=2)
    shifted = [padded[i : i + 5, j : j + 6] for i, j in corners]
    return {view.tobytes() for view in shifted + [view[:, ::-1] for view in shifted if flip]}


@pytest.mark.parametrize(("crop", "flip"), [(0, False), (0, True), (2, False), (1, True)])
def test_each_image_gets_one_of_the_shifts_and_mirrors_all_equally_likely(crop, flip):
    images = np.broadcast_to(IMAGE, (5000, *IMAGE.shape))
    made = jax.jit(crop_and_flip, static_argnums=(2, 3))(images, jax.random.key(0), crop, flip)
    counts = Counter(image.tobytes() for image in np.asarray(made))
    assert set(counts) == views(crop, flip)
    expected = len(images) / len(counts)
    assert all(abs(count - expected) < 4 * expected**0.5 for count in counts.values())


class Witness(nnx.Module):
    """Predicts an image's top left value, and keeps those of its last two training batches."""

    def __init__(self, inputs, outputs, rngs):
        self.unused = nnx.Param(jnp.zeros(()))
        self.seen = nnx.BatchStat(jnp.zeros((2, 32)))

    def __call__(self, x, train):
        corner = x[:, 0, 0, 0]
        if train and len(x) == 32:
            self.seen[...] = jnp.stack([self.seen[1], corner])
        return jnp.stack([corner, 0 * corner], axis=1)


@pytest.fixture(scope="module")
def fits():
    """With augmentation and without, on rows that all hold the same image."""
    x, y = np.broadcast_to(IMAGE, (100, *IMAGE.shape)), np.linspace(-1, 1, 100)

    def fit(**augmentation):
        return uq.fit(
            x,
            y,
            method=uq.Ensemble(members=2),
            network=Witness,
            training=uq.Training(steps=2, batch_size=32, **augmentation),
            splits=uq.Splits(test_fraction=0, calibration_fraction=0),
            scaling=uq.Scaling(standardise=False),
        )

    with pytest.warns(uq.UqflaxWarning, match="No gradient reaches"):
        return fit(crop=2, flip=True), fit()


def test_each_member_and_step_has_its_own_stream(fits):
    augmented, plain = (np.vstack([net.seen[...] for net in fit.networks()]) for fit in fits)
    assert len(np.unique(augmented, axis=0)) == 4
    assert (plain == IMAGE[0, 0, 0]).all()


def test_validation_and_prediction_see_the_images_as_they_are(fits):
    augmented, plain = fits
    assert (augmented.history.training_loss != plain.history.training_loss).all()
    np.testing.assert_array_equal(augmented.history.validation_nll, plain.history.validation_nll)
    np.testing.assert_array_equal(augmented.predict(np.stack([IMAGE] * 20)).mean, IMAGE[0, 0, 0])


def test_a_table_cannot_be_augmented():
    x = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.raises(uq.InputError, match="crop and flip need images"):
        uq.fit(x, x[:, 0], training=uq.Training(flip=True))
