import functools

import numpy as np
import optax
import pytest

import uqflax as uq
from uqflax.factories import Factory, as_factory, choose, describe
from uqflax.model.config import CHOICES


@pytest.mark.parametrize("known", CHOICES.values(), ids=CHOICES)
def test_every_choice_reads_back_from_its_text(known):
    for name, kind in known.items():
        assert choose(name.upper().replace("_", "-"), kind, known) == kind()
        assert choose(describe(kind(), known), kind, known) == kind()


def test_a_partial_equals_its_text():
    factory = as_factory(functools.partial(optax.sgd, momentum=0.9))
    assert len({factory, as_factory(factory.text()), as_factory("optax.sgd(momentum=0.9)")}) == 1
    assert factory != as_factory("optax.sgd(momentum=0.5)")


def test_array_arguments_count_by_identity():
    array = np.zeros(3)
    assert Factory(dict, {"a": array}) == Factory(dict, {"a": array})
    assert Factory(dict, {"a": array}) != Factory(dict, {"a": array + 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ensembel", "Did you mean 'ensemble'"),
        ("zzz", "Choose from ensemble"),
        ("ensemble(5)", "Cannot read"),
        ("ensemble(members=len('abc'))", "Cannot read"),
        ("ensemble(member=5)", "It takes: members"),
        ("nowhere.Method", "Cannot import nowhere.Method"),
        ("math.sqrt", "is no Method"),
        (5, "is no class or function"),
    ],
)
def test_bad_choices_are_refused(text, message):
    with pytest.raises(uq.InputError, match=message):
        choose(text, uq.Method, CHOICES["method"])
