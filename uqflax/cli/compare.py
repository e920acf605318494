"""Run a study: score several methods on the same held-out rows, and pair their differences.

uqflax compare --data=runs.csv --target=a --methods=ensemble,dropout --folds=5 --workdir=cmp
uqflax compare --config=configs/fashion_mnist_shift.py --seeds=3 --workdir=study

  --data            As for fit, and so are --target, --features, --task, --config, --network,
                    --steps and --seed.
  --methods         As in 'laplace,ensemble(members=5)'. Default: ensemble,dropout.
  --members         This and any --method.NAME go to the methods that have it and leave it open.
  --settings        Values to try with each method, as in {'width': [32, 128]}.
  --seeds           Fits of each method to each split. Default: 1.
  --folds           Folds to cut the rows into. Default: 5, or none with --test_data.
  --test_rows       In place of folds: an NPZ file whose `test` has each split's row indices, from
                    0.
  --test_data       Rows to score on, in place of a test split.
  --shifted         Sets to score as well, as in noisy=n.npz,rotate.
  --ood             Unfamiliar inputs to detect, as in mnist=m.npz.
  --groups          A column whose equal values share a fold. By default, equal inputs do.
  --wandb_project   Log to this Weights & Biases project.
  --workdir         Keeps every model and the table. The same command resumes, and one with more
                    methods, seeds or sets does only the new work.
  --overwrite       Replace the results that the directory holds, and train everything again.
"""

from collections.abc import Mapping

from uqflax.cli import fit
from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.printing import say
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source
from uqflax.data.splits import Splits
from uqflax.engine.hosts import Hosts
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError
from uqflax.model.config import Config, Scaling
from uqflax.model.named_sets import Sets
from uqflax.model.overrides import short_name
from uqflax.model.scoring import Scoring
from uqflax.model.store import Saving
from uqflax.studies.compare import Design, compare_design, open_store
from uqflax.studies.kfold import Folding
from uqflax.studies.variants import Study, Variant
from uqflax.tracking import Tracking

FLAGS = {
    "Study": [
        *flags_of(Study, Folding, Source, Sets, Scoring, Saving),
        *flags_of(Common, only="test_data config"),
    ],
    **fit.DATA_FLAGS,
    **fit.MODEL_FLAGS,
    # Here --folds is the study's, and it sets the test rows.
    "Model": flags_of(Config, Scaling, Splits, without="folds test_fraction"),
    "Devices and hosts": flags_of(Hardware, Hosts),
    "Weights & Biases": flags_of(Tracking),
}


def main(values: Values) -> None:
    if "method" in values:
        raise InputError("compare takes --methods, not --method.")
    source, saving = build(Source, values, ["data"]), build(Saving, values)
    study, folding = build(Study, values), build(Folding, values)
    variants = study.variants()
    values = {name: value for name, value in values.items() if name not in vars(folding)}
    runtime = Runtime(build(Hardware, values), build(Tracking, values).listeners(), progress=True)
    with open_store(saving) as store:
        # A network of the user's own decides how arrays are read, and each method may name one.
        networks = [each.options.get("network") for each in variants.values()]
        data = fit.read_data(values | {"network": networks[0]} if all(networks) else values)
        configs = configs_for(values, data, variants)
        design = Design(
            data=data,
            test=fit.read_test_data(values, data),
            sets=fit.read_named_sets(values, data.schema, *configs.values()),
            base=Config(
                splits=build(Splits, values),
                scaling=build(Scaling, values),
                seed=values.get("seed", Config.seed),
            ),
            configs=configs,
            seeds=study.seeds,
            folding=folding,
            score_every=build(Scoring, values).score_every,
        )
        fit.print_data(source.data, data)
        result = compare_design(design, store, runtime, announce=say)
    say(result.report.summary())
    if saving.workdir:
        say(f"\nThe table, the report and the models are in {saving.workdir}")


def configs_for(
    values: Values, data: Dataset, variants: Mapping[str, Variant]
) -> dict[str, Config]:
    """One for each method. A flag such as --members goes to all that have it and leave it open."""
    unused, configs = {name for name in values if "." in name}, {}
    for name, variant in variants.items():
        left_open = {n: value for n, value in values.items() if variant.leaves_open(n)}
        configs[name] = fit.config_for(
            left_open | variant.options | {"method": variant.method}, data
        )
        unused -= left_open.keys()
    if unused:
        raise InputError(f"--{short_name(min(unused))} applies to none of --methods. Drop it.")
    return configs
