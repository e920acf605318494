"""What differs on an accelerator, with the CPU standing in for one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import uqflax as uq
from tests.small import curve, fit
from uqflax.methods.prior import CHUNK_VALUES


@pytest.fixture
def no_cpu(monkeypatch):
    """As with JAX_PLATFORMS=cuda or JAX_PLATFORMS=tpu."""
    local_devices = jax.local_devices

    def without_cpu(*arguments, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(*arguments)

    monkeypatch.setattr(jax, "local_devices", without_cpu)


def test_chunks_of_rows_grow_with_an_accelerators_memory(monkeypatch):
    assert uq.Hardware(memory_gb=16).chunk_values(CHUNK_VALUES) == CHUNK_VALUES
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert 4 * uq.Hardware(memory_gb=16).chunk_values(CHUNK_VALUES) == 16e9 / 8


def test_a_fit_needs_no_cpu_beside_a_device_with_float64(model, no_cpu):
    x, y = curve()
    np.testing.assert_array_equal(fit(x, y).interval(x), model.interval(x))


def test_a_tpu_alone_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("uqflax.data.devices.host_device", lambda: SimpleNamespace(platform="tpu"))
    log = uq.Listener()
    log.block = pytest.fail
    with pytest.raises(uq.InputError, match="Add cpu to JAX_PLATFORMS"):
        fit(*curve(), log=log)
