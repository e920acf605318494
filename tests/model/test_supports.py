"""Supports from the flag to the saved run, in a stack, and as the verdict's advice."""

import re
import shlex

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import uqflax as uq
from tests import small
from tests.likelihoods.outside import Poisson
from uqflax.cli.main import main
from uqflax.data.dataset import Dataset
from uqflax.diagnostics.findings import Setting
from uqflax.model.remedies import ruled_out_by
from uqflax.model.supports import kept_support, proposed_supports

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
TRAINING = uq.Training(steps=1000, batch_size=64, learning_rate=0.02)
DECLARED = {"rain": "0:", "visits": "counts", "share": uq.Support(0, 1)}
TARGETS = ["rain", "visits", "share", "free"]
LOW, HIGH = np.array([0, 0, 0, -np.inf]), np.array([np.inf, np.inf, 1, np.inf])


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-1, 1, (2, rows))
    noise, is_wet = rng.normal(size=(5, rows)), rng.random(rows) < special.expit(2 * b)
    columns = {
        "rain": np.maximum(2 * a + noise[0], 0),
        "visits": rng.poisson(np.exp(1.5 * a)),
        "share": np.clip(0.5 + 0.5 * b + 0.2 * noise[1], 0, 1),
        "free": 50 + 3 * a + noise[2],
        "skewed": np.exp(a + noise[3]),
        "inflated": np.exp(a + noise[4]) * is_wet,
        "apart": (20 + 3 * a + noise[4]) * is_wet,
        "dispersed": rng.poisson(rng.gamma(1, np.exp(1 + a))) * is_wet,
    }
    return pd.DataFrame({"a": a, "b": b} | columns)


def fit(rows=1200, targets=TARGETS, **changes):
    frame, scaling = table(rows), uq.Scaling(support=DECLARED)
    return small.fit(
        frame[["a", "b"]], frame[targets], **{"scaling": scaling, "training": TRAINING} | changes
    )


def assert_right_and_within(model, most_error):
    new = table(1000, seed=1)
    p, (lower, upper) = model.predict(new), model.interval(new)
    rain = 2 * new.a * special.ndtr(2 * new.a) + stats.norm.pdf(2 * new.a)
    truth = np.column_stack([rain, np.exp(1.5 * new.a), 50 + 3 * new.a])
    assert np.sqrt(np.mean((p.mean[:, [0, 1, 3]] - truth) ** 2, axis=0)).max() < most_error
    covered = ((lower <= new[TARGETS]) & (new[TARGETS] <= upper)).mean()
    assert covered.between(0.84, 0.98).all()
    far = model.predict(new[["a", "b"]] * 30)
    for values in (p.mean, far.mean, lower, upper, p.median, far.quantile(0.999)):
        assert ((values >= LOW) & (values <= HIGH)).all()
    assert (np.array([lower, upper, p.median])[..., 1] % 1 == 0).all()


@pytest.fixture(scope="module")
def model():
    return fit()


@slow
def test_targets_with_different_supports_are_recovered_and_pass(model):
    assert_right_and_within(model, 0.25)
    assert model.tested(table(1000, seed=1)).verdict.status == "pass"
    assert model.evaluation.facts["Support"] == (
        "'rain': numbers of 0 or more; 'visits': whole numbers of 0 or more, on a log scale; "
        "'share': numbers of 0 or more and up to 1"
    )
    assert model.temperature == pytest.approx(1, abs=0.2) and (model.temperature != 1).all()
    with pytest.raises(uq.InputError, match=r"'share' is 2 in row 1, .* up to 1\. Correct it, or"):
        model.tested(table(20).assign(share=2))


