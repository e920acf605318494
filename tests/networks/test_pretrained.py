"""Frozen weights that members share, and starts from a part of a network."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.methods import caching, method
from uqflax.networks import Architecture, as_network
from uqflax.networks.start import read_start, start_bytes
from uqflax.networks.trunk import AfterTrunk

X, Y = small.curve()
WIDTH = 24  # No other axis has this length.
slow = pytest.mark.slow


class Trunk(nnx.Module):
    def __init__(self, rngs, width=WIDTH, dtype=jnp.float32):
        self.first = nnx.Linear(2, width, param_dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.second = nnx.Linear(width, width, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.second(self.dropout(self.norm(self.first(x)))))


class Net(nnx.Module):
    def __init__(self, inputs, outputs, rngs, **trunk):
        self.trunk = Trunk(rngs, **trunk)
        self.offset = rngs.normal((1,))
        self.head = nnx.Linear(self.trunk.second.out_features, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.trunk(x + self.offset))


class Adapted(Net):
    def __init__(self, inputs, outputs, rngs):
        super().__init__(inputs, outputs, rngs)
        self.trunk.second = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)


class Noisy(Net):
    """Its head has dropout and batch statistics, and its trunk takes the caller's mode."""

    def __init__(self, inputs, outputs, rngs):
        super().__init__(inputs, outputs, rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, use_bias=False, use_scale=False, momentum=0.5, rngs=rngs)

    def __call__(self, x, train):
        trunk = self.trunk
        x = trunk.norm(trunk.first(x), use_running_average=not train)
        x = jnp.tanh(trunk.second(trunk.dropout(x, deterministic=not train)))
        return self.head(self.dropout(self.norm(x)))


class Mixing(Net):
    def __call__(self, x, train):
        x = self.trunk(x)
        return self.head(x - x.mean(axis=0) if train else x)


class Tokens(Net):
    def __init__(self, inputs, outputs, rngs):
        super().__init__(inputs, outputs, rngs, dtype=jnp.bfloat16)
        self.embed = nnx.Embed(9, 2, rngs=rngs)

    def __call__(self, x):
        tokens = self.trunk(self.embed(x["ids"]).reshape(-1, 2)).reshape(*x["ids"].shape, -1)
        return (self.head(tokens) * x["mask"][..., None]).sum(axis=1)


def pretrained(**options):
    trunk = Trunk(nnx.Rngs(7), **options)
    trunk.norm.mean[...] += 0.25
    return trunk


def fit(network=Net, trainable="head.*", x=X, training=None, **changes):
    training = uq.Training(**small.TRAINING | {"steps": 40} | (training or {}), trainable=trainable)
    return small.fit(x, Y, network=network, training=training, **changes)


def architecture(network=Net, trainable=("head.*",)):
    spec = jax.ShapeDtypeStruct((2,), np.float32)
    return Architecture(as_network(network), spec, 2, trainable=trainable)


def trunk_products(jaxpr):
    """How often a program multiplies a batch by a (WIDTH, WIDTH) matrix, counting its loops."""
    count = 0
    for equation in jaxpr.eqns:
        shapes = [var.aval.shape for var in equation.invars]
        if equation.primitive.name == "dot_general" and (WIDTH, WIDTH) in shapes:
            count += 1
        inner = sum(map(trunk_products, jax.extend.core.jaxprs_in_params(equation.params)))
        count += equation.params.get("length", 1) * inner
    return count


def products_of_prediction(model, rows=4096):
    predictor, x = model.predictor, jnp.zeros((rows, 2))
    return trunk_products(jax.make_jaxpr(predictor.outputs)(x, predictor.default_key).jaxpr)


@pytest.fixture(scope="module")
def heads():
    return fit(start=pretrained(), method=uq.Ensemble(members=8))


def test_members_share_the_given_trunk_and_draw_their_own_heads(heads):
    trunk, members = pretrained(), heads.networks()
    assert heads.predictor.draws.weights.shapes == {"head.bias": [8, 2], "head.kernel": [8, 24, 2]}
    for member in members:
        kept, given = (nnx.state(t, nnx.Not(nnx.RngState)) for t in (member.trunk, trunk))
        jax.tree.map(np.testing.assert_array_equal, *map(nnx.to_pure_dict, (kept, given)))
        assert member.offset == members[0].offset
    assert np.ptp([member.head.kernel[0, 0] for member in members]) > 0.1

    trunk.eval()
    x = heads.predictor.x_scaler.apply(X[:5]).astype(np.float32)
    by_hand = [m.head(trunk(x + m.offset))[:, :1] for m in members]
    mean = heads.predictor.y_scaler.undo(np.mean(by_hand, axis=0))[:, 0]
    np.testing.assert_allclose(heads.predict(X[:5]).mean, mean, rtol=1e-5)
    np.testing.assert_allclose(heads.as_function()(X[:5]).mean, mean, rtol=1e-5)


