import numpy as np
import pytest

from uqflax.diagnostics.extrapolation import Territory


def categorical(rng, shape):
    return np.hstack(
        [np.eye(4)[rng.choice(4, shape[0], p=[0.6, 0.3, 0.07, 0.03])], rng.normal(size=shape)]
    )


DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape) / 2,
    "categorical": categorical,
}


def territory(x, **options):
    return Territory.from_sample(x, x.min(axis=0), x.max(axis=0), **options)


@pytest.mark.parametrize("rows", [500, 3000])
@pytest.mark.parametrize("features", [1, 8, 100])
@pytest.mark.parametrize("kind", DRAWS)
def test_one_row_in_a_hundred_and_every_far_row_is_flagged(kind, features, rows):
    x, new = np.split(DRAWS[kind](np.random.default_rng(0), (rows + 3000, features)), [rows])
    known = territory(x)
    assert 0.0005 < known.is_outside(new).mean() < 0.03
    far = new[:50]
    far[:, -1] = x[:, -1].max() + 2.1 * np.ptp(x[:, -1])
    assert known.is_outside(far).all()


def test_holes_within_the_range_are_flagged():
    rng = np.random.default_rng(0)
    diagonal = rng.normal(size=(500, 1)) + rng.normal(0, 0.05, (500, 2))
    assert territory(diagonal).is_outside(np.array([[1, -1], [1, 1]])).tolist() == [True, False]


def test_few_distinct_rows_are_all_inside():
    x = np.eye(3)[np.arange(300) % 3]
    assert not territory(x).is_outside(x).any()
    assert territory(x[x[:, 2] == 0]).is_outside(np.eye(3)).tolist() == [False, False, True]


def apart(rng, shape):
    """Uniform on [-2, 2], but the first input avoids (-0.6, 0.6)."""
    x = rng.uniform(-2, 2, shape)
    x[:, 0] = rng.choice([-1, 1], len(x)) * rng.uniform(0.6, 2, len(x))
    return x


@pytest.mark.parametrize(("rows", "least"), [(150, 0.85), (2000, 0.98)])
@pytest.mark.parametrize("features", [4, 50])
def test_a_gap_within_one_input_is_flagged(features, rows, least):
    rng = np.random.default_rng(0)
    known, new = territory(apart(rng, (rows, features))), apart(rng, (2000, features))
    assert known.is_outside(new).mean() < 0.03
    new[:, 0] = rng.uniform(-0.6, 0.6, len(new))
    assert known.is_outside(new).mean() > least


@pytest.mark.parametrize("change", ["rounded", "strays"])
def test_rounding_and_stray_rows_do_not_hide_a_gap(change):
    rng = np.random.default_rng(0)
    x, new = apart(rng, (2000, 8)), apart(rng, (500, 8))
    if change == "rounded":
        x = x.round(1)
    else:
        x[:2, 0] = -0.2, 0.3
    new[:, 0] = rng.uniform(-0.55, 0.55, len(new))
    assert territory(x).is_outside(new).mean() > 0.95


def test_the_levels_of_a_grid_have_no_gaps_between_them():
    rng = np.random.default_rng(0)
    levels = [[0, 1], range(5), np.linspace(0, 1, 30), [1, 2, 5, 10, 20, 50, 100]]
    x = np.column_stack([rng.choice(each, 2000) for each in levels])
    assert territory(x).gaps is None


def test_many_inputs_with_thin_valleys_keep_false_flags_rare():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 100)) + rng.choice([-4, 4], (6000, 100))
    assert territory(x[:1000]).is_outside(x[1000:]).mean() < 0.025


def test_blank_images_are_flagged_unless_training_had_them():
    x = np.random.default_rng(0).uniform(0, 255, (300, 12))
    x[:50] /= 3  # dark ones, to which faint ones are near
    new = np.array([0 * x[60], x[60] / 255, x[60]])
    assert territory(x, channels=3).is_off_scale(new).tolist() == [True, True, False]
    x[0] = 0
    assert territory(x, channels=3).is_off_scale(new).tolist() == [False, True, False]


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_new_specimens_are_no_further_than_the_others_were(jitter):
    rng = np.random.default_rng(0)
    groups = rng.permutation(3000) % 150
    x = apart(rng, (150, 4))[groups] + rng.normal(0, jitter, (3000, 4))
    known = Territory.from_sample(x, x.min(axis=0), x.max(axis=0), groups=groups)
    new = apart(rng, (2000, 4))
    assert known.is_outside(new).mean() < 0.05
    new[:, 0] = rng.uniform(-0.5, 0.5, 2000)
    assert known.is_outside(new).mean() > 0.9
