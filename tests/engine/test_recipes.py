"""Augmentation, label smoothing, EMA, accumulation and metrics, against steps taken in NumPy."""

import functools
import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

import uqflax as uq
from tests import small
from tests.model.host import Signal
from uqflax.engine.feed import DeviceData
from uqflax.engine.sgd import SGD, moving_average
from uqflax.engine.task import replicate
from uqflax.model.config import Config
from uqflax.model.provenance import provenance_of
from uqflax.model.train import tasks_for
from uqflax.networks import Weights

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 2))  # a prime number of rows, which no count of parts divides
LABELS = RNG.permutation(23) % 3
ONE_HOT = np.eye(3)[LABELS]
RATE, STEPS = 0.5, 12


def linear(inputs, outputs, rngs):
    return nnx.Linear(
        inputs, outputs, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs
    )


def mixup(batch, key, alpha=0.2):
    share = jax.random.beta(key, alpha, alpha)
    return jax.tree.map(lambda a: share * a + (1 - share) * a[::-1], batch)


def blur_labels(batch, key):
    return batch._replace(x=2 * batch.x, y=0.7 * batch.y + 0.3 * jnp.roll(batch.y, 1, axis=-1))


def accuracy(outputs, batch):
    return {"accuracy": outputs.argmax(axis=-1) == batch.y.argmax(axis=-1)}


def fit(x=X, y=LABELS, members=1, arguments=(), **training):
    """Plain gradient descent on all rows at once."""
    plain = {"steps": STEPS, "batch_size": len(y), "check_every": 4, "validation_fraction": 0}
    plain |= {"optimizer": "sgd", "schedule": f"constant_schedule(value={RATE})", "clip_norm": None}
    settings = {
        "method": uq.Ensemble(members=members),
        "network": linear,
        "task": "classification",
        "training": uq.Training(**plain | training),
        "splits": uq.Splits(test_fraction=0, calibration_fraction=0, independent=True),
        "scaling": uq.Scaling(standardise=False),
    }
    return uq.fit(x, y, **settings | dict(arguments))


def descend(x, targets, steps=STEPS):
    """The (steps, 2, 3) kernels after each step, and the (steps,) losses before it."""
    kernel, kernels, losses = np.zeros((2, 3)), [], []
    for _ in range(steps):
        log_p = special.log_softmax(x @ kernel, axis=1)
        losses.append(-(targets * log_p).sum(axis=1).mean())
        kernel = kernel - RATE * x.T @ (np.exp(log_p) - targets) / len(x)
        kernels.append(kernel)
    return np.array(kernels), np.array(losses)


def averaged(values, decay):
    averages = [0 * values[0]]
    for step, value in enumerate(values):
        kept = min(decay, step / (step + 9))
        averages.append(kept * averages[-1] + (1 - kept) * value)
    return averages[1:]


class Watcher(uq.Listener):
    def __init__(self, every=1):
        self.networks_every, self.seen, self.values = every, {}, []

    def block(self, block):
        self.values.append(block.values)

    def networks(self, block, networks):
        self.seen[block.step] = networks


@pytest.fixture(scope="module")
def whole_recipe(tmp_path_factory):
    watcher, workdir = Watcher(), tmp_path_factory.mktemp("recipe")
    training = {"augment": blur_labels, "label_smoothing": 0.1, "ema": 0.4, "accumulate": 4}
    arguments = {"log": watcher, "workdir": workdir}
    again = functools.partial(fit, arguments=arguments, metrics=accuracy, **training)
    kernels, losses = descend(2 * X, 0.9 * (0.7 * ONE_HOT + 0.3 * np.roll(ONE_HOT, 1, 1)) + 0.1 / 3)
    return again(), averaged(kernels, 0.4), losses, watcher, workdir, again


def test_a_whole_recipe_takes_the_steps_of_one_large_batch_and_keeps_their_average(whole_recipe):
    model, averages, losses, *_ = whole_recipe
    np.testing.assert_allclose(model.networks()[0].kernel[...], averages[-1], atol=1e-6)
    np.testing.assert_allclose(model.history.training_loss, losses.reshape(3, 4).mean(1), 1e-5)


