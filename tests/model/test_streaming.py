import gc
import signal
import tracemalloc

import numpy as np
import pytest

import uqflax as uq
from tests.model.host import Signal
from tests.small import SETTINGS, curve, fit

STREAM = uq.Hardware(stream=True)


def mapped(x, directory):
    np.save(directory / "x.npy", x)
    return np.load(directory / "x.npy", mmap_mode="r")


def stds(model, x):
    return model.predict(x[:20]).std


def test_streaming_gives_the_resident_result_and_resumes(tmp_path):
    x, y = mapped(curve()[0], tmp_path), curve()[1]
    whole = fit(x, y, hardware=STREAM)
    np.testing.assert_allclose(stds(whole, x), stds(fit(x, y), x), rtol=1e-4)
    saved = {"hardware": STREAM, "workdir": tmp_path / "run"}
    with pytest.raises(uq.Stopped):
        fit(x, y, log=Signal(signal.SIGTERM, 0, 60), **saved)
    np.testing.assert_array_equal(stds(fit(x, y, **saved), x), stds(whole, x))


@pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
def test_inputs_larger_than_memory_stream_and_are_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("uqflax.data.scaling.CHUNK_VALUES", 1 << 16)
    # In column order, as a data frame gives it, which some of NumPy's gathers would first copy.
    x = mapped(np.random.default_rng(0).random((64, 250_000), np.float32).T, tmp_path)
    changes = {
        "training": SETTINGS["training"].replace(steps=20),
        "splits": uq.Splits(test_fraction=0.001, calibration_fraction=0.001),
        "hardware": uq.Hardware(memory_gb=0.05),
    }
    thresholds = gc.get_threshold()
    gc.set_threshold(700, 10, 10)  # Python's own, so that garbage is not counted.
    tracemalloc.start()
    try:
        fit(x, np.array(x[:, 0]), **changes)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()
        gc.set_threshold(*thresholds)


@pytest.mark.parametrize("method", ["mcmc", "laplace"])
def test_a_method_that_needs_all_rows_says_so(method):
    with pytest.raises(uq.InputError, match="cannot stream"):
        fit(*curve(), method=method, hardware=STREAM)
