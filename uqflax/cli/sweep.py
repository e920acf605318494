"""Search over settings on validation rows, and save the best as an ordinary model.

uqflax sweep --config=configs/sweep_nbody.py --workdir=out
uqflax sweep --data=runs.csv --target=a --search="{'width': [32, 128]}" --workdir=out

  --search          Values for each option, such as width or method.strength: a list, or a range
                    such as {'min': 1e-3, 'max': 1, 'log': True}.
  --trials          Settings to draw at random. Default: the whole grid.
  --selection_fraction
                    Share of the training rows that scores the settings. Default: 0.2.
  --wandb_project   Log to this Weights & Biases project.
  --data            As for fit, and so are --target, --features, --task, --missing, --test_data,
                    --config, --method, --network, --likelihood, --members, --steps and --seed.
  --workdir         The directory for checkpoints, the model and its report; or gs://...
  --overwrite       Replace another run that the directory holds.
  --distributed     Join the other hosts of a TPU slice or Slurm job.
  --strict          Exit with status 3 on a verdict of fail.
"""

from uqflax.cli import fit
from uqflax.cli.flags import Values, build, flags_of
from uqflax.cli.printing import print_fit, say
from uqflax.data.sources import Source
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.model.config import Config
from uqflax.model.overrides import full_name
from uqflax.model.run_files import TABLE
from uqflax.model.store import Saving
from uqflax.report.score_tables import plus_minus
from uqflax.studies.search import Search, in_words
from uqflax.studies.sweep import Swept, sweep_dataset
from uqflax.tracking import Tracking

MOST_SHOWN = 15  # settings
FLAGS = {"Search": flags_of(Search), **fit.FLAGS}


def main(values: Values) -> str:
    source, saving = build(Source, values, ["data"]), build(Saving, values, ["workdir"])
    search = build(Search, values, ["search"])
    runtime = Runtime(build(Hardware, values), build(Tracking, values).listeners(), progress=True)
    data = fit.read_data(values)
    test = fit.read_test_data(values, data)
    fit.print_data(source.data, data)

    def configure(setting: Values) -> Config:
        return fit.config_for(values | {full_name(n): v for n, v in setting.items()}, data)

    with saving.open() as store:
        result = sweep_dataset(search, configure, data, test, store, runtime)
    _print_settings(result)
    print_fit(result.model.evaluation)
    say(f"\nThe winner, its report and {TABLE} are in {saving.workdir}")
    return result.model.verdict.status


def _print_settings(result: Swept) -> None:
    table, worked = result.table, result.table.dropna(subset="validation_nll")
    say(
        f"\n{len(table):,} settings, of which {result.reused:,} were reused and "
        f"{len(table) - len(worked):,} failed. The best on {len(result.validation_rows):,} "
        "validation rows, ± one standard error:\n"
    )
    top = worked.head(MOST_SHOWN)
    shown = top[list(result.best)].astype(object).fillna("None")
    for label, key in ("Validation NLL", "validation_nll"), ("Above the best", "gap"):
        shown[label] = list(map(plus_minus, top[key], top[f"{key}_se"]))
    shown.iloc[0, -1] = "best"
    say(shown.to_string(index=False))
    say(f"\nChosen: {in_words(result.best)}")
    if ties := (worked.gap < 2 * worked.gap_se).sum():
        say(f"{ties:,} more lie within two standard errors of it.")
