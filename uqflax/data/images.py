"""Images or sequences in NPZ files, and bringing images to one size."""

import re

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from uqflax.data.arrays import decoded
from uqflax.data.names import listing
from uqflax.data.npz import arrays_in
from uqflax.errors import InputError

SPLITS = "train|test|val|valid|validation"
CLASS_NAMES = "class_names"


def read_images(path: str, split: str | None) -> tuple[np.ndarray, pd.DataFrame | None] | None:
    """The one array with three axes or more, and the other arrays as columns, if there are any.

    Gives None for any other file, even a broken one, which is left to `read_table` to explain.
    """
    arrays = arrays_in(path) or {}
    if all(array.ndim < 3 for array in arrays.values()):
        return None
    try:
        class_names = arrays.pop(CLASS_NAMES, None)
        images, columns = _separate(_of_split(arrays, split))
        return images, _as_frame(columns, class_names) if columns else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def square(image: np.ndarray, size: int) -> np.ndarray:
    """(height, width, channels) -> (size, size, channels): the central square, resampled."""
    if image.ndim != 3:
        raise InputError(f"--image_size needs (height, width, channels), not {image.shape}.")
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), -1, 0)
    fitted = [
        ImageOps.fit(Image.fromarray(plane), (size, size), Image.Resampling.BILINEAR)
        for plane in planes
    ]
    return np.stack([np.asarray(plane) for plane in fitted], axis=-1)


def _of_split(arrays: dict[str, np.ndarray], split: str | None) -> dict[str, np.ndarray]:
    """Of arrays named like train_image or x_test, those of one split, less its name."""
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        if found := re.search(rf"^({SPLITS})_|_({SPLITS})$", name):
            rest = name[: found.start()] + name[found.end() :]
            splits.setdefault(found[1] or found[2], {})[rest] = array
    if not splits and not split:
        return arrays
    if (split := split or "train") not in splits:
        raise InputError(f"It has no split {split!r}. Its arrays are {listing(list(arrays))}.")
    return splits[split]


def _separate(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The inputs, and (rows,) columns. A (rows, k) array `y` is the columns y_0, y_1, ..."""
    tensors = [name for name, array in arrays.items() if np.ndim(array) >= 3]
    if len(tensors) != 1:
        raise InputError(f"Just one of {listing(list(arrays))} must have three axes or more.")
    images, columns = arrays.pop(tensors[0]), {}
    for name, array in arrays.items():
        if np.shape(array)[:1] != images.shape[:1]:
            raise InputError(
                f"{tensors[0]!r} has {len(images)} rows, but {name!r} has shape {np.shape(array)}. "
                "Give it a value for each row, or leave it out."
            )
        if array.ndim == 1 or array.shape[1] == 1:
            columns[name] = array.ravel()
        else:
            columns |= {f"{name}_{i}": column for i, column in enumerate(array.T)}
    return images, columns


def _as_frame(columns: dict[str, np.ndarray], class_names: np.ndarray | None) -> pd.DataFrame:
    """Whole numbers beside images are nearly always classes, so they become categories."""
    frame = pd.DataFrame({n: decoded(pd.Series(column, name=n)) for n, column in columns.items()})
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
    names = decoded(pd.Series(class_names, name=CLASS_NAMES))
    if (repeats := names.duplicated()).any():
        raise InputError(f"{CLASS_NAMES} repeats {names[repeats].iloc[0]!r}. Name each apart.")
    return frame.assign(**{whole[0]: pd.Categorical.from_codes(codes, names, ordered=True)})
