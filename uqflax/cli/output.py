"""Write a table of results, a part at a time, as --output names it."""

import collections
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from uqflax.cli.flags import Common
from uqflax.cli.printing import say
from uqflax.engine.hosts import is_first_host
from uqflax.errors import InputError
from uqflax.files import check_file, save_file
from uqflax.tables.memory import mapped, scratch_file
from uqflax.tables.notation import escaped
from uqflax.tables.table import Table

SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}


def check_output(common: Common, source: str = "") -> None:
    """Refuse an --output that cannot be written, or that is `source`, before any work is done."""
    if not common.output:
        return
    if Path(common.output).suffix.lower() not in (*SEPARATORS, ".parquet"):
        raise InputError(f"Cannot write {common.output}. End its name in .csv, .tsv or .parquet.")
    check_file(common.output, common.overwrite, source)


def write_output(
    common: Common, frames: Iterable[pd.DataFrame], x: Any, extrapolating: int | None = None
) -> None:
    """Write all of --output or nothing, and say so after any notes on how `x` was read.

    The count of rows that are `extrapolating` is by default that of the frames' column.
    """
    rows, flagged = 0, 0

    def counted() -> Iterator[pd.DataFrame]:
        nonlocal rows, flagged
        for frame in frames:
            rows += len(frame)
            flagged += frame["extrapolating"].sum() if extrapolating is None else 0
            yield frame

    if not is_first_host():
        collections.deque(frames, maxlen=0)  # The first host needs this one's parts.
        return
    if not common.output:
        _write_text(counted(), sys.stdout, ",")
    else:
        with scratch_file() as file:
            if separator := SEPARATORS.get(Path(common.output).suffix.lower()):
                _write_text(counted(), file, separator)
            else:
                _write_parquet(counted(), file)
            save_file(common.output, mapped(file), common.overwrite)
    for note in x.notes if isinstance(x, Table) else ():
        say(note, error=True)
    message = f"Wrote {rows:,} rows to {common.output or 'standard output'}"
    if far := extrapolating or flagged:
        message += f"; {far:,} lie far from the training rows (extrapolating)"
    say(f"{message}.", error=True)


def _write_text(frames: Iterator[pd.DataFrame], file: IO, separator: str) -> None:
    for number, frame in enumerate(frames):
        escaped(frame).to_csv(file, sep=separator, index=False, header=not number)


def _write_parquet(frames: Iterator[pd.DataFrame], file: IO[bytes]) -> None:
    first = pa.Table.from_pandas(next(frames), preserve_index=False)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pa.Table.from_pandas(frame, first.schema, preserve_index=False))
