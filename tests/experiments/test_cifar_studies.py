"""The CIFAR studies: the recipe against Uncertainty Baselines' figures, and small copies run."""

import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from scripts import prepare_cifar100_corrupted
from scripts.prepare_fashion_mnist import write
from tests import small
from tests.scripts.test_launchers import Site
from uqflax.cli import compare
from uqflax.cli.flags import build, parse
from uqflax.methods import Batch

ROOT = Path(__file__).parents[2]
ROWS, TEST_ROWS = 200, 32
SMALL = """
import cifar10_study, {data}_study

cifar10_study.IMAGES, cifar10_study.BATCH_SIZE, cifar10_study.EPOCHS = {rows}, 64, 8

def get_config():
    config = {data}_study.get_config()
    config.layers, config.widen, config.methods.dropout.passes = 10, 1, 2
    return config
"""


@pytest.fixture(autouse=True)
def configs_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "configs")  # It undoes what parsing adds, too.


def resolved(data):
    """The file's values, and each method's config."""
    values = parse("compare", [f"--config={ROOT}/configs/{data}_study.py"], compare.FLAGS)
    rows = small.dataset(np.zeros((6, 8, 8, 3)), list("ab" * 3))
    return values, compare.configs_for(values, rows, build(compare.Study, values).variants())


@pytest.mark.parametrize(
    ("data", "method", "batch_size", "epoch", "peak", "drops", "epochs", "l2"),
    [
        ("cifar10", "ensemble", 512, 97, 0.4, (60, 120, 160), 200, 2e-4),
        ("cifar10", "dropout", 512, 97, 0.2, (60, 120, 160), 200, 3e-4),
        ("cifar10", "sngp", 256, 195, 0.2, (75, 150, 200), 250, 3e-4),
        ("cifar100", "single", 512, 97, 0.4, (60, 120, 160), 200, 2e-4),
        ("cifar100", "sngp", 256, 195, 0.16, (75, 150, 200), 250, 3e-4),
    ],
)
def test_the_recipe(data, method, batch_size, epoch, peak, drops, epochs, l2):
    training = resolved(data)[1][method].training
    assert (training.batch_size, training.steps) == (batch_size, epochs * epoch)
    assert training.weight_decay == 2 * l2 and training.rows_at_once * 8 == batch_size
    steps = np.arange(training.steps)
    level = peak * 0.2 ** np.digitize(steps // epoch, drops)
    expected = np.where(steps < epoch, peak * steps / epoch, level)
    np.testing.assert_allclose(jax.jit(jax.vmap(training.rate_at))(steps), expected, rtol=1e-5)


def test_a_drop_in_the_rate_leaves_the_velocity_as_keras_does():
    training = resolved("cifar10")[1]["single"].training
    weights, gradient, velocity = np.float32([100, -50]), np.float32([3, 0]), 0
    state = training.transformation(1.0).init(weights)
    for rate in (0.4, 0.4, 0.08, 0.08):
        update, state = training.transformation(rate).update(gradient, state, weights)
        step = -rate * (gradient + 2 * 2e-4 * weights)
        velocity = 0.9 * velocity + step
        np.testing.assert_allclose(update, 0.9 * velocity + step, rtol=1e-5)
        weights = weights + update


def test_images_are_cut_from_a_black_frame_of_two_pixels():
    image = np.arange(1.0, 61).reshape(5, 4, 3)
    framed = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    crops = [framed[i : i + 5, j : j + 4] for i in range(5) for j in range(5)]
    expected = {(c + 0.0).tobytes() for crop in crops for c in (crop, crop[:, ::-1])}
    mean, x = np.float32([3, 4, 5]), np.float32([0 * image, *[image] * 999])
    augment = resolved("cifar10")[1]["single"].training.augment
    moved = jax.jit(augment)(Batch(x - mean, np.zeros(1000), None), jax.random.key(0)).x + mean
    assert {each.tobytes() for each in np.float64(moved[1:])} == expected


def test_tfds_has_the_corrupted_sets_of_cifar_10():
    from tensorflow_datasets.image_classification.cifar10_corrupted import BENCHMARK_CORRUPTIONS

    names = [f"{name}_{severity}" for name in BENCHMARK_CORRUPTIONS for severity in "12345"]
    expected = {name: f"tfds:cifar10_corrupted/{name}:test" for name in names}
    assert resolved("cifar10")[0]["shifted"] == expected


def images(rows, seed):
    """Dark noise, in which the channel of the image's class is bright."""
    rng, labels = np.random.default_rng(seed), np.arange(rows) % 3
    bright = np.eye(3, dtype=np.uint8)[labels][:, None, None] * 127
    return rng.integers(128, size=(rows, 8, 8, 3), dtype=np.uint8) + bright, labels


def prepare(data, folder):
    """Stand-ins for the sets of a study. As in TFDS, only the clean ones name their classes."""
    (x, y), data_dir = images(TEST_ROWS, seed=1), str(folder / "tfds")
    noise = np.random.default_rng(2).integers(256, size=x.shape, dtype=np.uint8)
    count, other = {"cifar10": (10, "cifar100"), "cifar100": (100, "cifar10")}[data]
    classes = [f"thing {count - label}" for label in range(count)]
    write(f"{data}:3.0.2", {"train": images(ROWS, seed=0), "test": (x, y)}, classes, data_dir)
    for name in (other, "svhn_cropped"):
        write(f"{name}:3.0.2", {"test": (noise, y)}, list("0123456789"), data_dir)
    by_severity = [np.uint8(x + share * (1.0 * noise - x)) for share in np.linspace(0, 1, 5)]
    corruptions = {name[:-2] for name in resolved(data)[0]["shifted"]}
    if data == "cifar100":
        np.save(folder / "labels", np.tile(y, 5))
        for name in corruptions:
            np.save(folder / name, np.concatenate(by_severity))
        prepare_cifar100_corrupted.prepare(folder, data_dir)
    else:
        for name, level in ((name, level) for name in corruptions for level in range(5)):
            address, rows = f"cifar10_corrupted/{name}_{level + 1}:1.0.0", (by_severity[level], y)
            write(address, {"test": rows}, list("0123456789"), data_dir)
    return data_dir


def command(data, checkout):
    """The arguments of a small copy of the study, whose files are put in `checkout`."""
    shutil.copytree(ROOT / "configs", checkout / "configs")
    (checkout / "configs/small.py").write_text(SMALL.format(data=data, rows=ROWS))
    return ["compare", "--config=configs/small.py", f"--data_dir={prepare(data, checkout.parent)}"]


def real_uqflax(workdir):
    """For a fake worker, which has neither the package nor the bucket."""
    settings = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(("JAX_", "XLA_"))]
    settings += [f"PYTHONPATH={ROOT}", f"PATH={os.environ['PATH']}", "JAX_PLATFORMS=cpu"]
    program = shlex.join(["env", *settings, sys.executable, "-m", "uqflax"])
    return f'{program} "$@" --workdir={shlex.quote(str(workdir))}'


