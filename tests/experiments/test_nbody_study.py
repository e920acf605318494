"""The star-cluster study, in its quick mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator

from experiments.nbody import extrapolation, methods, next_runs, recovery, scatter
from experiments.nbody.bench import INPUTS, TARGETS, Bench
from experiments.nbody.make_table import INPUT_RANGES
from experiments.nbody.simulator import Outcome
from experiments.study import Study

slow = pytest.mark.slow
HIGH = np.max(list(INPUT_RANGES.values()), axis=1)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """The table, smoothed, stands in for the simulator, which is very slow when not optimised."""
    bench = Bench(Study(tmp_path_factory.mktemp("nbody"), is_quick=True))
    x, y = bench.table[INPUTS] / HIGH, bench.table[TARGETS]
    smooth, seeds = RBFInterpolator(x, y, smoothing=0.05), set()

    def simulate(*inputs, seed):
        assert seed[0] != 0 and seed not in seeds  # No two runs, nor the table's, share stars.
        seeds.add(seed)
        y = np.random.default_rng(seed).normal(smooth([inputs / HIGH])[0], 0.003)
        return Outcome(*np.exp(y[:2]), y[2], energy_error=0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experiments.nbody.make_table.simulate", simulate)
        yield bench


@slow
def test_every_row_is_scored_once(bench, capsys):
    rows = methods.report(bench)["ensemble"]
    assert len(rows) == len(bench.table)
    assert rows.nll.mean() < -2
    assert "| ensemble | −" in capsys.readouterr().out


@pytest.mark.slow
def test_repeats_are_set_beside_their_own_prediction(bench):
    rows = scatter.report(bench)
    assert (abs(rows.measured_mean - rows["mean"]) < 3 * rows.aleatoric_std).all()
    assert (rows.measured_std > 0).any()


def test_only_the_large_cluster_is_flagged(bench):
    rows = extrapolation.report(bench)
    assert (rows.flagged == (rows.n_stars > 1000)).all()
    assert_allclose(rows["mean"][~rows.flagged], rows.truth[~rows.flagged], atol=0.4)


@slow
def test_a_campaign_runs_its_picks_and_resumes(bench, monkeypatch):
    (scores,) = next_runs.report(bench)
    assert list(scores.index) == ["none", "random", "Halton", "suggest"]
    assert not scores.duplicated().any()
    assert len(scores.attrs["picks"]["n_stars"]) == bench.sizes.runs_a_round
    monkeypatch.delattr(Bench, "fit")
    assert next_runs.report(bench)[0].equals(scores)


@pytest.mark.slow
def test_the_truth_is_recovered(bench):
    rows = recovery.report(bench)
    for name in INPUTS:
        assert (abs(rows[f"{name}_mean"] - rows[name]) < 4 * rows[f"{name}_std"]).all()
    assert rows.virial_ratio_std.median() < 0.15
