import atexit
import gc
import logging
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest


def configure(name, value):
    """Set an option of JAX, here and in subprocesses."""
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)


# One cache for this run's workers and subprocesses, which also keeps them out of the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    cache = tempfile.mkdtemp(prefix="uqflax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    configure("jax_compilation_cache_dir", cache)
    configure("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin on the other worker's core.

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing onnxruntime would report to its makers

# Three devices divide neither the default members nor most row counts, so padding is always tested.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("UQFLAX_TEST_DEVICES", 3)))
# The tests' networks are tiny, so compiling them takes longer than running them.
configure("jax_disable_most_optimizations", True)
# XLA's older code generator, which later versions lack, compiles them in a quarter of the time.
# The long run keeps the one that users get.
if jax.__version_info__ < (0, 11) and not os.getenv("UQFLAX_TEST_ALL"):
    quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{quick} {os.getenv('XLA_FLAGS', '')}"
# Tracing makes many objects that live long, which the collector would otherwise keep visiting.
gc.set_threshold(100_000, 20, 100)
# Failed checkpoint reads leave tasks that log when freed. On Python 3.11, formatting their
# tracebacks in the middle of an `ast.parse` breaks it.
logging.getLogger("asyncio").setLevel(logging.CRITICAL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.getenv("UQFLAX_TEST_ALL"):
        pytest.skip("Set UQFLAX_TEST_ALL=1.")


@pytest.fixture(scope="session", autouse=True)
def blank_report():
    """Drawing the pictures takes longer than a small fit, so saves write an empty page, and fits
    trace no curves for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uqflax.model.fit.main_responses", lambda *_: {})
        patch.setattr("uqflax.report.page.render", lambda report: "<!doctype html>")
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program takes memory maps, and past Linux's 65,530 the worker would crash."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def real_report(monkeypatch):
    """Saves in this test draw the real page."""
    from uqflax.model.responses import main_responses
    from uqflax.report import render

    monkeypatch.setattr("uqflax.model.fit.main_responses", main_responses)
    monkeypatch.setattr("uqflax.report.page.render", render)


@pytest.fixture(scope="session")
def model():
    """The small ensemble that most tests share. Other fits of its shapes compile nothing."""
    from tests.small import curve, fit

    return fit(*curve())


@pytest.fixture
def compilations(request):
    """A list that grows by one whenever XLA compiles, or reads the persistent cache."""
    if "model" in request.fixturenames:  # Its programs may have been freed since it was fitted.
        from tests.small import curve, fit

        fit(*curve())
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
