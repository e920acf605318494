"""What `--data` can name: a table, or arrays in NPZ, .npy or ArrayRecord files or TFDS."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np
import pandas as pd
from etils import epath
from flax import traverse_util

from uqflax.data.inputs import Inputs
from uqflax.data.records import array_record_files, read_examples, resize_square
from uqflax.data.schema import Schema
from uqflax.data.tfds import PreparedSplit
from uqflax.errors import InputError
from uqflax.files import StrPath, is_local
from uqflax.options import Options, option
from uqflax.tables.cache import as_path, files_in, in_bucket, local_files, size_of
from uqflax.tables.containers import decode_bytes
from uqflax.tables.memory import concatenate, memory_limit
from uqflax.tables.names import find_columns, listing, match
from uqflax.tables.reader import WORKBOOK, Reading, arrays_in, as_table, read_table, unpacked
from uqflax.tables.roles import GROUPED, Columns
from uqflax.tables.shares import ALL, Share, map_shares, shared, together
from uqflax.tables.table import Table

EXAMPLES = resources.files("uqflax.data") / "examples"
SPLITS = "train|test|val|valid|validation"
ADDRESS = re.compile(rf"(?P<path>.*?)(:(?P<split>(?<=\.npz:)\w+|{SPLITS}))?", re.I | re.S)
IN_SPLIT = re.compile(rf"^({SPLITS})_|_({SPLITS})$")
CLASS_NAMES = "class_names"
TARGET_BYTES = 24  # for each value: two float64 copies on the host, and two float32 ones

Arrays: TypeAlias = dict[str, np.ndarray]
Targets: TypeAlias = pd.DataFrame | pd.Series | np.ndarray | None


class Wanted(NamedTuple):
    """What is known of the roles of a source's arrays, by the names of arrays or of columns."""

    inputs: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # which are neither
    as_dict: bool | None = False  # None leaves it to the arrays
    required: tuple[str, ...] = ()  # that are an error if they are absent

    @classmethod
    def for_fit(cls, columns: Columns, groups: Any = None, own_network: bool = False) -> Self:
        """Only a network of the user's own can take a dict."""
        others = *columns.errors, *columns.drop, *([groups] if isinstance(groups, str) else [])
        as_dict = None if own_network else False
        required = columns.features + columns.drop + columns.target
        return cls(columns.features, columns.target, others, as_dict, required)

    @classmethod
    def like(cls, schema: Schema) -> Self:
        """What a fit took."""
        arrays = tuple("/".join(spec.keys) for spec in schema.raw if spec.keys)
        inputs = arrays or tuple(feature.name for feature in schema.features)
        grouped = [name for name, why in schema.left_out.items() if why == GROUPED]
        others = *schema.errors, *grouped
        return cls(inputs, schema.targets, others, bool(arrays))

    def are_dict(self, inputs: Arrays) -> bool:
        """Several images or sequences cannot be one array, and ids or a mask are no columns."""
        if self.as_dict is not None or all(array.ndim < 2 for array in inputs.values()):
            return bool(self.as_dict)
        if self.inputs:
            return any(inputs[n].ndim > 1 for n in _named(self.inputs, inputs, by_column=False))
        has_ids = any(a.ndim == 2 and a.dtype.kind in "biu" for a in inputs.values())
        return list(inputs) != ["x"] and (has_ids or sum(a.ndim > 2 for a in inputs.values()) > 1)

    def check(self, arrays: Collection[str], y: Targets) -> None:
        unnamed = range(y.shape[1]) if isinstance(y, np.ndarray) and y.ndim == 2 else ()
        known = [*arrays, *getattr(y, "columns", ()), *(f"y{i}" for i in unnamed)]
        if missing := [n for n in self.required if not _named([n], known, by_column=False)]:
            raise InputError(f"There is no array {missing[0]!r}, only {listing(list(arrays))}.")


