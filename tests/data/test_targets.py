"""Reading a target for each position, its mask, and soft labels."""

import numpy as np
import pandas as pd
import pytest

from uqflax.data.dataset import Dataset
from uqflax.errors import InputError

ROWS, STEPS = 40, 6
RNG = np.random.default_rng(0)
IDS, TAGS = RNG.integers(9, size=(ROWS, STEPS)), RNG.integers(3, size=(ROWS, STEPS))
MASK = np.arange(STEPS) < RNG.integers(1, STEPS + 1, size=(ROWS, 1))
NUMBERS = RNG.normal(size=(ROWS, STEPS))
PROBS = RNG.dirichlet([1, 2, 3], size=4000)


def read(y, x=None, returns=lambda targets: (STEPS, 2 * targets), **how):
    shape = lambda spec, targets: returns(targets)  # noqa: E731
    return Dataset.read({"ids": IDS} | (x or {}), y, own_network=True, output_shape=shape, **how)


@pytest.mark.parametrize(
    ("y", "how", "name"),
    [
        (TAGS, {"mask": MASK}, "mask="),
        (TAGS.tolist(), {"mask": MASK.astype(int).tolist()}, "mask="),
        (TAGS, {"x": {"mask": MASK}}, "x['mask']"),
        (TAGS, {"x": {"mask": ~MASK}, "mask": MASK}, "mask="),
        (TAGS, {"x": {"mask": MASK[:, None, None]}}, "x['mask']"),
        (TAGS[..., None], {"x": {"attention_mask": MASK * 1.0}}, "x['attention_mask']"),
        (np.ma.masked_array(TAGS, ~MASK), {}, "gaps in y"),
        (np.where(MASK, TAGS, np.nan), {"task": "classification"}, "gaps in y"),
        (np.where(MASK, np.array(["a", "b", "c"])[TAGS], None), {}, "gaps in y"),
        (np.where(MASK, TAGS, -100), {}, "the label -100"),
        (np.where(MASK, TAGS, -1), {}, "the label -1"),
    ],
)
def test_every_kind_of_mask_gives_the_same_labels_and_is_named(y, how, name):
    data = read(y, **how)
    np.testing.assert_array_equal(data.y[..., 0], np.where(MASK, TAGS, np.nan))
    assert (data.schema.positions, data.schema.masks) == ((STEPS,), (name,))


def test_the_network_tells_positions_from_targets():
    assert read(NUMBERS).schema.targets == ("y",)
    assert read(np.stack([NUMBERS] * 2, axis=-1)).schema.targets == ("y0", "y1")
    several = read(NUMBERS, returns=lambda targets: (2 * targets,)).schema
    assert (len(several.targets), several.positions) == (STEPS, ())


def test_a_matrix_of_ids_is_a_table_unless_the_network_tags_each():
    tagged = Dataset.read(IDS, TAGS, own_network=True, output_shape=lambda *_: (STEPS, 3))
    assert (tagged.x.dtype, tagged.schema.positions) == (IDS.dtype, (STEPS,))
    assert Dataset.read(IDS, TAGS, own_network=True, output_shape=lambda *_: (12,)).schema.is_table


def test_the_task_or_the_likelihood_makes_amounts_of_integers():
    assert read(TAGS, task="regression").schema.classes is None
    assert read(TAGS, has_classes=False).schema.classes is None
    assert read(TAGS > 0).schema.classes == (False, True)


def test_labels_index_the_outputs_of_a_fixed_head():
    assert read(2 * TAGS).schema.classes == (0, 2, 4)
    assert read(2 * TAGS, returns=lambda _: (STEPS, 6)).schema.classes == tuple(range(6))


