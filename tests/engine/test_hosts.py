from types import SimpleNamespace

import jax
import pytest

from uqflax.engine.hosts import barrier, devices_in_words, join_hosts, survivable_errors
from uqflax.errors import InputError


def test_a_lost_host_is_one_line_with_the_remedy(monkeypatch):
    def lost(*_, **__):
        raise jax.errors.JaxRuntimeError("Connection closed\nby peer")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr("jax.experimental.multihost_utils.process_allgather", lost)
    with pytest.raises(OSError, match=r"Start all hosts again.*closed by peer"):
        barrier()


@pytest.mark.parametrize(("setting", "bound"), [("", "127.0.0.1:1"), ("127.0.0.2:1",) * 2])
def test_the_coordinator_listens_at_its_own_address_unless_told(monkeypatch, setting, bound):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", setting)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: given.update(named))
    join_hosts("127.0.0.1:1", 2, 0)
    assert given["coordinator_bind_address"] == bound


def test_joining_after_the_first_array_is_refused_with_the_cause(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    with pytest.raises(InputError, match="already made an array"):
        join_hosts("127.0.0.1:1", 2, 1)


def test_a_study_survives_a_devices_error_only_on_one_host(monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
    assert isinstance(error, survivable_errors())
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert not isinstance(error, survivable_errors())


def test_devices_are_named_by_kind_and_host(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(device_kind="TPU v4")] * 8)
    assert devices_in_words() == "8 × TPU v4"
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert devices_in_words() == "8 × TPU v4 on 2 hosts"
