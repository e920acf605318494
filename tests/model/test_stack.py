"""A stack is the mixture of ordinary fits, and all that works on a model works on it."""

import json
import pickle
import signal
import threading

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import uqflax as uq
from tests import small
from tests.likelihoods.outside import Gamma, SoftPoisson
from tests.model.host import MCMC, Signal, outcome
from tests.model.test_own_code import with_activation
from tests.model.test_resume import Heard
from uqflax.cli.main import main
from uqflax.model.config import Config
from uqflax.model.stacking import _pruned, stacking_weights
from uqflax.model.train import train
from uqflax.sklearn import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
X, Y = small.curve()
NEW, NEW_Y = small.curve(20, seed=1)
MEMBERS = {"method": small.SETTINGS["method"]}
# They differ in floats alone, so they share a program.
PAIR = {"light": MEMBERS | {"weight_decay": 0.0}, "heavy": MEMBERS | {"weight_decay": 0.3}}
UNLIKE = {"plain": MEMBERS, "logged": MEMBERS | {"log_targets": "y", "likelihood": "mixture"}}
FOLDS = uq.Splits(folds=2)


def fit(candidates, x=X, y=Y, **changes):
    return small.fit(x, y, method=uq.Stack(candidates=candidates), **changes)


def resolved(stack, rows=small.ROWS, **options):
    data, config = small.dataset(*small.curve(rows)), Config(method=stack, **options)
    split = config.split(data)
    return config.resolve(data, [split]), split


def best_weight(first, second):
    """Of the first of two log densities, by a bounded search, with one prior row for each."""

    def loss(w):
        return -np.logaddexp(first + np.log(w), second + np.log1p(-w)).sum() - np.log(w * (1 - w))

    return optimize.minimize_scalar(loss, bounds=(1e-9, 1 - 1e-9), options={"xatol": 1e-9}).x


@pytest.fixture(scope="module")
def stack():
    return fit(PAIR, splits=FOLDS)


@pytest.fixture(scope="module")
def unlike():
    return fit(UNLIKE, splits=FOLDS)


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_are_those_that_a_search_finds(seed):
    rng = np.random.default_rng(seed)
    y = rng.standard_t(4, 300)
    log_probs = stats.norm.logpdf(y[:, None], rng.normal(0, 0.3, 2), [0.8, 2])
    weights = stacking_weights(log_probs)
    assert weights[0] == pytest.approx(best_weight(*log_probs.T), abs=1e-4)
    assert weights.sum() == pytest.approx(1)
    in_other_units = stacking_weights(log_probs - 1e4 * rng.random((300, 1)))
    np.testing.assert_allclose(in_other_units, weights, atol=1e-9)


def test_a_light_candidate_stays_only_if_it_helps():
    y = np.random.default_rng(0).normal(size=1000)

    def kept(y):
        narrow, vague = stats.norm.logpdf(y), stats.norm.logpdf(y, 0, 30)
        return _pruned({"narrow": narrow, "twin": narrow, "vague": vague})

    assert kept(y) == pytest.approx({"narrow": 0.5, "twin": 0.5})
    assert kept(np.append(y, [30.0] * 10))["vague"] == pytest.approx(0.011, abs=0.002)


def test_it_is_the_mixture_of_its_candidates_fitted_alone(stack):
    training = small.SETTINGS["training"]
    alone = [
        small.fit(X, Y, splits=FOLDS, training=training.replace(weight_decay=own["weight_decay"]))
        for own in PAIR.values()
    ]
    folds = stack.rows.folds
    by_fold = np.array(
        [
            [
                f.predictor.predict(X[rows]).log_prob(Y[rows])
                for f, rows in zip(fs, folds, strict=True)
            ]
            for fs in (model.calibration.folds for model in alone)
        ]
    )
    log_probs = by_fold.reshape(2, -1)
    weight = best_weight(*log_probs)
    np.testing.assert_allclose(stack.candidates.weight, [weight, 1 - weight], atol=5e-3)
    np.testing.assert_allclose(stack.candidates.nll, -log_probs.mean(axis=1), rtol=1e-3)
    each = [model.predict(NEW).uncalibrated().log_prob(NEW_Y) for model in alone]
    expected = special.logsumexp(each, axis=0, b=stack.candidates.weight.to_numpy()[:, None])
    np.testing.assert_allclose(stack.predict(NEW).uncalibrated().log_prob(NEW_Y), expected, 1e-3)

    # What predicts one fold was weighed on the other alone.
    for fold, other in zip(stack.calibration.folds, (1, 0), strict=True):
        assert fold.predictor.weights[0] == pytest.approx(best_weight(*by_fold[:, other]), abs=5e-3)


