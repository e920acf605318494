"""Check an accelerator: every method against the CPU, then the speed table.

    python -m experiments.speed.accelerator [--seconds=510] [--cases=mcmc] [--workloads=small]

One process has one CPU device, and another has this host's GPUs or TPU chips. With none, it has
several CPU devices. The exit status is 1 if a case disagrees, fails or runs out of time, or if a
workload fails. Workloads that the time does not reach are only named.
"""

import contextlib
import multiprocessing
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
from absl import app, flags

import uqflax as uq
from experiments.speed import agreement, training
from experiments.speed.timing import print_header, print_row
from uqflax.engine.hosts import devices_in_words
from uqflax.tables.memory import available_cores

SECONDS = flags.DEFINE_float("seconds", 510, "Stop after this long.", lower_bound=1)
CASES = flags.DEFINE_list("cases", agreement.CASES, "Which fits to compare.")
flags.register_validator(
    CASES, lambda given: given and set(given) <= set(agreement.CASES), f"not in {agreement.CASES}"
)


def check_cases(cpu: ProcessPoolExecutor, device: ProcessPoolExecutor, end: float) -> list[str]:
    """Print a row for each case, and give those that did not agree."""
    print_header("Case", "Same weights, in nats", "Same seed, against other seeds", "Result")
    faulty = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        references = [cpu.submit(agreement.reference, case, Path(name)) for case in CASES.value]
        for case, reference in zip(CASES.value, references, strict=True):
            try:
                by_seed = result(reference, end)
                outcomes = result(device.submit(agreement.candidate, case, Path(name)), end)
            except Exception as error:  # One method's failure says nothing of the next.
                cells = ["", "", failure(error)]
            else:
                found = agreement.agreement(case, by_seed, *outcomes)
                cells = [
                    f"{found.nats:.1e} (at most {agreement.MOST_NATS})",
                    f"{found.of_seeds:.1e} (at most {found.most_of_seeds})",
                    "agrees" if found.holds else "DISAGREES",
                ]
            print_row([case, *cells])
            faulty += [case] * (cells[-1] != "agrees")
    return faulty


def time_workloads(device: ProcessPoolExecutor, names: list[str], end: float) -> list[str]:
    """Print the speed table, and give the workloads that failed."""
    print_header(*training.COLUMNS)
    faulty = []
    for name in names:
        try:
            print_row(result(device.submit(training.row, name), end))
        except Exception as error:
            print_row([name, failure(error)])
            faulty += [name] * (not isinstance(error, TimeoutError))
    return faulty


def result(future: Future, end: float) -> Any:
    return future.result(max(end - time.monotonic(), 0))


def failure(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "out of time"
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:500]}"


@contextlib.contextmanager
def worker(**settings: Any) -> Iterator[ProcessPoolExecutor]:
    """A process with these options of JAX. Only by killing it can a call that hangs be stopped."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up, (settings,))
    try:
        yield pool
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown(cancel_futures=True)


def set_up(settings: dict[str, Any]) -> None:
    warnings.simplefilter("ignore", uq.UqflaxWarning)  # These fits are short and uncalibrated.
    for name, value in settings.items():
        jax.config.update(name, value)


def describe() -> tuple[str, str]:
    return jax.default_backend(), devices_in_words()


def main(_: list[str]) -> int:
    end = time.monotonic() + SECONDS.value
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a worker would keep the device
    with (
        worker(jax_platforms="cpu", jax_num_cpu_devices=1) as cpu,
        worker(jax_num_cpu_devices=max(available_cores(), 2)) as device,
    ):
        try:
            backend, devices = result(device.submit(describe), end)
        except Exception as error:
            print(f"Starting JAX: {failure(error)}")
            return 1
        if backend == "cpu":
            print("JAX finds NO ACCELERATOR, so this compares several CPU devices with one.")
        print(f"JAX {jax.__version__}: {devices} against 1 × cpu\n", flush=True)
        faulty = check_cases(cpu, device, end)
        print("\nMicroseconds per ensemble step:\n")
        faulty += time_workloads(device, training.chosen_workloads(backend), end)
    print(f"\nNOT PASSED: {', '.join(faulty)}." if faulty else f"\nPassed on {devices}.")
    return int(bool(faulty))


if __name__ == "__main__":
    app.run(main)