def test_prediction_runs_the_trunk_once(heads):
    assert products_of_prediction(heads) == products_of_prediction(heads, rows=4) == 1


def test_a_saved_run_keeps_its_own_trunk(heads, tmp_path):
    heads.save(tmp_path)
    loaded = uq.load(tmp_path, network=Net)
    np.testing.assert_array_equal(loaded.predict(X).mean, heads.predict(X).mean)


def sizes_on_disk(tmp_path, **fits):
    def wide(inputs, outputs, rngs):
        return Net(inputs, outputs, rngs, width=512)

    for name, changes in fits.items():
        fit(wide, workdir=tmp_path / name, checkpoint_every=1e-9, **changes)
        yield sum(file.stat().st_size for file in (tmp_path / name).rglob("*") if file.is_file())


@slow
def test_eight_heads_with_or_without_folds_take_little_more_storage_than_one(tmp_path):
    one, eight, folds = sizes_on_disk(
        tmp_path,
        one={"method": uq.Ensemble(members=1)},
        eight={"method": uq.Ensemble(members=8)},
        folds={"method": uq.Ensemble(members=8), "splits": uq.Splits(folds=3)},
    )
    assert 9e5 < one < eight < 1.2 * one
    assert folds < 1.4 * one


RNG = np.random.default_rng(0)
TOKENS = {"ids": RNG.integers(9, size=(len(Y), 3)), "mask": RNG.random((len(Y), 3)) < 0.8}
CASES = {
    "heads": {"start": pretrained(), "method": uq.Ensemble(members=8)},
    "noisy": {"network": Noisy, "method": uq.Dropout(members=2, passes=3)},
    "lora": {"network": Adapted, "trainable": ["head", "*.lora_*"], "start": pretrained()},
    "tokens": {"network": Tokens, "x": TOKENS, "hardware": uq.Hardware(stream=True)},
    "folds": {"splits": uq.Splits(folds=3), "training": {"accumulate": 3, "ema": 0.5}},
    "built-in": {"network": uq.MLP(width=8, depth=2, dropout=0.1), "method": "bootstrap"},
    "prior": {"method": uq.Ensemble(members=2, prior_function=1.0)},
    "laplace": {"method": uq.Laplace(), "start": pretrained()},
    "variational": {"method": uq.Variational(draws=20)},
    "swag": {"method": uq.SWAG(draws=20, snapshots=3)},
    "sghmc": {"method": uq.SGHMC(chains=2, draws=3)},
    "sngp": {"method": uq.SNGP(random_features=16, draws=20)},
    "mcmc": {"method": uq.MCMC(chains=2, draws=4, warmup=20, thin=1, step_size=0.05)},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "heads" else slow) for n in CASES]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_on_cached_features_changes_no_result(name, monkeypatch):
    used, x = [], CASES[name].get("x", X)

    def watched(*arguments):
        used.append(caching.on_features(*arguments))
        return used[-1]

    monkeypatch.setattr(method, "on_features", watched)
    cached = fit(**CASES[name])
    assert all(used) and used
    monkeypatch.setattr(method, "on_features", lambda *_: None)
    other = fit(**CASES[name])
    now, plain = cached.predict(x), other.predict(x)
    np.testing.assert_allclose(now.mean, plain.mean, rtol=1e-3)
    if name == "laplace":  # Rounding turns its eigenvectors, and so its draws.
        assert cached.report["log_evidence"] == pytest.approx(other.report["log_evidence"], 1e-4)
    else:
        np.testing.assert_allclose(now.epistemic_std, plain.epistemic_std, rtol=0.02)
    assert np.median(now.epistemic_std) > 0
    assert not any("trunk.first" in path for path in cached.predictor.draws.weights.shapes)
    if name not in ("tokens", "built-in", "noisy", "lora", "prior"):
        assert products_of_prediction(cached) == 1


def features_for(network=Net, method=None, hardware=None, runtime=None, **training):
    config = small.config(method=method or uq.Ensemble(), trainable="head.*", **training)
    data = small.dataset(X, Y)
    config = config.replace(network=network).resolve(data, [split := config.split(data)])
    runtime = runtime or uq.engine.loop.Runtime(hardware or uq.Hardware())
    return caching.on_features(data.x, uq.model.train.tasks_for(config, data, split), runtime)


