"""Token ids and masks reach the user's module with their dtypes, under every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from tests.networks.test_own_modules import METHODS, only_quick
from uqflax.networks import Architecture, as_network

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
RANDOM = np.random.default_rng(0)
OFFSET = 2**24  # Above it, float32 merges neighbouring integers.
TOKENS, MASK = RANDOM.integers(6, size=(small.ROWS, 5)), RANDOM.random((small.ROWS, 5)) < 0.6
WEIGHT = RANDOM.normal(size=small.ROWS)
X = {"ids": OFFSET + TOKENS, "mask": MASK, "more": {"weight": WEIGHT}}
Y = ((TOKENS % 2) * MASK).sum(axis=1) + WEIGHT + RANDOM.normal(0, 0.1, small.ROWS)
KEY = jax.random.key(0)


class Reader(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        assert inputs == {"ids": (5,), "mask": (5,), "more": {"weight": ()}}
        self.embed = nnx.Embed(6, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.01, rngs=rngs)
        self.head = nnx.Linear(9, outputs, rngs=rngs)

    def __call__(self, x):
        dtypes = [array.dtype for array in jax.tree.leaves(x)]
        assert dtypes == [jnp.int32, jnp.bool_, jnp.float32]
        words = self.embed(x.pop("ids") - OFFSET).sum(axis=1, where=x["mask"][..., None])
        return self.head(jnp.hstack([self.dropout(words), x["more"]["weight"][:, None]]))


def assert_learned(model):
    """The target's sd is 1.4, and its noise is 0.1."""
    assert np.std(model.predict(X).mean - Y) < 0.3


@pytest.mark.parametrize("method", only_quick(METHODS, ["ensemble"]))
def test_a_dict_is_fitted_saved_and_loaded(method, tmp_path):
    training = small.SETTINGS["training"].replace(learning_rate=0.05)
    model = small.fit(X, Y, network=Reader, method=METHODS[method], training=training)
    assert_learned(model)
    model.save(tmp_path)
    loaded = uq.load(tmp_path, network=Reader)
    np.testing.assert_array_equal(loaded.predict(X).std, model.predict(X).std)


@pytest.mark.slow
def test_a_streamed_dict_gives_the_same_members():
    held, streamed = (
        small.fit(X, Y, network=Reader, method=METHODS["ensemble"], hardware=uq.Hardware(stream=on))
        for on in (False, True)
    )
    np.testing.assert_allclose(streamed.predict(X).mean, held.predict(X).mean, atol=1e-4)


@pytest.mark.slow
def test_a_dict_trains_in_bfloat16():
    training = small.SETTINGS["training"].replace(learning_rate=0.05, precision="bfloat16")
    assert_learned(small.fit(X, Y, network=Reader, training=training))


def test_an_id_that_int32_cannot_hold_is_refused():
    with pytest.raises(uq.InputError, match=r"ids.*int32"):
        small.fit(X | {"ids": TOKENS + 2**31}, Y, network=Reader)


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_bfloat16_rounds_only_the_floats_that_are_just_multiplied():
    seen = {}

    class Mixed(nnx.Module):
        def __init__(self, inputs, outputs, rngs):
            self.linear = nnx.Linear(3, outputs, rngs=rngs)

        def __call__(self, x):
            seen.update({name: array.dtype.name for name, array in x.items()})
            return self.linear(x["counts"]) + self.linear(x["features"]) + jnp.sin(x["time"])

    inputs = {"counts": spec(3, dtype=np.int64), "features": spec(3), "time": spec(1)}
    net = Architecture(as_network(Mixed), inputs, 2)
    jax.eval_shape(
        lambda x: net.apply(net.init(KEY), x, KEY, "train", jnp.bfloat16), net.batch_spec(4)
    )
    assert seen == {"counts": "int32", "features": "bfloat16", "time": "float32"}


def test_architectures_differ_by_their_inputs_dtypes():
    floats, again, ints = (Architecture(uq.MLP(), spec(3, dtype=d), 2) for d in ("f4", "f4", "i4"))
    assert len({floats, again, ints}) == 2


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool])
def test_the_mlp_takes_one_raw_array_as_floats(dtype):
    net, x = Architecture(uq.MLP(depth=1), spec(5, dtype=dtype), 2), MASK[:4]

    @jax.jit
    def gradients():
        weights = net.init(KEY)

        def total(params, x):
            return net.apply(weights._replace(params=params), x, KEY, "train")[0].sum()

        return [jax.grad(total)(weights.params, x.astype(kind)) for kind in (dtype, np.float32)]

    jax.tree.map(np.testing.assert_allclose, *gradients())


@pytest.mark.parametrize("kind", [uq.MLP, uq.CNN, uq.ResNet])
def test_built_in_networks_take_integer_images_and_refuse_a_dict(kind):
    image = spec(8, 8, 1, dtype=np.uint8)
    assert Architecture(kind(), image, 2).profile.activations > 0
    with pytest.raises(uq.InputError, match="takes one array, not a dict of 'image'"):
        Architecture(kind(), {"image": image}, 2)


@pytest.mark.slow
def test_the_mlp_fits_unscaled_integers_as_it_does_the_same_floats():
    raw, floats = (
        small.fit(x, Y, scaling=uq.Scaling(standardise=False)).predict(x).mean
        for x in (TOKENS, TOKENS.astype(float))
    )
    np.testing.assert_allclose(raw, floats, atol=1e-3)
