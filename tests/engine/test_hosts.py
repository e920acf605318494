import jax
import pytest

from uqflax.engine.hosts import barrier


def test_a_lost_host_is_one_line_with_the_remedy(monkeypatch):
    def lost(*_, **__):
        raise jax.errors.JaxRuntimeError("Connection closed\nby peer")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr("jax.experimental.multihost_utils.process_allgather", lost)
    with pytest.raises(OSError, match=r"Start all hosts again.*closed by peer"):
        barrier()
