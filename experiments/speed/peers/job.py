"""One fit, and the loop that serves fits. Every contender imports this, so it needs only NumPy."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MEMBERS, ENSEMBLE_LAYERS = 8, (64, 64, 64)  # uqflax's defaults
CHAINS, DRAWS, CHAIN_LAYERS = 4, 50, (16, 16)  # with ReLU, the network of bde's README
CORES = os.cpu_count() or 1


class Job(NamedTuple):
    method: str  # "ensemble" or "mcmc"
    steps: int  # of the optimiser; for mcmc, of the sampler, and half of them are its warm-up
    learning_rate: float
    batch_size: int | None  # None for mcmc: bde takes all rows, and uqflax its default


class Rows(NamedTuple):
    """Standardised by the training rows, in float32."""

    x: np.ndarray  # (rows, features)
    y: np.ndarray  # (rows,)
    new_x: np.ndarray  # the validation rows, and then the test rows
    new_y: np.ndarray


def rate_at(step: int, job: Job) -> float:
    """uqflax's default schedule: a 2% warm-up, and a cosine decay to 0 at the last step."""
    done = (step + 0.5) / job.steps
    return job.learning_rate * min(done / 0.02, 1) * (1 + math.cos(math.pi * done)) / 2


def weight_decay(rows: Rows) -> float:
    """uqflax's default."""
    return min(60 / len(rows.y), 0.1)


def mixture_log_density(mean: np.ndarray, sd: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(draws, rows) normal distributions -> (rows,) the log density of their equal mixture."""
    each = -(((y - mean) / sd) ** 2) / 2 - np.log(sd) - math.log(2 * math.pi) / 2
    top = each.max(axis=0)
    return top + np.log(np.exp(each - top).mean(axis=0))


def serve(fit: Callable[[Job, Rows], np.ndarray]) -> None:
    """Answer each line of standard input. `fit` gives the log density of each new row."""
    for line in sys.stdin:
        file, fields = json.loads(line)
        table = np.load(file)
        rows = Rows(*(table[name] for name in Rows._fields))
        wall, cpu = time.perf_counter(), time.process_time()
        with contextlib.redirect_stdout(sys.stderr):
            nll = np.log(table["sd"]) - np.asarray(fit(Job(*fields), rows), float)
        times = {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        validation, test = np.split(nll, 2)
        print(
            json.dumps({"validation": validation.mean(), "test": test.mean(), **times}), flush=True
        )
