"""Fit and calibrate a model, and judge it on held-out rows.

uqflax fit --data=runs.csv --target=a,b --workdir=out
uqflax fit --config=configs/nbody.py --config.members=20 --workdir=out
"""

import contextlib
import io

from uqflax.cli import choices
from uqflax.cli.flags import Values, build
from uqflax.cli.shared import ConfigFile, Strict
from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.sources import Source
from uqflax.engine.devices import is_first_host, join_hosts
from uqflax.engine.layout import Hardware
from uqflax.engine.runtime import Runtime
from uqflax.files import PAGE
from uqflax.model.fitting import Saving, fit_dataset
from uqflax.model.migration import began_in_format_1
from uqflax.options import Options, option
from uqflax.reporting import terminal
from uqflax.reporting.wandb_log import Tracking


class Fit(Options):
    test_data: str = option("", "Rows to score on, in place of a test split.")


class Hosts(Options):
    distributed: bool = option(False, "Join the other hosts of a TPU slice or Slurm job.")
    coordinator: str | None = option(None, "Or join them by hand: the host:port of process 0.")
    processes: int | None = option(None, "How many processes there are then.", at_least=1)
    process: int | None = option(None, "Which of them this is, from 0.", at_least=0)


GROUPS = {
    "Files": (Source, Saving, Fit, Strict, ConfigFile),
    "Columns": (Columns,),
    "Reading": (Reading,),
    **choices.GROUPS,
    "Devices and hosts": (Hardware, Hosts),
    "Weights & Biases": (Tracking,),
}
COMMON = (
    *("data", "target", "features", "task", "missing", "test_data", "workdir", "overwrite"),
    *("config", "method", "members", "network", "likelihood", "steps", "seed", "strict"),
)


def main(values: Values) -> int:
    if (hosts := build(Hosts, values)) != Hosts():
        join_hosts(hosts.coordinator, hosts.processes, hosts.process)
    with contextlib.nullcontext() if is_first_host() else contextlib.redirect_stdout(io.StringIO()):
        return _fit(values)


def read_data(source: Source, values: Values) -> tuple[Dataset, Dataset | None]:
    """The rows to fit, and those of any --test_data."""
    reading, test_data = build(Reading, values), build(Fit, values).test_data
    data = Dataset.infer(
        *source.open(reading), build(Columns, values), reading, groups=values.get("groups")
    )
    if not test_data:
        return data, None
    opened = source.replace(data=test_data).open(data.reading)
    return data, Dataset.following(data.schema, data.reading, *opened)


def _fit(values: Values) -> int:
    source, saving = build(Source, values, ["data"]), build(Saving, values, ["workdir"])
    runtime = Runtime(build(Hardware, values), build(Tracking, values).listeners())
    data, test = read_data(source, values)
    config = choices.config_from(values, data)
    terminal.print_data(source.data, data)
    with saving.locked() as directory:
        model = fit_dataset(data, config, test, None, True, saving, runtime, directory)
    terminal.print_fit(model)
    was_done = isinstance(model.page, str)
    terminal.say(f"\n{'The same run was already in' if was_done else 'Saved in'} {saving.workdir}")
    if began_in_format_1(model.origin):
        terminal.say("An earlier uqflax began it, so it keeps that one's splits, scaling and sets.")
        terminal.say("--overwrite fits it again with today's.")
    terminal.say(f"The evidence is in {saving.workdir.rstrip('/')}/{PAGE}")
    return build(Strict, values).exit_status(model.verdict.status)
