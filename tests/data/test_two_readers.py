"""Two real hosts on loopback fit and predict from each kind of source in a bucket."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.data.reading_host import SOURCES, fit, predict
from tests.data.test_buckets import stand_in, upload
from tests.data.test_records import png, write
from tests.data.test_tfds import pngs, prepare

pytestmark = pytest.mark.slow
ROWS = 600


def fill(bucket):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (ROWS, 4, 4, 3), np.uint8)
    x = rng.normal(size=(ROWS, 12))
    y, labels = x[:, 0] + rng.normal(0, 0.3, ROWS), images[:, 0, 0, 0] // 86
    for name in ("npy", "parquet", "records"):
        (bucket / name).mkdir(parents=True)
    np.save(bucket / "npy/x.npy", x)
    np.save(bucket / "npy/y.npy", y)
    np.savez(bucket / "images.npz", image=images, y=labels)
    frame = pd.DataFrame(x).add_prefix("c").assign(y=y)
    examples = [{"image": [png(a)], "y": [int(b)]} for a, b in zip(images, labels, strict=True)]
    for number in range(12):
        rows = slice(50 * number, 50 * number + 50)
        frame[rows].to_parquet(bucket / f"parquet/{number}.parquet", row_group_size=10)
        write(bucket / f"records/{number:02}.array_record", examples[rows])
    prepare(bucket / "tfds", pngs(images), codes=labels)
    shutil.copytree(bucket / "records", bucket / "damaged")
    write(bucket / "damaged/11.array_record", [{"image": [png(images[0])[:50]], "y": [0]}])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    fill((root := tmp_path_factory.mktemp("readers")) / "bucket")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.data.reading_host", str(root), str(port)]
    hosts = [subprocess.Popen([*command, n], cwd=Path(__file__).parents[2]) for n in "01"]
    try:
        assert [host.wait(timeout=550) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    return root


def found(root, name):
    return [json.loads((root / f"{process}.json").read_text())[name] for process in (0, 1)]


@pytest.mark.parametrize("name", SOURCES)
def test_each_host_downloads_decodes_scans_and_predicts_about_half(root, name):
    files = (root / "bucket").glob("images.npz" if name == "npz" else f"{name}/*")
    size = sum(file.stat().st_size for file in files)
    for counts in found(root, name):
        assert name == "tfds" or 0.4 < counts["downloaded"] / size < 0.6  # That has one file.
        assert name not in ("records", "tfds") or 0.45 < counts["decoded"] / ROWS < 0.55
        assert 0.4 < counts["predicted"] / ROWS < 0.6
        assert 0.3 < counts["hashed"] / ROWS - 1 < 0.7  # Each hashes all the targets.


@pytest.mark.parametrize("name", SOURCES)
def test_two_hosts_give_the_results_of_one(root, tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stand_in(monkeypatch)
    upload(root / "bucket", "gs://bucket")
    assert fit(name, tmp_path / name) == predict(name, tmp_path / name) == 0
    one, two = (json.loads((d / name / "config.json").read_text()) for d in (tmp_path, root))
    assert one["origin"] == two["origin"]
    one, two = (pd.read_csv(d / f"{name}.csv") for d in (tmp_path, root))
    pd.testing.assert_frame_equal(two, one, rtol=1e-3, atol=1e-4)


def test_a_damaged_record_of_the_second_host_stops_both_with_one_message(root):
    first, second = found(root, "damaged")
    assert first == second and first[0] == 2 and "image in 'image' is damaged" in first[1]


def test_a_stopped_fit_resumes_the_same_order(root):
    assert (root / "resumed.csv").read_text() == (root / "npy.csv").read_text()
