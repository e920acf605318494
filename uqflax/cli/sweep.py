"""Search over settings on validation rows, and save the best as an ordinary model.

uqflax sweep --config=configs/sweep_nbody.py --workdir=out
uqflax sweep --data=runs.csv --target=a --search="{'width': [32, 128]}" --workdir=out
"""

from uqflax.cli import choices, fit
from uqflax.cli.flags import Values, build
from uqflax.cli.shared import Strict
from uqflax.data.sources import Source
from uqflax.engine.layout import Hardware
from uqflax.engine.runtime import Runtime
from uqflax.model.config import Config
from uqflax.model.fitting import Saving
from uqflax.model.workdir import TABLE
from uqflax.reporting import terminal
from uqflax.reporting.sweep import print_sweep
from uqflax.reporting.wandb_log import Tracking
from uqflax.studies.search import Search
from uqflax.studies.sweep import sweep_dataset

GROUPS = {"Search": (Search,), **fit.GROUPS, "Devices and hosts": (Hardware,)}
COMMON = ("search", "trials", "selection_fraction", "wandb_project", *fit.COMMON)


def main(values: Values) -> int:
    source, saving = build(Source, values, ["data"]), build(Saving, values, ["workdir"])
    search = build(Search, values, ["search"])
    runtime = Runtime(build(Hardware, values), build(Tracking, values).listeners())
    data, test = fit.read_data(source, values)
    terminal.print_data(source.data, data)

    def configure(setting: Values) -> Config:
        return choices.config_from(values | setting, data)

    with saving.locked() as directory:
        result = sweep_dataset(data, search, configure, test, True, saving, runtime, directory)
    print_sweep(result)
    terminal.print_fit(result.model)
    terminal.say(f"\nThe winner, its report and {TABLE} are in {saving.workdir}")
    return build(Strict, values).exit_status(result.model.verdict.status)
