import dataclasses

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import signal, stats

from uqflax import diagnostics, plots
from uqflax.diagnostics.evidence import ClassEvidence, RegressionEvidence
from uqflax.errors import InputError, NotAssessableError
from uqflax.plots.residuals import input_departures

pytestmark = pytest.mark.filterwarnings("error")
close = np.testing.assert_allclose


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_z(z, sigma=2.0, **more):
    return RegressionEvidence.from_gaussian(5 + sigma * z, np.full(z.shape, 5.0), sigma, **more)


def drawn(ax, **properties):
    """The x and y of the last line with these properties."""
    lines = [
        line
        for line in ax.lines
        if all(getattr(line, f"get_{key}")() == value for key, value in properties.items())
    ]
    return lines[-1].get_xydata().T


def band_at(ax, x, index=0):
    corners = ax.collections[index].get_paths()[0].vertices
    heights = corners[np.isclose(corners[:, 0], x), 1]
    return heights.min(), heights.max()


def test_bars_span_two_sigma_and_misses_are_marked(ax):
    evidence = RegressionEvidence.from_gaussian([1, 2, 9], [1.5, 2, 3], [1, 1, 2], names=["E (J)"])
    caption = plots.predicted_vs_true(ax, evidence, "E (J)")
    close(ax.collections[0].get_segments(), [[[1, -0.5], [1, 3.5]], [[2, 0], [2, 4]]])
    close(drawn(ax, marker="D"), [[9], [3]])
    assert "1 of 3" in caption
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("True E (J)", "Predicted E (J)")


def test_error_against_sigma_shows_how_many_times_too_small_it_is(ax):
    sigma = np.repeat([1.0, 2], 30)
    plots.error_vs_sigma(ax, with_z(np.tile([3.0, -3], 30), sigma))
    close(drawn(ax, label="rms in bins of σ"), [[1, 2], [3, 6]])
    close(band_at(ax, 2), 2 * np.sqrt(np.array(stats.chi2.interval(0.975, 30)) / 30))


def test_reliability_matches_the_coverage_of_scaled_normals(ax):
    z = stats.norm.ppf((np.arange(5000) + 0.5) / 5000)
    plots.reliability(ax, with_z(z, pit_before=stats.norm.cdf(2 * z)[:, None]))
    stated, before = drawn(ax, label="before")
    close(before, 200 * stats.norm.cdf(stats.norm.ppf(0.5 + stated / 200) / 2) - 100, atol=0.05)
    close(drawn(ax, label="after calibration")[1], stated, atol=0.05)


def test_pit_ecdf_humps_when_predictions_are_too_high(ax, rng):
    z = rng.normal(size=200) - 1
    plots.pit_ecdf(ax, with_z(z))
    x, y = drawn(ax, linewidth=1.5)
    close(y, 100 * (stats.ecdf(stats.norm.cdf(z)).cdf.evaluate(x) - x))
    assert y[49] > band_at(ax, 0.5)[1] > 0


@pytest.mark.parametrize("rows", [50, 100_000])
def test_qq_has_the_slope_of_the_scale_and_keeps_the_extremes(ax, rng, rows):
    z = 0.5 * rng.normal(size=rows)
    plots.qq(ax, with_z(z))
    x, y = drawn(ax, marker="o")
    close(y[[0, -1]], [z.min(), z.max()])
    close(np.polyfit(x, y, 1)[0], z.std(), rtol=0.05)
    assert len(x) <= 202


def test_histogram_holds_every_row_even_where_the_pit_rounds_to_one(ax):
    plots.z_histogram(ax, with_z(np.array([-0.5, 0.2, 0.3, 40])))
    density, edges, _ = ax.patches[0].get_data()
    assert dict(zip(edges[:-1][density > 0], density[density > 0], strict=True)) == {
        -1: 0.25,
        0: 0.5,
        8: 0.25,
    }


def test_residuals_along_an_input_leave_out_and_count_its_gaps(ax):
    x = np.r_[np.zeros(30), np.ones(30), np.nan]
    z = np.r_[np.full(30, 0.5), np.tile([3.0, -3], 15), 4]
    plots.residuals_vs_input(ax, with_z(z, inputs={"m (kg)": x}), "m (kg)")
    close(drawn(ax, marker="o", linestyle="-"), [[0, 1], [0.5, 0]], atol=1e-9)
    close(drawn(ax, linestyle="--")[1], [-1, -6])
    close(band_at(ax, 0, index=2), stats.norm.interval(1 - 0.05 / 4, scale=30**-0.5))
    assert ax.get_xlabel() == "m (kg) (1 missing)"