class Source(Options):
    """Where the data are."""

    data: str = option(
        "",
        "A CSV, TSV, XLSX, Parquet, NPZ or ArrayRecord file, or a directory of Parquet, .npy or "
        "ArrayRecord files, on disk or at gs://...; example:nbody; or tfds:NAME[:SPLIT].",
    )
    data_dir: str = option(
        "", "Where TFDS keeps its data. Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets."
    )
    image_size: int | None = option(
        None, "Resize the central square of each image to this side.", at_least=1, at_most=4096
    )

    @together()
    def open(
        self, reading: Reading, wanted: Wanted | Schema | None = None
    ) -> tuple[Table | Inputs, Targets]:
        """`(x, y)` as `fit` takes them. For a table that holds its targets, y is None."""
        data, size = self.data, self.image_size
        wanted = Wanted.like(wanted) if isinstance(wanted, Schema) else wanted or Wanted()
        if data.startswith("tfds:"):
            prepared = PreparedSplit(data.removeprefix("tfds:"), self.data_dir)
            return _read_tfds(prepared, wanted, size, reading)
        if data.startswith("example:"):
            data = example_path(data.removeprefix("example:"))
        address = ADDRESS.fullmatch(data)
        assert address
        name, split = address["path"], address["split"]
        arrays: Arrays = {}
        path, shards = as_path(name), []
        if is_npz := name.lower().endswith(".npz"):
            arrays = arrays_in(path) or {}  # `read_table` explains a broken file.
        elif not WORKBOOK.fullmatch(data):
            files = files_in(path)
            arrays = _memory_mapped(path, [file for file in files if file != path], split)
            shards = [] if arrays else array_record_files(files)
        try:
            if shards:
                arrays, split = read_examples(path, _shards_of(split, shards, path), size), None
            found = _inputs_and_targets(arrays, split, wanted, not (is_npz or shards))
            if arrays and not (found or split):
                found = as_table(arrays, reading), None
        except InputError as error:
            raise InputError(f"{data}: {error}") from None
        x, y = found or (read_table(data, reading), None)
        x = jax.tree.map(shared, x)
        if not size:
            return x, y
        if getattr(x, "ndim", 0) < 3 or getattr(y, "ndim", 0) > 2:
            raise _no_images(data)
        return x if shards else map_shares(lambda images: _resized(images, size), x), y


def load_images(
    data: StrPath, data_dir: StrPath = "", image_size: int | None = None
) -> tuple[Table | np.ndarray, Targets]:
    """`(x, y)` for `fit`, from a TFDS set or an NPZ file that is named as for `--data`."""
    source = Source(data=os.fspath(data), data_dir=os.fspath(data_dir), image_size=image_size)
    return source.open(Reading())


def load_arrays(
    data: StrPath,
    target: str | Sequence[str] = (),
    features: Sequence[str] = (),
    data_dir: StrPath = "",
) -> tuple[Inputs, Targets]:
    """`(x, y)` for `fit` with a network of your own, where x is a dict of arrays.

    Args:
        data: NPZ, .npy or ArrayRecord files or a TFDS set, named as for `--data`.
        target: The array to predict. Default: y, or the one that the TFDS set names.
        features: The arrays of x. Default: all others, or those that the TFDS set names.
    """
    columns = Columns().replace(target=target, features=features)
    wanted = Wanted.for_fit(columns)._replace(as_dict=True)
    x, y = Source(data=os.fspath(data), data_dir=os.fspath(data_dir)).open(Reading(), wanted)
    if isinstance(x, Table):
        raise InputError(f"{data} is a table, which fit reads by itself.")
    if columns.target and isinstance(y, pd.DataFrame):
        y = y[list(find_columns(columns.target, y.columns))]
    return x, y


def example_path(name: str) -> str:
    """The path of a table that comes with uqflax, such as "nbody"."""
    paths = {file.name.removesuffix(".csv"): str(file) for file in EXAMPLES.iterdir()}
    if name not in paths:
        raise InputError(f"There is no example {name!r}. Choose from {', '.join(paths)}.")
    return paths[name]


def _memory_mapped(directory: epath.Path, files: list[epath.Path], split: str | None) -> Arrays:
    """Any .npy files among these stay on disk, so they may be larger than memory."""
    files = [file for file in files if re.fullmatch(r"[^.].*\.npy", file.name)]
    if not split and directory / "x.npy" in files:
        files = [file for file in files if not IN_SPLIT.search(file.stem)]  # x_test has other rows.
    if not files:
        return {}
    share = ALL if is_local(directory) else Share.of(sum(map(size_of, files)))
    copies = local_files(directory, files) if share == ALL else files
    arrays = {}
    for file, copy in zip(files, copies, strict=True):
        try:
            if share == ALL:
                array = np.load(copy, mmap_mode="r")
            else:
                with in_bucket(file), file.open("rb") as stream:
                    array = unpacked(stream, share)
        except (OSError, ValueError, EOFError):
            raise InputError(
                f"Cannot read {file}. Save an array of numbers or text there with np.save."
            ) from None
        # A matrix is then no table, even one so small that every host holds it.
        arrays[file.stem] = array.view(np.memmap) if type(array) is np.ndarray else array
    return arrays


