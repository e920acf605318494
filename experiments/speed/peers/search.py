"""The target of a contest, and the least budget with which a contender reaches it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from experiments.speed.peers.job import Job

RATES = (0.045, 0.015, 0.005)
MARGIN = 0.02  # nats; a smaller difference counts as none
REACH = 4  # A ladder ends at this many times `target_steps`.

Score = Mapping[str, float]  # the "validation" and "test" NLL, and "cpu" seconds


class Contest(NamedTuple):
    method: str
    table: str
    first_steps: int
    target_steps: int  # the most that can set the target
    batch_sizes: tuple[int | None, ...] = (None,)  # The first sets the target.


class Search(NamedTuple):
    contest: Contest
    fit: Callable[[Job], Score]  # is asked for the same job again and again

    def target(self) -> Score:
        """The best rung on the validation rows at one batch size, plus the margin."""
        rungs = self._climb(self.contest.batch_sizes[0], self.contest.target_steps)
        best = self.fit(min(rungs, key=self._validation))
        return {rows: best[rows] + MARGIN for rows in ("validation", "test")}

    def winner(self, target: Score) -> Job:
        """The first rung at the test target, or 3/4 of it if that will do; or else the nearest."""
        most, missed = REACH * self.contest.target_steps, []
        for job in self._climb(self._batch_size(target, most), most):
            if self.fit(job)["test"] <= target["test"]:
                shorter = job._replace(steps=max(job.steps * 3 // 4, self.contest.first_steps))
                return shorter if self.fit(shorter)["test"] <= target["test"] else job
            missed.append(job)
        return min(missed, key=lambda job: self.fit(job)["test"])

    def _batch_size(self, target: Score, most: int) -> int | None:
        """The one that reaches the validation target in the least CPU time, or comes nearest."""
        sizes = self.contest.batch_sizes
        if len(sizes) == 1:
            return sizes[0]
        # The least of each, since the first fit of a shape also compiles.
        cpu = {size: min(self.fit(job)["cpu"] for job in self._first(size)) for size in sizes}
        costs = {(size, steps): cpu[size] * steps for size in sizes for steps in self._steps(most)}
        missed = []
        for size, steps in sorted(costs, key=costs.__getitem__):
            *_, job = self._climb(size, steps)
            if self._validation(job) <= target["validation"]:
                return size
            missed.append(job)
        return min(missed, key=self._validation).batch_size

    def _climb(self, batch_size: int | None, most: int) -> Iterator[Job]:
        """Each rung at its rate, which falls if it does worse than the last rung, while it can."""
        last = min(self._first(batch_size), key=self._validation)
        yield last
        for steps in self._steps(most)[1:]:
            rates, limit = RATES[RATES.index(last.learning_rate) :], self._validation(last) + MARGIN
            for rate in rates:
                last = last._replace(steps=steps, learning_rate=rate)
                if self._validation(last) < limit:
                    yield last
                    break
            else:
                return

    def _first(self, batch_size: int | None) -> list[Job]:
        contest = self.contest
        return [Job(contest.method, contest.first_steps, rate, batch_size) for rate in RATES]

    def _steps(self, most: int) -> list[int]:
        first = self.contest.first_steps
        return [first << doublings for doublings in range((most // first).bit_length())]

    def _validation(self, job: Job) -> float:
        nll = self.fit(job)["validation"]
        return math.inf if math.isnan(nll) else nll