def check(workdir, corruptions):
    table = pd.read_csv(workdir / "comparison.csv")
    assert set(table.method) == {"single", "ensemble", "dropout", "sngp"}
    sets = table.groupby("kind").size() / 4
    assert sets.to_dict() == {"test": 1, "shifted": 5 * corruptions, "ood": 2}
    test, shifted = table[table.kind == "test"].set_index("method"), table[table.kind == "shifted"]
    np.testing.assert_allclose(test.nll, test.raw_nll)
    assert test.coverage.isna().all()  # There are no rows for conformal sets.
    assert table[table.kind == "ood"].auroc.between(0, 1).all()
    # Severity 1 is the test images, so this fails if numbered classes were matched wrongly.
    by_severity = shifted.groupby(["severity", "method"]).nll.mean()
    np.testing.assert_allclose(by_severity[1][test.index], test.nll, rtol=1e-3)
    assert (by_severity[5][test.index] != test.nll).all()
    return test


@pytest.mark.slow
def test_a_small_cifar_10_study_under_slurm(tmp_path):
    site = Site(tmp_path)
    site.job(f"{real_uqflax(tmp_path / 'out')} --nodistributed")
    done = site.slurm(*command("cifar10", site.checkout))
    assert done.returncode == 0, done.stderr
    assert check(tmp_path / "out", corruptions=15).accuracy["ensemble"] > 0.9


@pytest.mark.slow
def test_a_small_cifar_100_study_on_a_slice_of_two_hosts(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        hosts = f"--coordinator=127.0.0.1:{probe.getsockname()[1]} --processes=2 --process=$WORKER"
    site = Site(tmp_path)
    site.job(f"{real_uqflax(tmp_path / 'out')} {hosts}")
    arguments = *command("cifar100", site.checkout), "--workdir=gs://bucket/out"
    for action in (["create"], ["install"], ["run", *arguments]):
        done = site.tpu(*action, TPU_POLL_SECONDS="1" if "run" in action else "0")
        assert done.returncode == 0, done.stderr + site.read("workers/0/uqflax/job.log")
    check(tmp_path / "out", corruptions=17)
