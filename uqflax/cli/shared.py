"""Options that several commands have."""

from collections.abc import Collection

from uqflax.cli import status
from uqflax.files import check_room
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

    def check_room(self, names: Collection[str]) -> None:
        if self.workdir:
            check_room(self.workdir, names, self.overwrite)


class TableOutput(Options):
    output: str = option("", "A .csv, .tsv or .parquet file. Default: standard output.")
    overwrite: bool = option(False, "Replace the output file if it exists.")
