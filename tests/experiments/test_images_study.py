import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import uqflax as uq
from experiments.images import scoring, sets
from experiments.images.__main__ import run
from experiments.images.predictions import ALL_NETWORKS, predict_all
from experiments.study import Study

ENSEMBLE = "ensemble", ALL_NETWORKS


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("images"), is_quick=True)


@pytest.fixture(scope="module")
def predictions(study):
    return predict_all(study, sets.Data.made_up())


@pytest.mark.slow
def test_every_method_rests_on_the_ensembles_networks(predictions):
    def probs(*key):
        frame = predictions[key]
        return frame[~frame.is_tempered].filter(like="p_").to_numpy()

    singles = [probs("one network", index) for index in range(2)]
    np.testing.assert_allclose(np.mean(singles, axis=0), probs(*ENSEMBLE), atol=1e-5)
    for method in ("dropout", "Laplace"):
        own, other = (np.abs(probs(method, 1) - single).mean() for single in singles[::-1])
        assert 1e-4 < own < other


@pytest.mark.slow
def test_the_scores_are_the_librarys_own(study, predictions):
    model, test = uq.load(study.directory / "fits" / "ensemble"), sets.Data.made_up().test
    by_image = scoring.over_networks(scoring.terms_of({ENSEMBLE: predictions[ENSEMBLE]}))
    tempered = by_image.xs((True, "test"), level=["is_tempered", "set"])
    metrics = model.evaluate(*test)
    assert model.temperature != 1
    for name in ("accuracy", "nll", "ece"):
        found = tempered[name].mean(), tempered[name].sem()
        assert found == pytest.approx((metrics[name], metrics[f"{name}_se"]), abs=1e-5)
    for name in ("size", "coverage"):
        assert tempered[f"{name} 0.9"].mean() == pytest.approx(metrics[name])
    coverage = by_image["coverage 0.9"].groupby(scoring.PLACE).mean()
    assert coverage["test", 0] == coverage["rotation", 0] == coverage["noise", 0] > 0.8
    assert max(coverage["rotation", 60], coverage["noise", 0.5]) < 0.7


@pytest.mark.slow
def test_a_second_run_fits_nothing_and_gives_the_tables(study, predictions, monkeypatch, capsys):
    monkeypatch.setattr(uq, "fit", None)
    run(study, sets.Data.made_up())
    out = capsys.readouterr().out
    assert "nan" not in out
    assert out.count("| Laplace | none |") == 1 + 12 + 1  # the test images, the shifts and AUROC
    assert (study.directory / "images_shift.png").stat().st_size > 10_000


def test_auroc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    usual, unseen = rng.integers(5, size=70), rng.integers(2, 7, size=30)
    expected = roc_auc_score(np.arange(100) >= 70, np.append(usual, unseen))
    means = [terms.mean() for terms in scoring.placements(usual, unseen)]
    assert means == pytest.approx([expected] * 2)


def test_shifts_are_in_degrees_and_in_shares_of_the_range():
    x = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 1), np.uint8)
    np.testing.assert_array_equal(sets.rotated(x, 90), np.rot90(x, axes=(1, 2)), strict=True)
    assert sets.noisy(np.full_like(x, 128), 0.1).std() == pytest.approx(25.5, rel=0.05)
    assert sets.noisy(np.full_like(x, 255), 0.1).min() > 128  # clipped, and not wrapped around


def test_data_come_from_tfds_and_from_a_file(tmp_path, monkeypatch):
    from scripts import prepare_fashion_mnist as fashion

    x = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fashion, "read_idx", lambda *_: (x, np.arange(6)))
    fashion.prepare(tmp_path, str(tmp_path))
    np.savez(tmp_path / "digits.npz", x_test=x[:2], x_train=x[..., None] / 255)
    for mnist in (f"{tmp_path}/digits.npz:test", "tfds:fashion_mnist:test[:2]"):
        data = sets.Data.read(mnist, str(tmp_path))
        np.testing.assert_array_equal(data.unseen, data.test.x[:2], strict=True)
    assert list(data.train.y) == list(fashion.CLASSES[:6])
    with pytest.raises(uq.InputError, match="must hold uint8 images"):
        sets.Data.read(f"{tmp_path}/digits.npz", str(tmp_path))
