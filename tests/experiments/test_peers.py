"""The search of the benchmark against peers, on made-up learning curves, and its scoring."""

import math

import numpy as np
import pytest
from scipy import stats

from experiments.speed.peers.job import Job, mixture_log_density
from experiments.speed.peers.search import MARGIN, Contest, Search

CONTEST = Contest("ensemble", "table", 100, 1600, (32, 512))


def search(nll, overhead=0):
    """A step costs as much as its rows and `overhead` more."""

    def fit(job):
        cpu = job.steps * (job.batch_size + overhead)
        return {"validation": nll(job), "test": nll(job) + 1, "cpu": cpu}

    return Search(CONTEST, fit)


def learning(job):
    return 10 / (job.steps * job.batch_size**0.5 * job.learning_rate) ** 0.5


def test_overhead_favours_large_batches_and_the_winner_is_the_first_rung_at_the_target():
    target = search(learning).target()
    assert target["test"] == pytest.approx(learning(Job("ensemble", 1600, 0.045, 32)) + 1 + MARGIN)
    assert search(learning).winner(target) == Job("ensemble", 1600, 0.045, 32)
    assert search(learning, overhead=1000).winner(target) == Job("ensemble", 400, 0.045, 512)
    assert search(lambda job: 0.88 * learning(job)).winner(target).steps == 1200


def test_a_rung_that_overfits_or_diverges_sets_no_target():
    def overfitting(job):
        return math.nan if job.learning_rate > 0.02 else learning(job) + 9 * (job.steps > 400)

    best = learning(Job("ensemble", 400, 0.015, 32))
    assert search(overfitting).target()["validation"] == pytest.approx(best + MARGIN)


def test_a_miss_gives_the_nearest_rung():
    assert search(learning).winner({"validation": 0, "test": 0}) == Job(
        "ensemble", 6400, 0.045, 512
    )


def test_peers_are_scored_as_mixtures():
    mean, sd, y = np.array([[0.0, 1], [2, -1]]), np.array([[1.0, 2], [0.5, 3]]), np.array([1.0, 4])
    expected = np.log(stats.norm.pdf(y, mean, sd).mean(axis=0))
    assert mixture_log_density(mean, sd, y) == pytest.approx(expected)
