"""Whatever runs under `nnx.jit` trains, predicts, saves and comes back here."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from tests.networks import zoo
from tests.tasks import architecture
from uqflax.engine.callbacks import Listener
from uqflax.studies import sbc

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")
slow = pytest.mark.slow
X, Y = small.curve()
ROWS, KEY = X[:6].astype(np.float32), jax.random.key(0)
METHODS = {
    "ensemble": uq.Ensemble(members=2),
    "bootstrap": uq.Bootstrap(members=2, prior_function=0.1),
    "dropout": uq.Dropout(passes=30),
    "swag": uq.SWAG(draws=8, snapshots=4),
    "variational": uq.Variational(draws=8),
    "laplace": uq.Laplace(draws=8),
    "diagonal": uq.Laplace(draws=8, curvature="diagonal"),
    "mcmc": uq.MCMC(chains=2, draws=8, warmup=200, thin=4),
}
NETWORKS = {
    kind.__name__: kind
    for kind in zoo.Plain.__subclasses__()
    if kind.__module__ == zoo.__name__ and kind is not zoo.Everything
} | {
    "bfloat16": functools.partial(zoo.Plain, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16),
    "float16": functools.partial(zoo.Plain, dtype=jnp.float16, param_dtype=jnp.float16),
}
run = nnx.jit(lambda module, x: module(x))


def fit(network, method="ensemble", start=None, **training):
    training = small.SETTINGS["training"].replace(**training)
    return small.fit(X, Y, network=network, method=METHODS[method], training=training, start=start)


def check_round_trip(model, network, place, tolerance=1e-3):
    """It has learned the curve, whose sd is 6, and is the same from a file and as modules."""
    p = model.predict(X)
    assert np.std(p.mean - Y) < 2.5
    model.save(place)
    loaded = uq.load(place, network=network)
    np.testing.assert_array_equal(loaded.predict(X).std, p.std)
    if type(model.config.method) not in (uq.Dropout, uq.Bootstrap):
        y = Y[model.rows.train]
        standard = np.float32(model.predictor.x_scaler.apply(X))
        means = np.mean([np.float64(run(n, standard))[:, 0] for n in loaded.networks()], axis=0)
        np.testing.assert_allclose(means, (p.mean - y.mean()) / y.std(), atol=tolerance)


def only_quick(names, quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize(
    "name", only_quick(NETWORKS, ["Constants", "Enclosed", "Stateful", "float16"])
)
def test_a_module_computes_what_it_does_under_nnx_jit(name):
    net, module = architecture(NETWORKS[name]), NETWORKS[name](2, 2, nnx.Rngs(KEY))
    module.eval()
    weights = net.weights_of(module)
    expected = run(module, ROWS)
    net.check_shapes(net.weights_of(module).shapes, "a module that has been called")
    found, _ = jax.jit(net.apply, static_argnames="mode")(weights, ROWS, KEY, "predict")
    np.testing.assert_allclose(found, np.float32(expected), atol=1e-5)
    assert net.analysis.frozen == {
        "Frozen": {"trunk.bias", "trunk.kernel"},
        "Stateful": {"codes"},
    }.get(name, set())


@pytest.mark.parametrize("method", only_quick(METHODS, ["ensemble"]))
def test_every_method_trains_the_weights_and_keeps_the_rest(method, tmp_path):
    start = zoo.Everything(2, 2, nnx.Rngs(1))
    start.eval()
    model = fit(zoo.Everything, method, start, weight_decay=0.1)
    if method in ("laplace", "diagonal"):  # It takes a start as it is.
        model = fit(zoo.Everything, method, fit(zoo.Everything, start=start).networks()[0])
    check_round_trip(model, zoo.Everything, tmp_path, tolerance=0.02)
    for member in [] if method == "bootstrap" else model.networks():
        assert (member.trunk.kernel[...] == start.trunk.kernel[...]).all()
        assert (member.features == start.features).all() and not member.norm.mean[...].any()
        assert (member.filter[...].imag != start.filter[...].imag)[1:-1].all()
        assert (member.first.kernel.dtype, member.filter.dtype) == (jnp.bfloat16, jnp.complex64)


@slow
@pytest.mark.parametrize("method", ["ensemble", "laplace", "diagonal"])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_module_trains(name, method, tmp_path):
    model = fit(NETWORKS[name], method, precision="bfloat16" if method == "ensemble" else "default")
    check_round_trip(model, NETWORKS[name], tmp_path, 0.03 if "16" in name else 1e-3)


@slow
def test_chains_share_their_random_features_and_move_in_bfloat16(tmp_path):
    class Narrow(zoo.Constants):
        __init__ = functools.partialmethod(zoo.Plain.__init__, **NETWORKS["bfloat16"].keywords)

    model = fit(Narrow, "mcmc")
    first, *_, last = model.networks()
    assert (first.features == last.features).all() and min(model.report["step_size"]) > 0.01
    check_round_trip(model, Narrow, tmp_path, tolerance=0.03)


@slow
def test_a_stopped_fit_resumes_to_the_same_weights(tmp_path):
    class Stop(Listener):
        def block(self, block):
            if block.step == 60:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        small.fit(X, Y, network=zoo.Everything, workdir=tmp_path, log=Stop())
    resumed, whole = (small.fit(X, Y, network=zoo.Everything, workdir=w) for w in (tmp_path, None))
    np.testing.assert_array_equal(resumed.predict(X).mean, whole.predict(X).mean)


class Double(zoo.Plain):
    """In float32, the offset would swallow its features."""

    def extend(self, rngs):
        self.gain = nnx.Param(jnp.ones(8, jnp.float64))
        self.phase = nnx.Param(jnp.ones(8, jnp.complex128))
        self.offset, self.dropout = jnp.float64(1e9), nnx.Dropout(0.05, rngs=rngs)

    def middle(self, h):
        shifted = jax.lax.optimization_barrier((self.phase * self.gain).real * h + self.offset)
        return self.dropout(shifted - self.offset)


@pytest.mark.parametrize("method", only_quick(METHODS, ["ensemble"]))
def test_float64_weights_are_used_in_float64(method, tmp_path):
    with jax.enable_x64():
        model = fit(Double, method)
        check_round_trip(model, Double, tmp_path)
        assert method == "bootstrap" or model.networks()[0].gain.dtype == jnp.float64


class Features(nnx.Module):
    """Linear in its weights, so that Laplace is exact."""

    def __init__(self, inputs, outputs, rngs):
        self.frequencies, self.trunk = rngs.normal((inputs, 3)), nnx.Linear(3, 3, rngs=rngs)
        self.head = nnx.Linear(3, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(jax.lax.stop_gradient(self.trunk(jnp.sin(x @ self.frequencies))))


@slow
def test_the_simulator_and_the_fits_have_the_same_constants():
    method, training = (
        uq.Laplace(prior_scale=1.0, draws=100),
        uq.Training(steps=600, learning_rate=0.05),
    )
    result = sbc(rows=20, network=Features, method=method, training=training, replicates=200)
    assert result.status == "pass"


def test_members_have_their_own_random_features():
    net = architecture(zoo.Constants)
    features = jax.jit(jax.vmap(net.init))(jax.random.split(KEY)).state["features"]
    assert (features[0] != features[1]).all()


def test_stacked_blocks_have_their_own_masks():
    class Masks(zoo.Scanned):
        def __call__(self, x):
            mask = nnx.scan(lambda block: block.dropout(jnp.ones(len(x))), in_axes=0, out_axes=0)
            return mask(self.blocks).T

    net = architecture(Masks)
    masks, _ = net.apply(jax.jit(net.init)(KEY), jnp.ones((2000, 2)), KEY, "train")
    assert np.mean(masks[:, 0] != masks[:, 1]) == pytest.approx(2 * 0.1 * 0.9, abs=0.03)


def test_token_ids_are_not_rounded_but_inputs_of_a_product_are():
    class Tokens(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(1016, 2, rngs=rngs)

        def __call__(self, x):
            return self.embed(x[:, 0].astype(int))

    def in_bfloat16(network, x):
        net = architecture(network)
        return jax.jit(lambda: net.apply(net.init(KEY), x, KEY, "train", jnp.bfloat16)[0])()

    ids = np.arange(1000, 1016, dtype=np.float32).repeat(2).reshape(16, 2)
    assert len(np.unique(in_bfloat16(Tokens, ids), axis=0)) == 16
    assert "f32[16,8]" not in str(jax.make_jaxpr(lambda x: in_bfloat16(zoo.Plain, x))(ids))


def test_training_in_bfloat16_does_not_round_frozen_weights():
    class Jitted(zoo.Frozen):
        middle = nnx.jit(zoo.Frozen.middle)

    net = architecture(Jitted)
    weights = jax.jit(net.init)(KEY)
    _, state = jax.jit(lambda w: net.apply(w, ROWS, KEY, "train", jnp.bfloat16))(weights)
    jax.tree.map(np.testing.assert_array_equal, state, weights.state)


class Switches(nnx.Module):
    """Each output has its own dropout layer."""

    def __init__(self, rngs, off=(True, False)):
        self.gain = nnx.Param(jnp.ones(2))
        self.layers = nnx.List([nnx.Dropout(0.5, deterministic=o, rngs=rngs) for o in off])

    def __call__(self, x):
        return self.gain * jnp.stack([d(x[:, i]) for i, d in enumerate(self.layers)], axis=1)


def test_a_layer_built_with_its_dropout_off_stays_off():
    net = architecture(Switches)
    for mode in ("train", "dropout"):
        outputs, _ = net.apply(net.init(KEY), jnp.ones((50, 2)), KEY, mode)
        assert (outputs == 1).all(axis=0).tolist() == [True, False]


@slow
@pytest.mark.parametrize(("off", "has_spread"), [((True, False), False), ((True, True), True)])
def test_mc_dropout_turns_all_layers_on_only_if_none_is(off, has_spread, tmp_path):
    network = functools.partial(Switches, off=off)
    fit(network, "dropout").save(tmp_path)
    assert (uq.load(tmp_path, network=network).predict(X).epistemic_std.max() > 1e-3) == has_spread


class Penalised(zoo.Plain):
    def __init__(self, inputs, outputs, rngs, name="aux_loss", reduce=jnp.mean):
        super().__init__(inputs, outputs, rngs)
        self.free, self.name, self.reduce = nnx.Param(jnp.zeros(3)), name, reduce

    def middle(self, h):
        self.sow(nnx.Intermediate, self.name, self.reduce((self.free[...] - 0.7) ** 2))
        return h


def test_a_sown_loss_is_trained_on():
    for member in fit(Penalised, weight_decay=0.0, validation_fraction=0).networks():
        np.testing.assert_allclose(member.free[...], 0.7, atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "method", "message"),
    [
        ({"name": "kl"}, "ensemble", "kl looks like a loss"),
        ({"name": "sparsity"}, "ensemble", "sparsity looks like a loss"),
        ({"name": "kl", "reduce": lambda a: a[:2]}, "ensemble", "kl looks like a loss"),
        ({"reduce": jnp.abs}, "ensemble", "aux_loss is not one number"),
        ({}, "mcmc", "aux_loss has no place in the posterior"),
    ],
)
def test_a_sown_loss_that_cannot_be_used_is_refused_by_name(arguments, method, message):
    with pytest.raises(uq.InputError, match=message):
        fit(functools.partial(Penalised, **arguments), method)


def test_a_sown_activation_may_have_any_name():
    model = fit(functools.partial(Penalised, name="l1_out", reduce=lambda a: jnp.stack([a, a])))
    assert not model.networks()[0].free[...].any()


def test_a_network_with_nothing_to_train_is_named():
    def frozen(rngs):
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), jax.lax.stop_gradient)

    with pytest.warns(uq.UqflaxWarning, match=r"No gradient reaches .*layers\.0\.bias"):
        fit(frozen)
    with pytest.raises(uq.InputError, match=r"No gradient reaches .*layers\.0\.bias"):
        fit(frozen, "variational")


def in_a_lambda(rngs):
    features = rngs.normal((2, 2))
    return nnx.Sequential(lambda x: x @ features, nnx.Linear(2, 2, rngs=rngs))


class Masked(zoo.Plain):
    def __call__(self, x, mask):
        return super().__call__(x * mask)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (in_a_lambda, "Make it an attribute"),
        (lambda rngs: nnx.Dropout(float(rngs.uniform())), "Compute them with jax.numpy"),
        (Masked, "missing a required argument: 'mask'"),
        (lambda rngs: nnx.Linear(2, 2, param_dtype=jnp.complex64, rngs=rngs), "are complex"),
    ],
)
def test_what_cannot_be_an_ensemble_is_refused(network, message):
    with pytest.raises(uq.InputError, match=message):
        architecture(network)
