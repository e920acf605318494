"""A contender in a process of its own, under its own Python."""

import json
import os
import select
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from experiments.speed.peers.job import Job

ROOT = Path(__file__).parents[3]


class Contender(NamedTuple):
    name: str
    module: str  # in this package
    python: str
    uses_jax: bool


class Process:
    """`directory` holds its cache of compiled programs and its log. `threads` are PyTorch's."""

    def __init__(self, contender: Contender, directory: Path, threads: int):
        settings = {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(directory)}
        if not contender.uses_jax:
            settings["OMP_NUM_THREADS"] = str(threads)
        self.log, self.started = directory / f"{contender.module}.log", time.perf_counter()
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                [contender.python, "-m", f"{__package__}.{contender.module}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | settings,
                text=True,
            )

    def fit(self, table: Path, job: Job, cap: float | None = None) -> dict[str, float]:
        """What `serve` answers, and the process's `age`. Raises TimeoutError after `cap` s."""
        print(json.dumps([str(table), job]), file=self.child.stdin, flush=True)
        if not select.select([self.child.stdout], [], [], cap)[0]:
            raise TimeoutError
        if not (answer := self.child.stdout.readline()):
            raise RuntimeError(f"{job} failed:\n{self.log.read_text()[-2000:]}")
        return json.loads(answer) | {"age": time.perf_counter() - self.started}

    def close(self) -> None:
        self.child.kill()
        self.child.communicate()
