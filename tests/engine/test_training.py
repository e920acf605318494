import functools

import optax
import pytest

from tests import small
from uqflax import InputError, Training

COSINE = functools.partial(optax.cosine_decay_schedule, init_value=0.01, decay_steps=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.adam(0.01)}, "factory, and not what it returns"),
        ({"schedule": COSINE()}, "factory, and not what it returns"),
        ({"schedule": optax.linear_schedule(0.1, 0, 10)}, "factory, and not what it returns"),
        ({"schedule": optax.constant_schedule(0.1)}, "factory, and not what it returns"),
        ({"optimizer": "adam(learning_rate=0.1)"}, "learning_rate as an option of its own"),
        ({"optimizer": "clip"}, r"clip\(\) is no optimiser"),
        ({"optimizer": "cosine_decay_schedule"}, "is no optimiser"),
        ({"optimizer": "sgd(momentun=0.9)"}, "wrong arguments. It takes: momentum"),
        ({"schedule": "cosine_decay_schedule"}, "It takes: init_value, decay_steps"),
        ({"schedule": COSINE, "learning_rate": 0.1}, "only one of the two"),
        ({"optimizer": "sgd", "weight_decay": 0.1}, "cannot also be given weight_decay"),
    ],
)
def test_a_mistake_with_optax_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Training(**options)


@pytest.mark.parametrize(("rows", "steps"), [(100, 1000), (48_000, 4000), (10**6, 32_000)])
def test_images_get_about_five_epochs_of_small_batches(rows, steps):
    training = Training().resolve(rows, images=True)
    assert (training.steps, training.batch_size) == (steps, 64)
    assert (training.learning_rate, training.weight_decay) == (3e-3, 0.1)


def test_image_defaults_yield_to_what_is_given():
    given = Training(steps=7, batch_size=8, learning_rate=0.5, weight_decay=0.0, check_every=2)
    assert given.resolve(48_000, images=True) == given


def test_only_images_get_the_image_defaults():
    def steps(shape):
        x, y = small.curve()
        data = small.dataset(x.repeat(8, axis=1).reshape(-1, *shape), y)
        config = small.config().replace(training=Training())
        return config.resolve(data, [config.split(data)]).training.steps

    assert [steps(shape) for shape in ((16,), (4, 4), (4, 4, 1))] == [4000, 4000, 1000]
