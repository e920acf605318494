"""Options that several commands have."""

import contextlib
from collections.abc import Collection, Iterator

from uqflax.cli import status
from uqflax.errors import InputError
from uqflax.files import CHECKPOINT, PAGE, Directory
from uqflax.options import Options, option


class ConfigFile(Options):
    config: str = option("", "A Python file whose get_config() sets any of the flags.")


class Strict(Options):
    strict: bool = option(False, f"Exit with status {status.FAILED_VERDICT} on a verdict of fail.")

    def exit_status(self, verdict: str) -> int:
        return status.FAILED_VERDICT if self.strict and verdict == "fail" else status.DONE


class Json(Options):
    json: bool = option(False, "Print one JSON object in place of the text.")


class Results(Options):
    workdir: str = option("", "A directory to keep the results in.")
    overwrite: bool = option(False, "Replace the results that the directory holds.")

    @contextlib.contextmanager
    def locked(self, names: Collection[str]) -> Iterator[Directory | None]:
        """The directory, if any, held for these files. Enter it first, so that it costs no fit."""
        if not self.workdir:
            yield None
            return
        self._check_room(directory := Directory(self.workdir), names)
        with directory.locked():
            self._check_room(directory, names)
            yield directory

    def _check_room(self, directory: Directory, names: Collection[str]) -> None:
        if PAGE in names and (directory.path / CHECKPOINT).exists():
            raise InputError(
                f"{self.workdir} holds a fit, whose report this would replace. Choose another."
            )
        for file in (directory.path / name for name in names):
            if file.is_dir():
                raise InputError(f"{file} is a directory. Choose another --workdir.")
            if file.exists() and not self.overwrite:
                raise InputError(f"{file} exists. Choose another --workdir, or pass --overwrite.")


class TableOutput(Options):
    output: str = option("", "A .csv, .tsv or .parquet file. Default: standard output.")
    overwrite: bool = option(False, "Replace the output file if it exists.")
