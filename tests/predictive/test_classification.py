import jax
import numpy as np
import pytest
from scipy import special, stats

import uqflax as uq

from_probs, from_logits = uq.ClassPredictive.from_probs, uq.ClassPredictive.from_logits


def test_probabilities_are_averaged_not_logits():
    assert from_probs([[[0.99, 0.01]], [[0.5, 0.5]]]).probs[0] == pytest.approx([0.745, 0.255])


def test_certain_members_that_disagree():
    assert from_probs([[[1, 0]], [[0, 1]]]).mutual_information == pytest.approx(np.log(2))


def test_one_member_has_no_mutual_information():
    with pytest.raises(uq.NotAssessableError, match="not assessable"):
        _ = from_probs([[[1, 0]]]).mutual_information


def test_logits_are_never_taken_for_probabilities():
    for logits in ([[0.2, 0.8]], [[0.2, 0.8, -5]]):
        assert from_logits(logits).probs[:2, 1] == pytest.approx([0.5498, 0.6900], abs=5e-5)
    with pytest.raises(uq.InputError, match="add up to 1"):
        from_probs([[[0.2, 0.2]]])


def test_probability_zero_is_legal():
    assert from_probs([[0, 0]]).tempered(100).log_prob([0, 1]).tolist() == [0, -np.inf]


def test_a_tempered_mixture_matches_scipy():
    logits = np.random.default_rng(0).normal(0, 2, (4, 3, 3))
    p = from_logits(logits, ["c", "a", "b"]).tempered(1.5)
    each = special.softmax(logits / 1.5, axis=-1)
    probs = each.mean(axis=0)
    assert p.probs == pytest.approx(probs)
    assert p.predicted.tolist() == ["cab"[i] for i in probs.argmax(axis=1)]
    assert p.entropy == pytest.approx(stats.entropy(probs, axis=1))
    assert p.mutual_information == pytest.approx(stats.entropy(each, probs, axis=-1).mean(axis=0))
    assert np.exp(p.log_prob(["a", "b", "c"])) == pytest.approx(probs[[0, 1, 2], [1, 2, 0]])
    samples = p.sample(jax.random.key(0), 4000)
    assert (samples[..., None] == np.array(p.classes)).mean(0) == pytest.approx(probs, abs=0.03)


@pytest.mark.parametrize("y", [[1, 0], [1.0, 0.0], ["1", "0"], [[1], [0]]])
def test_labels_in_any_form(y):
    assert from_probs([[0.2, 0.2]]).indices(y).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("y", "message"),
    [([0, 2], "no such category"), ([0, np.nan], "missing"), (np.eye(2), "one label for each")],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(uq.InputError, match=message):
        from_probs([[0.2, 0.2]]).log_prob(y)
