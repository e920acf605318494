"""One process of test_two_readers.py: python -m tests.data.reading_host DIRECTORY PORT PROCESS"""

import collections
import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import jax
import pytest
from fsspec.implementations.memory import MemoryFile

import uqflax as uq
from tests.data.test_buckets import stand_in, upload
from tests.small import FLAGS
from tests.tables.test_memory import make_all_large
from uqflax.cli import predict as predict_command
from uqflax.cli.main import main
from uqflax.data import records, repeats, tfds
from uqflax.engine.feed import StreamedData
from uqflax.tables import shares

SOURCES = {
    "npy": ["--data=gs://bucket/npy"],
    "npz": ["--data=gs://bucket/images.npz"],
    "parquet": ["--data=gs://bucket/parquet"],
    "records": ["--data=gs://bucket/records"],
    "tfds": ["--data=tfds:toy", "--data_dir=gs://bucket/tfds"],
}


def fit(name, workdir, *more):
    target = "--target=kind" if name == "tfds" else "--target=y"
    options = "--network=mlp", "--steps=60", "--stream", f"--workdir={workdir}"
    return main(["fit", *SOURCES[name], target, *FLAGS, *options, *more])


def predict(name, workdir):
    return main(["predict", *SOURCES[name], f"--workdir={workdir}", f"--output={workdir}.csv"])


def run(root, process):
    patch, counts, found = pytest.MonkeyPatch(), collections.defaultdict(list), {}
    patch.setenv("XDG_CACHE_HOME", str(root / f"cache-{process}"))
    patch.setattr("uqflax.report.page.render", lambda report: "")
    patch.setattr(shares, "LEAST_BYTES", 0)
    patch.setattr("uqflax.data.inputs.PART_ROWS", 100)
    make_all_large(patch)
    patch.setattr("uqflax.tables.table.PART_CELLS", 2000)
    stand_in(patch)
    upload(root / "bucket", "gs://bucket")

    def count(owner, method, name, amount=len):
        def counted(*arguments, **named):
            counts[name].append(amount(result := original(*arguments, **named)))
            return result

        original = getattr(owner, method)
        patch.setattr(owner, method, counted)

    count(MemoryFile, "read", "downloaded")
    count(records, "_example", "decoded", lambda _: 1)
    count(tfds.PreparedSplit, "_decode", "decoded", lambda _: 1)
    count(repeats, "_hashes", "hashed")
    count(predict_command, "_predictions", "predicted")
    for name in SOURCES:
        counts.clear()
        assert fit(name, root / name) == 0
        found[name] = {key: sum(amounts) for key, amounts in counts.items()}
        counts.clear()
        assert predict(name, root / name) == 0
        found[name]["predicted"] = sum(counts["predicted"])

    with contextlib.redirect_stderr(message := io.StringIO()):
        status = fit("records", root / "never", "--data=gs://bucket/damaged")
    found["damaged"] = status, message.getvalue()

    with patch.context() as brief:
        read = StreamedData.read
        brief.setattr(StreamedData, "read", lambda *a: signal.raise_signal(15) or read(*a))
        assert fit("npy", root / "resumed") == 128 + signal.SIGTERM
    assert fit("npy", root / "resumed") == predict("npy", root / "resumed") == 0
    (root / f"{process}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    directory, port, number = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    uq.join_hosts(f"127.0.0.1:{port}", 2, int(number))
    try:
        run(Path(directory), int(number))
    except BaseException:  # JAX's own exit would wait for the other host.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
