"""The tables, as the files that every contender reads."""

from pathlib import Path

import numpy as np
import pandas as pd

SYNTHETIC_ROWS, SYNTHETIC_HELD_OUT = 200_000, 10_000


def write(name: str, data: Path, file: Path) -> None:
    """Save a `Rows`, with as many validation rows as test rows, and the target's `sd`."""
    table, held_out = _synthetic() if name == "synthetic" else _first_split(data, name)
    train, new = np.split(table, [-2 * held_out])
    mean, sd = train.mean(axis=0), train.std(axis=0)
    train, new = (((part - mean) / sd).astype(np.float32) for part in (train, new))
    np.savez(file, x=train[:, :-1], y=train[:, -1], new_x=new[:, :-1], new_y=new[:, -1], sd=sd[-1])


def _first_split(data: Path, name: str) -> tuple[np.ndarray, int]:
    """The rows shuffled, with the benchmark's test rows last, and the number of those."""
    table = pd.read_csv(data / f"{name}.csv").to_numpy(float)
    test = np.load(data / f"{name}.splits.npz")["test"][0]
    rest = np.random.default_rng(0).permutation(np.delete(table, test, axis=0))
    return np.vstack([rest, table[test]]), len(test)


def _synthetic() -> tuple[np.ndarray, int]:
    """Friedman's first function of 10 inputs, with a noise sd from 0.1 to 1 along the sixth."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(10, SYNTHETIC_ROWS + 2 * SYNTHETIC_HELD_OUT))
    mean = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return np.column_stack([*x, rng.normal(mean, 0.1 + 0.9 * x[5])]), SYNTHETIC_HELD_OUT