def _shards_of(split: str | None, files: list[epath.Path], given: epath.Path) -> list[epath.Path]:
    """Of a directory's files with names like mnist-train.array_record, those of one split."""
    splits: dict[str | None, list[epath.Path]] = {}
    for file in files:
        words = re.findall(rf"(?<![a-z])({SPLITS})(?![a-z])", file.name.lower())
        splits.setdefault(words[-1] if words else None, []).append(file)
    if not split and len(splits) == 1:
        chosen = files
    elif not (chosen := splits.get(split := (split or "train").lower(), [])):
        raise InputError(f"It has no split {split!r}, only {listing([f.name for f in files])}.")
    elif None in splits:
        raise InputError(f"{splits[None][0].name} is not named for a split, as the others are.")
    for file in chosen if given not in files else ():
        if numbered := re.fullmatch(r"(.*)-\d+-of-(\d+)", file.name):
            count = sum(other.name.startswith(f"{numbered[1]}-") for other in chosen)
            if count != int(numbered[2]):
                raise InputError(f"It has {count} of the {int(numbered[2])} files {numbered[1]}-*.")
    return chosen


def _inputs_and_targets(
    arrays: Arrays, split: str | None, wanted: Wanted, is_directory: bool
) -> tuple[Inputs, Targets] | None:
    """A dict of arrays, or one array that has no columns; and the targets. None for a table."""
    class_names = arrays.get(CLASS_NAMES)
    arrays = {name: array for name, array in arrays.items() if name != CLASS_NAMES}
    if arrays and (split or not _named([*wanted.inputs, *(wanted.targets or ["y"])], arrays)):
        arrays = _select_split(arrays, split)  # Or else the likes of valid_mask are no splits.
    targets, others = _named(wanted.targets or ["y"], arrays), _named(wanted.others, arrays)
    names = _named(wanted.inputs, arrays) or [n for n in arrays if n not in targets + others]
    inputs = {name: arrays[name] for name in names}
    beside = {n: a for n, a in arrays.items() if n in targets or a.ndim < 3}

    x: Inputs
    if inputs and (targets or wanted.as_dict) and wanted.are_dict(inputs):
        used = [name for name in targets + others if name in beside and name not in inputs]
        x, y = _nested(inputs), _targets({n: arrays[n] for n in used}, wanted, class_names, True)
    elif not (name := _only_tensor(inputs, wanted, is_directory)):
        return None
    elif is_directory and name == "x" and set(targets + others) <= {"y"}:
        x, y = arrays["x"], np.asarray(arrays["y"]) if "y" in arrays else None
    else:
        x = arrays[name]
        beside.pop(name, None)
        if odd := [other for other, array in beside.items() if array.shape[:1] != x.shape[:1]]:
            raise InputError(
                f"{name!r} has {len(x)} rows, but {odd[0]!r} has shape {arrays[odd[0]].shape}. "
                "Give it a value for each row, or leave it out."
            )
        y = _targets(beside, wanted, class_names)
    wanted.check(arrays, y)
    return x, y


def _only_tensor(inputs: Arrays, wanted: Wanted, is_directory: bool = False) -> str | None:
    """The name of the array that has three axes or more, or of a directory's matrix x."""
    names = [n for n, array in inputs.items() if array.ndim > 2 - (is_directory and n == "x")]
    if names and len(rivals := list(inputs) if wanted.inputs else names) > 1:
        raise InputError(
            f"Just one of {listing(rivals)} can be the inputs. Name it in --features, or give a "
            "--network of your own, which takes a dict of arrays."
        )
    return names[0] if names else None


def _resized(images: np.ndarray, size: int) -> np.ndarray:
    resized = (resize_square(np.atleast_3d(image), size)[None] for image in images)
    return concatenate(resized, images.nbytes * size**2 / np.prod(images.shape[1:3]))


def _read_tfds(
    split: PreparedSplit, wanted: Wanted, image_size: int | None, reading: Reading
) -> tuple[Table | Inputs, Targets]:
    shapes, (x_keys, y_keys) = split.shapes, split.supervised
    targets = _named(wanted.targets, shapes)
    if set(wanted.targets).isdisjoint(wanted.required):  # None was asked for by name.
        targets = targets or _named(y_keys, shapes)
    elif not targets:
        wanted.check(shapes, None)
    others = [name for name in _named(wanted.others, shapes) if name not in targets]
    names = _named(wanted.inputs or x_keys or shapes, shapes)
    names = [name for name in names if name not in targets + others]
    is_known = wanted.inputs or (targets and all(_named([key], shapes) for key in x_keys))
    if not names or not is_known:
        raise InputError(
            f"The supervised keys of {split.info.name}, {split.info.supervised_keys or 'none'}, "
            "are not inputs and a target that hold numbers. Name some of "
            f"{listing(list(shapes))} in --features and --target."
        )
    if image_size and (len(names) > 1 or any(len(shapes[name]) > 1 for name in targets)):
        raise _no_images(split.info.name)
    beside = split.read(names, targets + [n for n in others if len(shapes[n]) < 2], image_size)
    inputs = {name: beside.pop(name) for name in names}

    axes = max(array.ndim for array in inputs.values())
    is_dict = wanted.are_dict(inputs) or (wanted.as_dict is None and min(axes, len(names)) > 1)
    y = _targets(beside, wanted._replace(targets=tuple(targets)), None, is_dict)
    y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else y
    if not is_dict and not _only_tensor(inputs, wanted._replace(inputs=tuple(names))):
        return as_table(inputs, reading), y
    wanted.check(shapes, y)
    return _nested(inputs) if is_dict else inputs[names[0]], y


