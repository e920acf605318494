"""The target of a contest, and the least budget with which a contender reaches it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from experiments.speed.peers.job import Job

RATES = (0.005, 0.015, 0.045)
MARGIN = 0.02  # nats, so that the peer which sets a target can reach it with fewer steps
REACH = 4  # A ladder ends at this many times the steps that set the target.

Score = Mapping[str, float]  # the "validation" and "test" NLL, and "cpu" seconds
Fit = Callable[[Job], Score]


class Contest(NamedTuple):
    method: str
    table: str
    first_steps: int
    target_steps: int
    batch_sizes: tuple[int | None, ...] = (None,)

    def ladder(self) -> list[int]:
        doublings = int(math.log2(REACH * self.target_steps / self.first_steps))
        return [self.first_steps << k for k in range(doublings + 1)]


def tuned(contest: Contest, fit: Fit, batch_size: int | None) -> tuple[Job, float]:
    """The first rung at its best learning rate, and the CPU seconds of one step."""
    jobs = [Job(contest.method, contest.first_steps, rate, batch_size) for rate in RATES]
    scores = {job: fit(job) for job in jobs}
    finite = [job for job in jobs if math.isfinite(scores[job]["validation"])]
    cpu = min(score["cpu"] for score in scores.values())  # The first fit also compiles.
    return min(finite, key=lambda job: scores[job]["validation"]), cpu / contest.first_steps


def target_of(contest: Contest, fit: Fit) -> Score:
    """What a peer reaches in a long run at the middle batch size, plus the margin."""
    job, _ = tuned(contest, fit, contest.batch_sizes[len(contest.batch_sizes) // 2])
    score = fit(job._replace(steps=contest.target_steps))
    return {rows: score[rows] + MARGIN for rows in ("validation", "test")}


def settings(contest: Contest, fit: Fit, target: Score) -> Job:
    """The rate and batch size that reach the validation target most cheaply, or come nearest."""
    costs = dict(tuned(contest, fit, size) for size in contest.batch_sizes)
    if len(costs) == 1:
        return next(iter(costs))
    rungs = {
        job._replace(steps=steps): steps * cpu
        for job, cpu in costs.items()
        for steps in contest.ladder()
    }
    for job in sorted(rungs, key=rungs.__getitem__):
        if fit(job)["validation"] <= target["validation"]:
            return job
    return min(rungs, key=lambda job: fit(job)["validation"])


def winning_rung(contest: Contest, fit: Fit, target: Score) -> Job:
    """The first rung at the test target, or 3/4 of it if that will do. Failing all, the last."""
    chosen = settings(contest, fit, target)
    for steps in contest.ladder():
        job = chosen._replace(steps=steps)
        if fit(job)["test"] <= target["test"]:
            shorter = job._replace(steps=max(steps * 3 // 4, contest.first_steps))
            return shorter if fit(shorter)["test"] <= target["test"] else job
    return job
