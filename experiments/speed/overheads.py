"""What checkpoints, logs and streaming cost.

    python -m experiments.speed.overheads [--rounds=2]

A one-minute fit of "many" has about 120 blocks and two checkpoints. A fit with as many of both,
but with short blocks, is timed in turn with and without them, and the extra seconds are set against
one minute. Every variant saves the model and its report. W&B runs offline.

Streaming is timed on "wide", from a memory-mapped file that the system has cached, as the
difference between a long fit and a short one.
"""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import uqflax as uq
from experiments.speed.timing import best_times, print_header, print_row
from experiments.speed.workloads import WORKLOADS, Workload

ROUNDS = flags.DEFINE_integer("rounds", 2, "Timings of each variant, after one that compiles.")
BLOCKS, BLOCK_STEPS, MINUTE = 120, 10, 60.0


def fit(work: Workload, data: tuple, blocks: int, block_steps: int, **options: Any) -> uq.Model:
    training = uq.Training(
        steps=blocks * block_steps,
        check_every=block_steps,
        batch_size=work.batch_size,
        learning_rate=1e-3,
        patience=None,
    )
    return uq.fit(
        *data,
        method=uq.Ensemble(members=work.members),
        network=uq.MLP(width=work.width, depth=work.depth, activation="relu"),
        training=training,
        splits=uq.Splits(test_fraction=0.02, calibration_fraction=0.02),
        progress=False,
        **options,
    )


def print_bookkeeping(directory: Path) -> None:
    work = WORKLOADS["many"]
    plain = functools.partial(fit, work, work.data(), BLOCKS, BLOCK_STEPS)
    every = best_times({"plain": plain}, rounds=1)["plain"] / 2.5  # Two checkpoints fall in it.
    saved = functools.partial(plain, workdir=directory, overwrite=True, checkpoint_every=every)
    calls = {
        "None": lambda: plain().save(directory, overwrite=True),
        "Checkpoints and the local log": saved,
        "Those and W&B": lambda: saved(log=uq.WandB("overheads")),
    }
    times = best_times(calls, ROUNDS.value)
    print_header("Bookkeeping", "Fit and save", "Extra", "Share of one minute")
    for name, seconds in times.items():
        extra = seconds - times["None"]
        print_row([name, f"{seconds:.2f} s", f"{extra:.2f} s", f"{extra / MINUTE:.1%}"])


def print_streaming(directory: Path) -> None:
    work, lengths = WORKLOADS["wide"], (1, 5)
    x, y = work.data()
    np.save(directory / "x.npy", x)
    data, block_steps = (np.load(directory / "x.npy", mmap_mode="r"), y), work.steps // 2
    calls = {
        (stream, blocks): functools.partial(
            fit, work, data, blocks, block_steps, hardware=uq.Hardware(stream=stream)
        )
        for blocks in lengths
        for stream in (False, True)
    }
    times, (short, long) = best_times(calls, ROUNDS.value), lengths
    resident, streamed = (
        (times[stream, long] - times[stream, short]) / ((long - short) * block_steps)
        for stream in (False, True)
    )
    print_header("Inputs", "A step", "Share of resident speed")
    for name, seconds in (("DeviceData", resident), ("StreamedData", streamed)):
        print_row([name, f"{seconds * 1e3:.1f} ms", f"{resident / seconds:.0%}"])


def main(_: list[str]) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true")
    logging.set_verbosity(logging.ERROR)  # Orbax would log pages for each save.
    uq.use_all_cores()
    with tempfile.TemporaryDirectory() as directory:
        print_bookkeeping(Path(directory) / "run")
        print()
        print_streaming(Path(directory))


if __name__ == "__main__":
    app.run(main)
