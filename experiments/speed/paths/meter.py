"""Time, peak memory and compilations of each call of a case."""

import contextlib
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import psutil

import uqflax as uq
from experiments.speed.paths.calls import GROUPS
from experiments.speed.paths.cases import Case

SAMPLE_SECONDS = 0.01
REPEAT_FACTOR = 1.5  # A call that took this many times the limit is not repeated.


def run(case: Case, paths: list[str], too_slow: dict[str, float], limit: float) -> pd.DataFrame:
    uq.use_all_cores()
    warnings.simplefilter("ignore", uq.UqflaxWarning)
    jax.config.update("jax_enable_compilation_cache", False)
    events, rows = [], []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        # Commands get an empty cache, in which each compilation leaves a file.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

        def compiled() -> int:
            here = events.count("/jax/core/compile/backend_compile_duration")
            return here + len(list(Path(cache).glob("*-cache")))

        for path, call in GROUPS[case.group](case, Path(folder)):
            if paths and path not in ("fit", *paths):
                continue
            if path in too_slow:
                rows.append({"path": path, "note": f"Not run: {too_slow[path]:,.0f} s, scaled"})
            else:
                rows.append({"path": path} | _cold_and_warm(call, compiled, REPEAT_FACTOR * limit))
    figures = [p + n for p in ("", "warm_") for n in ("seconds", "cpu", "compilations", "MB")]
    return pd.DataFrame(rows, columns=["path", *figures, "note"]).fillna({"note": ""})


def _cold_and_warm(call: Callable, compiled: Callable[[], int], limit: float) -> dict[str, Any]:
    """A first call and a second, which is left out if the first took over `limit` seconds."""
    try:
        cold = _measure(call, compiled)
    except (uq.InputError, uq.FitError) as error:
        return {"note": f"{type(error).__name__}: {error}"}
    warm = _measure(call, compiled) if cold["seconds"] <= limit else {}
    return cold | {f"warm_{name}": value for name, value in warm.items()}


def _measure(call: Callable, compiled: Callable[[], int]) -> dict[str, float]:
    """A call that returns a `Popen` lasts until that process ends, and has its memory."""
    own, done = psutil.Process(), threading.Event()
    sizes: dict[psutil.Process, int] = {own: own.memory_info().rss}

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):
                latest = list(sizes)[-1]
                sizes[latest] = max(sizes[latest], latest.memory_info().rss)

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(own.cpu_times()[:4]), compiled()])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        before = clocks()
        if isinstance(command := call(), psutil.Popen):
            sizes[command] = 0
            errors = command.communicate()[1]
            if command.returncode:
                raise uq.FitError(errors.splitlines()[-1])
        seconds, cpu, compilations = clocks() - before
    finally:
        done.set()
        watcher.join()
    peak = list(sizes.values())[-1] / 1e6
    return {"seconds": seconds, "cpu": cpu, "compilations": compilations, "MB": peak}
