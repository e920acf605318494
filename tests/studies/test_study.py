"""A comparison with a work directory, a test set, and shifted and unfamiliar sets."""

import dataclasses
import shutil
import signal

import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from sklearn import metrics

import uqflax as uq
from tests import small
from uqflax.model.comparison_store import model_folder
from uqflax.studies import compare, fits
from uqflax.studies.paired import SetTerms, paired_scores
from uqflax.studies.variants import Study

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
(X, Y), TEST, NEW = small.curve(), small.curve(60, 1), small.curve(60, 2)
NOISY, FAR = (NEW[0] + np.random.default_rng(0).normal(0, 0.3, (60, 2)), NEW[1]), 2 * NEW[0]
METHODS = {
    "fast": {"method": "ensemble", "members": 3},
    "slow": {"method": "ensemble", "members": 3, "learning_rate": 1e-3},
}
OPTIONS = {name: small.SETTINGS[name] for name in ("network", "training")}
OPTIONS |= {"methods": METHODS, "test": TEST, "shifted": {"noisy": NOISY}, "ood": {"far": FAR}}


def study(workdir, **changes):
    return compare(X, Y, workdir=workdir, **OPTIONS | changes)


def scores_of(result):
    return result.table.drop(columns=result.table.filter(like="seconds").columns)


@pytest.fixture(scope="module", autouse=True)
def no_pictures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uqflax.report.page._sections", lambda *_: [])
        yield


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return study(workdir := tmp_path_factory.mktemp("study")), workdir


@pytest.fixture
def workdir(first, tmp_path):
    return shutil.copytree(first[1], tmp_path / "study")


@pytest.fixture
def batches(monkeypatch):
    """The (learning rate, seed) of each fit in each batch that trains."""
    seen, train = [], fits.train_batch

    def recording(data, plans, *rest):
        seen.append([(config.training.learning_rate, config.seed) for config, _ in plans])
        return train(data, plans, *rest)

    monkeypatch.setattr(fits, "train_batch", recording)
    return seen


def test_each_row_of_the_table_is_what_the_saved_model_gives(first):
    result, workdir = first
    table = pd.read_csv(workdir / "comparison.csv").set_index(["method", "set"])
    assert list(table.index) == [(m, s) for m in METHODS for s in ("test", "noisy", "far")]
    nlls = {}
    for method in METHODS:
        model = uq.load(workdir / "models" / method / "seed-0")
        assert model.metrics["nll"] == pytest.approx(table.nll[method, "test"])
        nlls[method] = -model.predict(NOISY[0]).log_prob(NOISY[1])
        assert table.nll[method, "noisy"] == pytest.approx(nlls[method].mean(), rel=1e-5)
        raw = -model.predict(TEST[0]).uncalibrated().log_prob(TEST[1]).mean()
        assert table.raw_nll[method, "test"] == pytest.approx(raw)
        doubt = np.concatenate([uq.scores.uncertainty(model.predict(x)) for x in (TEST[0], FAR)])
        auroc = metrics.roc_auc_score(np.arange(120) >= 60, doubt)
        assert table.auroc[method, "far"] == pytest.approx(auroc)
        assert table.flagged[method, "far"] == pytest.approx(model.extrapolating(FAR).mean())
    error = (nlls["slow"] - nlls["fast"]).std(ddof=1) / 60**0.5
    assert table.nll_difference_se["slow", "noisy"] == pytest.approx(error, rel=1e-4)
    assert result.by_seed.nll.dropna().tolist() == pytest.approx(table.nll.dropna().tolist())


def test_its_model_is_the_one_that_fit_gives_and_no_set_touches_it(first):
    alone = small.fit(X, Y, test=TEST, splits=uq.Splits(folds=0))
    (model,) = first[0].scored["fast"].models
    np.testing.assert_allclose(model.interval(FAR), alone.interval(FAR), rtol=1e-3)


def test_a_repeat_neither_trains_nor_loads(first, workdir, batches, monkeypatch):
    monkeypatch.setattr(fits, "from_run", None)
    again = study(workdir)
    pd.testing.assert_frame_equal(again.table, first[0].table)
    assert again.scored["fast"].verdict == first[0].scored["fast"].verdict and not batches