def test_a_training_step_on_features_does_not_run_the_trunk():
    data, (task,) = features_for()
    rest, key = task.recipe.architecture, jax.random.key(0)
    assert [array.shape for array in data.x.values()] == [(len(task.rows), WIDTH)]
    step = jax.make_jaxpr(lambda weights, x: rest.apply(weights, x, key, "train"))
    assert trunk_products(step(rest.init(key), rest.batch_spec(32)).jaxpr) == 0


def test_features_are_not_cached_where_they_would_be_wrong_or_too_large():
    class Own(uq.Ensemble):
        """It might change the inputs."""

    assert features_for(Mixing) is None
    assert features_for(steps=2, batch_size=4) is None
    assert features_for(method=Own()) is None
    assert features_for(augment=lambda batch, key: batch._replace(x=-batch.x)) is None
    assert features_for(augment=lambda batch, key: jax.tree.map(jnp.negative, batch)) is None
    assert features_for(metrics=lambda outputs, batch: {"first": batch.x[:, 0]}) is None
    assert features_for(hardware=uq.Hardware(memory_gb=2e-5)) is None


def test_a_trunk_that_was_first_cut_for_a_prediction_serves_a_fit():
    class Fresh(Net):
        """No other test has traced it."""

    def cut(x):
        AfterTrunk.cut(whole, [("predict", None)], None, 5)
        return x

    whole, spec = architecture(Fresh).as_built(), jax.P("other")
    mesh = jax.sharding.Mesh(jax.devices()[:1], "other")
    jax.eval_shape(jax.shard_map(cut, mesh=mesh, in_specs=spec, out_specs=spec), X)
    assert features_for(Fresh)


def test_metrics_and_augments_of_the_targets_alone_leave_the_features_cached():
    assert features_for(
        augment=lambda batch, key: batch._replace(y=-batch.y),
        metrics=lambda outputs, batch: {"error": outputs[:, :1] - batch.y},
    )


def test_later_fits_of_a_study_take_the_features_of_the_same_trunk_only():
    class Scaled(Net):
        def __call__(self, x):
            return self.head(self.trunk(jnp.where(x > 1e3, 0, x + self.offset)))

    def heavier(inputs, outputs, rngs):
        net = Net(inputs, outputs, rngs)
        net.trunk.second.bias[...] += 1e-6
        return net

    runtime, tables = uq.engine.loop.Runtime(), []
    for network, kind in (Net, uq.Ensemble), (Net, uq.Laplace), (heavier, uq.SNGP), (Scaled, None):
        assert features_for(network, kind and kind(), runtime=runtime)
        tables.append(runtime.features["table"])
    assert [new is old for old, new in itertools.pairwise(tables)] == [True, False, False]


def test_dropout_gives_a_costly_trunk_the_whole_batch_and_keeps_its_masks(monkeypatch):
    class Long(Noisy):
        def __call__(self, x, train):
            x = self.trunk.first(x)
            for _ in range(20):
                x = jnp.tanh(self.trunk.second(x))
            return self.head(self.dropout(x))

    config, key, x = small.config(), jax.random.key(0), jnp.float32(X[:5])
    data, net, dropout = small.dataset(X, Y), architecture(Long).as_built(), uq.Dropout(passes=2)
    recipe = config.resolve(data, [config.split(data)]).recipe(data.schema)
    recipe, arrays = recipe.replace(architecture=net), jax.vmap(net.init)(key[None])._asdict()
    assert isinstance(dropout._after_trunk(recipe, x)[1], dict)
    found = jax.jit(dropout.outputs)(recipe, arrays, x, key)
    monkeypatch.setattr(uq.Dropout, "_after_trunk", lambda _, *same: same)
    by_row = jax.jit(lambda: dropout.outputs(recipe, arrays, x, key))()
    np.testing.assert_allclose(found, by_row, atol=1e-6)