def test_a_callback_sees_the_networks_as_they_are_at_its_step(whole_recipe):
    _, averages, _, watcher, *_ = whole_recipe
    assert list(watcher.seen) == [4, 8, 12]
    for step, (network,) in watcher.seen.items():
        np.testing.assert_allclose(network.kernel[...], averages[step - 1], atol=1e-6)


def test_metrics_reach_the_history_the_log_and_the_listeners(whole_recipe):
    model, _, _, watcher, workdir, _ = whole_recipe
    lines = (workdir / "log.jsonl").read_text().splitlines()
    for logged in [json.loads(line)["values"] for line in lines], watcher.values:
        values = [each["training_accuracy"][0] for each in logged]
        np.testing.assert_allclose(values, model.history.training_accuracy)


def test_loading_imports_no_function_of_a_recipe(whole_recipe, monkeypatch):
    model, *_, workdir, again = whole_recipe
    monkeypatch.setattr("pkgutil.resolve_name", lambda name: pytest.fail(f"imported {name}"))
    loaded = uq.load(workdir, network=linear)
    assert loaded.config.to_json() == model.config.to_json()
    with pytest.raises(uq.InputError, match="If you trust it"):
        loaded.config.training.augment(None, None)
    assert again().config.training == model.config.training
    with pytest.raises(uq.InputError, match="ema"):
        again(ema=0.5)


def test_another_augmentation_of_the_same_name_is_another_run():
    def origin(augment):
        data, config = small.dataset(*small.curve()), small.config(augment=augment)
        return provenance_of(config.resolve(data, [config.split(data)]), data, None, None)

    def scaling(factor):
        return lambda batch, key: mixup(batch._replace(x=factor * batch.x), key)

    assert origin(scaling(2.0)) == origin(scaling(2.0)) != origin(scaling(3.0))
    assert origin(scaling(np.array([1.0, 2]))) != origin(scaling(np.array([1.0, 3])))


def test_a_recipe_is_saved_only_as_far_as_it_is_set():
    config = Config(network="mlp", likelihood="gaussian")
    training = uq.Training(augment=f"{__name__}.mixup(alpha=1)", accumulate=2)
    plain, saved = (c.to_json()["training"] for c in (config, config.replace(training=training)))
    assert saved == plain | {"augment": f"{__name__}.mixup(alpha=1)", "accumulate": 2}
    assert not plain.keys() & {"augment", "accumulate", "ema", "label_smoothing", "metrics"}


def test_validation_scores_the_average_on_rows_as_they_are_also_when_streamed():
    def row_number(outputs, batch):
        return {f"row_{i}": jnp.isclose(batch.x[:, 0], X[i, 0]) for i in range(len(X))}

    def metrics(outputs, batch):
        return accuracy(outputs, batch) | row_number(outputs, batch)

    training = {"augment": blur_labels, "label_smoothing": 0.2, "ema": 0.9, "accumulate": 5}
    streamed = {"hardware": uq.Hardware(stream=True)}
    model = fit(arguments=streamed, metrics=metrics, validation_fraction=0.3, **training)
    held = model.history.filter(like="validation_row").iloc[0].to_numpy() > 0
    held = held[np.argsort([int(c[15:]) for c in model.history.filter(like="validation_row")])]
    assert held.sum() == 7
    targets = 0.8 * (0.7 * ONE_HOT + 0.3 * np.roll(ONE_HOT, 1, 1)) + 0.2 / 3
    averages = averaged(descend(2 * X[~held], targets[~held])[0], 0.9)[3::4]
    logits = X[held] @ np.array(averages)
    nll = -(special.log_softmax(logits, axis=-1) * ONE_HOT[held]).sum(axis=-1).mean(axis=1)
    np.testing.assert_allclose(model.history.validation_nll, nll, rtol=1e-5)
    right = (logits.argmax(axis=-1) == LABELS[held]).mean(axis=1)
    np.testing.assert_allclose(model.history.validation_accuracy, right, rtol=1e-5)
    np.testing.assert_allclose(model.networks()[0].kernel[...], averages[nll.argmin()], atol=1e-6)


def test_the_average_covers_batch_statistics_and_leaves_constants_and_counters():
    def weights(value):
        state = {"mean": jnp.float32(value), "mask": jnp.float32(-np.inf), "n": jnp.int32(value)}
        return Weights({}, state)

    state = moving_average(weights(0), weights(8), 0.75, jnp.int32(1000)).state
    assert state == {"mean": 2, "mask": -np.inf, "n": 8}