@slow
def test_a_saved_run_its_table_and_its_function_agree(model, tmp_path):
    new, run = table(1000, seed=1)[["a", "b"]], tmp_path / "run"
    p = model.predict(new)
    model.save(run)
    loaded = uq.load(run)
    assert (loaded.predict(new).mean == p.mean).all()
    assert loaded.evaluation.facts == model.evaluation.facts
    function = model.as_function()
    assert np.array(function(new.to_numpy())[:2]) == pytest.approx(
        np.array([p.mean, p.std]), 2e-3, 1e-5
    )
    slopes = jax.grad(lambda x: sum(a.sum() for a in function(x)[:2]))(30 * new.to_numpy()[:50])
    assert np.isfinite(slopes).all()

    new.to_csv(tmp_path / "new.csv", index=False)
    main(
        ["predict", f"--workdir={run}", f"--data={tmp_path}/new.csv", f"--output={tmp_path}/p.csv"]
    )
    written = pd.read_csv(tmp_path / "p.csv")[[f"{name}_median" for name in TARGETS]]
    assert written.to_numpy() == pytest.approx(p.median, rel=1e-5)


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"method": uq.Bootstrap(members=3)},
        {"method": uq.Dropout(passes=10)},
        {"method": uq.SWAG()},
        {"method": uq.Variational()},
        {"method": uq.Laplace(draws=20)},
        {"method": uq.MCMC(chains=2, draws=10, warmup=100)},
        {"method": "sghmc"},
        {"method": "sngp"},
        {"likelihood": "student_t"},
        {"likelihood": "mixture(objective='crps')", "splits": uq.Splits(folds=2)},
    ],
    ids=lambda changes: str(next(iter(changes.values()))).partition("(")[0].lower(),
)
def test_with_every_method_and_likelihood(changes):
    assert_right_and_within(fit(**changes), 0.6)


@slow
def test_a_bound_that_no_row_is_near_changes_nothing():
    x, y = small.curve()
    plain, bounded = (small.fit(x, y, scaling=uq.Scaling(support=s)) for s in ("y=none", "0:"))
    assert "Support" not in plain.evaluation.facts
    assert "support" not in small.config().to_json()["scaling"]
    for name in ("rmse", "nll", "crps", "width"):
        assert bounded.metrics[name] == pytest.approx(plain.metrics[name], rel=1e-3)


@pytest.mark.parametrize(
    ("support", "changes", "message"),
    [
        ("y=45:", {}, r"'y' is 39\S+ in row \d+, but the model takes only numbers of 45 or more"),
        ("counts", {}, "takes only whole numbers"),
        ("z=0:", {}, "A support is for a target. There is no column 'z'"),
        ("y", {}, "Cannot read the support 'y'"),
        ("0:", {"likelihood": "full_covariance"}, "FullCovariance cannot take a support"),
        ("0:", {"likelihood": Poisson()}, "Poisson cannot take a support"),
        ("0:", {"recalibration": "cdf"}, "CDF map"),
        ("0:", {"errors": np.ones(small.ROWS)}, "Known errors would take the model outside"),
        ("0:", {"y": small.labels(small.curve()[1])}, "holds classes"),
    ],
)
def test_what_cannot_work_is_refused_before_training(support, changes, message, monkeypatch):
    monkeypatch.setattr("uqflax.model.train.fit_tasks", None)
    x, y = small.curve()
    with pytest.raises(uq.InputError, match=message):
        small.fit(x, **{"y": y, "scaling": uq.Scaling(support=support)} | changes)


def test_declarations_are_saved_as_text():
    given = uq.Scaling(support={"a=b": uq.Support(0), "n": "0::whole", "c": None})
    assert given.support == ("a=b=0:", "n=counts", "c=none")
    assert uq.Scaling(support=list(given.support)) == given


FRAME = table(1000)


@pytest.mark.parametrize(
    ("y", "support", "kinds"),
    [
        (FRAME.free, None, ""),
        (FRAME.a, None, ""),
        (FRAME.free.round(1), None, ""),
        ((100 * FRAME.free).round(), None, ""),
        (FRAME.a + 7, None, ""),  # The range of a sample is no bound.
        (FRAME.rain, "0:", "bounded piled"),
        (FRAME.share, "0:1", "bounded piled"),
        (50 + 50 * FRAME.a, "0:100", "bounded"),
        (FRAME.free.clip(upper=51.5), ":51.5", "bounded piled"),
        (FRAME.visits, "counts", "bounded piled"),
        (FRAME.skewed, "0:", "bounded logged"),
        (FRAME.inflated, "0:", "bounded piled logged"),
        (FRAME.rain.mask(FRAME.index == 999, -1), None, ""),
    ],
)
def test_proposals(y, support, kinds):
    data = Dataset.read(FRAME[["a", "b"]].to_numpy(), y.to_numpy(), task="regression")
    proposals = proposed_supports(data, np.arange(900))
    assert list(proposals) == kinds.split()
    for kind, options in proposals.items():
        expected = "0:" if (kind, support) == ("bounded", "counts") else support
        assert options["support"] == (f"y={expected}",)
        assert options.get("clip", False) == (kind == "bounded" and "piled" in kinds)
        assert ("log_targets" in options) == (kind == "logged")


