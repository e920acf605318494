"""Score several methods on the same held-out rows, and pair their differences.

uqflax compare --data=runs.csv --target=a --methods=ensemble,dropout --folds=5 --workdir=cmp
uqflax compare --data=runs.csv --target=a --test_rows=splits.npz --seeds=3 --workdir=cmp
"""

from typing import Any

from uqflax import studies
from uqflax.cli import choices
from uqflax.cli.flags import Values, build, given
from uqflax.cli.shared import ConfigFile, Results
from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.sources import Source
from uqflax.data.splits import Splits
from uqflax.engine.layout import Hardware
from uqflax.errors import InputError
from uqflax.model.config import Config, Scaling
from uqflax.options import Options, option
from uqflax.reporting import comparison, terminal
from uqflax.studies.compare import Compared, Study
from uqflax.studies.folds import Folding


class Splitting(Options):
    """The flags of `Splits` that a comparison leaves open. `Splits` checks them."""

    calibration_fraction: float | None = option(
        None, "Share of the known rows to calibrate on. Default: as in fit."
    )
    groups: Any = option(None, "A column whose equal values share a fold. Default: equal inputs.")
    time_ordered: bool = option(False, "Predict each block of rows from those before it.")
    independent: bool = option(False, "Deal rows at random, and look for no repeats or order.")


GROUPS = {
    "Study": (Study, Folding, Source, Results, ConfigFile),
    "Columns": (Columns,),
    "Reading": (Reading,),
    **choices.GROUPS,
    "Model": (Config, Scaling, Splitting),  # --folds is the study's, and it sets the test rows.
    "Devices": (Hardware,),
}
COMMON = (
    *("data", "target", "features", "task", "methods", "folds", "test_rows", "seeds", "groups"),
    *("workdir", "overwrite", "config", "members", "network", "steps", "seed"),
)


def main(values: Values) -> None:
    if "method" in values:
        raise InputError("compare takes --methods, not --method.")
    source, reading = build(Source, values, ["data"]), build(Reading, values)
    study, folding, results = build(Study, values), build(Folding, values), build(Results, values)
    with results.locked(comparison.FILES) as directory:
        result = _compare(source, reading, study, folding, values)
        comparison.print_comparison(result)
        if directory:
            directory.save(comparison.files_of(result))
            terminal.say(f"\nThe table and the report are in {results.workdir}")


def _compare(
    source: Source, reading: Reading, study: Study, folding: Folding, values: Values
) -> Compared:
    x, y = source.open(reading)
    data = Dataset.infer(x, y, build(Columns, values), reading, groups=values.get("groups"))
    for_fits = {name: values[name] for name in values.keys() - given(values, Study, Folding)}
    study = study.replace(methods=choices.configs_from(for_fits, data, study.methods))
    terminal.print_data(source.data, data)
    seed, hardware = values.get("seed", Config.seed), build(Hardware, values)
    options: Values = vars(study) | vars(folding) | {"splits": Splits(**given(values, Splitting))}
    return studies.compare(data, **options, seed=seed, hardware=hardware)
