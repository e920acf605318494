"""Data, test data and the work directory in a bucket, on one host and under scripts/tpu.sh."""

import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import uqflax as uq
from tests.infrastructure.commands import INTERRUPTED, check_as_if_uninterrupted, line, write_data
from tests.scripts.test_launchers import SUSPEND, Site

BUCKET = "gs://bucket/study"


def copy(machine, *pairs):
    script = "import fsspec\nfs = fsspec.filesystem('gs')\n"
    for way, source, target in pairs:
        script += f"fs.{way}({source!r}, {target!r}, recursive=True)\n"
    machine.output(sys.executable, "-c", script)


@pytest.fixture
def machine_with_data(bucket):
    write_data(bucket.root)
    copy(bucket, *[("put", name, f"{BUCKET}/{name}") for name in ("runs.csv", "new.csv")])
    for file in bucket.root.glob("*.csv"):
        file.unlink()
    bucket.env["PLACE"] = str(bucket.root)
    return bucket


def test_a_killed_fit_resumes_and_loads(machine_with_data):
    machine = machine_with_data
    command = *INTERRUPTED, *line("fit", BUCKET), "--checkpoint_every=0"
    killed = machine.call(*command, KILL="1")
    assert killed.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL), killed.stderr
    assert f"Saved in {BUCKET}/out" in machine.output(*command)
    predict = "predict", f"--workdir={BUCKET}/out", f"--data={BUCKET}/new.csv"
    machine.output(*INTERRUPTED, *predict, f"--output={BUCKET}/out/predicted.csv")
    copy(machine, ("get", f"{BUCKET}/out", "out"))
    check_as_if_uninterrupted("fit", machine.root, repeats=2)
    plain = machine.root / "plain"
    expected = uq.load(plain / "out").predict(plain / "new.csv").mean.ravel()
    predicted = np.genfromtxt(machine.root / "out/predicted.csv", delimiter=",", names=True)
    np.testing.assert_allclose(predicted["energy_mean"], expected, rtol=1e-4)
    assert not (machine.root / "out/checkpoints/progress").exists()


def test_every_source_of_data_is_read(bucket):
    """Those tests use a file system in memory, unless they are given an emulator."""
    tests = Path(__file__).parents[1] / "data/test_buckets.py"
    done = bucket.call(
        "pytest", "-n0", "-q", f"--basetemp={bucket.root}/tests", tests, UQFLAX_TEST_ALL="1"
    )
    assert done.returncode == 0, done.stdout


def test_two_hosts_each_read_their_share_of_a_file(bucket):
    x = np.random.default_rng(0).integers(256, size=(41, 4, 4, 1), dtype=np.uint8)
    np.savez(bucket.root / "a.npz", x=x, y=np.arange(41) % 3)
    copy(bucket, ("put", "a.npz", f"{BUCKET}/a.npz"))
    script = f"""
import sys, numpy as np, uqflax as uq
from uqflax.data.sources import load_images
from uqflax.tables import memory, shares
shares.LEAST_BYTES = memory.NEVER_LARGE = memory.LARGE_SHARE = 0
uq.join_hosts("127.0.0.1:8476", 2, int(sys.argv[1]))
with shares.together():
    x, _ = load_images("{BUCKET}/a.npz")
np.savez("read-" + sys.argv[1], own=x.local, whole=x[:])
"""
    first = bucket.start(sys.executable, "-c", script, "0")
    bucket.output(sys.executable, "-c", script, "1")
    assert first.wait(900) == 0
    for host, own in enumerate([x[:20], x[20:]]):
        read = np.load(bucket.root / f"read-{host}.npz")
        np.testing.assert_array_equal(read["own"], own)
        np.testing.assert_array_equal(read["whole"], x)


def test_a_host_sees_what_another_wrote_after_it_had_listed_the_folder(bucket):
    script = f"""
import fsspec
from uqflax.files import Directory
folder, other = Directory("{BUCKET}").path, fsspec.filesystem("gs", skip_instance_cache=True)
other.pipe("{BUCKET}/a", b"short")
list(folder.iterdir())
other.pipe({{"{BUCKET}/a": b"much longer", "{BUCKET}/b": b""}})
print((folder / "a").read_text(), (folder / "b").exists())
"""
    assert bucket.output(sys.executable, "-c", script) == "much longer True"


@pytest.mark.parametrize("command", ["sweep", "compare"])
def test_a_study_outlives_a_preempted_slice(machine_with_data, command):
    machine = machine_with_data
    (root := machine.root / "site").mkdir()
    site = Site(root, machine.enter)
    settings = [f"{name}={value}" for name, value in machine.env.items() if name != "HOME"]
    program = shlex.join(["env", *settings, "JAX_PLATFORMS=cpu", "KILL=1", *INTERRUPTED])
    hosts = '--coordinator=127.0.0.1:8476 --processes=2 --process="$((1 - WORKER))"'
    site.job(f'{program} "$@" {hosts} && exit; [[ $? != 137 ]] || {SUSPEND}; exit 1')
    for action in (["create"], ["install"]):
        assert site.tpu(*action).returncode == 0
    done = site.tpu("run", *line(command, BUCKET), "--checkpoint_every=0", TPU_POLL_SECONDS="1")
    output = site.tpu("logs").stdout
    assert done.returncode == 0 and done.stderr.count("relaunch") == 1, done.stderr + output
    assert output.count("Read 200 rows") == 1
    copy(machine, ("get", f"{BUCKET}/out", "out"))
    check_as_if_uninterrupted(command, machine.root, repeats=2)