def test_many_rows_are_thinned_and_the_caption_says_so(ax, rng):
    z = rng.normal(size=60_000)
    caption = plots.residuals_vs_order(ax, with_z(z))
    assert len(drawn(ax, linestyle="None")[0]) == 1500
    close(drawn(ax, marker="o", linestyle="-")[1].mean(), z.mean(), atol=1e-3)
    assert "sample of 1,500" in caption


def test_of_many_groups_the_faulty_one_is_drawn(ax, rng):
    group = np.repeat(np.arange(50), 40)
    z = rng.normal(size=2000) + 2 * (group == 47)
    caption = plots.residuals_by_group(ax, with_z(z, groups={"site": group}), "site")
    names = [label.get_text() for label in ax.get_yticklabels()]
    close(drawn(ax, label="mean")[0, names.index("47")], z[group == 47].mean())
    assert "20 that stray most are drawn, of 50" in caption


def test_input_departures_find_a_fault_and_are_otherwise_standard_normal_in_size(rng):
    inputs = {f"x{i}": rng.normal(size=300) for i in range(1000)}
    z = 1.5 * stats.norm.ppf((np.arange(300) + 0.5) / 300)  # No input is to blame for this.
    by_chance = np.array(list(input_departures(with_z(z, inputs=inputs)).values()))
    assert 0.015 < (by_chance > 1.96).mean() < 0.06
    faulty = input_departures(with_z(z + 3 * (inputs["x7"] > 1), inputs=inputs))
    assert max(faulty, key=faulty.get) == "x7"


def test_autocorrelation_decays_as_in_an_autoregression(ax, rng):
    plots.autocorrelation(ax, with_z(signal.lfilter([0.8], [1, -0.6], rng.normal(size=50_000))))
    lags, correlation = drawn(ax, marker="o")
    close(correlation, 0.6**lags, atol=0.02)


def test_leverage_is_the_hat_value_over_its_mean(ax, rng):
    x = rng.normal(size=40)
    plots.leverage(ax, with_z(np.r_[np.zeros(39), 5], inputs={"x": x}))
    close(drawn(ax, marker="D"), [[(1 + stats.zscore(x)[-1] ** 2) / 2], [5]], rtol=1e-6)


def test_the_parts_of_sigma_are_not_swapped(ax):
    x = np.repeat([1.0, 2], 30)
    parts = {"epistemic_std": x[:, None], "aleatoric_std": np.full((60, 1), 7.0)}
    plots.uncertainty_vs_distance(ax, with_z(np.zeros(60), distance=x, **parts))
    close(drawn(ax, label="epistemic"), [[1, 2], [1, 2]])
    close(drawn(ax, label="aleatoric"), [[1, 2], [7, 7]])


def test_of_many_members_the_worst_is_drawn(ax):
    member, step = np.divmod(np.arange(6000), 3)
    loss = np.where(member == 1234, 3.0, 2.0 - step)
    history = pd.DataFrame({"member": member, "step": step, "training_loss": loss})
    caption = plots.training_curves(ax, history.assign(kept=step == 1))
    assert sorted(drawn(ax, label="weights kept")[1]) == [1] * 30 + [3]
    assert "Of 2,000" in caption


def test_class_reliability_is_the_accuracy_in_each_bin(ax):
    y = np.repeat([1, 0, 0, 1], [15, 15, 24, 6])
    plots.class_reliability(ax, ClassEvidence.from_probs(y, np.repeat([0.6, 0.1], 30)))
    close(drawn(ax, marker="o"), [[60, 90], [50, 80]])
    close(band_at(ax, 90), np.array(stats.binom.interval(0.975, 30, 0.9)) / 0.3)


def test_rejection_sets_the_least_confident_aside_first(ax):
    y = np.repeat([0, 1], [20, 80])
    plots.accuracy_vs_rejection(ax, ClassEvidence.from_probs(y, np.linspace(0.51, 1, 100)))
    rejected, accuracy = drawn(ax, linewidth=1.5)
    close(accuracy, np.minimum(100, 8000 / (100 - rejected)))
    kept = round(100 - rejected[20])
    expected = 100 * np.array(stats.hypergeom.interval(0.95, 100, 80, kept)) / kept
    close(band_at(ax, rejected[20]), expected, atol=101 / kept)


def test_rejection_gains_nothing_from_a_file_sorted_by_class(ax):
    y = np.repeat([1, 0], 2000)
    plots.accuracy_vs_rejection(ax, ClassEvidence.from_probs(y, np.full(4000, 0.7)))
    close(drawn(ax, linewidth=1.5)[1], 50, atol=8)


def test_set_sizes_are_split_by_whether_they_hold_the_truth(ax):
    sets = {0.9: np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)}
    plots.set_sizes(ax, ClassEvidence.from_probs([0] * 4, [0.5] * 4, sets=sets))
    assert [list(bars.datavalues) for bars in ax.containers] == [[0, 25, 25], [25, 25, 0]]