def test_the_plan_counts_one_part_of_the_activations_and_the_average():
    def cost(**training):
        data, config = small.dataset(*small.curve(5000)), small.config(batch_size=4096, **training)
        split = config.split(data)
        tasks = tasks_for(config.resolve(data, [split]), data, split)
        return SGD().cost(DeviceData.from_tasks(data.x, tasks), tasks[0].recipe)

    plain = cost()
    assert cost(accumulate=8).activation_bytes < plain.activation_bytes / 7
    assert cost(ema=0.9).state_bytes == plain.state_bytes + plain.result_bytes


class Loss(nnx.Variable):
    pass


class Penalised(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.layer = linear(inputs, outputs, rngs)
        self.z = Loss(jnp.zeros(()))

    def __call__(self, x):
        logits = self.layer(x)
        self.z[...] = 0.1 * (logits**2).mean()
        self.sow(nnx.Intermediate, "size_metric", (logits**2).mean(axis=1))
        return logits


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_a_loss_that_the_network_leaves_trains_and_a_sown_metric_is_only_logged():
    model = fit(arguments={"network": Penalised}, accumulate=2)
    kernel, sizes = np.zeros((2, 3)), []
    for _ in range(STEPS):
        sizes.append(((logits := X @ kernel) ** 2).mean())
        kernel -= RATE * X.T @ (special.softmax(logits, 1) - ONE_HOT + 0.2 * logits / 3) / len(X)
    np.testing.assert_allclose(model.networks()[0].layer.kernel[...], kernel, atol=1e-6)
    expected = np.reshape(sizes, (3, 4)).mean(axis=1)
    np.testing.assert_allclose(model.history.training_size_metric, expected, rtol=1e-5)


class Reader(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.layer = linear(2, outputs, rngs)

    def __call__(self, x):
        return self.layer(x["values"])


@pytest.mark.parametrize(
    ("training", "arguments", "message"),
    [
        ({"augment": lambda batch: batch}, {}, r"augment must take \(batch, key\)"),
        ({"augment": lambda batch, key: batch.x}, {}, "augment must return a batch"),
        ({"augment": lambda b, key: b._replace(x=b.x[:5])}, {}, r"batch.x the shape \(5, 2\)"),
        ({"metrics": lambda outputs, batch: outputs}, {}, "metrics must return a dict"),
        ({"metrics": lambda o, batch: {"top": o.max()}}, {}, "'top' has shape .* for each row"),
        ({"metrics": lambda o, batch: {"loss": o}}, {}, "'loss' is logged already"),
        ({"label_smoothing": 0.1}, {"task": "regression"}, "label_smoothing needs classes"),
        ({"label_smoothing": 0.1}, {"method": "laplace"}, "Laplace approximate the posterior"),
        ({"augment": mixup}, {"method": "variational"}, "An augment that changes y would"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(training, arguments, message):
    with pytest.raises(uq.InputError, match=message):
        fit(arguments=arguments, **training)


def test_no_label_smoothing_suits_every_fit():
    assert uq.Training(label_smoothing=0) == uq.Training()


def test_ids_cannot_be_blended():
    with pytest.raises(uq.InputError, match=r"turned batch.x\['ids'\] from int32 into float32"):
        fit({"values": X, "ids": LABELS}, arguments={"network": Reader}, augment=mixup)


@pytest.mark.slow
def test_mixup_keeps_a_linear_law_with_dict_inputs_and_numbers():
    x = RNG.normal(size=(400, 2))
    arguments = {"network": Reader, "task": None, "likelihood": uq.Gaussian(noise_sd=1.0)}
    model = fit({"values": x}, x @ [2.0, -1], 2, arguments, augment=mixup, steps=60)
    for network in model.networks():
        np.testing.assert_allclose(network.layer.kernel[:, 0], [2, -1], atol=1e-3)
    losses = model.history.pivot(index="step", columns="member", values="training_loss")
    assert losses[0].iloc[0] != losses[1].iloc[0]  # Each member mixes in its own way.
    np.testing.assert_allclose(losses.iloc[-1], -stats.norm.logpdf(0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", [uq.Ensemble(members=3), uq.SWAG(draws=4, snapshots=3)])
def test_accumulation_changes_a_fit_by_rounding_alone(method):
    x, y = small.curve()
    whole, in_parts = (
        small.fit(x, y, method=method, training=uq.Training(**small.TRAINING, accumulate=parts))
        for parts in (1, 3)
    )
    np.testing.assert_allclose(in_parts.predict(x).mean, whole.predict(x).mean, rtol=1e-4)


@pytest.mark.slow
def test_a_recipe_resumes_to_the_same_bits_and_splits_over_devices(tmp_path):
    x, y = small.curve()
    recipe = {"augment": mixup, "ema": 0.9, "accumulate": 3, "metrics": accuracy}
    training = uq.Training(**small.TRAINING | recipe, label_smoothing=0.1)
    fit = functools.partial(small.fit, x, small.labels(y), training=training)
    with pytest.raises(uq.Stopped):
        fit(workdir=tmp_path, log=Signal(signal.SIGTERM, 0, 60))
    whole, resumed = fit(), fit(workdir=tmp_path, log=(watcher := Watcher(every=50)))
    np.testing.assert_array_equal(resumed.predict(x).probs, whole.predict(x).probs)
    assert {step: len(seen) for step, seen in watcher.seen.items()} == {100: 3, 160: 3, 200: 3}
    spread = fit(hardware=uq.Hardware(data_axis=3))
    np.testing.assert_allclose(spread.predict(x).probs, whole.predict(x).probs, atol=1e-4)


@pytest.mark.slow
def test_accumulation_lowers_the_memory_of_the_compiled_step():
    def temporary_bytes(parts):
        data = small.dataset(*small.curve(5000))
        config = small.config(batch_size=2048, accumulate=parts).replace(network="mlp")
        split = config.split(data)
        tasks = tasks_for(config.resolve(data, [split]), data, split)
        replica = jax.tree.map(lambda array: array[0], replicate(tasks, 1))
        program, data = SGD(), DeviceData.from_tasks(data.x, tasks)
        state = jax.eval_shape(program.start, data, replica)
        compiled = jax.jit(program.advance).lower(data, replica, state, np.arange(2)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(1) / 4


@pytest.mark.slow
def test_masked_positions_are_smoothed_and_accumulated_as_one_batch():
    x, labels = RNG.normal(size=(23, 5, 2)), RNG.integers(3, size=(23, 5))
    mask = np.arange(5) <= RNG.integers(5, size=(23, 1))
    inputs, arguments = {"values": x, "mask": mask}, {"network": Reader}
    training = {"label_smoothing": 0.3, "accumulate": 4}
    model = fit(inputs, labels, arguments=arguments, **training)
    kernel = descend(x[mask], 0.7 * np.eye(3)[labels[mask]] + 0.1)[0][-1]
    np.testing.assert_allclose(model.networks()[0].layer.kernel[...], kernel, atol=1e-6)
    model = fit(inputs, labels, arguments=arguments, metrics=accuracy)
    right = (x @ np.array(model.networks()[0].layer.kernel)).argmax(axis=-1) == labels
    assert model.history.training_accuracy.iloc[-1] == pytest.approx(right[mask].mean())


@pytest.mark.slow
def test_the_target_of_each_pixel_moves_with_it():
    x = RNG.normal(size=(23, 4, 5, 2))
    labels = (x[..., 0] > 0).astype(int) + (x[..., 1] > 0)
    kernel = descend(x.reshape(-1, 2), np.eye(3)[labels.ravel()])[0][-1]
    model = fit(x, labels, arguments={"network": lambda rngs: linear(2, 3, rngs)}, flip=True)
    np.testing.assert_allclose(model.networks()[0].kernel[...], kernel, atol=1e-6)


@pytest.mark.slow
def test_a_callback_sees_whole_networks_around_a_frozen_trunk():
    training = uq.Training(**small.TRAINING, trainable="head.*", ema=0.9, validation_fraction=0)
    model = small.fit(*small.curve(), training=training, log=(watcher := Watcher(every=200)))
    for seen, kept in zip(watcher.seen[200], model.networks(), strict=True):
        np.testing.assert_array_equal(seen(jnp.float32(X)), kept(jnp.float32(X)))
