"""Every program that a fit or a prediction compiles also lowers for GPUs and TPUs, with no float64.

The cases run on the CPU in a process of their own, where uqflax is told that it has an accelerator.
Whatever JAX lowers there is lowered again for each platform, so a new program needs no entry here.
To see the programs of some cases: python -m tests.test_lowering CASE ...
"""

import json
import re
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.likelihoods import LIKELIHOODS
from uqflax.methods import METHODS

PLATFORMS = "cuda", "tpu"
FLOAT64 = re.compile(r"(?<=[<x])f64>")
TRAINING = uq.Training(steps=4, batch_size=12, check_every=4, learning_rate=1e-3)
TINY = {"members": 2, "passes": 2, "chains": 2, "draws": 4, "warmup": 20, "thin": 2}
TINY |= {"snapshots": 2, "snapshot_every": 2, "warmup_cycles": 1, "random_features": 16}
RANDOM = np.random.default_rng(0)
X, Y = small.curve()
IMAGES, LABELS = RANDOM.integers(256, size=(len(X), 8, 8, 1), dtype=np.uint8), small.labels(Y)
TOKENS = {"ids": RANDOM.integers(6, size=(len(X), 5)), "mask": RANDOM.random((len(X), 5)) < 0.8}


class Tagger(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.embed = nnx.Embed(6, 6, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
        self.head = nnx.Linear(6, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.attention(self.embed(x["ids"]), mask=x["mask"][:, None, None]))


def mixup(batch, key):
    share = jax.random.beta(key, 0.2, 0.2)
    return jax.tree.map(lambda a: share * a + (1 - share) * a[::-1], batch)


def tiny(name):
    method = METHODS[name]()
    return method.replace(**{key: value for key, value in TINY.items() if key in vars(method)})


def use(x=X, y=Y, method="ensemble", training=None, **changes):
    method = tiny(method) if isinstance(method, str) else method
    training = TRAINING.replace(**training or {})
    model = small.fit(x, y, method=method, training=training, **changes)
    model.predict(x)
    return model


def streamed_images():
    training = {"precision": "bfloat16", "crop": 1, "flip": True}
    use(IMAGES, LABELS, network="cnn", training=training, hardware=uq.Hardware(stream=True))


def likelihoods():
    for name in LIKELIHOODS:
        use(y=LABELS if name == "categorical" else np.c_[Y, X[:, 0]], likelihood=name)


def recipes():
    use(y=LABELS, training={"augment": mixup, "label_smoothing": 0.1, "ema": 0.9, "accumulate": 2})


def tokens():
    given = {"mask": TOKENS["mask"], "network": Tagger, "task": "classification"}
    use(TOKENS, TOKENS["ids"] % 3, **given)
    use(TOKENS, TOKENS["ids"] % 3, "sngp", {"trainable": ["head.*"]}, **given)


def sharded(directory):
    use(hardware=uq.Hardware(data_axis=3))
    wide = {"network": uq.MLP(width=48, depth=2), "hardware": uq.Hardware(model_axis=3)}
    use(**wide, workdir=directory, checkpoint_every=0)
    uq.load(directory).predict(X)


def baselines():
    hardware = uq.Hardware(model_axis=3, stream=True)
    use(method="sghmc", network=uq.MLP(width=48, depth=2), hardware=hardware)
    use(IMAGES, LABELS, "sngp", {"precision": "bfloat16"}, network="resnet", hardware=hardware)


def studies():
    function = use().as_function()
    jax.jit(jax.grad(lambda x: function(x).mean.sum()))(jnp.float32(X))
    uq.studies.sbc(method=tiny("variational"), training=TRAINING, replicates=6, progress=False)


def faulty():
    """What the test must notice."""
    with jax.enable_x64():
        jax.jit(jnp.exp)(np.float64(1))
    jax.jit(jax.lax.linalg.schur)(np.eye(2, dtype=np.float32))


def cases(directory):
    named = streamed_images, likelihoods, recipes, tokens, baselines, studies, faulty
    return {name: lambda name=name: use(method=name) for name in METHODS} | {
        "nuts": lambda: use(method=tiny("mcmc").replace(sampler="nuts"), network=uq.MLP(depth=0)),
        "diagonal": lambda: use(y=LABELS, method=tiny("laplace").replace(curvature="diagonal")),
        "heads": lambda: use(training={"trainable": ["head.*"]}),
        "sharded": lambda: sharded(directory),
        **{case.__name__: case for case in named},
    }


def lower_everything(names):
    """By case, the names of its programs and what was wrong with them."""
    from jax._src import pjit  # Both a call and `jit(f).trace(...).lower(...)` go through it.

    lower, found = pjit._resolve_and_lower, {}

    def lower_for_all(*args, **options):
        # The float64 arithmetic of a `Predictive` is put on the host's CPU on any machine.
        if jax.config.jax_default_device is None:
            found[case]["programs"].append(name := options["name"])
            for platform in PLATFORMS:
                try:
                    module = lower(*args, **options | {"lowering_platforms": (platform,)})
                    fault = FLOAT64.search(str(module.stablehlo())) and "float64"
                except Exception as error:
                    fault = repr(error)
                found[case]["faults"] += [f"{name} on {platform}: {fault}"] if fault else []
        return lower(*args, **options)

    pjit._resolve_and_lower, jax.default_backend = lower_for_all, lambda: "gpu"
    jax.config.update("jax_num_cpu_devices", 3)
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    with TemporaryDirectory() as directory:
        for case in names:
            found[case] = {"programs": [], "faults": []}
            cases(directory)[case]()
    return found


QUICK = ["streamed_images", "faulty"]
SLOW = [name for name in cases(None) if name not in QUICK]


def lowered(names):
    command = [sys.executable, "-m", "tests.test_lowering", *names]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def quick():
    return lowered(QUICK)


def test_float64_and_an_operation_for_cpus_alone_are_noticed(quick):
    faults = [fault.split("(")[0] for fault in quick["faulty"]["faults"]]
    assert faults == [
        *(f"exp on {platform}: float64" for platform in PLATFORMS),
        *(f"schur on {platform}: NotImplementedError" for platform in PLATFORMS),
    ]


def test_streamed_convolutions_in_bfloat16_lower(quick):
    assert {"start", "advance", "positions"} <= set(quick["streamed_images"]["programs"])
    assert not quick["streamed_images"]["faults"]


@pytest.mark.slow
def test_every_method_and_feature_lowers():
    found = lowered(SLOW)
    assert all("advance" in found[name]["programs"] for name in SLOW)
    assert not {name: found[name]["faults"] for name in SLOW if found[name]["faults"]}


if __name__ == "__main__":
    print(json.dumps(lower_everything(sys.argv[1:]), indent=1))
