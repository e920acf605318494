import json

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import uqflax as uq
from uqflax.cli.main import main
from uqflax.data.dataset import Dataset
from uqflax.data.records import resize_square
from uqflax.data.schema import Schema
from uqflax.data.sources import Source, Wanted, load_arrays
from uqflax.errors import InputError
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

IMAGES = np.random.default_rng(0).integers(0, 100, (60, 4, 4, 1), np.uint8)
LABELS = np.arange(60) % 3
TOKENS = {"ids": IMAGES[:, :, 0, 0].astype(np.int16), "mask": IMAGES[:, :, 1, 0] > 20}


class Reader(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.embed = nnx.Embed(100, outputs, rngs=rngs)

    def __call__(self, x):
        assert (x["ids"].dtype, x["mask"].dtype) == (np.int16, bool)
        return self.embed(x["ids"]).sum(axis=1, where=x["mask"][..., None])


def save(directory, form, **arrays):
    if form == "npz":
        np.savez(directory / "data.npz", **arrays)
        return f"{directory}/data.npz"
    (directory / "data").mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(directory / "data" / f"{name}.npy", array)
    return f"{directory}/data"


def for_own_network(data, **columns):
    return Source(data=data).open(Reading(), Wanted.for_fit(Columns(**columns), own_network=True))


@pytest.fixture
def opened(tmp_path):
    def save_and_open(suffix="", image_size=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return Source(data=f"{tmp_path}/data.npz{suffix}", image_size=image_size).open(Reading())

    return save_and_open


def test_whole_numbers_are_classes_unless_the_task_says_otherwise(opened):
    x, y = opened(image=IMAGES, label=LABELS)
    data = Dataset.read(x, y, columns=Columns(target="label"))
    assert (data.schema.targets, data.schema.classes) == (("label",), (0, 1, 2))
    np.testing.assert_array_equal(data.x, IMAGES)
    counts = Dataset.read(x, y, columns=Columns(task="regression"))
    assert counts.schema.classes is None
    np.testing.assert_array_equal(counts.y[:, 0], LABELS)


def test_the_target_is_chosen_among_the_arrays(opened):
    x, y = opened(image=IMAGES, label=LABELS, mass=np.linspace(1, 2, 60))
    mass, label = (Dataset.read(x, y, columns=Columns(target=n)) for n in ("mass", "label"))
    assert (mass.schema.targets, mass.schema.classes) == (("mass",), None)
    np.testing.assert_array_equal(mass.y[:, 0], np.linspace(1, 2, 60))
    assert (label.schema.targets, label.schema.classes) == (("label",), (0, 1, 2))
    np.testing.assert_array_equal(label.x, IMAGES)
    with pytest.raises(InputError, match="'mass'"):
        Dataset.read(x, y, columns=Columns(target="mas"))


def test_real_numbers_are_regression_targets(opened):
    place = np.random.default_rng(0).normal(size=(60, 2))
    data = Dataset.read(*opened(image=IMAGES, place=place))
    assert data.schema.targets == ("place_0", "place_1")
    np.testing.assert_array_equal(data.y, place)


@pytest.mark.parametrize("pattern", ["{split}_{name}", "{name}_{split}"])
def test_splits_are_named_in_the_arrays(opened, pattern):
    rows = {"train": slice(40), "test": slice(40, None)}
    arrays = {
        pattern.format(split=split, name=name): array[part]
        for split, part in rows.items()
        for name, array in {"x": IMAGES, "y": LABELS[:, None]}.items()
    }
    names = np.array(["owl", "cat", "ant"])
    for suffix, split in (("", "train"), (":test", "test")):
        x, y = opened(suffix, class_names=names, **arrays)
        np.testing.assert_array_equal(x, IMAGES[rows[split]])
        assert y["y"].tolist() == names[LABELS[rows[split]]].tolist()
        data = Dataset.read(x, y)
        assert data.schema.classes == ("owl", "cat", "ant")
        assert (
            Schema.from_json(
                json.loads(json.dumps(data.schema.to_json())), is_flat=data.schema.is_flat
            )
            == data.schema
        )


def test_images_alone_have_no_targets_and_a_table_stays_a_table(opened):
    assert opened(image=IMAGES)[1] is None
    table, y = opened(mass=np.ones(3), label=np.arange(3))
    assert (table.names, y) == (("mass", "label"), None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": IMAGES, "mask": IMAGES}, "Just one of 'image'"),
        ({"image": IMAGES, "label": LABELS[:9]}, r"60 rows, but 'label' has shape \(9,\)"),
        ({"image": IMAGES, "label": LABELS - 1, "class_names": list("abc")}, "from 0 to 2"),
        ({"image": IMAGES, "a": LABELS, "b": LABELS, "class_names": list("abc")}, "one array"),
        ({"suffix": ":test", "image": IMAGES}, "no split 'test'"),
        ({"image": IMAGES, "label": LABELS.astype(object)}, "Python objects"),
        ({"image_size": 8, "mass": LABELS}, "--image_size is for images"),
    ],
)
def test_unclear_files_are_refused(opened, arrays, message):
    with pytest.raises(InputError, match=message):
        opened(**arrays)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_resizing_keeps_the_central_square_of_each_channel(opened, dtype):
    wide = np.zeros((4, 12, 2), dtype)
    wide[:, 3:9] = 10, 200
    np.testing.assert_array_equal(resize_square(wide, 2), np.full((2, 2, 2), (10, 200)))
    x, _ = opened(image_size=2, image=wide[None])
    assert (x.shape, x.dtype) == ((1, 2, 2, 2), dtype)


def test_fit_evaluate_and_predict_from_the_command_line(tmp_path, capsys):
    images = IMAGES.copy()
    images[np.arange(60), LABELS] += 150  # The label says which line is bright.
    np.savez(tmp_path / "known.npz", image=images, label=LABELS, mass=np.linspace(1, 2, 60))
    np.savez(tmp_path / "new.npz", image=images[:6])
    known, workdir = f"--data={tmp_path}/known.npz", f"--workdir={tmp_path}/run"
    fit = ["--target=label", "--method=dropout", "--passes=3", "--steps=60", "--stages=1"]
    assert main(["fit", known, workdir, *fit, "--channels=4", "--dense_units=16"]) == 0
    capsys.readouterr()
    assert main(["evaluate", known, workdir, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1
    predict = [f"--data={tmp_path}/new.npz", f"--output={tmp_path}/new.csv", "--coverage=0.8"]
    assert main(["predict", workdir, *predict]) == 0
    assert pd.read_csv(tmp_path / "new.csv")["label_predicted"].tolist() == LABELS[:6].tolist()


@pytest.mark.parametrize("form", ["npz", "npy"])
def test_a_network_of_ones_own_gets_ids_and_masks_as_a_dict(tmp_path, form):
    tags = TOKENS["ids"] % 3
    data = save(tmp_path, form, **TOKENS, label=LABELS, tags=tags)
    x, y = for_own_network(data, target="label", drop="tags")
    assert (x.keys(), y["label"].tolist()) == (TOKENS.keys(), LABELS.tolist())
    for name, array in TOKENS.items():
        np.testing.assert_array_equal(x[name], array, strict=True)
    for x, y in (
        for_own_network(data, target="tags", features="ids"),
        load_arrays(data, "tags", ["ids"]),
    ):
        assert x.keys() == {"ids"}
        np.testing.assert_array_equal(y, tags, strict=True)
    for mistake in ({"drop": "tag"}, {"features": ["ids", "tag"]}):
        with pytest.raises(InputError, match="no array 'tag'"):
            for_own_network(data, target="label", **mistake)
    for target in ("lable", ["label", "lable"]):
        with pytest.raises(InputError, match="no array 'lable'"):
            load_arrays(data, target)
    assert load_arrays(data, "tags_1")[1].columns.tolist() == ["tags_1"]


@pytest.mark.parametrize("form", ["npz", "npy"])
def test_splits_are_told_from_arrays_that_only_look_like_them(tmp_path, form):
    masks = dict.fromkeys(["valid_mask", "train_mask"], TOKENS["mask"])
    data = save(tmp_path, form, ids=TOKENS["ids"], **masks, label=LABELS)
    assert for_own_network(data, target="label")[0].keys() == {"ids", *masks}
    (other := tmp_path / "other").mkdir()
    data = save(other, form, x_train=IMAGES[:40], x_test=IMAGES[40:])
    assert [len(for_own_network(data + split)[0]) for split in ("", ":test")] == [40, 20]


def test_targets_too_large_for_memory_are_refused(opened, monkeypatch):
    monkeypatch.setattr("uqflax.data.sources.memory_limit", lambda: 10_000)
    with pytest.raises(InputError, match="held in memory, where 'y'"):
        opened(image=IMAGES, y=IMAGES[..., 0])


def test_other_files_beside_x_and_y_count_only_if_they_are_named(tmp_path):
    matrix = IMAGES[:, :, 0, 0] / 2
    data = save(tmp_path, "npy", x=matrix, y=LABELS, x_test=IMAGES[:5], age=LABELS + 0.5)
    np.testing.assert_equal(for_own_network(data), (matrix, LABELS))
    assert for_own_network(data, target="age")[1]["age"].tolist() == (LABELS + 0.5).tolist()
    with pytest.raises(InputError, match="Just one of 'x', 'age'"):
        Source(data=data).open(Reading(), Wanted.for_fit(Columns(features=["x", "age"])))


def test_only_arrays_that_call_for_a_dict_become_one(tmp_path):
    matrix = IMAGES[:, :, 0, 0]
    for arrays in ({"x": matrix}, {"spectrum": matrix / 2, "age": LABELS}):
        x, y = for_own_network(save(tmp_path, "npz", **arrays, y=LABELS), target="y")
        assert "y" in x.names
    x, y = for_own_network(save(tmp_path, "npz", image=IMAGES, y=IMAGES[..., 0]))
    assert (x.shape, y.shape) == (IMAGES.shape, IMAGES.shape[:3])
    x, _ = for_own_network(save(tmp_path, "npz", **{"a/b": IMAGES, "c": IMAGES, "y": LABELS}))
    assert (x.keys(), x["a"].keys()) == ({"a", "c"}, {"b"})
    x, _ = Source(data=save(tmp_path, "npz", **TOKENS)).open(Reading())
    assert x.names[:2] == ("ids_0", "ids_1")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["npz", "npy"])
def test_tokens_from_the_command_line_give_what_python_does(tmp_path, capsys, form):
    known = f"--data={save(tmp_path, form, **TOKENS, label=LABELS, row=LABELS + 7)}"
    options = {"steps": 40, "folds": 0, "members": 2, "target": "label", "drop": "row"}
    options["network"] = f"{__name__}.Reader"
    workdir = f"--workdir={tmp_path}/run"
    assert main(["fit", known, workdir, *(f"--{k}={v}" for k, v in options.items())]) == 0
    assert "ids int16[4], mask bool[4]" in capsys.readouterr().out
    assert main(["evaluate", known, workdir, "--trust_code"]) == 0
    predict = [f"--output={tmp_path}/new.csv", "--coverage=0.8", "--trust_code"]
    assert main(["predict", known, workdir, *predict]) == 0
    model = uq.fit(
        TOKENS,
        LABELS,
        task="classification",
        network=Reader,
        method=uq.Ensemble(members=2),
        training=uq.Training(steps=40),
        splits=uq.Splits(folds=0),
    )
    probs = pd.read_csv(tmp_path / "new.csv").filter(like="_p_")
    np.testing.assert_allclose(probs, model.predict(TOKENS).probs, rtol=1e-5)
