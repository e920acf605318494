"""Loading runs no code unasked, and a run knows the user's own code when it sees it again."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from tests.model.host import outcome
from tests.model.test_resume import Heard, stop
from uqflax.cli.main import main
from uqflax.factories import Factory, as_factory
from uqflax.model.run_files import read_run
from uqflax.model.store import Store

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
X, Y = small.curve()
ROOT = str(Path(small.__file__).parents[1])


class Net(nnx.Module):
    def __init__(self, inputs, outputs, rngs, act):
        self.first, self.act = nnx.Linear(inputs, 8, rngs=rngs), act
        self.last = nnx.Linear(8, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        return self.last(self.act(self.first(x)))


def with_activation(act):
    return lambda inputs, outputs, rngs: Net(inputs, outputs, rngs, act)


TANH, RELU = with_activation(nnx.tanh), with_activation(nnx.relu)


@pytest.fixture
def forged(model, tmp_path, monkeypatch):
    """Saves a run in k whose config names code, beside a module that leaves a mark if it runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    small.table().to_csv("new.csv", index=False)

    def forge(**changes):
        model.save("k")
        Path("k/helper.py").write_text("from optax import adamw as opt\nopen('ran', 'w').close()")
        run = read_run("k")
        config = run.description["config"]
        for name, text in changes.items():
            (config if name in config else config["training"])[name] = text
        with Store.open("k", overwrite=True) as store:
            store.save(run)

    yield forge
    for name in ("k", "k.helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["network", "likelihood", "method"])
@pytest.mark.parametrize(
    "text",
    [
        "k.helper.opt()",
        "uqflax.files.os.system(command='touch ran')",
        "mlp(width=k.helper.opt)",
    ],
)
def test_saved_text_imports_nothing_unasked(forged, name, text):
    forged(**{name: text})
    with pytest.raises(uq.InputError, match=f"--trust_code.*pass {name}="):
        uq.load("k")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "predict --data=new.csv",
        "evaluate --data=new.csv",
        "recalibrate --data=new.csv --output=again",
        "suggest --training_range",
        "sensitivity --samples=128",
    ],
)
def test_every_command_that_loads_asks_first(forged, command, capsys):
    forged(network="k.helper.opt()")
    assert main([*command.split(), "--workdir=k"]) == 2
    assert "--trust_code" in capsys.readouterr().err and not Path("ran").exists()
    main([*command.split(), "--workdir=k", "--trust_code"])
    assert Path("ran").exists() and not Path("again").exists()


@pytest.mark.parametrize("trust_code", [False, True])
def test_an_optimiser_is_imported_only_to_train_again(forged, model, trust_code):
    forged(optimizer="k.helper.opt()")
    loaded = uq.load("k", trust_code=trust_code)
    np.testing.assert_array_equal(outcome(loaded), outcome(model))
    loaded.save("again")
    saved = json.loads(Path("again/config.json").read_text())
    assert saved["config"]["training"]["optimizer"] == "k.helper.opt()"
    assert not Path("ran").exists()
    if trust_code:
        assert loaded.config.training.transformation(0.1) and Path("ran").exists()
    else:
        with pytest.raises(uq.InputError, match="--trust_code"):
            loaded.config.training.transformation(0.1)


def own_optimiser(learning_rate):
    return optax.sgd(learning_rate)


def test_a_repeated_fit_can_train_on_with_the_optimiser_that_it_was_given(tmp_path):
    training = uq.Training(**small.TRAINING, optimizer=own_optimiser)
    for _ in range(2):
        model = small.fit(X, Y, training=training, workdir=tmp_path)
        assert model.predictor.recipe.training.transformation(0.1)


def test_a_changed_lambda_is_refused_when_resuming_repeating_and_loading(tmp_path):
    stop(tmp_path, network=TANH)
    with pytest.raises(uq.InputError, match=r"different unfinished run.*other outputs"):
        small.fit(X, Y, network=RELU, workdir=tmp_path)
    model = small.fit(X, Y, network=TANH, workdir=tmp_path, log=(heard := Heard()))
    assert heard.steps[0] == (0, 100)
    with pytest.raises(uq.InputError, match="network gives other predictions"):
        small.fit(X, Y, network=RELU, workdir=tmp_path)
    with pytest.raises(uq.InputError, match="network gives other predictions"):
        uq.load(tmp_path, network=RELU)
    rounded = with_activation(lambda x: 2 * nnx.sigmoid(2 * x) - 1)  # tanh, as elsewhere rounded
    np.testing.assert_allclose(outcome(uq.load(tmp_path, network=rounded)), outcome(model), 1e-4)


def test_a_sweep_reuses_no_cell_of_a_changed_lambda(tmp_path, monkeypatch):
    settings = small.SETTINGS | {"search": {"learning_rate": [0.02]}, "workdir": tmp_path}
    monkeypatch.setattr("uqflax.model.fit.train", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        uq.studies.sweep(X, Y, **settings | {"network": TANH})
    with pytest.raises(uq.InputError, match=r"different sweep.*other outputs"):
        uq.studies.sweep(X, Y, **settings | {"network": RELU})


def test_another_built_in_network_of_the_same_shapes_is_refused(model, tmp_path):
    model.save(tmp_path)
    with pytest.raises(uq.InputError, match="network gives other predictions"):
        uq.load(tmp_path, network=uq.MLP(width=16, depth=1, activation="tanh"))


def arguments(scale=0.1):
    """Fresh objects, whose plain text holds addresses or leaves values out."""
    large = np.zeros(5000)
    large[2500] = scale
    return [
        nnx.initializers.normal(scale),
        functools.partial(nnx.leaky_relu, negative_slope=scale),
        [nnx.relu, {"gain": lambda x: scale * x}],
        optax.linear_schedule(scale, 0, 10),
        large,
        nnx.Linear(2, 2, kernel_init=nnx.initializers.normal(scale), rngs=nnx.Rngs(0)),
    ]


def texts(scale=0.1):
    return [Factory(Net, {"act": value}).text() for value in arguments(scale)]


def test_arguments_are_told_apart_by_content():
    assert texts() == texts() and " at 0x" not in str(texts())
    assert not set(texts()) & set(texts(0.2))
    for act in (nnx.relu, nnx.tanh, jax.nn.gelu):
        assert as_factory(Factory(Net, {"act": act}).text()).arguments["act"] is act


@pytest.mark.slow
def test_a_partial_with_a_function_resumes_in_a_new_process(tmp_path):
    script = f"""
import functools, json, jax
jax.config.update("jax_disable_most_optimizations", True)
from tests.model.test_own_code import Net, nnx, stop, texts
stop({str(tmp_path)!r}, network=functools.partial(Net, act=nnx.relu))
print(json.dumps(texts()))
"""
    environment = os.environ | {"PYTHONPATH": ROOT}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(printed) == texts()
    network = functools.partial(Net, act=nnx.relu)
    model = small.fit(X, Y, network=network, workdir=tmp_path, log=(heard := Heard()))
    assert heard.steps[0] == (0, 100)
    np.testing.assert_array_equal(outcome(uq.load(tmp_path, trust_code=True)), outcome(model))