def test_a_larger_study_trains_only_what_is_new_and_in_one_batch(first, workdir, batches):
    sets = {"ood": {"far": FAR, "farther": 2 * FAR}}
    larger = study(workdir, seeds=2, **sets)
    assert batches == [[(0.02, 1), (1e-3, 1)]]
    old = larger.by_seed.query("seed == 0 and set != 'farther'").reset_index(drop=True)
    pd.testing.assert_frame_equal(old, first[0].by_seed)
    by_seed = larger.by_seed.query("method == 'fast' and set == 'farther'").auroc
    row = larger.table.query("method == 'fast' and set == 'farther'").iloc[0]
    assert row.auroc == pytest.approx(by_seed.mean()) and row.auroc_se > by_seed.sem()


def test_a_stopped_batch_resumes_although_a_seed_is_added(first, tmp_path, batches):
    with pytest.raises(uq.Stopped):
        study(tmp_path, log=Terminating())
    assert not (tmp_path / "comparison.csv").exists()
    resumed = study(tmp_path, seeds=2, log=(heard := Steps()))
    assert batches[1:] == [[(0.02, 0), (1e-3, 0)], [(0.02, 1), (1e-3, 1)]]
    assert heard.first_steps[::2] == [100, 100] and not (tmp_path / "batches").exists()
    old = resumed.by_seed.query("seed == 0").reset_index(drop=True)
    pd.testing.assert_frame_equal(old, first[0].by_seed)


@dataclasses.dataclass
class Terminating(uq.Listener):
    """With these fields, a listener hears each run live."""

    group: str = ""
    name: str = ""

    def block(self, block):
        if block.step == 60:
            signal.raise_signal(signal.SIGTERM)


class Steps(uq.Listener):
    def __init__(self):
        self.first_steps, self.is_new = [], False

    def start(self, *_):
        self.is_new = True

    def block(self, block):
        self.first_steps += [block.step] * self.is_new
        self.is_new = False


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"methods": {"fast": METHODS["fast"]}}, "models/slow/seed-0, it is no part"),
        ({"methods": METHODS | {"slow": METHODS["fast"]}}, "learning_rate was 0.001, not 0.02"),
        ({"ood": None}, "the ood set 'far', which this study leaves out"),
        ({"ood": {"far": FAR + 1}}, "the ood set 'far', which this study changes"),
        ({"test": NEW}, "its test data differ"),
    ],
)
def test_another_study_is_refused_and_changes_nothing(workdir, batches, changes, words):
    before = {file: file.read_bytes() for file in workdir.rglob("*") if file.is_file()}
    with pytest.raises(uq.InputError, match=words):
        study(workdir, **changes)
    assert all(file.read_bytes() == content for file, content in before.items()) and not batches


def test_a_method_whose_folder_is_deleted_is_trained_again_alone(first, workdir, batches):
    shutil.rmtree(workdir / "models" / "slow")
    changed = study(workdir, methods=METHODS | {"slow": METHODS["fast"]})
    assert batches == [[(0.02, 0)]] and changed.table.nll_difference.abs().max() < 1e-3


def test_overwriting_trains_all_again_but_keeps_the_users_files(workdir, batches):
    (mine := workdir / "models" / "fast" / "seed-0" / "predictions.csv").write_text("mine")
    study(workdir, methods={"fast": METHODS["fast"]}, overwrite=True)
    assert batches == [[(0.02, 0)]] and mine.read_text() == "mine"
    assert [folder.name for folder in (workdir / "models").iterdir()] == ["fast"]
    assert len(list((workdir / "scores").iterdir())) == 3


def test_a_killed_overwrite_keeps_its_own_work(first, workdir, batches, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fits.Fits, "tested", lambda *_: signal.raise_signal(signal.SIGINT))
        study(workdir, overwrite=True)
    pd.testing.assert_frame_equal(scores_of(study(workdir, overwrite=True)), scores_of(first[0]))
    assert len(batches) == 1