def test_every_row_trains_and_checks(stack):
    assert len(stack.rows.train) == stack.calibration_rows == stack.metrics["rows"] == len(Y)
    assert stack.metrics["stack"]["weighed_on"] == len(Y) and stack.verdict.status == "pass"


def test_all_that_a_model_does(stack):
    p = stack.predict(NEW)
    result = stack.as_function()(NEW)
    for name in ("mean", "std", "epistemic_std"):
        np.testing.assert_allclose(getattr(result, name), getattr(p, name), rtol=1e-3)
    assert p.draws == len(stack.networks()) == stack.history.member.nunique() == 6
    assert stack.extrapolating([[0, 0], [9, 9]]).tolist() == [False, True]
    assert len(set(uq.studies.suggest(stack, NEW, 3))) == 3
    lower, upper = stack.interval(NEW)
    assert np.mean((lower < NEW_Y) & (upper > NEW_Y)) >= 0.7
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stack)).predict(NEW).mean, p.mean)
    with pytest.raises(uq.InputError, match="has passes to set"):
        stack.predict(NEW, passes=3)


def test_it_loads_as_it_was_saved(stack, tmp_path):
    stack.save(tmp_path)
    loaded = uq.load(tmp_path)
    np.testing.assert_array_equal(loaded.predict(NEW).std, stack.predict(NEW).std)
    np.testing.assert_array_equal(loaded.interval(NEW), stack.interval(NEW))
    assert loaded.metrics == stack.metrics and loaded.evaluation.facts == stack.evaluation.facts
    assert loaded.config.to_json() == stack.config.to_json()
    again = fit(PAIR, splits=FOLDS, workdir=tmp_path, log=(heard := Heard()))
    assert again.metrics == stack.metrics and not heard.steps
    with pytest.raises(uq.InputError, match="weight_decay of heavy"):
        fit(PAIR | {"heavy": MEMBERS}, splits=FOLDS, workdir=tmp_path)


@pytest.mark.parametrize(("rows", "folds", "weighing"), [(600, 5, 600), (30_000, 0, 2000)])
def test_the_rows_that_weigh_neither_train_nor_calibrate_a_split(rows, folds, weighing):
    _, split = resolved(uq.Stack(candidates=PAIR), rows, splits=uq.Splits(independent=True))
    inner, held_out = split.for_weights()
    assert len(split.folds) == folds and sum(map(len, held_out)) == weighing
    trained = inner.training_sets[-len(held_out) :]
    for rows, others in zip(held_out, trained, strict=True):
        assert not np.isin(rows, np.concatenate([others, split.calibration, split.test])).any()
        np.testing.assert_array_equal(np.sort([*rows, *others]), np.sort(split.train))


@pytest.mark.parametrize("ordered", [False, True])
def test_whole_groups_or_the_latest_rows_weigh(ordered):
    groups = np.arange(600) // 6
    splits = uq.Splits(groups=groups, time_ordered=ordered, folds=0)
    inner, (held,) = resolved(uq.Stack(candidates=PAIR), 600, splits=splits)[1].for_weights()
    assert len(held) and not np.isin(groups[held], groups[inner.train]).any()
    assert (held.min() > inner.train.max()) == ordered


