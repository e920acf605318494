"""The tables and the picture of `uqflax enough`."""

import io
from collections.abc import Sequence

import pandas as pd

from uqflax.data.formulas import escaped
from uqflax.files import Content
from uqflax.plots import sizes
from uqflax.report.score_tables import plus_minus
from uqflax.reporting.terminal import say
from uqflax.reporting.verdict import paragraph
from uqflax.studies.enough import Curve

TABLE, PICTURE = "enough.csv", "enough.png"


def print_curve(curve: Curve) -> None:
    table = curve.table
    cells = {curve.of: [f"{size:,}" for size in table.index]}
    for name in table.columns[::2]:
        cells[name] = [f"  {text}" for text in map(plus_minus, table[name], table[f"{name}_se"])]
    cells["gain"][-1] = ""  # It is measured from here.
    say(f"\n{curve.target!r} by {curve.of}, ± one standard error")
    say(pd.DataFrame(cells).to_string(index=False))
    say(paragraph(curve.summary))


def files_of(curves: Sequence[Curve]) -> dict[str, Content]:
    from matplotlib.figure import Figure

    tables = pd.concat({(c.of, c.target): c.table for c in curves}, names=["of", "target"])
    figure = Figure((7.4, 2.6 * len(curves)), layout="constrained")
    for curve, axes in zip(curves, figure.subplots(len(curves), 2, squeeze=False), strict=True):
        sizes.gain_vs_size(axes[0], curve.table, curve.of, curve.tolerance, curve.target)
        sizes.uncertainty_vs_size(axes[1], curve.table, curve.of, curve.target)
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return {TABLE: escaped(tables.reset_index()).to_csv(index=False), PICTURE: png.getvalue()}
