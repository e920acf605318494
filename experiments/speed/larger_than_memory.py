"""Data on disk: how fast they train, and that they may be far larger than the process's memory.

    python -m experiments.speed.larger_than_memory --parts=speed
    python -m experiments.speed.larger_than_memory --parts=fit,predict [--cap_gb=2 --times=5]

"speed" times a step of the wide workload, resident and streamed from a file, with its own 32
features and with `--features`. The other parts write a data set of `--times` the cap, and run
`uqflax fit` and then `uqflax predict` on all of it, each under `ulimit -d`. That caps all that a
process allocates, but not the system's cache of the file. They need Linux, some minutes, and that
much room in $TMPDIR; for Parquet, five times as much.
"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from absl import app, flags

import uqflax as uq
from experiments.speed.timing import best_times, print_header, print_row
from experiments.speed.workloads import WORKLOADS, Workload

PARTS = flags.DEFINE_list("parts", ["speed"], "Any of speed, fit and predict.")
CAP = flags.DEFINE_float("cap_gb", 2, "The memory that each command may allocate.")
TIMES = flags.DEFINE_float("times", 5, "The size of the inputs, as a multiple of the cap.")
FEATURES = flags.DEFINE_integer("features", 1024, "Of the large data set.")
FORMAT = flags.DEFINE_enum("format", "npy", ["npy", "parquet"], "Of the large data set.")
WORKLOAD = flags.DEFINE_enum("workload", "wide", list(WORKLOADS), "The members and their size.")
STEPS = flags.DEFINE_integer("steps", 40, "Of each timing, and of the fit under the cap.")
BLOCK = 10  # steps, whose rows a streamed fit reads at once
FILE_VALUES = 1 << 25


def write(directory: Path, rows: int, features: int, form: str) -> np.ndarray:
    """Gives the (rows,) targets."""
    rng, size = np.random.default_rng(0), FILE_VALUES // features
    y = np.empty(rows, np.float32)
    if form == "npy":
        x = np.lib.format.open_memmap(directory / "x.npy", "w+", np.float32, (rows, features))
    for start in range(0, rows, size):
        part = rng.random((min(size, rows - start), features), np.float32)
        here = slice(start, start + size)
        y[here] = 8 * part[:, :4].mean(axis=1) + rng.normal(0, 0.1, len(part))
        if form == "npy":
            x[here] = part
        else:
            frame = pd.DataFrame(part).add_prefix("x").assign(y=y[here])
            frame.to_parquet(directory / f"part-{start}.parquet", use_dictionary=False)
    if form == "npy":
        np.save(directory / "y.npy", y)
    return y


def step_times(work: Workload, directory: Path) -> list[float]:
    """Seconds a step, resident and streamed, as the difference of a long fit and a short one."""
    y = write(directory, work.rows, work.features, "npy")
    x = np.load(directory / "x.npy", mmap_mode="r")

    def fit(stream: bool, steps: int) -> None:
        uq.fit(
            x,
            y,
            method=uq.Ensemble(members=work.members),
            network=uq.MLP(width=work.width, depth=work.depth, activation="relu"),
            training=uq.Training(
                steps=steps, batch_size=work.batch_size, check_every=BLOCK, validation_fraction=0
            ),
            splits=uq.Splits(test_fraction=0, calibration_fraction=0, independent=True),
            hardware=uq.Hardware(stream=stream),
            progress=False,
        )

    short, long = BLOCK, BLOCK + STEPS.value
    runs = [(stream, steps) for stream in (False, True) for steps in (short, long)]
    times = best_times({run: functools.partial(fit, *run) for run in runs}, rounds=2)
    return [(times[stream, long] - times[stream, short]) / STEPS.value for stream in (False, True)]


def run_capped(*arguments: str) -> list[str]:
    """The command's seconds, and the most that it was seen to have allocated."""
    cap, start, most = int(1e9 * CAP.value), time.perf_counter(), 0
    limited = f'ulimit -d {cap // 1024} && exec "$@"'
    command = ["sh", "-c", limited, "sh", sys.executable, "-m", "uqflax", *arguments]
    with psutil.Popen(command, stdout=sys.stderr) as child:
        while child.poll() is None:
            most = max(most, child.memory_info().data)
            time.sleep(0.05)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return [f"{time.perf_counter() - start:.0f}", f"{most / 1e9:.2f}"]


def show_memory(work: Workload, directory: Path) -> None:
    rows = int(np.ceil(1e9 * CAP.value * TIMES.value / (4 * FEATURES.value)))
    (data := directory / "data").mkdir()
    y = write(data, rows, FEATURES.value, FORMAT.value)
    size, output = sum(file.stat().st_size for file in data.iterdir()), directory / "p.parquet"
    common = f"--data={data}", f"--workdir={directory}/run"
    fitted = run_capped(
        *("fit", *common, "--target=y", f"--members={work.members}", f"--width={work.width}"),
        *(f"--depth={work.depth}", "--activation=relu", f"--batch_size={work.batch_size}"),
        *(f"--steps={STEPS.value}", f"--check_every={BLOCK}", "--validation_fraction=0"),
    )
    print(f"\n{rows:,} rows in {size / 1e9:.2f} GB of {FORMAT.value}, under {CAP.value} GB.\n")
    print_header("Command", "Seconds", "Most GB allocated")
    print_row(["fit", *fitted])
    if "predict" not in PARTS.value:
        return
    print_row(["predict", *run_capped("predict", *common, f"--output={output}")])
    lower, upper = pd.read_parquet(output, columns=["y_lower", "y_upper"]).to_numpy().T
    print(f"\nThe 90% intervals hold {np.mean((lower <= y) & (y <= upper)):.1%} of the targets.")


def main(_: list[str]) -> None:
    uq.use_all_cores()
    work = WORKLOADS[WORKLOAD.value]
    with tempfile.TemporaryDirectory() as directory:
        if "speed" in PARTS.value:
            print_header("Features", "Resident, ms a step", "Streamed", "Share of resident speed")
            for features in work.features, FEATURES.value:
                rows = min(work.rows, (1 << 21) // features)  # so that the set-up is brief
                times = step_times(work._replace(features=features, rows=rows), Path(directory))
                print_row(
                    [features, *(f"{1e3 * t:.1f}" for t in times), f"{times[0] / times[1]:.0%}"]
                )
        if {"fit", "predict"} & set(PARTS.value):
            show_memory(work, Path(directory))


if __name__ == "__main__":
    app.run(main)
