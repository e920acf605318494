"""Time to a given test NLL, against batched PyTorch, torch-uncertainty and bde.

    python -m experiments.speed.peers --data=uci --torch=PYTHON --torch_uncertainty=PYTHON \\
        --bde=PYTHON [--time]

The search finds each contender's budget, and can share the machine. `--time` then times those
budgets alone, and needs it quiet. docs/speed.md gives the method.
"""

import contextlib
import functools
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
from absl import app, flags

from experiments.speed.peers import tables
from experiments.speed.peers.job import CORES, Job
from experiments.speed.peers.process import Contender, Process
from experiments.speed.peers.search import Contest, Score, Search
from experiments.study import Study, print_table

CONTESTS = {
    f"{contest.method}-{contest.table}": contest
    for contest in (
        Contest("ensemble", "concrete", 200, 1600, (32, 128, 512)),
        Contest("ensemble", "power", 200, 3200, (128, 512)),
        Contest("ensemble", "synthetic", 200, 3200, (128, 512)),
        Contest("mcmc", "concrete", 800, 3200),
        Contest("mcmc", "power", 200, 800),
    )
}
QUICK_CONTESTS = {"ensemble-synthetic": Contest("ensemble", "synthetic", 100, 100, (32,))}
DATA = flags.DEFINE_string("data", "uci", "Holds concrete and power, as .csv and .splits.npz.")
TORCH = flags.DEFINE_string("torch", sys.executable, "A Python that has PyTorch.")
PACKAGED = flags.DEFINE_string("torch_uncertainty", sys.executable, "One that has that package.")
BDE = flags.DEFINE_string("bde", sys.executable, "One that has sklearn-contrib-bde.")
CHOSEN = flags.DEFINE_multi_enum("contest", list(CONTESTS), list(CONTESTS), "Run only these.")
TIME = flags.DEFINE_bool("time", False, "Time the budgets that the search has found.")
CAP = flags.DEFINE_float("cap", 30, "Seconds after which a timed fit is given up.")


def contenders(method: str) -> list[Contender]:
    """uqflax, the peer that sets the target, and any other."""
    ours = Contender("uqflax", "with_uqflax", sys.executable, True)
    if method == "mcmc":
        return [ours, Contender("bde", "with_bde", BDE.value, True)]
    return [
        ours,
        Contender("Batched PyTorch", "with_torch", TORCH.value, False),
        Contender("torch-uncertainty", "with_torch_uncertainty", PACKAGED.value, False),
    ]


@contextlib.contextmanager
def fitter(study: Study, contender: Contender, table: Path) -> Iterator[Callable[[Job], Score]]:
    """Each fit is a step of the study, and the process starts only if one is missing."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def process() -> Process:
            # One thread, since a second would count its waiting as CPU time.
            return stack.enter_context(contextlib.closing(Process(contender, study.directory, 1)))

        @functools.cache
        def fit(job: Job) -> Score:
            def compute() -> pd.DataFrame:
                return pd.DataFrame([job._asdict() | process().fit(table, job)])

            return study.step(f"{table.stem}-{contender.module}", job, compute).iloc[0]

        yield fit


def timed(contender: Contender, table: Path, job: Job) -> pd.DataFrame:
    """Two processes, of a cold fit and a warm one each. A fit that passes the cap takes `inf`.

    In JAX the first process fills the cache for the second. PyTorch has one thread, and then all.
    """
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for threads in 1, CORES:
            rows.append(row := {"cold": math.inf, "warm": math.inf, "test": math.nan})
            process = Process(contender, Path(cache), threads)
            with contextlib.closing(process), contextlib.suppress(TimeoutError):
                first = process.fit(table, job, CAP.value)
                row |= {"cold": first["age"], "test": first["test"]}
                row["warm"] = process.fit(table, job, CAP.value)["seconds"]
    return pd.DataFrame(rows)


def times(contender: Contender, runs: pd.DataFrame) -> pd.Series:
    cold = runs["cold"].to_numpy() if contender.uses_jax else [runs["cold"].min()] * 2
    return pd.Series([*cold, runs["warm"].min()], ["Cold", "Cold, filled cache", "Warm"])


def time_cell(seconds: float, ours: float | None) -> str:
    """With its ratio to uqflax's time, if that is given."""
    more, seconds = ("> ", CAP.value) if math.isinf(seconds) else ("", seconds)
    ratio = f" ({more}{seconds / ours:.1f}×)" if ours and math.isfinite(ours) else ""
    return f"{more}{seconds:.2f} s{ratio}"


def run(study: Study, contest: Contest) -> Iterator[dict[str, object]]:
    """A row of the table for each contender."""
    table = study.directory.resolve() / f"{contest.table}.npz"
    tables.write(contest.table, Path(DATA.value), table)
    each, ours = contenders(contest.method), {}
    with contextlib.ExitStack() as stack:
        fits = [stack.enter_context(fitter(study, contender, table)) for contender in each]
        target = Search(contest, fits[1]).target()
        jobs = [Search(contest, fit).winner(target) for fit in fits]
        reached = [fit(job)["test"] for fit, job in zip(fits, jobs, strict=True)]
    for contender, job, nll in zip(each, jobs, reached, strict=True):
        cells = {}
        if TIME.value:
            compute = functools.partial(timed, contender, table, job)
            runs = study.step(f"time-{table.stem}-{contender.module}", (job, CAP.value), compute)
            seconds = times(contender, runs)
            cells = {name: time_cell(value, ours.get(name)) for name, value in seconds.items()}
            ours = ours or dict(seconds)
            nll = runs["test"].fillna(nll).max()  # of the fits that were timed
        yield {
            "Table, target": f"{contest.table}, {target['test']:.3f}",
            "Contender": contender.name,
            "Steps × batch": f"{job.steps:,}"
            + (f" × {job.batch_size:,}" if job.batch_size else ""),
            "Rate": job.learning_rate,
            "NLL": f"{nll:.3f}" + ("" if nll <= target["test"] else ", a miss"),
        } | cells


def main(_: list[str]) -> None:
    study = Study.from_flags("peers")
    contests = QUICK_CONTESTS if study.is_quick else {name: CONTESTS[name] for name in CHOSEN.value}
    for method in "ensemble", "mcmc":
        rows = [
            row for each in contests.values() if each.method == method for row in run(study, each)
        ]
        if rows:
            print_table(f"Time to a test NLL: {method}", pd.DataFrame(rows))


if __name__ == "__main__":
    app.run(main)