def test_which_options_a_candidate_gets():
    listed = ["mcmc(chains=2)", {"members": 2, "training": uq.Training(steps=7)}, {"width": 5}]
    config, _ = resolved(uq.Stack(candidates=listed), training=uq.Training(steps=50), seed=3)
    assert list(config.candidates) == ["mcmc", "ensemble 2", "ensemble 3"]
    first, second, third = config.parts
    assert [part.training.steps for part in config.parts] == [50, 7, 50]
    assert (first.method.chains, second.method.members, third.network.width) == (2, 2, 5)
    assert first.network == resolved(uq.MCMC())[0].network and first.seed == 3

    both = uq.Stack(effort="quick", candidates={"mine": {"likelihood": "gaussian"}})
    config, _ = resolved(both, likelihood="student_t")
    *of_effort, mine = (type(part.likelihood) for part in config.parts)
    assert set(of_effort) == {uq.StudentT} and mine is uq.Gaussian
    assert resolved(uq.Stack())[0].method.effort == "standard"


class Chosen(Exception):
    """Holds the config that was about to be trained."""


@pytest.fixture
def chosen(monkeypatch):
    """The config of a call, which stops before training."""

    def stop(config, *_):
        raise Chosen(config)

    def config_of(call, *args, **options):
        with pytest.raises(Chosen) as stopped:
            call(*args, **options)
        return stopped.value.args[0]

    monkeypatch.setattr("uqflax.model.fit.train", stop)
    return config_of


def test_it_is_the_default_for_a_table_until_a_model_is_chosen(chosen):
    for options in {}, {"seed": 1}, {"splits": FOLDS}, {"scaling": uq.Scaling(log_targets="y")}:
        assert chosen(uq.fit, X, Y, **options).method.effort == "standard"
    for options in {"network": "mlp"}, {"likelihood": "gaussian"}, {"training": uq.Training()}:
        assert chosen(uq.fit, X, Y, **options).method == uq.Ensemble()
    assert chosen(uq.fit, X.repeat(32, axis=1).reshape(-1, 8, 8, 1), Y).method == uq.Ensemble()
    assert chosen(Regressor().fit, X, Y).method == uq.Ensemble()


def test_a_call_with_no_method_repeats_a_saved_ensemble(chosen, tmp_path):
    options = {"splits": small.SETTINGS["splits"], "workdir": tmp_path}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(uq.Stopped):
        patch.setattr("uqflax.model.fit.train", train)
        uq.fit(X, Y, method="ensemble", log=Signal(signal.SIGTERM, 0, 20), **options)
    assert chosen(uq.fit, X, Y, **options).method == uq.Ensemble()


@pytest.mark.parametrize(
    ("effort", "y", "support", "names"),
    [
        ("quick", Y, (), "smooth; firm"),
        ("standard", Y > 50, (), "smooth; firm; piecewise; periodic"),
        ("best", Y, (), "smooth; firm; piecewise; periodic; long; mcmc"),
        ("quick", np.exp(Y / 3), "0:", "smooth; firm; smooth, logged; firm, logged"),
        ("quick", np.maximum(Y - 50, 0), "none", "smooth; firm"),
    ],
)
def test_the_candidates_of_an_effort(chosen, effort, y, support, names):
    config = chosen(
        uq.fit, X, y, method=uq.Stack(effort=effort), scaling=uq.Scaling(support=support)
    )
    assert "; ".join(config.candidates) == names


def test_an_effort_leaves_out_what_the_options_of_the_fit_rule_out(monkeypatch):
    listed = {"plain": {}, "mixture": {"likelihood": "mixture"}, "logged": {"log_targets": "y"}}
    monkeypatch.setattr("uqflax.model.config.candidates_for", lambda *_: listed)
    assert list(resolved(uq.Stack())[0].candidates) == list(listed)
    assert list(resolved(uq.Stack(), likelihood="student_t")[0].candidates) == ["plain"]
    with pytest.raises(uq.InputError, match="The target holds numbers"):
        resolved(uq.Stack(), likelihood="categorical")


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ([], "must be a list"),
        (3, "must be a list"),
        ({1: "ensemble"}, "must be text"),
        (["ensembel"], "Did you mean 'ensemble'"),
        (["stack"], "cannot be a candidate"),
        ({"a": {"seed": 1}}, "'a': It cannot set 'seed'"),
        ({"a": {"chains": 2}}, "'a': --chains is for --method=mcmc"),
        ({"a": {"likelihood": "categorical"}}, "'a': The target holds numbers"),
        ({"a": {"steps": 1}, "b": {"steps": 2}}, "Each candidate sets its own steps"),
    ],
)
def test_bad_candidates_are_refused(candidates, message):
    with pytest.raises(uq.InputError, match=message):
        resolved(uq.Stack(candidates=candidates), training=uq.Training(steps=50))