@slow
def test_a_stopped_fit_resumes_with_its_own_start_only(heads, tmp_path):
    class Stop(uq.Listener):
        def block(self, block):
            if block.step == 40:
                raise ZeroDivisionError

    again = functools.partial(fit, method=uq.Ensemble(members=8), workdir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        again(start=pretrained(), log=Stop(), checkpoint_every=1e-9)
    with pytest.raises(uq.InputError, match="start"):
        again(start=Trunk(nnx.Rngs(0)))
    np.testing.assert_array_equal(again(start=pretrained()).predict(X).mean, heads.predict(X).mean)


@slow
def test_dropout_in_a_frozen_trunk_serves_the_dropout_method():
    model = fit(method=uq.Dropout(passes=5))
    assert model.predict(X).epistemic_std.min() > 0


def test_frozen_layers_keep_their_statistics_and_others_update_them():
    key, x = jax.random.key(0), jnp.asarray(X[:8], jnp.float32)
    assert set(architecture(Noisy).init(key).state) == {"norm.mean", "norm.var"}
    scaled = architecture(trainable=("*.scale",)).as_built()
    _, state = scaled.apply(scaled.init(key), x, key, "train")
    assert set(state) == {"trunk.norm.mean", "trunk.norm.var"} and state["trunk.norm.mean"].any()

    probe = architecture().as_built()
    trained, predicted = (probe.apply(probe.init(key), x, key, m)[0] for m in ("train", "predict"))
    np.testing.assert_array_equal(trained, predicted)


def test_weights_that_the_factory_loads_are_arguments_and_not_constants():
    loaded = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32)

    def network(inputs, outputs, rngs):
        net = Net(inputs, outputs, rngs)
        net.trunk.second.kernel = nnx.Param(jnp.asarray(loaded))
        return net

    def run(net, key):
        return net.apply(net.init(key), jnp.ones((2, 2)), key, "train")

    net = architecture(network).as_built()
    np.testing.assert_array_equal(net.frozen["trunk.second.kernel"], loaded)
    text = jax.jit(run).lower(net, jax.random.key(0)).as_text()
    assert not [line for line in text.splitlines() if "constant" in line and "24x24" in line]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(uq.InputError, match=r"'haed\.\*' matches no weight.*head\.kernel"):
        architecture(trainable=("head", "haed.*"))


def test_a_part_is_found_in_any_form():
    trunk, net = pretrained(), architecture(trainable=())
    state = nnx.state(trunk)
    forms = trunk, {"trunk": trunk}, state, nnx.to_pure_dict(state), {"trunk": state}
    for form in *forms, {"trunk.norm": trunk.norm}, {"trunk.norm.mean": np.full(WIDTH, 0.25)}:
        own, frozen = read_start(net, form)
        assert not frozen and not net.is_whole(own)
        np.testing.assert_array_equal(own.state["trunk.norm.mean"], np.full((1, WIDTH), 0.25))
    start = jax.tree.map(lambda array: array[0], read_start(net, trunk)[0])
    recipe = small.config().resolve(data := small.dataset(X, Y), [small.config().split(data)])
    recipe = recipe.recipe(data.schema).replace(architecture=net)
    first, second = (recipe.method.init(recipe, jax.random.key(n), start).params for n in (0, 1))
    assert {p for p in first if (first[p] != second[p]).any()} == {"head.kernel"}
    zeros = np.zeros(2)
    assert list(start_bytes({"a": zeros})) != list(start_bytes({"b": zeros}))


def test_members_draw_their_own_adapters_unless_those_have_been_trained():
    net, given = architecture(Adapted, ("*.lora_*",)), Adapted(2, 2, nnx.Rngs(1))
    assert list(read_start(net, given)[0].params) == ["trunk.second.lora.lora_b"]
    given.trunk.second.lora.lora_b[...] += 1
    assert net.is_whole(read_start(net, given)[0])
    assert read_start(net, Net(2, 2, nnx.Rngs(1)))[0] is None


def test_frozen_weights_that_a_start_leaves_random_are_named():
    with pytest.warns(uq.UqflaxWarning, match=r"lacks the frozen trunk\.second\.kernel, so"):
        read_start(architecture(), {"trunk.first": pretrained().first})


def without_second():
    trunk = pretrained()
    del trunk.second
    return trunk


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: pretrained(width=5), r"trunk\.first\.bias is \[5\] in start, but \[24\]"),
        (without_second, r"trunk\.second\.bias is absent in start"),
        (lambda: {"head.kernle": np.ones(2)}, r"head\.kernle is \[2\] in start, but absent"),
        (lambda: {"bias": np.ones(WIDTH)}, r"bias of start fits in each of 'trunk\.first', "),
        (lambda: {"trunk": pretrained(), "trunk.first.bias": 1}, r"trunk\.first\.bias twice"),
        (lambda: [pretrained(), Trunk(nnx.Rngs(0))], r"frozen weight trunk\.\S+ differs"),
        (lambda: [pretrained(), pretrained().first], r"Only some parts .* trunk\.norm"),
        (dict, "holds no weights"),
        (lambda: "weights.npz", "not str"),
    ],
)
def test_a_start_that_does_not_fit_is_refused_by_name(start, message):
    with pytest.raises(uq.InputError, match=message):
        read_start(architecture(), start())


@slow
def test_laplace_over_a_linear_head_is_the_exact_posterior():
    result = uq.studies.sbc(
        X[:20],
        network=Net,
        method=uq.Laplace(prior_scale=1.0, draws=40),
        likelihood=uq.Gaussian(noise_sd=0.3),
        training=uq.Training(trainable="head", steps=3000, learning_rate=0.05, clip_norm=None),
        replicates=100,
    )
    assert set(result.shapes.values()) == {"uniform"}