def _named(names: Iterable[str], arrays: Collection[str], by_column: bool = True) -> list[str]:
    """The arrays that these name: each as itself, as a dict that holds it, or by a column x_0."""
    found: list[str] = []
    for name in names:
        stem = re.sub(r"_\d+$", "", name) if by_column else name
        array = match(name, arrays) or match(stem, arrays)
        found += [array] if array else [a for a in arrays if a.startswith(f"{name}/")]
    return list(dict.fromkeys(found))


def _nested(arrays: Arrays) -> Inputs:
    return traverse_util.unflatten_dict(arrays, sep="/")


def _no_images(name: str) -> InputError:
    return InputError(
        f"--image_size is for images with one target each, and {name} holds none. Drop it."
    )


def _select_split(arrays: dict[str, np.ndarray], split: str | None) -> dict[str, np.ndarray]:
    """Of arrays named like train_image or x_test, those of one split, less its name."""
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        if found := IN_SPLIT.search(name):
            rest = name[: found.start()] + name[found.end() :]
            splits.setdefault(found[1] or found[2], {})[rest] = array
    if not split and "train" not in splits:
        return arrays
    if (split := split or "train") not in splits:
        raise InputError(f"It has no split {split!r}. Its arrays are {listing(list(arrays))}.")
    return splits[split]


def _targets(
    arrays: Arrays, wanted: Wanted, class_names: np.ndarray | None, is_beside_dict: bool = False
) -> Targets:
    """The one target as it is, if it may have a value for each position or class.

    Otherwise all the arrays as columns, of which a (rows, k) array `y` gives y_0, y_1, ...
    """
    targets = _named(wanted.targets or ["y"], arrays, by_column=False)
    if len(targets) == 1 and (y := arrays[targets[0]]).shape[1:] not in ((), (1,)):
        is_numbers = y.ndim == 2 and y.dtype.kind == "f"
        if wanted.targets or is_beside_dict or not is_numbers:
            if lost := [name for name in wanted.others if name not in wanted.required]:
                raise InputError(
                    f"{targets[0]!r} has several values a row, so {lost[0]!r} cannot be a column "
                    "beside it. Give the groups or errors as arrays to uqflax.fit."
                )
            if (size := TARGET_BYTES * y.size) > memory_limit():
                raise InputError(
                    f"Targets are held in memory, where {targets[0]!r} would take "
                    f"{size / 1e9:,.1f} GB of {memory_limit() / 1e9:,.1f} GB. Use fewer rows."
                )
            return np.asarray(y)
    columns = {}
    for name, array in arrays.items():
        if array.ndim not in (1, 2):
            raise InputError(f"{name!r} has shape {array.shape}, so it must be the only target.")
        if array.ndim == 1 or array.shape[1] == 1:
            columns[name] = array if array.ndim == 1 else np.asarray(array)[:, 0]
        else:
            columns |= {f"{name}_{i}": column for i, column in enumerate(np.asarray(array).T)}
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(f"{listing(list(arrays))} differ in length. Give each one value per row.")
    return _as_frame(columns, class_names) if columns else None


def _as_frame(columns: dict[str, np.ndarray], class_names: np.ndarray | None) -> pd.DataFrame:
    """Whole numbers beside such inputs are nearly always classes, so they become categories."""
    frame = pd.DataFrame(
        {n: decode_bytes(pd.Series(column, name=n)) for n, column in columns.items()}
    )
    whole = [name for name, column in columns.items() if column.dtype.kind in "iu"]
    frame = frame.astype(dict.fromkeys(whole, "category"))
    if class_names is None:
        return frame
    if len(whole) != 1 or class_names.ndim != 1:
        raise InputError(f"{CLASS_NAMES} must be a list that goes with one array of whole numbers.")
    codes = columns[whole[0]]
    if not np.isin(codes, np.arange(len(class_names))).all():
        raise InputError(
            f"{whole[0]!r} must count through {CLASS_NAMES}, from 0 to {len(class_names) - 1}."
        )
    names = decode_bytes(pd.Series(class_names, name=CLASS_NAMES))
    if (repeats := names.duplicated()).any():
        raise InputError(f"{CLASS_NAMES} repeats {names[repeats].iloc[0]!r}. Name each apart.")
    return frame.assign(**{whole[0]: pd.Categorical.from_codes(codes, names, ordered=True)})