@pytest.mark.slow
def test_unlike_candidates_mix(unlike, tmp_path, real_report):
    assert (unlike.candidates.weight > 0).all()
    unlike.save(tmp_path)
    loaded, p = uq.load(tmp_path), unlike.predict(NEW)
    np.testing.assert_array_equal(loaded.predict(NEW).quantile(0.1), p.quantile(0.1))
    np.testing.assert_array_equal(loaded.interval(NEW), unlike.interval(NEW))
    np.testing.assert_allclose(jax.jit(loaded.as_function())(NEW).mean, p.mean, rtol=1e-3)
    page = (tmp_path / "report.html").read_text()
    assert "<td>logged</td>" in page and f"{unlike.candidates.weight.iloc[0]:.2f}" in page
    # Only one candidate needs positive targets.
    assert loaded.evaluate(NEW, np.append(NEW_Y[1:], -1))["rows"] == len(NEW)

    fresh = small.curve(100, seed=2)
    moved = loaded.recalibrate(fresh[0], fresh[1] + 5)
    assert moved.temperature > 3 and moved.candidates.equals(unlike.candidates)
    moved.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(uq.load(tmp_path).interval(NEW), moved.interval(NEW))


@pytest.mark.slow
def test_a_stopped_stack_resumes_to_the_same_bits(unlike, tmp_path):
    options = {"splits": FOLDS, "workdir": tmp_path, "checkpoint_every": 0}
    with pytest.raises(uq.Stopped):
        fit(UNLIKE, log=Signal(signal.SIGTERM, 1, 60), **options)
    resumed = fit(UNLIKE, log=(heard := Heard()), **options)
    assert min(heard.steps) > (1, 60) and resumed.metrics == unlike.metrics
    np.testing.assert_array_equal(outcome(resumed), outcome(unlike))


@pytest.mark.slow
def test_a_failed_candidate_is_dropped_and_named(tmp_path):
    wild = MEMBERS | {"learning_rate": 1e9}
    model = fit({"wild": wild, "tame": MEMBERS}, workdir=tmp_path)
    assert model.candidates.weight.tolist() == [0, 1] and model.metrics["stack"]["weighed_on"] == 28
    assert model.evaluation.facts["Rows"].startswith("112 to train, 28 to weigh")
    assert any("'wild' failed. Training diverged" in note for note in model.notes)
    np.testing.assert_array_equal(uq.load(tmp_path).predict(NEW).std, model.predict(NEW).std)
    with pytest.raises(uq.FitError, match="Every candidate failed"):
        fit({"wild": wild}, training=small.SETTINGS["training"].replace(learning_rate=None))


@pytest.mark.slow
def test_one_support_is_kept_and_no_mass_meets_a_density():
    rng, rate = np.random.default_rng(0), np.exp(2 * X[:, 0] - 1)
    counts = {"density": MEMBERS, "mass": MEMBERS | {"likelihood": SoftPoisson()}}
    model = fit(counts, y=rng.poisson(rate).astype(float), task="regression", splits=FOLDS)
    assert model.candidates.weight.tolist() == [0, 1] and np.isnan(model.candidates.nll.density)
    assert (np.array(model.interval(NEW)) % 1 == 0).all()

    bounded = {"free": MEMBERS, "positive": MEMBERS | {"likelihood": Gamma()}}
    model = fit(bounded, y=rng.exponential(rate), splits=FOLDS)
    assert model.candidates.weight.tolist() == [0, 1] and model.candidates.nll.notna().all()
    assert model.interval(NEW)[0].min() >= 0