@pytest.mark.parametrize(
    ("y", "how", "message"),
    [
        (TAGS, {"mask": MASK[:, :-1]}, r"mask has shape \(40, 5\). Make it \(40, 6\)"),
        (TAGS, {"x": {"mask": np.where(MASK, 0, -1e9)}}, r"x\['mask'\] must be True or 1"),
        (TAGS[:-1], {}, "x has 40 rows but y has 39"),
        (TAGS[:, :-1], {}, r"y has shape \(40, 5\), but the network returns \(40, 6, 10\)"),
        (TAGS[:, 0], {"mask": MASK}, "mask is for a target at each token or pixel"),
        (TAGS, {"mask": False}, "no unmasked position"),
        (TAGS * 1.0, {}, "labels or amounts"),
        (TAGS - 3, {}, "labels or amounts"),
        (np.arange(ROWS * STEPS).reshape(ROWS, STEPS), {}, "labels or amounts"),
        (np.where(TAGS, 1, -1), {}, "has 1 without the label -1"),
        (NUMBERS, {"task": "classification"}, "y holds fractions"),
        (np.where(MASK, NUMBERS, -100), {}, "marks padding among labels alone"),
        (np.where(TAGS, NUMBERS, -100), {"x": {"mask": MASK}}, "marks padding among labels"),
        (np.where(TAGS, NUMBERS, np.inf), {}, r"y\[\d+, \d\] is inf"),
        (NUMBERS, {"errors": NUMBERS}, "Known errors"),
    ],
)
def test_bad_or_ambiguous_targets_are_refused(y, how, message):
    with pytest.raises(InputError, match=message):
        read(y, **how)


def test_later_rows_need_a_mask_if_the_fit_had_one_and_known_labels():
    schema = read(TAGS, mask=MASK).schema
    for y in (TAGS, np.where(IDS, TAGS, -100)):
        with pytest.raises(InputError, match="The fit was given a mask"):
            Dataset.read_like(schema, {"ids": IDS}, y)
    masked = Dataset.read_like(schema, {"ids": IDS}, np.ma.masked_array(TAGS, ~MASK))
    np.testing.assert_array_equal(~np.isnan(masked.y[..., 0]), MASK)
    with pytest.raises(InputError, match=r"is 3\. The fit saw no such class"):
        Dataset.read_like(schema, {"ids": IDS}, TAGS + 1, mask=MASK)
    assert not np.isnan(Dataset.read_like(schema, {"ids": IDS}, TAGS, mask=True).y).any()


def test_a_row_that_is_all_padding_is_left_out_with_a_note():
    data = read(TAGS, mask=MASK & (np.arange(ROWS) != 4)[:, None])
    assert data.notes == ("Left out 1 row(s) with no target: row 5.",)


def test_a_mask_among_the_inputs_that_does_not_fit_is_pointed_out():
    (note,) = read(TAGS, x={"mask": MASK[:, 1:]}).notes
    assert note.startswith("x['mask'] has shape (40, 5), and y has (40, 6) positions")


def test_a_mask_that_lets_the_inputs_padding_count_is_pointed_out():
    (note,) = read(TAGS, x={"mask": MASK}, mask=IDS >= 0).notes
    assert note.startswith(f"{(~MASK).sum()} positions count although x['mask'] is 0")


def test_minus_one_is_left_out_with_a_note_or_kept_as_a_class():
    assert "have the label -1" in read(TAGS - 1).notes[-1]
    schema = read(TAGS - 1, mask=True, task="classification").schema
    assert schema.classes == (-1, 0, 1)
    np.testing.assert_array_equal(Dataset.read_like(schema, {"ids": IDS}, TAGS - 1).y[..., 0], TAGS)


def test_labels_are_drawn_from_soft_labels_in_proportion():
    data = Dataset.read(PROBS[:, :1], PROBS, task="classification")
    np.testing.assert_allclose(data.soft_labels, PROBS)
    surprise = (data.y == np.arange(3)) - PROBS
    assert np.abs([surprise.mean(axis=0), (surprise * PROBS).mean(axis=0)]).max() < 0.02
    np.testing.assert_array_equal(Dataset.read_like(data.schema, PROBS[:, :1], PROBS).y, data.y)


def test_soft_labels_may_be_columns_and_later_rows_may_have_hard_ones():
    table = pd.DataFrame(PROBS[:50], columns=["cat", "dog", "hen"]).assign(size=PROBS[50:100, 0])
    data = Dataset.read(table, ["hen", "cat", "dog"], has_classes=True)
    assert (data.schema.classes, data.schema.input_names) == (("hen", "cat", "dog"), ("size",))
    np.testing.assert_allclose(
        Dataset.read_like(data.schema, table).soft_labels, PROBS[:50, [2, 0, 1]]
    )
    for y in (["cat"] * 50, pd.Series(["cat"] * 50, name="label")):
        hard = Dataset.read_like(data.schema, table, y)
        assert hard.soft_labels is None
        assert (hard.y == 1).all()


def test_soft_labels_must_add_up_to_one():
    with pytest.raises(InputError, match=r"adding up to 1\. Row 1 has"):
        Dataset.read(PROBS[:, :1], 2 * PROBS, task="classification")