def test_rank_plots_allow_for_autocorrelation_but_not_for_a_stray_chain(rng):
    def leaves_band(shift):
        ax = Figure().add_subplot()
        draws = signal.lfilter([0.45], [1, -0.9], rng.normal(size=(4, 2000)))
        plots.chain_ranks(ax, draws + np.array([[shift], [0], [0], [0]]))
        band = ax.collections[0].get_paths()[0].vertices[:, 1]
        heights = np.array([drawn(ax, label=chain)[1] for chain in "0123"])
        return heights.min() < band.min() or heights.max() > band.max()

    assert sum(leaves_band(0) for _ in range(40)) <= 4
    assert leaves_band(1.5)


def test_chains_that_drift_apart_leave_the_band(ax, rng):
    caption = plots.chain_ranks(ax, rng.normal(size=(4, 250)).cumsum(axis=1))
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert max(drawn(ax, label=chain)[1].max() for chain in "0123") > band.max()
    assert "still correlated" in caption


def test_a_frozen_chain_among_many_is_traced(ax, rng):
    draws = rng.normal(size=(50, 100))
    draws[31] = 0.01
    plots.trace(ax, draws)
    close(drawn(ax, linewidth=2.5)[1], 0.01)
    assert "31" in ax.get_legend_handles_labels()[1]


def test_high_k_hats_are_marked_at_their_lines_unless_refitted(ax):
    k, refitted = np.array([0.1, 0.9, np.inf, 0.8]), np.array([0, 0, 0, 1], bool)
    loo = diagnostics.Loo(np.zeros(4), np.zeros(4), k, 0.7, refitted)
    caption = plots.pareto_k(ax, loo, lines=[2, 5, 7, 9])
    close(drawn(ax, label="unreliable"), [[7, 5], [1.1, 0.9]])
    close(drawn(ax, label="refitted"), [[9], [0.8]])
    assert "2 of 4" in caption


def test_elpd_differences_are_paired(ax):
    caption = plots.elpd_difference(ax, diagnostics.Elpd([-9, -4]), diagnostics.Elpd([-8, -1]))
    close(drawn(ax, marker="o"), [[1, 2], [-1, -3]])
    assert "-4.00 ± 2.00" in caption


def test_sbc_pictures_of_even_ranks_are_flat_in_uneven_bins():
    ranks = np.column_stack([np.zeros(101), np.arange(101)])
    check = diagnostics.check_ranks(ranks, 100, ["stuck", "even"])
    left, right = Figure().subplots(1, 2)
    plots.sbc_histogram(left, check, "even")
    plots.sbc_ecdf(right, check, "even")
    close(left.patches[0].get_data().values, 1)
    close(drawn(right, linewidth=1.5)[1], 0, atol=1e-9)


@pytest.mark.parametrize("name", ["$\\nonsense{$ a_b <i>", "énergie (µJ)"])
def test_names_are_drawn_as_written(ax, name):
    plots.residuals_by_group(ax, with_z(np.zeros(2), groups={"g": [name] * 2}), "g")
    other = ax.figure.add_subplot()
    plots.trace(other, [[0, 1]], name)
    FigureCanvasAgg(ax.figure).draw()
    assert ax.get_yticklabels()[0].get_text() == other.get_ylabel() == name


def test_long_names_keep_their_units_and_missing_glyphs_do_not_warn(ax):
    plots.trace(ax, [[0, 1]], "温度\U00013000" + "x" * 200 + " (K)")
    FigureCanvasAgg(ax.figure).draw()
    assert ax.get_ylabel().endswith(" (K)")
    assert len(ax.get_ylabel()) <= 36


def test_what_cannot_be_drawn_is_refused(ax):
    evidence = with_z(np.zeros(3), names=["energy"], inputs={"x": [1, 2, 3]})
    with pytest.raises(InputError, match="Did you mean 'energy'"):
        plots.qq(ax, evidence, "enrgy")
    with pytest.raises(InputError, match="not finite"):
        plots.qq(ax, dataclasses.replace(evidence, pit=np.array([[0.5], [np.nan], [0.5]])))
    with pytest.raises(NotAssessableError, match="epistemic"):
        plots.uncertainty_vs_input(ax, evidence, "x")


def test_order_plots_follow_the_dates_of_a_shuffled_file(ax, rng):
    z, times = signal.lfilter([0.8], [1, -0.6], rng.normal(size=5000)), rng.permutation(5000)
    evidence = dataclasses.replace(with_z(z[times]), times=times)
    plots.autocorrelation(ax, evidence)
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(0.6, abs=0.05)
    assert "over time" in plots.residuals_vs_order(ax, evidence)