@pytest.mark.slow
def test_classes_chains_dropout_and_own_networks(tmp_path):
    own = with_activation(jax.nn.tanh)
    listed = {"own": MEMBERS | {"network": own}, "mcmc": MCMC, "dropout": "dropout(passes=4)"}
    model = fit(listed, y=small.labels(Y), splits=FOLDS, workdir=tmp_path)
    p, sets = model.predict(NEW), model.prediction_set(NEW)
    assert p.draws == model.candidates.draws.sum() == model.predict(NEW, passes=6).draws - 2
    np.testing.assert_allclose(model.as_function()(NEW).probs, p.probs, atol=1e-4)
    with pytest.raises(uq.InputError):
        uq.load(tmp_path)
    with pytest.raises(uq.InputError, match="other predictions"):
        uq.load(tmp_path, network=with_activation(jax.nn.relu))
    for given in {"network": own}, {"method": uq.Stack(candidates=listed)}:
        np.testing.assert_array_equal(uq.load(tmp_path, **given).prediction_set(NEW), sets)
    assert fit(listed, y=small.labels(Y), splits=FOLDS, workdir=tmp_path).metrics == model.metrics


@pytest.mark.slow
def test_in_the_studies_and_the_estimators(tmp_path):
    method, shared = uq.Stack(candidates=PAIR), small.SETTINGS | {"splits": FOLDS}
    del shared["method"]
    folded = uq.studies.kfold(X, Y, folds=2, method=method, **shared)
    assert all(len(each.predictor.parts) == 2 for each in folded.models)
    methods = {"stack": method, **MEMBERS}
    compared = uq.studies.compare(X, Y, methods=methods, folds=2, workdir=tmp_path, **shared)
    assert compared.table.set_index("method").nll["stack"] == pytest.approx(-folded.log_prob.mean())
    again = uq.studies.compare(X, Y, methods=methods, folds=2, workdir=tmp_path, **shared)
    assert again.table.nll.equals(compared.table.nll)
    assert Regressor(method, **shared).fit(X, Y).score(NEW, NEW_Y) > 0.9
    assert Classifier(method, **shared).fit(X, Y > 50).score(NEW, NEW_Y > 50) > 0.8

    del shared["splits"]
    swept = uq.studies.sweep(X, Y, search={"clip_norm": [0.5, 1.0]}, method=method, **shared)
    assert {part.training.clip_norm for part in swept.model.config.parts} == {*swept.best.values()}
    (curve,) = uq.studies.enough(X, Y, method=method, repeats=2, **shared)
    assert curve.of == "rows"
    with pytest.raises(uq.NotAssessableError, match="Stack has no prior"):
        uq.studies.sbc(method=method)


@pytest.mark.slow
def test_from_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.table().to_csv("runs.csv", index=False)
    data = ["--data=runs.csv", "--workdir=out"]
    command = ["fit", *data, "--target=energy", "--steps=100", "--folds=2"]
    assert main([*command, "--effort=quick", "--width=16"]) == 2
    assert "Name one for all with --network" in capsys.readouterr().err
    listed = "--candidates=ensemble(members=3),bootstrap(members=3)"
    assert main([*command, listed, "--network=mlp", "--width=16", "--depth=1"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    for each in json.loads((tmp_path / "out/metrics.json").read_text())["stack"]["candidates"]:
        assert lines[each["name"]].endswith(f"{each['weight']:.2f}")
    assert main(["predict", *data, "--output=p.csv"]) == 0


def test_candidates_compile_side_by_side_once_each_and_give_the_same_numbers(monkeypatch):
    candidates = {f"{n} units": MEMBERS | {"network": uq.MLP(width=n, depth=1)} for n in (5, 7)}
    threads = []

    def listen(event, *_, fun_name="", **__):
        if event.endswith("backend_compile_duration") and fun_name == "jit(advance)":
            threads.append(threading.current_thread())

    def fitted(cores):
        monkeypatch.setattr("uqflax.methods.method.available_cores", lambda: cores)
        return fit(candidates, network=None).predict(NEW).mean

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        np.testing.assert_array_equal(fitted(cores=2), fitted(cores=1))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(threads) == len(candidates)
    assert threading.current_thread() not in threads
