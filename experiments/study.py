"""What the studies share: their flags, steps that are kept as they finish, and tables."""

import hashlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from absl import flags

OUT = flags.DEFINE_string("out", "runs/studies", "Where finished steps and pictures are kept.")
QUICK = flags.DEFINE_bool("quick", False, "A tiny run that shows only that the study works.")


class Study(NamedTuple):
    directory: Path
    is_quick: bool

    @classmethod
    def from_flags(cls, name: str) -> Self:
        directory = Path(OUT.value) / (f"{name}-quick" if QUICK.value else name)
        directory.mkdir(parents=True, exist_ok=True)
        return cls(directory, QUICK.value)

    def step(self, name: str, settings: Any, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """What `compute` gives, with the time that it took as `attrs["seconds"]`.

        It runs once for each name and `repr(settings)`, so a study that was stopped resumes.
        Nothing notices a change to the code: after one, choose a new `--out`.
        """
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
        file = self.directory / f"{name}-{digest}.parquet"
        if not file.exists():
            started = time.perf_counter()
            result = compute()
            result.attrs["seconds"] = time.perf_counter() - started
            print(f"{name}: {result.attrs['seconds']:,.0f} s", file=sys.stderr, flush=True)
            result.to_parquet(partial := file.with_suffix(".partial"))
            partial.replace(file)
        return pd.read_parquet(file)


def with_error(values: Any, digits: int = 2) -> str:
    """The mean of independent values, and its standard error if there are several."""
    values = pd.Series(values, dtype=float)
    error = f" ± {values.sem(skipna=False):.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean(skipna=False):.{digits}f}{error}".replace("-", "−")


def print_table(title: str, table: pd.DataFrame) -> None:
    """As Markdown, without the index."""
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n")