def test_a_test_set_withdraws_the_supports_that_it_contradicts(monkeypatch):
    def stop(config, *_):
        raise StopIteration(list(config.candidates))

    monkeypatch.setattr("uqflax.model.fit.train", stop)
    x, test = FRAME[["a", "b"]], table(50, seed=1)
    for rain, has_bounds in (test.rain, True), (test.rain - 0.1, False):
        with pytest.raises(StopIteration) as tried:
            uq.fit(x, FRAME.rain, test=(test[["a", "b"]], rain))
        assert ("smooth, piled" in tried.value.value) == has_bounds


def test_a_support_is_kept_only_for_a_clear_gain_in_each_target_that_it_restricts():
    line, half = uq.Support(), uq.Support.declared("0:")
    rng = np.random.default_rng(0)
    crps, noise = rng.exponential(size=(400, 2)), rng.normal(size=(400, 1))

    def kept(other):
        place = kept_support([line, half], [crps, other])
        assert kept_support([half, line], [other, crps]) == 1 - place
        return place

    assert kept(0.99 * crps) == 1
    assert kept(0.9999 * crps) == 0  # as clipping at any bound gives
    assert kept(crps - 0.01 + noise - noise.mean()) == 0
    assert kept(crps * [0.5, 1]) == 0
    assert kept(crps * np.nan) == 0


@slow
@pytest.mark.parametrize(("target", "is_kept"), [("rain", True), ("free", False)])
def test_a_stack_assumes_a_bound_where_it_helps_and_not_at_the_least_value(target, is_kept):
    bound = float(table(1200)[target].min())
    listed = {"plain": {"members": 3}, "bounded": {"members": 3, "support": f"{bound}:"}}
    model = fit(targets=target, method=uq.Stack(candidates=listed), scaling=None)
    assert model.candidates.weight.tolist() == [not is_kept, is_kept]
    assert ("assumed" in model.evaluation.facts.get("Support", "")) == is_kept


def test_advice_names_no_support_that_the_training_rows_contradict():
    data = Dataset.read(FRAME.a, FRAME.rain.mask(FRAME.index == 0, -1))
    assert "--support=rain=0:" in ruled_out_by(data, uq.Hardware(), 1000, np.arange(1, 200))
    assert Setting("support", "a, b's=0:").flag == "--support=" + shlex.quote('"a, b\'s=0:"')


@slow
@pytest.mark.parametrize("target", ["skewed", "inflated", "apart", "visits", "dispersed", "share"])
def test_the_default_passes_within_the_bounds(target):
    frame, new = table(600), table(1000, seed=1)
    model = uq.fit(frame[["a", "b"]], frame[target], task="regression")
    assert model.verdict.status == "pass"
    p, (lower, _) = model.predict(new), model.interval(new, 0.99)
    assert min(lower.min(), p.mean.min(), p.quantile(0.001).min()) >= 0


@slow
@pytest.mark.parametrize("target", ["skewed", "inflated", "apart", "visits", "dispersed", "share"])
def test_following_the_advice_leads_to_a_pass(target, tmp_path, monkeypatch, capsys):
    """From a plain ensemble, add the first flag that each failed verdict names."""
    monkeypatch.chdir(tmp_path)
    table(1500).to_csv("train.csv", index=False)
    table(1000, seed=1).to_csv("test.csv", index=False)
    flags = ["--data=train.csv", "--test_data=test.csv", "--features=a,b", f"--target={target}"]
    flags += [*small.FLAGS[:3], "--steps=1500"]
    for step in range(4):
        main(["fit", *flags, f"--workdir={step}"])
        verdict = uq.load(str(step)).verdict
        if verdict.status != "fail":
            break
        flags.append(re.findall(r"try .*? \((--[^ )]+)", verdict.sentence)[0])
    assert verdict.status == "pass" and step > 0
    is_declared = any(flag.startswith("--support") for flag in flags)
    assert (f"Support     {target!r}: " in capsys.readouterr().out) == is_declared
