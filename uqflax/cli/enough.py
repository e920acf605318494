"""Find how many members or dropout passes suffice, and whether more rows would help.

uqflax enough --data=runs.csv --target=a --workdir=enough
uqflax enough --data=runs.csv --target=a --method=dropout --of=passes
"""

from uqflax.cli import choices
from uqflax.cli.flags import Values, build
from uqflax.cli.shared import ConfigFile, Results
from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.sources import Source
from uqflax.engine.layout import Hardware
from uqflax.reporting import terminal
from uqflax.reporting.enough import PICTURE, TABLE, files_of, print_curve
from uqflax.studies.enough import Questions, enough

GROUPS = {
    "Study": (Source, Questions, Results, ConfigFile),
    "Columns": (Columns,),
    "Reading": (Reading,),
    **choices.GROUPS,
    "Devices": (Hardware,),
}
COMMON = ("data", "target", "method", *vars(Questions()), *vars(Results()), "config")


def main(values: Values) -> None:
    results, asked = build(Results, values), build(Questions, values)
    source, reading = build(Source, values, ["data"]), build(Reading, values)
    with results.locked((TABLE, PICTURE)) as directory:
        data = Dataset.infer(
            *source.open(reading), build(Columns, values), reading, groups=values.get("groups")
        )
        config = choices.config_from(values, data)
        terminal.print_data(source.data, data)
        curves = enough(data, hardware=build(Hardware, values), **vars(asked), **vars(config))
        for curve in curves:
            print_curve(curve)
        if directory:
            directory.save(files_of(curves))
            terminal.say(f"\nSaved {TABLE} and {PICTURE} in {results.workdir}")
