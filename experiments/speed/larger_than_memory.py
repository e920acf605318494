"""Data many times the process's memory: how fast they train, and that they calibrate and predict.

    python -m experiments.speed.larger_than_memory [--nopredict] [--cap_gb=1.6 --times=5]

It writes a data set of `--times` the cap, and runs `uqflax fit` and then `uqflax predict` on all of
it, each under `ulimit -d`. That caps all that a process allocates, but not the system's cache of
the file. The same fit on few enough rows to stay on the devices, with no cap, is the yardstick.
It needs Linux, and that much room in $TMPDIR; for Parquet, five times as much.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from absl import app, flags

from experiments.speed.timing import print_header, print_row
from experiments.speed.workloads import WORKLOADS

CAP = flags.DEFINE_float("cap_gb", 1.6, "The memory that each command may allocate.")
TIMES = flags.DEFINE_float("times", 5, "The size of the inputs, as a multiple of the cap.")
FEATURES = flags.DEFINE_integer("features", 512, "In place of the workload's own.")
FORMAT = flags.DEFINE_enum("format", "npy", ["npy", "parquet"], "Of the data.")
WORKLOAD = flags.DEFINE_enum("workload", "wide", list(WORKLOADS), "The members and their size.")
STEPS = flags.DEFINE_integer("steps", 150, "Of each fit.", lower_bound=40)
PREDICT = flags.DEFINE_bool("predict", True, "Predict all rows, which takes most of the time.")
BLOCK = 10  # steps, whose rows a streamed fit reads at once
FILE_VALUES = 1 << 25


def write(directory: Path, rows: int) -> np.ndarray:
    """Gives the (rows,) targets."""
    directory.mkdir()
    features, form = FEATURES.value, FORMAT.value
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


def run(command: str, data: Path, *more: str, is_capped: bool = True) -> list[str]:
    """The command's seconds, and the most GB that it was seen to have allocated."""
    limit = f"ulimit -d {int(1e9 * CAP.value) // 1024} && " if is_capped else ""
    start, most = time.perf_counter(), 0
    line = ["sh", "-c", f'{limit}exec "$@"', "sh", sys.executable, "-m", "uqflax", command]
    line += [f"--data={data}", f"--workdir={data}.run", *more]
    with psutil.Popen(line, stdout=sys.stderr) as child:
        while child.poll() is None:
            most = max(most, child.memory_info().data)
            time.sleep(0.05)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, line)
    return [f"{time.perf_counter() - start:.0f}", f"{most / 1e9:.2f}"]


def fit(data: Path, is_capped: bool) -> tuple[list[str], float]:
    """As `run`, and the seconds of a step, reading included, by the fit's own log."""
    work = WORKLOADS[WORKLOAD.value]
    cells = run(
        *("fit", data, "--target=y", f"--members={work.members}", f"--width={work.width}"),
        *(f"--depth={work.depth}", "--activation=relu", f"--batch_size={work.batch_size}"),
        *(f"--steps={STEPS.value}", f"--check_every={BLOCK}", "--validation_fraction=0"),
        "--stream" if is_capped else "--nostream",
        is_capped=is_capped,
    )
    blocks = map(json.loads, Path(f"{data}.run/log.jsonl").read_text().splitlines())
    # The first block compiles, and nothing is read beside the last.
    speeds = np.array([block["replica_steps_per_second"] for block in blocks])[1:-1]
    return cells, np.mean(work.members / speeds)


def main(_: list[str]) -> None:
    few, rows = WORKLOADS["wide"].rows, int(1e9 * CAP.value * TIMES.value / 4 / FEATURES.value) + 1
    with tempfile.TemporaryDirectory() as directory:
        small, large, output = (Path(directory, name) for name in ("small", "large", "p.parquet"))
        write(small, few)
        cells, resident = fit(small, is_capped=False)
        y = write(large, rows)
        size = sum(file.stat().st_size for file in large.iterdir())
        print(f"{rows:,} rows in {size / 1e9:.2f} GB of {FORMAT.value}, under {CAP.value} GB.\n")
        print_header("Command", "Seconds", "Most GB allocated", "ms a step", "Of resident speed")
        print_row([f"fit on {few:,} resident rows", *cells, f"{1e3 * resident:.1f}", ""])
        cells, capped = fit(large, is_capped=True)
        print_row(["fit", *cells, f"{1e3 * capped:.1f}", f"{resident / capped:.0%}"])
        if PREDICT.value:
            print_row(["predict", *run("predict", large, f"--output={output}"), "", ""])
            lower, upper = pd.read_parquet(output, columns=["y_lower", "y_upper"]).to_numpy().T
            held = np.mean((lower <= y) & (y <= upper))
            print(f"\nThe 90% intervals hold {held:.1%} of the targets.")


if __name__ == "__main__":
    app.run(main)
