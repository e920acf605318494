"""The images: those to train on, and the named sets that every model predicts."""

import hashlib
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import ndimage

import uqflax as uq

TEST, UNSEEN, CALIBRATION = "test", "out of distribution", "calibration"
SHIFTED_IMAGES = 2000  # the first of the test images
# Degrees anticlockwise, and the sd of each pixel's noise as a share of the range of grey.
LEVELS = {"rotation": (0, 5, 10, 15, 30, 60), "noise": (0, 0.05, 0.1, 0.2, 0.3, 0.5)}


class Images(NamedTuple):
    x: np.ndarray  # (rows, height, width, 1) uint8
    y: Any  # (rows,) labels, or None for images of none of the classes

    def take(self, rows: Any) -> "Images":
        return Images(self.x[rows], self.y.iloc[rows])


Sets = dict[tuple[str, float], Images]  # by name and level of shift


class Data(NamedTuple):
    train: Images
    test: Images
    unseen: np.ndarray  # images of none of the classes

    @classmethod
    def read(cls, mnist: str, data_dir: str) -> Self:
        train, test = (
            Images(*uq.load_images(f"tfds:fashion_mnist:{split}", data_dir))
            for split in ("train", "test")
        )
        digits, _ = uq.load_images(mnist, data_dir)
        # Grey levels from 0 to 1 would look black, and be told apart with flattering ease.
        is_like = isinstance(digits, np.ndarray) and digits.dtype == np.uint8
        if not is_like or digits.shape[1:] not in (test.x.shape[1:], test.x.shape[1:3]):
            raise uq.InputError(f"{mnist} must hold uint8 images of shape {test.x.shape[1:]}.")
        return cls(train, test, digits.reshape(-1, *test.x.shape[1:]))

    @classmethod
    def made_up(cls) -> Self:
        """Faint bars across, down or both, in noise. The unseen images are all noise."""
        rng = np.random.default_rng(0)
        across = np.zeros((8, 8, 1))
        across[3:5] = 1
        down = across.transpose(1, 0, 2)
        shapes = np.stack([across, down, np.maximum(across, down)])

        def draw(rows: int) -> Images:
            codes = rng.integers(3, size=rows)
            x = _as_pixels(rng.normal(60 + 30 * shapes[codes], 30))
            return Images(x, pd.Series(np.array(["across", "down", "both"])[codes], name="label"))

        return cls(draw(5200), draw(100), rng.integers(0, 256, (100, 8, 8, 1), np.uint8))

    def sets(self) -> Sets:
        x, y = self.test.take(slice(SHIFTED_IMAGES))
        shifts = {"rotation": rotated, "noise": noisy}
        shifted = {
            (name, level): Images(shifts[name](x, level), y)
            for name, levels in LEVELS.items()
            for level in levels
        }
        return {(TEST, 0): self.test, (UNSEEN, 0): Images(self.unseen, None), **shifted}


def rotated(x: np.ndarray, degrees: float) -> np.ndarray:
    """Bilinear, about the centre, with black beyond the edges."""
    options = {"axes": (1, 2), "reshape": False, "order": 1, "mode": "grid-constant"}
    return _as_pixels(ndimage.rotate(x.astype(np.float32), degrees, **options))


def noisy(x: np.ndarray, sd: float) -> np.ndarray:
    """Every level scales the same draw of Gaussian noise."""
    return _as_pixels(x + 255 * sd * np.random.default_rng(0).standard_normal(x.shape))


def digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _as_pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)
