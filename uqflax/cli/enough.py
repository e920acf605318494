"""Find how many members or dropout passes suffice, and whether more rows would help.

uqflax enough --data=runs.csv --target=a --workdir=enough
uqflax enough --data=runs.csv --target=a --method=dropout --of=passes

  --data            As for fit, and so are --target, --method and --config.
  --of              Any of members, passes and rows. By default the one that suits the method, and
                    then rows.
  --most_members    The largest ensemble to try. Default: 50.
  --most_passes     The most dropout passes to try. Default: 500.
  --repeats         Fits at each number of rows. Default: 3.
  --tolerance       A gain in NLL, in nats, that counts as nothing. Default: 0.02.
  --workdir         A directory to keep the results in.
  --overwrite       Replace the results that the directory holds.
"""

import io
from collections.abc import Sequence

import pandas as pd

from uqflax.cli import fit
from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.printing import paragraph, say
from uqflax.data.sources import Source
from uqflax.engine.mesh import Hardware
from uqflax.plots import sizes
from uqflax.report.score_tables import plus_minus
from uqflax.studies.enough import Curve, Questions, enough
from uqflax.tables.notation import escaped

TABLE, PICTURE = "enough.csv", "enough.png"
FLAGS = {
    "Study": [*flags_of(Source, Questions), *flags_of(Common, only="workdir overwrite config")],
    **fit.DATA_FLAGS,
    **fit.MODEL_FLAGS,
    "Devices": flags_of(Hardware),
}


def main(values: Values) -> None:
    common, questions = build(Common, values), build(Questions, values)
    source, hardware = build(Source, values, ["data"]), build(Hardware, values)
    with common.results_directory((TABLE, PICTURE)) as directory:
        data = fit.read_data(values)
        config = fit.config_for(values, data)
        fit.print_data(source.data, data)
        curves = enough(data, hardware=hardware, **vars(questions), **vars(config))
        for curve in curves:
            _print_curve(curve)
        if directory:
            directory.save({TABLE: _csv(curves), PICTURE: _png(curves)})
            say(f"\nSaved {TABLE} and {PICTURE} in {common.workdir}")


def _print_curve(curve: Curve) -> None:
    table = curve.table
    cells = {curve.of: [f"{size:,}" for size in table.index]}
    for name in table.columns[::2]:
        cells[name] = [f"  {text}" for text in map(plus_minus, table[name], table[f"{name}_se"])]
    cells["gain"][-1] = ""  # It is measured from here.
    say(f"\n{curve.target!r} by {curve.of}, ± one standard error")
    say(pd.DataFrame(cells).to_string(index=False))
    say(paragraph(curve.summary))


def _csv(curves: Sequence[Curve]) -> str:
    tables = pd.concat({(c.of, c.target): c.table for c in curves}, names=["of", "target"])
    return escaped(tables.reset_index()).to_csv(index=False)


def _png(curves: Sequence[Curve]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((7.4, 2.6 * len(curves)), layout="constrained")
    for curve, axes in zip(curves, figure.subplots(len(curves), 2, squeeze=False), strict=True):
        sizes.gain_vs_size(axes[0], curve.table, curve.of, curve.tolerance, curve.target)
        sizes.uncertainty_vs_size(axes[1], curve.table, curve.of, curve.target)
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return png.getvalue()