def test_overwriting_resumes_no_batch_but_its_own(tmp_path):
    with pytest.raises(uq.Stopped):
        study(tmp_path, log=Terminating())
    study(tmp_path, overwrite=True, log=(heard := Steps()))
    assert heard.first_steps == [20, 20] and not (tmp_path / "batches").exists()


@pytest.mark.slow
def test_errors_follow_a_change_in_the_test_rows_groups(tmp_path):
    def error(groups, workdir):
        data, test = small.table().assign(g=range(200)), small.table(60, 1).assign(g=groups)
        options = OPTIONS | {"test": test, "shifted": None, "ood": None, "workdir": workdir}
        return compare(data, "energy", groups="g", **options).table.nll_se[0]

    by_row, by_group = error(range(60), tmp_path), error(np.arange(60) // 20, tmp_path)
    assert by_row != by_group == pytest.approx(error(np.arange(60) // 20, None))


@pytest.mark.slow
def test_a_method_that_cannot_predict_a_set_ends_nothing():
    def root(inputs, outputs, rngs):
        return nnx.Sequential(lambda x: (x + 2.5) ** 0.5, nnx.Linear(2, outputs, rngs=rngs))

    methods = {"root": METHODS["fast"] | {"network": root}, "fast": METHODS["fast"]}
    result = study(None, methods=methods, shifted=None)
    assert list(result.scored) == ["fast"] and "In the ood set 'far'" in result.failures["root"]


@pytest.mark.slow
def test_scores_during_training_are_logged_by_fit_and_change_nothing(first, tmp_path):
    pd.testing.assert_frame_equal(scores_of(study(tmp_path, score_every=100)), scores_of(first[0]))
    log = pd.read_json(tmp_path / "log.jsonl", lines=True).dropna(subset="scores")
    assert [(names[0], step) for names, step in zip(log.names, log.step, strict=True)] == [
        (f"{method}/seed-0/0", step) for step in (100, 200) for method in METHODS
    ]
    fast, slow = log.scores.iloc[-2:]
    assert fast["test/nll"] < min(fast["noisy/nll"], slow["test/nll"]) and fast["far/auroc"] > 0.5


@pytest.mark.slow
def test_edited_code_is_refused_unless_it_overwrites(tmp_path, monkeypatch, batches):
    def network_with(activation):
        def network(inputs, outputs, rngs):
            first, last = nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, outputs, rngs=rngs)
            return nnx.Sequential(first, activation, last)

        return network

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fits.Fits, "tested", lambda *_: signal.raise_signal(signal.SIGINT))
        study(tmp_path, network=network_with(nnx.tanh), overwrite=True)
    with pytest.raises(uq.InputError, match="gives other predictions than it saved"):
        study(tmp_path, network=network_with(nnx.relu))
    assert not study(tmp_path, network=network_with(nnx.relu), overwrite=True).failures
    assert batches[1] == batches[0]


@pytest.mark.slow
def test_with_folds_each_model_detects_against_its_own_test_rows():
    result = study(None, test=None, folds=2, methods={"fast": METHODS["fast"]})
    aurocs, nlls = [], []
    for model, split in zip(result.scored["fast"].models, result.splits, strict=True):
        doubts = [uq.scores.uncertainty(model.predict(x)) for x in (X[split.test], FAR)]
        aurocs.append(metrics.roc_auc_score(np.arange(160) >= 100, np.concatenate(doubts)))
        nlls.append(-model.predict(NOISY[0]).log_prob(NOISY[1]))
    table, by_row = result.table.set_index("set"), np.mean(nlls, axis=0)
    assert table.auroc["far"] == pytest.approx(np.mean(aurocs))
    expected = by_row.mean(), by_row.std(ddof=1) / 60**0.5
    assert (table.nll["noisy"], table.nll_se["noisy"]) == pytest.approx(expected, rel=1e-4)


def test_the_paired_error_of_an_auroc_counts_the_rows_on_both_sides():
    rng, points = np.random.default_rng(0), np.arange(80)

    def terms(tests, unfamiliar):
        familiar, own = uq.scores.ood_terms(tests, unfamiliar)
        return [SetTerms({"auroc": own["auroc"][:, None]}, points, (familiar, points))]

    rows = []
    for _ in range(300):
        first = rng.normal([[0], [1]], 1, (2, 80))
        both = {"a": terms(*first), "b": terms(*first + rng.normal(0, 0.5, (2, 80)))}
        rows.append(dict(paired_scores(both, 0))["b"])
    found = pd.DataFrame(rows)
    for name in ("auroc", "auroc_difference"):
        assert found[f"{name}_se"].mean() == pytest.approx(found[name].std(), rel=0.12)


def test_a_score_that_the_best_method_lacks_is_paired_with_the_next():
    def terms(values):
        return [SetTerms({"score": np.array(values, float)[:, None]}, np.arange(3))]

    methods = {"a": terms([np.nan] * 3), "b": terms([1, 2, 3]), "c": terms([2, 4, 6])}
    row = dict(paired_scores(methods, 0))["c"]
    assert (row["score_difference"], row["score_difference_se"]) == pytest.approx((2, 3**-0.5))


def test_a_perfect_share_is_no_more_certain_than_in_a_fit():
    perfect = [SetTerms({"accuracy": np.ones((32, 1))}, np.arange(32))]
    row = dict(paired_scores({"a": perfect * 2}, 0))["a"]
    assert row["accuracy_se"] == pytest.approx(1 / 33) and row["accuracy_difference_se"] == 0


def test_the_verdict_suggests_no_flag_of_fit(first):
    assert first[0].scored["fast"].verdict.sentence.endswith("try more held-out rows.")


@pytest.mark.slow
def test_test_rows_that_trained_get_no_verdict():
    verdict = study(None, test=(X[:60], Y[:60])).scored["fast"].verdict
    assert "Most of these rows trained" in verdict.sentence


def test_settings_go_to_the_methods_that_leave_them_open():
    methods = {"a": "ensemble", "b": "ensemble(members=2)", "mcmc": {"width": 4}}
    methods["c"] = uq.Ensemble(members=4)
    variants = Study(methods=methods, settings={"members": [3, 5], "width": [8]}).variants()
    names = ["a, members=3, width=8", "a, members=5, width=8", "b, width=8", "mcmc", "c, width=8"]
    assert list(variants) == names and variants["mcmc"].options == {"network.width": 4}


def test_a_methods_own_network_keeps_what_it_sets_and_takes_only_what_it_has():
    networks = {"wide": "mlp(width=64)", "deep": uq.MLP(depth=5), "cnn": "cnn"}
    methods = {name: {"method": "ensemble", "network": each} for name, each in networks.items()}
    variants = Study(methods=methods, settings={"width": [8]}).variants()
    assert list(variants) == ["wide", "deep, width=8", "cnn"]


def test_a_function_among_the_settings_is_named_alike_in_every_process():
    variants = Study(methods="ensemble", settings={"optimizer": [optax.sgd]}).variants()
    assert list(variants) == ["ensemble, optimizer=sgd"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"settings": {"chains": [2]}}, "chains applies to none"),
        ({"settings": {"seed": [1, 2]}}, "'seed' cannot be"),
        ({"settings": {"method": ["laplace"]}}, "methods go in methods"),
        ({"settings": {"width": [8, 8]}}, "Two fits would be called"),
        ({"methods": {"heads": {"members": 2}}}, "Say which method heads is"),
        ({"methods": {"ensemble": {"step": 2}}}, "ensemble cannot set 'step'"),
    ],
)
def test_impossible_methods_are_refused(given, words):
    with pytest.raises(uq.InputError, match=words):
        Study(**given).variants()


def test_any_name_has_a_plain_folder_of_its_own():
    names = ["a", "A", "../a", "..", "a b", "a-b", "a/b", "é", "è", "x" * 300, "x" * 301]
    folders = [model_folder(name, 0, None).split("/") for name in names]
    assert len({name.lower() for _, name, _ in folders}) == len(names)
    assert all(name.isascii() and 0 < len(name) < 60 and "." not in name for _, name, _ in folders)
