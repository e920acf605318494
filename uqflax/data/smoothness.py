"""How little noise a table can have, as a quick smoother shows."""

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform

MOST_ROWS = 400
REACHES = 0.5, 2.0  # of the kernel, in typical distances between rows
RIDGES = 10.0 ** np.arange(-6, 0)


def unexplained(x: np.ndarray, y: np.ndarray) -> float:
    """The share of the variance of (rows, targets) that kernel ridge regression leaves, each row
    being left out in turn. Ranks stand for the values, so that no long tail decides it."""
    first = np.unique(np.nan_to_num(x), axis=0, return_index=True)[
        1
    ]  # A copy would predict its row.
    x, y = (pd.DataFrame(a[first]).rank(pct=True).fillna(0.5).to_numpy() for a in (x, y))
    y, squares = y - y.mean(axis=0), squareform(pdist(x, "sqeuclidean"))
    if not (total := np.square(y).sum()) or not squares.any():
        return 1.0
    shares = []
    for reach in REACHES:
        values, vectors = np.linalg.eigh(np.exp(-squares / (reach**2 * 2 * squares.mean())))
        for ridge in RIDGES:
            scaled = vectors / (values + ridge)
            errors = scaled @ (vectors.T @ y) / np.vecdot(scaled, vectors)[:, None]
            shares.append(np.square(errors).sum() / total)
    return float(min(shares))
