"""Positions that depend on each other raise no false alarm, and those that do not all count."""

import numpy as np
import pytest

from experiments.diagnostics.position_rates import coverage, rates, simulate
from uqflax.conformal.thresholds import one_for_each_unit
from uqflax.diagnostics.independence import find_independent_rows
from uqflax.diagnostics.verdict import judge


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_the_verdict_tells_right_from_wrong_at_any_correlation(kind):
    for correlation in (0.0, 1.0):
        assert rates(kind, 200, correlation, 1.0, trials=5) == {"pass": 5}
        assert rates(kind, 200, correlation, 1.5, trials=5) == {"fail": 5}


def test_copies_count_about_once_and_independent_positions_far_more():
    rng = np.random.default_rng(0)
    copies, distinct = (simulate(rng, "numbers", 200, correlation) for correlation in (1, 0))
    assert 150 < len(find_independent_rows(copies).rows) < 250
    assert len(find_independent_rows(distinct).rows) > len(distinct) / 2


def test_a_few_examples_cannot_pass_however_many_positions_they_have():
    verdict = judge(simulate(np.random.default_rng(0), "numbers", 30, 0.0))
    assert (verdict.status, verdict.rows) == ("too little data", 30)


def test_thresholds_count_examples():
    of_examples = np.random.default_rng(0).normal(size=(9, 1))
    units = np.arange(9).repeat(5)
    np.testing.assert_array_equal(
        one_for_each_unit(of_examples[units], units), np.sort(of_examples, axis=0)
    )
    assert coverage(examples=9, correlation=1.0, trials=60) > 0.88
